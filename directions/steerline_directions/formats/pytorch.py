"""`torch.save` files, without torch: a zip of raw storages and a pickle that describes them.

Loading resolves only the few names below, so a file cannot run code.
"""

import io
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from steerline_directions.formats.arrays import numbers
from steerline_directions.formats.contents import Contents, check_size, unzip
from steerline_directions.vector import Vector, VectorError

_MAX_OPCODES = 1_000_000


class _Dtype:
    """Stands in for np.dtype, whose own `__setstate__` trusts what it is given."""

    def __init__(self, code: str, *_: Any) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "fiubU":
            raise VectorError("it holds a NumPy array of objects. Save arrays of numbers.")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for np.ndarray, which a pickle makes empty and then fills."""

    def __init__(self, *_: Any) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _tensor(storage: np.ndarray, offset: int, shape: tuple, strides: tuple, *_: Any) -> np.ndarray:
    size = storage.itemsize
    tensor = np.ndarray(shape, storage.dtype, storage, offset * size, [s * size for s in strides])
    if tensor.size > storage.size:
        raise VectorError("a tensor is larger than its storage. Save it with .contiguous().")
    return tensor


_ALLOWED = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.BFloat16Storage": "BF16",
    "torch.HalfStorage": "F16",
    "torch.FloatStorage": "F32",
    "torch.DoubleStorage": "F64",
    "torch.LongStorage": "I64",
    "torch.IntStorage": "I32",
    "torch.ShortStorage": "I16",
    "torch.CharStorage": "I8",
    "torch.ByteStorage": "U8",
    "torch.BoolStorage": "BOOL",
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numpy._core.numeric._frombuffer": _from_buffer,
    "__builtin__.bytes": lambda: b"",
}


def read(path: Path) -> Contents:
    if not zipfile.is_zipfile(path):
        raise VectorError("it is damaged, or not from torch.save in PyTorch 1.6 or later.")
    members = unzip(path)
    root = next(iter(members)).partition("/")[0]
    description = members[f"{root}/data.pkl"]
    _check_pickle(description)
    # Protocol 2 spells bytes as text to be encoded.
    allowed = _ALLOWED | {"_codecs.encode": cache(lambda text, _: text.encode("latin-1"))}

    @cache
    def storage(key: str, dtype: str) -> np.ndarray:
        return numbers(members[f"{root}/data/{key}"], dtype)

    class WeightsOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if found := allowed.get(f"{module}.{name}".replace("numpy.core.", "numpy._core.")):
                return found
            raise VectorError(
                f"it holds a {module}.{name}, and only tensors and arrays are loaded. Save a "
                "tensor, or a dictionary of them."
            )

        def persistent_load(self, pid: Any) -> np.ndarray:
            return storage(pid[2], pid[1])  # ("storage", dtype, key, device, length)

    loaded = WeightsOnly(io.BytesIO(description)).load()
    entries = []

    def sizes() -> Iterator[int]:
        for key, parts in _flatten(loaded, ""):
            entries.append((key, parts))
            yield sum(getattr(part, "nbytes", 0) for part in parts)

    check_size(sizes())
    values = {k: parts[0] if len(parts) == 1 else np.stack(parts) for k, parts in entries if parts}
    if len(values) < sum(bool(parts) for _, parts in entries):
        raise VectorError('two of its keys read the same, as 3 and "3" do. Keep just one.')
    return Contents(values)


def _check_pickle(data: bytes) -> None:
    """The unpickler allocates whatever a length or a memo index asks for, before reading on."""
    for n, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if n > _MAX_OPCODES or (opcode.name.endswith("PUT") and int(argument or 0) > n):
            raise ValueError("its pickle is malformed or too long")


def _flatten(value: Any, key: str) -> Iterator[tuple[str, list[Any]]]:
    """Each key with its value, or with the rows to stack. A container has none, but is counted."""
    if isinstance(value, dict):
        children = value.items()
    elif not isinstance(value, list | tuple):
        yield key, [_unwrapped(value)]
        return
    elif all(isinstance(item, np.ndarray | _Array) for item in value):
        yield key, list(map(_unwrapped, value))
        return
    elif all(isinstance(item, int | float | np.number) for item in value):
        yield key, [np.array(value)]
        return
    else:
        children = {f"#{n}": item for n, item in enumerate(value)}.items()
    yield key, []
    for name, child in children:
        yield from _flatten(child, f"{key}/{name!s:.200}".removeprefix("/"))


def _unwrapped(value: Any) -> Any:
    return value.array if isinstance(value, _Array) else value


def to_bytes(vector: Vector) -> bytes:
    """`{layer: tensor}`. The pickle is spelled out, since pickling torch's names needs torch."""

    def number(value: int) -> bytes:
        return pickle.BININT + struct.pack("<i", value)

    width, output, items = number(vector.width), io.BytesIO(), b""
    with zipfile.ZipFile(output, "w") as archive:
        for layer, row in vector.layers.items():
            archive.writestr(f"vector/data/{layer}", row.tobytes())
            key = pickle.BINUNICODE + struct.pack("<I", len(str(layer))) + str(layer).encode()
            items += number(layer) + b"ctorch._utils\n_rebuild_tensor_v2\n("
            items += b"(X\x07\0\0\0storagectorch\nFloatStorage\n%bX\x03\0\0\0cpu%btQ" % (key, width)
            items += number(0) + width + pickle.TUPLE1 + number(1) + pickle.TUPLE1  # offset, shape
            items += pickle.NEWFALSE + b"ccollections\nOrderedDict\n)RtR"  # no gradient, no hooks
        archive.writestr("vector/data.pkl", b"\x80\x02}(" + items + b"u.")
        archive.writestr("vector/byteorder", "little")
        archive.writestr("vector/version", "3\n")
    return output.getvalue()
