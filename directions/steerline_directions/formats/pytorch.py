"""`torch.save` files, without torch: a zip of raw storages and a pickle that describes them.

Loading resolves only the few names below, so a file cannot run code.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from steerline_directions.formats.arrays import Contents, floats, open_zip, with_fields
from steerline_directions.vector import Vector, VectorError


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
}


def read(path: Path) -> Contents:
    if not zipfile.is_zipfile(path):
        raise VectorError("it is damaged, or not from torch.save in PyTorch 1.6 or later.")
    archive = open_zip(path)
    root = archive.namelist()[0].partition("/")[0]

    @cache
    def storage(key: str, dtype: str) -> np.ndarray:
        return floats(archive.read(f"{root}/data/{key}"), dtype)

    class WeightsOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allowed := _ALLOWED.get(f"{module}.{name}"):
                return allowed
            raise VectorError(
                f"it holds a {module}.{name}, and only tensors are loaded. Save a tensor, or a "
                "dictionary of them."
            )

        def persistent_load(self, pid: Any) -> np.ndarray:
            return storage(pid[2], pid[1])  # ("storage", dtype, key, device, length)

    return with_fields(dict(_flatten(WeightsOnly(archive.open(f"{root}/data.pkl")).load(), "")))


def _flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flatten(inner, f"{key}/{name}".removeprefix("/"))
    elif not isinstance(value, list | tuple):
        yield key, value
    elif value and all(isinstance(item, np.ndarray) for item in value):
        yield key, np.stack(value)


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
