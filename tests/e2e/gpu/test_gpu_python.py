"""ckptfs_gpu beside safetensors, on the CPU and, where there is one, on a GPU."""

import ctypes
import errno
import gc
import json
import multiprocessing
import os
import random
import signal
import threading
import weakref
from functools import partial
from types import SimpleNamespace

import pytest

import ckptfs_gpu
from ckptfs_gpu import _library, _slices
from ckptfs_gpu._checkpoint import DTYPES
from harness.gpu import FAKE_CUDA, METHODS
from harness.system import BUILD_DIR, MIB, eventually

pytestmark = pytest.mark.framework


@pytest.fixture(autouse=True)
def library_of_this_build(monkeypatch):
    monkeypatch.setenv("CKPTFS_GPU_LIBRARY_DIR", str(BUILD_DIR))
    yield
    ckptfs_gpu.empty_cache()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.torch")


@pytest.fixture
def gpu(request):
    if not os.path.exists("/dev/nvidiactl"):
        pytest.skip("no NVIDIA GPU")
    if not request.getfixturevalue("torch").cuda.is_available():
        pytest.skip("this PyTorch sees no GPU; `./run gpu test` installs one that does")
    return "cuda:0"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def random_tensors(torch):
    """Every type, at odd sizes, and one tensor that takes several buffers."""
    dice = torch.Generator().manual_seed(0)

    def make(dtype, *shape):
        shape = (*shape[:-1], shape[-1] * dtype.itemsize)
        top = 2 if dtype == torch.bool else 256
        return torch.randint(top, shape, dtype=torch.uint8, generator=dice).view(dtype)

    names = (name for name, _ in DTYPES.values() if hasattr(torch, name))
    return {name: make(getattr(torch, name), 7, 331) for name in names} | {
        "large": make(torch.bfloat16, 5 * MIB + 1),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "naïve/键": torch.ones(1),
    }


def assert_same(torch, loaded, expected):
    assert loaded.keys() == expected.keys()
    for key, tensor in expected.items():
        got = loaded[key]
        assert (got.dtype, got.shape, got.device) == (tensor.dtype, tensor.shape, tensor.device)
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (got, tensor))), key


@pytest.fixture
def saved(torch, safetensors, scratch):
    safetensors.save_file(random_tensors(torch), path := scratch / "all.safetensors", {"a": "b"})
    return path


def test_load_file_gives_what_safetensors_gives(device, torch, safetensors, saved):
    expected = safetensors.load_file(saved, device)
    loaded = ckptfs_gpu.load_file(str(saved), device)
    assert_same(torch, loaded, expected)
    assert list(loaded) == list(expected)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in loaded.values())
    assert loaded["large"].untyped_storage().resizable()


@pytest.mark.parametrize("method", METHODS[1:])
def test_each_method_reads_every_byte_itself(device, torch, safetensors, saved, method):
    expected = safetensors.load_file(saved, device)
    with ckptfs_gpu.Loader(device, method=method, threads=2, buffer_bytes=MIB) as loader:
        for _ in range(2):
            assert_same(torch, loader.load_file(saved), expected)
    if method == "cufile" and loader.report.why_not_cufile:
        pytest.skip(f"cuFile did not run: {loader.report.why_not_cufile}")
    assert getattr(loader.report, f"{method}_bytes") == sum(t.nbytes for t in expected.values())


def random_index(dice, shape):
    starts = [dice.randint(-size - 1, size + 1) for size in shape]
    index = [
        slice(dice.choice([None, start]), dice.choice([None, start + dice.randrange(999)]))
        for start in starts
    ]
    cut = dice.randint(0, len(index))
    return dice.choice([(*index,), (*index[:cut],), (..., *index[cut:])])


