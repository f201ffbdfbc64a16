"""ckptfs export on plain directories: what it takes, what it writes, and what it refuses."""

import json
import os
import pickle
import resource
import zipfile

import numpy as np
import pytest

from harness.checkpoints import write_files
from harness.memory import peak_bytes
from harness.node import ckptfs
from harness.scenes import listing
from harness.system import BINARY, MIB, REPOSITORY
from harness.tensors import (
    Call,
    Name,
    Raw,
    assert_exported,
    load_export,
    random_array,
    safetensors,
    save_dcp,
    split,
    torch_save,
)

REAL = REPOSITORY / "tests/unit/formats/real"
A, B = random_array(5, 7), random_array(3, dtype="int64")
MODEL = {"a.weight": A, "b.count": B}
ADAM = {"state": {0: {"exp_avg": A}}, "param_groups": [{"lr": 0.1}]}
CONFIG = b'{"model_type": "gpt2", "dtype": "float32", "text": {"torch_dtype" : "float32"}}\r\n'


def prefixed(prefix, state=MODEL):
    return {prefix + name: array for name, array in state.items()}


@pytest.fixture
def export(scratch):
    """Exports scratch/in, after writing it if given a file's bytes or a directory's files."""

    def run(contents=None, *flags, check=True, path="in", **popen):
        if isinstance(contents, bytes):
            (scratch / path).write_bytes(contents)
        elif contents is not None:
            write_files(scratch / "in", contents)
        return ckptfs("export", scratch / path, scratch / "out", *flags, check=check, **popen)

    return run


@pytest.fixture
def refusal(export, scratch):
    def run(*arguments, **options):
        result = export(*arguments, check=False, **options)
        assert result.returncode == 1, result
        assert listing(scratch) <= {"in"}
        return result.stderr

    return run


@pytest.mark.parametrize(
    ("state", "flags", "expected"),
    [
        (MODEL, [], MODEL),
        ({"model": MODEL, "optimizer": ADAM, "rng_state": B, "loss": A}, [], MODEL),
        ({"state_dict": MODEL, "optimizer_states": [ADAM], "lr_schedulers": [A]}, [], MODEL),
        ({"module": MODEL}, [], MODEL),
        ({"model_state_dict": MODEL, "optimizer_state_dict": ADAM}, [], MODEL),
        ({"app": {"model": MODEL, "optim": ADAM}}, [], MODEL),
        ({"train_state": {"model": MODEL, "step": B}}, [], MODEL),
        ({"net": MODEL, "opt": ADAM, "step": B}, [], MODEL),
        ({"model": prefixed("module._orig_mod.")}, [], MODEL),
        ({"model": {"a._checkpoint_wrapped_module.weight": A}}, [], {"a.weight": A}),
        ({"model": MODEL, "ema": {"module": {"w": A}}}, [], MODEL),
        ({"model": MODEL, "ema": {"w": A}}, ["--key", "ema"], {"w": A}),
        ({"state_dict": prefixed("net.")}, ["--key", "state_dict.net."], MODEL),
        ({"G": MODEL, "D": MODEL, "opt": ADAM}, ["--key", "."], prefixed("G.") | prefixed("D.")),
        ({"state_dict": prefixed("model.")}, [], prefixed("model.")),
        # A model's own names are never mistaken for keys.
        (flat := {"model.w": A, "lm_head.w": A, "scheduler.betas": A, "opt": A}, [], flat),
        (flat | {"optimizer": ADAM, "train_state": {"step": B}, "rng_state": B}, [], flat),
        ({"model": {'é "\n\\': A}}, [], {'é "\n\\': A}),
    ],
)
def test_the_model_is_found(export, scratch, state, flags, expected):
    export(torch_save(state), *flags)
    assert_exported(scratch / "out", expected)


