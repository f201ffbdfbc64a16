"""torch.save, DCP and safetensors files of NumPy arrays, made without PyTorch.

They let export's tests run under the sanitizers, and build what PyTorch would not write.
"""

import io
import json
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

STORAGES = {"float32": "Float", "float16": "Half", "float64": "Double", "int64": "Long"}
CODES = {"float32": "F32", "float16": "F16", "float64": "F64", "int64": "I64", "uint16": "BF16"}
METADATA = "torch.distributed.checkpoint.metadata"

Box = tuple[slice, ...]


class Name(NamedTuple):
    module: str
    name: str


class Call(NamedTuple):
    function: Name
    arguments: tuple[Any, ...] = ()
    state: Any = None


class Raw(NamedTuple):
    """Bytes are operations as they stand, and the other parts are pickled."""

    parts: tuple[Any, ...]


class Pickler:
    """Shares strings and names through the memo, as Python does. Arrays become tensors."""

    def __init__(self) -> None:
        self.memo: dict[str | Name, int] = {}
        self.storages: list[Any] = []

    def whole(self, value: Any) -> bytes:
        return pickle.PROTO + b"\x02" + self.dump(value) + pickle.STOP

    def dump(self, value: Any) -> bytes:
        match value:
            case Raw(parts):
                return b"".join(p if isinstance(p, bytes) else self.dump(p) for p in parts)
            case str() | Name():
                return self._shared(value)
            case Call(function, arguments, state):
                build = b"" if state is None else self.dump(state) + pickle.BUILD
                return self.dump(function) + self.dump(arguments) + pickle.REDUCE + build
            case np.ndarray():
                return self.dump(self._tensor(value))
            case dict():
                pairs = b"".join(self.dump(key) + self.dump(item) for key, item in value.items())
                return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
            case tuple():
                return pickle.MARK + b"".join(map(self.dump, value)) + pickle.TUPLE
            case list():
                items = b"".join(map(self.dump, value))
                return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS
        return pickle.dumps(value, 2)[2:-1]

    def _shared(self, value: str | Name) -> bytes:
        if value in self.memo:
            return pickle.LONG_BINGET + struct.pack("<I", self.memo[value])
        self.memo[value] = len(self.memo)
        put = pickle.LONG_BINPUT + struct.pack("<I", self.memo[value])
        if isinstance(value, Name):
            return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode() + put
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode() + put

    def _tensor(self, view: Any) -> Call:
        base = view if view.base is None else view.base
        self.storages.append(base)
        kind = Name("torch", STORAGES[view.dtype.name] + "Storage")
        storage = ("storage", kind, str(len(self.storages) - 1), "cpu", base.size)
        offset = (view.ctypes.data - base.ctypes.data) // view.itemsize
        strides = tuple(stride // view.itemsize for stride in view.strides)
        arguments: tuple[Any, ...]
        arguments = (Raw((storage, pickle.BINPERSID)), offset, view.shape, strides, False, {})
        return Call(Name("torch._utils", "_rebuild_tensor_v2"), arguments)


def torch_save(value: Any) -> bytes:
    """A view is saved with all of the array that owns its memory, which must be in C order."""
    pickler = Pickler()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", pickler.whole(value))
        for key, storage in enumerate(pickler.storages):
            archive.writestr(f"archive/data/{key}", storage.tobytes())
    return buffer.getvalue()


def split(shape: tuple[int, ...], ranks: int, dimension: int = 0) -> list[Box]:
    """As torch.chunk does."""
    whole = tuple(slice(0, size) for size in shape)
    step = math.ceil(shape[dimension] / ranks)
    cuts = [min(rank * step, shape[dimension]) for rank in range(ranks + 1)]
    return [
        (*whole[:dimension], slice(cuts[rank], cuts[rank + 1]), *whole[dimension + 1 :])
        for rank in range(ranks)
    ]


def _size(numbers: Any) -> Call:
    return Call(Name("torch", "Size"), (tuple(numbers),))


def save_dcp(
    directory: Path,
    tensors: dict[tuple[str, ...], tuple[Any, list[Box]]],
    version: str = "1.0.0",
    **storage_fields: Any,
) -> None:
    """Each array lies under its keys, and rank R writes its Rth box."""
    files: dict[str, bytearray] = {}
    described, stored = {}, []
    for keys, (array, boxes) in tensors.items():
        name, chunks = ".".join(keys), []
        for rank, box in enumerate(boxes):
            data = files.setdefault(path := f"__{rank}_0.distcp", bytearray())
            shard = torch_save(array[box].copy())
            offsets = _size(side.start for side in box)
            chunk = {"offsets": offsets, "sizes": _size(array[box].shape)}
            chunks.append(Call(Name(METADATA, "ChunkStorageMetadata"), (), chunk))
            place = {"relative_path": path, "offset": len(data), "length": len(shard)}
            stored += [
                Call(Name(METADATA, "MetadataIndex"), (), {"fqn": name, "offset": offsets}),
                Call(Name(METADATA, "_StorageInfo"), (), place | storage_fields),
            ]
            data += shard
        kind = Call(Name(METADATA, "TensorProperties"), (), (Name("torch", array.dtype.name),))
        state = {"properties": kind, "size": _size(array.shape), "chunks": chunks}
        described[name] = Call(Name(METADATA, "TensorStorageMetadata"), (), state)
    fields = {
        "state_dict_metadata": described,
        "planner_data": {".".join(keys): keys for keys in tensors},
        "storage_data": Raw((pickle.EMPTY_DICT, pickle.MARK, *stored, pickle.SETITEMS)),
        "version": version,
    }
    directory.mkdir(parents=True, exist_ok=True)
    for path, data in files.items():
        (directory / path).write_bytes(data)
    (directory / ".metadata").write_bytes(
        Pickler().whole(Call(Name(METADATA, "Metadata"), (), fields))
    )


def safetensors(arrays: dict[str, Any], **metadata: str) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, array in arrays.items():
        offsets = [end, end := end + array.nbytes]
        header[name] = {"dtype": CODES[array.dtype.name], "shape": array.shape}
        header[name]["data_offsets"] = offsets
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + b"".join(a.tobytes() for a in arrays.values())


def load_export(directory: Path) -> dict[str, Any]:
    """The arrays of all its safetensors files. bfloat16 comes as uint16."""
    types = {code: name for name, code in CODES.items()}
    arrays = {}
    for path in directory.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + struct.unpack_from("<Q", data)[0]
        header = json.loads(data[8:start])
        assert header.pop("__metadata__") == {"format": "pt"}
        for name, entry in header.items():
            low, high = (start + offset for offset in entry["data_offsets"])
            array = np.frombuffer(data[low:high], types[entry["dtype"]]).reshape(entry["shape"])
            assert low % array.itemsize == 0 and name not in arrays
            arrays[name] = array
    return arrays


def random_array(*shape: int, dtype: str = "float32") -> Any:
    return np.random.default_rng(shape).integers(-2000, 2000, shape, "int16").astype(dtype)


def assert_exported(directory: Path, expected: dict[str, Any]) -> None:
    found = load_export(directory)
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name