def test_any_slice_is_what_indexing_gives(device, torch, safetensors, scratch, monkeypatch):
    dice = random.Random(0)
    for turn in range(60):
        monkeypatch.setattr(_slices, "WIDE_ROW", dice.choice([64, MIB]))
        shapes = [dice.choices(range(20), k=dice.randrange(5)) for _ in range(12)]
        shapes.append([dice.randint(1, 9), dice.randrange(300_000)])
        dtype = dice.choice([torch.half, torch.double])
        tensors = {str(i): torch.randn(shape).to(dtype) for i, shape in enumerate(shapes)}
        safetensors.save_file(tensors, path := scratch / "sliced.safetensors")
        slices = {key: random_index(dice, t.shape) for key, t in list(tensors.items())[1:]}
        for key, index in slices.items():
            tensors[key] = tensors[key][index].clone(memory_format=torch.contiguous_format)
        with ckptfs_gpu.Loader(device, method=METHODS[turn % 4], buffer_bytes=MIB) as loader:
            loaded = loader.load_file(path, slices=slices)
        assert_same(torch, loaded, {key: tensor.to(device) for key, tensor in tensors.items()})


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("dimension", [0, 1])
def test_eight_processes_each_read_their_own_slice(torch, safetensors, mount, dimension):
    weight = torch.randn(2048, 4096)
    safetensors.save_file({"w": weight}, path := mount / "model.safetensors")
    size = weight.shape[dimension] // 8

    def load(rank):
        torch.set_num_threads(1)
        with pytest.raises(ValueError, match="before a fork"):
            inherited.load_file(path)
        index = (slice(None),) * dimension + (slice(rank * size, (rank + 1) * size),)
        with ckptfs_gpu.Loader("cpu") as loader:
            assert torch.equal(loader.load_file(path, slices={"w": index})["w"], weight[index])
        assert loader.report.borrowed_files == 1
        assert weight.nbytes / 8 <= loader.report.read_bytes < weight.nbytes / 8 * 1.01

    inherited = ckptfs_gpu.Loader("cpu")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=load, args=[rank]) for rank in range(8)]
    for rank in ranks:
        rank.start()
    assert [rank.join() or rank.exitcode for rank in ranks] == [0] * 8


def test_a_slice_that_makes_no_sense_is_refused(saved):
    for key, index, kind, cause in [
        ("int9", slice(1), KeyError, "int9"),
        ("int8", 3, TypeError, "only slices"),
        ("int8", (..., ...), TypeError, "only slices"),
        ("int8", slice(0, 4, 2), ValueError, "steps of 1"),
        ("scalar", slice(1), ValueError, "does not fit"),
    ]:
        with pytest.raises(kind, match=cause):
            ckptfs_gpu.load_file(saved, "cpu", slices={key: index})