@pytest.mark.parametrize(
    ("state", "flags", "words"),
    [
        ({"G": MODEL, "D": MODEL, "optimizer": ADAM}, [], "--key: G, D\n"),
        ({"model": MODEL, "state_dict": MODEL}, [], "--key: model, state_dict\n"),
        ({"model": MODEL, "lm_head.weight": A}, [], "--key: model, .\n"),
        ({"model": MODEL}, ["--key", "modle"], "candidates for --key are: model\n"),
        ({"optimizer": ADAM}, [], "holds no model weights"),
        ({"model": {"a.b": A, "a": {"b": A}}}, [], "name of two tensors"),
        ({"w.x": A, "_orig_mod.w.x": A}, [], "same name as another"),
        ({"model": {"_flat_param": A}}, [], "flat parameters"),
        ({"module": {"w": np.zeros(0, "float32")}, "ds_version": "1"}, [], "ZeRO"),
        ({"w": Call(Name("torch._utils", "_rebuild_sparse_tensor"))}, [], "w is a sparse"),
        ({"model": Call(Name("my", "Net"), (), {"_parameters": MODEL})}, [], "state_dict()"),
        ({"w" * 2000: A}, [], "over 1024 bytes"),
        (Raw((A, pickle.TUPLE1 * 100)), [], "nested over 64 deep"),
        ({"w": np.zeros((1,) * 17, "float32")}, [], "16 dimensions"),
    ],
)
def test_an_unclear_or_unreadable_model_is_refused(refusal, state, flags, words):
    assert words in refusal(torch_save(state), *flags)


def test_no_pickle_is_executed(export, scratch):
    trap = Call(Name("os", "mkdir"), (str(scratch / "executed"),))
    export(torch_save({"model": MODEL, "hook": trap}))
    assert listing(scratch) == {"in", "out"}


def test_views_larger_than_a_slab(export, scratch):
    base = random_array(3, 700, 1601)
    views = {
        "whole": base,
        "transposed": base[1].T,
        "permuted": base.transpose(2, 0, 1),
        "stepped": base[:, 3::7, 5::2],
        "column": base[:, :, 9],
        "expanded": np.broadcast_to(base[0, 0], (800, 1601)),
        "scalar": base[2, 1, 4:5].reshape(()),
        "empty": base[:, :0],
    }
    export(torch_save({"model": views}))
    assert_exported(scratch / "out", views)


@pytest.mark.parametrize("dtype", ["keep", "fp16"])
def test_shards_of_any_shape_larger_than_a_slab(export, scratch, dtype):
    wide, long = random_array(700, 1601), random_array(2, 1100000)
    grid = [(r[0], c[1]) for r in split(wide.shape, 2) for c in split(wide.shape, 3, 1)]
    tensors = {
        ("model", "rows"): (wide, split(wide.shape, 3)),
        ("model", "columns"): (wide, split(wide.shape, 3, 1)),
        ("model", "grid"): (wide, grid),
        ("model", "long"): (long, split(long.shape, 3, 1)),
        ("model", "replicated"): (A, split(A.shape, 2) * 2),
        ("model", "few"): (B, split(B.shape, 5)),
    }
    save_dcp(scratch / "in", tensors)
    export(None, "--dtype", dtype, "--no-sync")
    kind = {"keep": "float32", "fp16": "float16"}[dtype]
    expected = {keys[1]: array.astype(kind) for keys, (array, _) in tensors.items()}
    assert_exported(scratch / "out", expected | {"few": B})


def test_more_ranks_than_the_soft_limit_on_descriptors(export, scratch):
    array = random_array(200, 3)
    save_dcp(scratch / "in", {("w",): (array, split(array.shape, 200))})
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    export(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)))
    assert_exported(scratch / "out", {"w": array})


