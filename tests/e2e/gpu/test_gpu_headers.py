"""How ckptfs_gpu finds tensors in files and folders, and what it refuses."""

import json
import os
import struct
from contextlib import ExitStack

import pytest

from ckptfs_gpu._checkpoint import find_tensors

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def entry(begin=0, end=4, shape=(4,), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def encoded(header, data_bytes=4):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data_bytes)


def keys_of(path, keys=None):
    with ExitStack() as files:
        return list(find_tensors(path, keys, files))


def write_index(folder, **shards):
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))


@pytest.fixture
def sharded(tmp_path):
    for name, key in (FIRST, "a"), (SECOND, "b"):
        (tmp_path / name).write_bytes(encoded({key: entry()}))
    write_index(tmp_path, a=FIRST, b=SECOND)
    return tmp_path


def test_bad_files_are_refused_with_the_cause(tmp_path):
    cases = [
        (b"", "header would end at 8"),
        (b"version https://git-lfs", "header would end"),
        (encoded(b"{nope"), "JSON cannot be read"),
        (encoded(b"[" * 200_000), "JSON cannot be read"),
        (encoded([]), "not an object"),
        (encoded({"a": 1}), "no valid dtype"),
        (encoded({"a": entry(shape=[-2, -2])}), "no valid dtype"),
        (encoded({"a": entry(shape=[4.0])}), "no valid dtype"),
        (encoded({"a": entry(shape=[1] * 64 + [4])}), "no valid dtype"),
        (encoded({"a": entry(dtype="F6_E2M3")}), "F6_E2M3"),
        (encoded({"a": entry(dtype="F4", shape=[8, 1])}), "to be even"),
        (encoded({"a": entry(shape=[5])}), "shape needs 5"),
        (encoded({"a": entry(), "b": entry()}), "does not begin"),
        (encoded({"a": entry(1, 5)}, 5), "does not begin"),
        (encoded({"a": entry()}, 3), "header describes"),
        (encoded({"a": entry()}, 5), "header describes"),
    ]
    for data, cause in cases:
        (path := tmp_path / "bad.safetensors").write_bytes(data)
        with pytest.raises(ValueError, match=f"bad.safetensors.*{cause}"):
            keys_of(path)

    path.write_bytes(struct.pack("<Q", 1 << 30))
    os.truncate(path, 2 << 30)
    with pytest.raises(ValueError, match="the limit is"):
        keys_of(path)
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ValueError, match="not a regular file"):
        keys_of(tmp_path / "fifo")


def test_keys_pick_tensors_and_other_shards_are_not_opened(sharded):
    assert keys_of(sharded) == keys_of(sharded / INDEX) == ["a", "b"]
    (sharded / SECOND).unlink()
    assert keys_of(sharded, iter(["a"])) == ["a"]
    assert keys_of(sharded, []) == []
    with pytest.raises(FileNotFoundError, match=SECOND):
        keys_of(sharded)
    with pytest.raises(KeyError, match="'c'"):
        keys_of(sharded, ["a", "c"])
    with pytest.raises(TypeError):
        keys_of(sharded, "a")


def test_an_index_as_windows_saves_it(sharded):
    text = json.dumps(json.loads((sharded / INDEX).read_text()), indent=2).replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        (sharded / INDEX).write_bytes(text.encode(encoding))
        assert keys_of(sharded) == ["a", "b"]


def test_a_bad_index_is_refused(sharded):
    for shard, cause in (
        (SECOND, "does not have it"),
        (f"../{FIRST}", "not a file in"),
        (1, "names"),
    ):
        write_index(sharded, a=shard)
        with pytest.raises(ValueError, match=cause):
            keys_of(sharded)


def test_a_folder_is_never_loaded_in_part_or_by_a_guess(sharded):
    (whole := sharded / "model.safetensors").write_bytes(encoded({"a": entry()}))
    with pytest.raises(ValueError, match="name the one to load"):
        keys_of(sharded)
    write_index(sharded, a=whole.name)
    assert keys_of(sharded) == ["a"]

    (sharded / INDEX).unlink()
    with pytest.raises(ValueError, match="in several files"):
        keys_of(sharded)
    whole.rename(sharded / "._model.safetensors")
    assert keys_of(sharded) == ["a", "b"]
    (sharded / FIRST).unlink()
    with pytest.raises(ValueError, match="1 of the 2 shards"):
        keys_of(sharded)
    (sharded / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        keys_of(sharded)