def test_a_sharded_folder_in_a_mount_local_and_archived(device, torch, safetensors, mount):
    tensors = random_tensors(torch)
    (folder := mount / "run/checkpoint-1").mkdir(parents=True)
    shards = {key: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, key in enumerate(tensors)}
    for name in set(shards.values()):
        safetensors.save_file({k: tensors[k] for k in shards if shards[k] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    expected = {key: tensor.to(device) for key, tensor in tensors.items()}
    mount.wait()

    with ckptfs_gpu.Loader(device, method="cufile") as loader:
        assert_same(torch, loader.load_file(folder), expected)
        assert loader.report.files == loader.report.borrowed_files == 3
        mount.replace()
        assert_same(torch, loader.load_file(folder), expected)
    some = {key: expected[key] for key in ("int8", "large")}
    assert_same(torch, ckptfs_gpu.load_file(folder, device, keys=some), some)


def test_copies_follow_earlier_work_on_the_current_stream(gpu, torch, safetensors, saved):
    expected = safetensors.load_file(saved, gpu)
    with ckptfs_gpu.Loader(gpu) as loader, torch.cuda.stream(torch.cuda.Stream()):
        loader.load_file(saved)
        # This memory is freed with writes to it still queued, and the load is then given it.
        earlier = [torch.empty(t.nbytes, dtype=torch.uint8, device=gpu) for t in expected.values()]
        torch.cuda._sleep(500_000_000)
        while earlier:
            earlier.pop().zero_()
        loaded = loader.load_file(saved)
    torch.cuda.synchronize()
    assert_same(torch, loaded, expected)


def test_a_full_gpu_gives_an_error_and_keeps_nothing(gpu, torch, scratch):
    size = 2 * torch.cuda.get_device_properties(gpu).total_memory
    entries = {"small": (0, MIB), "huge": (MIB, size)}
    header = json.dumps(
        {
            key: {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}
            for key, (begin, end) in entries.items()
        }
    ).encode()
    (path := scratch / "huge.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)
    gc.collect()
    before = torch.cuda.memory_allocated(gpu)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        ckptfs_gpu.load_file(path, gpu)
    assert torch.cuda.memory_allocated(gpu) == before


def test_the_cuda_branch_on_the_fake_device(torch, safetensors, saved, monkeypatch):
    """PyTorch's part is played by host tensors whose addresses are the fake device's."""
    expected, empty, data_ptr = safetensors.load_file(saved), torch.empty, torch.Tensor.data_ptr
    convert = ctypes.CDLL(FAKE_CUDA).fake_cuda_device_address
    convert.argtypes, convert.restype = [ctypes.c_void_p], ctypes.c_void_p
    with monkeypatch.context() as patch:
        for name in "CUDART", "CUFILE":
            patch.setenv(f"CKPTFS_GPU_{name}", str(FAKE_CUDA))
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=1 << 40))
        patch.setattr(torch, "empty", lambda shape, dtype, device: empty(shape, dtype=dtype))
        patch.setattr(torch.Tensor, "data_ptr", lambda tensor: convert(data_ptr(tensor)))
        with ckptfs_gpu.Loader(1, method="cufile") as loader:
            loaded = loader.load_file(saved)
        with pytest.raises(OSError, match="there is no GPU 2"):
            ckptfs_gpu.load_file(saved, "cuda:2")
    assert_same(torch, loaded, expected)
    assert loader.report.cufile_bytes > 0 and loader.report.why_not_cufile == ""


def test_errors_are_clear_and_leave_nothing_behind(torch, saved, monkeypatch):
    monkeypatch.setenv("CKPTFS_GPU_CUDART", "/nowhere/libcudart.so")
    with pytest.raises(OSError, match="no CUDA runtime") as caught:
        ckptfs_gpu.load_file(saved)
    assert caught.value.errno == errno.ENODEV
    for wrong in {"device": "meta"}, {"method": "fast"}, {"threads": -1}:
        with pytest.raises(ValueError):
            ckptfs_gpu.Loader(**{"device": "cpu"} | wrong)

    made, empty = [], torch.empty

    def until_the_third(*arguments, **options):
        if len(made) == 2:
            raise MemoryError
        made.append(weakref.ref(tensor := empty(*arguments, **options)))
        return tensor

    monkeypatch.setattr(torch, "empty", until_the_third)
    with pytest.raises(MemoryError) as caught:
        ckptfs_gpu.load_file(saved, "cpu")
    assert [tensor() for tensor in made] == [None, None]
    assert not any(thread.name.startswith("ckptfs_gpu") for thread in threading.enumerate())
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    assert str(saved) not in links


def test_an_interrupt_cancels_the_read(saved, monkeypatch):
    read, outcome = _library.Ring.read, []

    def interrupted(ring, ranges, stream, cancel):
        main = threading.main_thread().ident
        # A signal that comes just before a wait does not end it, so it is repeated.
        eventually(lambda: cancel.value or signal.pthread_kill(main, signal.SIGUSR2), "cancelled")
        with pytest.raises(OSError) as caught:
            read(ring, ranges, stream, cancel)
        outcome.append(caught.value.errno)

    def interrupt(*_):
        signal.signal(signal.SIGUSR2, lambda *_: None)
        raise InterruptedError

    monkeypatch.setattr(_library.Ring, "read", interrupted)
    before = signal.signal(signal.SIGUSR2, interrupt)
    try:
        with pytest.raises(InterruptedError):
            ckptfs_gpu.load_file(saved, "cpu")
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert outcome == [errno.ECANCELED]


def test_rings_are_kept_and_freed_only_on_request(saved, monkeypatch):
    library, calls = _library._load(), []
    for name in "ckptfs_gpu_open", "ckptfs_gpu_close":
        real = getattr(library, name)
        spy = partial(lambda call, *words: calls.append(call.__name__[11:]) or call(*words), real)
        monkeypatch.setattr(library, name, spy)
    for _ in range(3):
        ckptfs_gpu.Loader("cpu").load_file(saved)
        gc.collect()
        ckptfs_gpu.load_file(saved, "cpu")
    assert calls == ["open"]
    ckptfs_gpu.empty_cache()
    assert calls == ["open", "close"]


def test_a_missing_library_says_how_to_find_it(monkeypatch, tmp_path):
    monkeypatch.setenv("CKPTFS_GPU_LIBRARY_DIR", str(tmp_path))
    with pytest.raises(ImportError, match="CKPTFS_GPU_LIBRARY_DIR"):
        _library._load.__wrapped__()


def test_the_weights_view_loads(mount, torch, device):
    state = {"w": torch.randn(1000, 1000), "b": torch.arange(3)}
    torch.save({"model": state}, mount / "step-1.pt")
    loaded = ckptfs_gpu.load_file(mount / ".weights/bf16/step-1.pt/model.safetensors", device)
    assert torch.equal(loaded["w"].cpu(), state["w"].bfloat16())
    assert torch.equal(loaded["b"].cpu(), state["b"])