def test_memory_does_not_follow_a_tensors_size(export, scratch):
    """Sanitizers add memory of their own, so two sizes are compared."""

    def peak(rows):
        view = np.broadcast_to(random_array(MIB // 4), (rows, MIB // 4))
        (scratch / "in").write_bytes(torch_save({"w": view}))
        return peak_bytes(
            BINARY, "export", scratch / "in", scratch / str(rows), "--dtype=bf16", "--no-sync"
        )

    assert peak(256) < peak(1) + 96 * MIB
    assert (scratch / "256/model.safetensors").stat().st_size > 128 * MIB


def two_ranks(directory, boxes=None, **options):
    boxes = boxes or split(A.shape, 2)
    tensors = {("model", "w"): (A, boxes), ("optim", "w"): (A, split(A.shape, 3))}
    save_dcp(directory, tensors, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"version": "2.0.0"}, "DCP version 2.0.0"),
        ({"transform_descriptors": ["stream.zstd/1"]}, "stream extension"),
        ({"relative_path": "../elsewhere"}, "is not metadata as"),
        ({"offset": 3, "length": 100}, "no tensor at byte 3"),
        ({"boxes": split(A.shape, 2)[:1]}, "has 21 of its 35 elements"),
        ({"boxes": [(slice(0, 3), slice(0, 7)), (slice(2, 4), slice(0, 7))]}, "overlap"),
    ],
)
def test_metadata_that_cannot_be_right(refusal, scratch, options, words):
    two_ranks(scratch / "in", **options)
    assert words in refusal()


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("__1_0.distcp", None, "__1_0.distcp is missing"),
        (".metadata", None, ".metadata is missing"),
        ("__1_0.distcp", lambda data: data[:100], "__1_0.distcp is cut short"),
        (".metadata", lambda data: data[:-9], "cut short"),
        ("__1_0.distcp", lambda data: bytes(len(data)), "not in the format"),
        ("__1_0.distcp", lambda data: data.replace(b"cpu", b"gpu"), "fails its CRC"),
    ],
)
def test_damaged_dcp_files(refusal, scratch, name, damage, words):
    two_ranks(scratch / "in")
    path = scratch / "in" / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert words in refusal()


def test_a_file_with_only_optimizer_state_is_not_needed(export, scratch):
    two_ranks(scratch / "in")
    (scratch / "in/__2_0.distcp").unlink()
    export()
    assert_exported(scratch / "out", {"w": A})


def test_the_last_ranks_own_metadata_is_needed(refusal, scratch):
    two_ranks(scratch / "in")
    (scratch / "in/.metadata").rename(scratch / "in/__0.metadata")
    assert "__1.metadata is missing" in refusal()


def rank_files(ranks=3):
    files = {}
    for number, name in enumerate(["model.v", "model.w"], 1):
        for rank, box in enumerate(split(A.shape, ranks), 1):
            info = json.dumps({name: {"saved_offsets": [side.start for side in box]}})
            data = safetensors({name: A[box]}, DCP_SHARDING_INFO=info, DCP_VERSION="1.0")
            files[f"shard-{rank:05}-model-{number:05}-of-00002.safetensors"] = data
    return files


def test_per_rank_safetensors_say_that_their_count_is_unproven(export, scratch):
    assert "files of 3 ranks" in export(rank_files()).stderr
    assert_exported(scratch / "out", {"v": A, "w": A})


@pytest.mark.parametrize(
    ("missing", "flags", "words"),
    [
        ("shard-00002", [], "has no shard-00002"),
        ("model-00002", [], "has no shard-*-model-00002"),
        ("shard-00003-model-00002", [], "different sets of files"),
        ("shard-00003", ["--ranks", 3], "of 2 ranks, not of 3"),
    ],
)
def test_missing_per_rank_safetensors(refusal, missing, flags, words):
    files = {name: data for name, data in rank_files().items() if missing not in name}
    assert words in refusal(files, *flags)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["model.w", "optim.state.w.exp_avg", "scheduler.t"], ["w"]),
        (
            ["model.w", "head.w", "sampler.w", "optimizer.state.0"],
            ["model.w", "head.w", "sampler.w"],
        ),
        (["model.v", "model.w"], ["model.v", "model.w"]),
    ],
)
def test_keys_that_were_joined_without_a_record(export, scratch, names, expected):
    export({"state.safetensors": safetensors(dict.fromkeys(names, A))})
    assert_exported(scratch / "out", dict.fromkeys(expected, A))


def index(names, file="model-00001-of-00002.safetensors"):
    return json.dumps({"weight_map": dict.fromkeys(names, file)}).encode()


