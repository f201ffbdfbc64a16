"""ckptfs_gpu beside safetensors, on the CPU and, where there is one, on a GPU."""

import ctypes
import errno
import gc
import json
import os
import signal
import threading
import weakref
from types import SimpleNamespace

import pytest

import ckptfs_gpu
from ckptfs_gpu import _library
from ckptfs_gpu._checkpoint import DTYPES
from harness.gpu import FAKE_CUDA, METHODS
from harness.system import BUILD_DIR, MIB, eventually

pytestmark = pytest.mark.framework


@pytest.fixture(autouse=True)
def library_of_this_build(monkeypatch):
    monkeypatch.setenv("CKPTFS_GPU_LIBRARY_DIR", str(BUILD_DIR))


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


def test_every_method_gives_what_safetensors_gives(device, torch, safetensors, saved, tally):
    expected = safetensors.load_file(saved, device)
    loaded = ckptfs_gpu.load_file(str(saved), device)
    assert_same(torch, loaded, expected)
    assert list(loaded) == list(expected)
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in loaded.values())
    assert loaded["large"].untyped_storage().resizable()

    for method in METHODS:
        with ckptfs_gpu.Loader(device, method=method, threads=2, buffer_bytes=MIB) as loader:
            for _ in range(2):
                assert_same(torch, loader.load_file(saved), expected)
        report = loader.report
        total = report.cufile_bytes + report.direct_bytes + report.buffered_bytes
        assert total == sum(tensor.nbytes for tensor in expected.values())
        if method == "cufile" and device != "cpu":
            tally[f"bytes that cuFile read ({report.why_not_cufile})"] += report.cufile_bytes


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
    assert loader.report.cufile_may_dma and loader.report.why_not_cufile == ""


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


def test_a_loader_that_is_dropped_is_closed_on_another_thread(torch, monkeypatch):
    library, closers = _library._load(), []
    close = library.ckptfs_gpu_close
    monkeypatch.setattr(
        library,
        "ckptfs_gpu_close",
        lambda ring: (close(ring), closers.append(threading.get_ident())),
    )
    ckptfs_gpu.Loader("cpu")
    assert eventually(lambda: closers, "it is closed") != [threading.get_ident()]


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