SHARD = {"model-00001-of-00002.safetensors": safetensors(MODEL)}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"_CHECKPOINT_METADATA": b"{}"}, "Orbax"),
        ({"zero_pp_rank_0_mp_rank_00_model_states.pt": torch_save(MODEL)}, "ZeRO partitions"),
        ({"global_step5/mp_rank_01_model_states.pt": b""}, "parallelism"),
        ({"global_step5/layer_01-model_00-model_states.pt": b""}, "parallelism"),
        ({"mp_rank_00_model_states.pt": torch_save({"mp_world_size": 2})}, "parallelism"),
        ({"mp_rank_00/model_optim_rng.pt": b""}, "Megatron"),
        ({"optimizer.pt": torch_save(ADAM), "config.json": CONFIG}, "no file of model weights"),
        ({"step-1/model.pt": b"", "step-2/model.pt": b""}, "name one of: step-1, step-2"),
        ({"model.safetensors": b"", "model_1.safetensors": b""}, "several models"),
        (SHARD, "not their index"),
        (SHARD | {INDEX: index(MODEL, "model-00002-of-00002.safetensors")}, "is missing"),
        (SHARD | {INDEX: index([*MODEL, "c"])}, "lacks c"),
        (SHARD | {INDEX: index(MODEL, "../x.safetensors")}, "names no file"),
        ({"model.safetensors": safetensors(MODEL)[:-1]}, "bytes"),
        ({"model.safetensors": safetensors(MODEL).replace(b"[5, 7]", b"[5, 8]")}, "do not fit"),
        ({"model.pt": torch_save(MODEL)[:-30]}, "cut short"),
        ({"model.pt": b""}, "cut short"),
        ({"model.pt": (REAL / "legacy.pt").read_bytes()}, "before PyTorch 1.6"),
        ({"model.pt": (REAL / "interrupted.pt").read_bytes()}, "interrupted"),
        ({"model.pt": (REAL / "unpicklable.pt").read_bytes()}, "no data.pkl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_folders_that_are_refused(refusal, files, words):
    assert words in refusal(files)


def test_one_shard_is_not_a_checkpoint(refusal):
    assert "only a part" in refusal(SHARD, path="in/model-00001-of-00002.safetensors")


def test_a_fifo_is_not_waited_for(refusal, scratch):
    os.mkfifo(scratch / "in")
    assert "not a regular file" in refusal()


def test_zip64_offsets_and_sizes(export, scratch, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = torch_save(MODEL)
    assert b"PK\6\6" in data
    export(data)
    assert_exported(scratch / "out", MODEL)


TRAINER = {
    "config.json": CONFIG,
    "tokenizer.json": b"{}",
    "merges.txt": b"",
    "trainer_state.json": b"{}",
    "training_args.bin": b"x",
    "optimizer.pt": b"never opened",
    "rng_state_0.pth": b"xx",
}
COMPANIONS = {"config.json", "tokenizer.json", "merges.txt"}


def test_a_trainer_folder_in_shards_and_back(export, scratch):
    state = prefixed("model.", {f"w{i}": random_array(i + 1, 10) for i in range(6)})
    result = export(
        TRAINER | {"model.safetensors": safetensors(state)}, "--json", "--max-shard-size=200"
    )
    out = scratch / "out"
    shards = {f"model-{i:05}-of-00005.safetensors" for i in range(1, 6)}
    assert listing(out) == COMPANIONS | shards | {INDEX}
    assert (out / "config.json").read_bytes() == CONFIG
    assert json.loads((out / INDEX).read_text())["metadata"] == {"total_size": 840}
    assert json.loads(result.stdout) == {
        "path": str(out),
        "tensors": 6,
        "files": 9,
        "bytes": sum(path.stat().st_size for path in out.iterdir()),
        "weight_bytes": 840,
        "left_out_bytes": 17,
        "copied": [],
        "extra": [],
        "left_over": [],
        "discarded": [
            {"role": "optimizer", "bytes": 12, "names": ["optimizer.pt"]},
            {"role": "rng", "bytes": 2, "names": ["rng_state_0.pth"]},
            {"role": "other", "bytes": 3, "names": ["trainer_state.json", "training_args.bin"]},
        ],
    }
    ckptfs("export", out, scratch / "a/b/again/")
    assert listing(scratch / "a/b/again") == COMPANIONS | {"model.safetensors"}
    assert_exported(scratch / "a/b/again", state)


@pytest.mark.parametrize("path", ["in", "in/pytorch_model_fsdp_0"])
def test_dcp_nested_in_a_trainer_folder(export, scratch, path):
    two_ranks(scratch / "in/pytorch_model_fsdp_0")
    save_dcp(scratch / "in/optimizer_0", {("optimizer", "w"): (A, split(A.shape, 2))})
    export(TRAINER, "--dtype", "FP16", path=path)
    assert listing(scratch / "out") == COMPANIONS | {"model.safetensors"}
    assert (scratch / "out/config.json").read_bytes() == CONFIG.replace(b"32", b"16")
    assert_exported(scratch / "out", {"w": A.astype("float16")})


def test_a_config_from_elsewhere_unwraps_a_lightning_module(export, scratch):
    write_files(scratch / "base", TRAINER)
    result = export(torch_save({"state_dict": prefixed("model.")}), "--config", scratch / "base")
    assert result.stderr == ""
    assert listing(scratch / "out") == COMPANIONS | {"model.safetensors"}
    assert_exported(scratch / "out", MODEL)


def test_a_config_in_utf16_is_not_cut_short(refusal):
    files = {"config.json": CONFIG.decode().encode("utf-16"), "model.pt": torch_save(MODEL)}
    assert "not UTF-8" in refusal(files, "--dtype", "bf16")


def test_an_adapter_keeps_its_name_and_is_never_split(export, scratch):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": safetensors(MODEL)}
    export(files, "--max-shard-size", 1)
    assert listing(scratch / "out") == set(files)


def test_list_shows_roles_and_writes_nothing(scratch):
    state = {"model": MODEL, "optim": ADAM, "scheduler": {"t": B}, "rng_state": B, "ema": {"w": A}}
    write_files(scratch / "in", {"model.pt": torch_save(state), "optimizer.pt": bytes(1000)})
    listed = json.loads(ckptfs("export", "--list", "--json", scratch / "in").stdout)
    assert listed["key"] == "model"
    assert listed["files"] == [{"name": "optimizer.pt", "role": "optimizer", "bytes": 1000}]
    assert [(t["name"], t["role"], t["exported_as"], t["bytes"]) for t in listed["tensors"]] == [
        ("model.a.weight", "weights", "a.weight", 140),
        ("model.b.count", "weights", "b.count", 24),
        ("optim.state.0.exp_avg", "optimizer", None, 140),
        ("scheduler.t", "scheduler", None, 24),
        ("rng_state", "rng", None, 24),
        ("ema.w", "other", None, 140),
    ]
    rows = [line.split() for line in ckptfs("export", "--list", scratch / "in").stdout.splitlines()]
    assert ["weights", "140", "B", "float32", "5x7", "a.weight"] in rows
    assert ["weights", "164", "B"] in rows and ["optimizer", "1.1", "KiB"] in rows
    assert listing(scratch) == {"in"}


def test_list_works_where_the_key_is_ambiguous(export):
    result = export(torch_save({"G": MODEL, "D": MODEL}), "--list")
    assert "G.a.weight" in result.stdout and "--key: G, D" in result.stderr


@pytest.mark.parametrize("flags", [[], ["out", "--dtype", "int8"], ["out", "--max-shard-size=0"]])
def test_bad_usage(scratch, flags):
    assert ckptfs("export", REAL / "whole.pt", *flags, check=False, cwd=scratch).returncode == 2


def test_only_an_empty_output_is_replaced(export, scratch):
    (scratch / "out").mkdir()
    export(torch_save(MODEL))
    assert "exists" in export(torch_save({"w": A}), check=False).stderr
    assert_exported(scratch / "out", MODEL)


def test_a_failed_write_leaves_nothing(refusal):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "too large" in refusal(torch_save({"w": random_array(5000)}), preexec_fn=limit)


def test_files_that_real_frameworks_wrote(scratch):
    for name in ["whole.pt", "no_crc.pt", "protocol5.pt", "whole.safetensors"]:
        ckptfs("export", REAL / name, scratch / name)
        expected = {f"layer{i}": np.full((2, 3), i, "float32") for i in range(4)}
        assert_exported(scratch / name, expected)
    ckptfs("export", REAL / "ranked.ckpt", scratch / "lightning")
    assert sorted(load_export(scratch / "lightning")) == ["layer.bias", "layer.weight"]
