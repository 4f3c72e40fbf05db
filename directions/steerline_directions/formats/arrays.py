"""NumPy and safetensors files, and what every reader returns."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from steerline.wire import ModelInfo
from steerline_directions.vector import Vector, VectorError

MAX_BYTES = 256 * 2**20  # a file, unpacked


@dataclass
class Contents:
    arrays: Mapping[str, np.ndarray]  # a key may hold a layer's number and a vector's name
    model: ModelInfo | None = None
    layers: Sequence[int] = ()  # of arrays whose keys give none
    default_layers: Sequence[int] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)


def with_fields(entries: Mapping[str, Any]) -> Contents:
    """Arrays among other things, as in {"vector": ..., "layer": 18, "model": "..."}."""
    fields = {k.lower(): np.asarray(v).item() for k, v in entries.items() if np.size(v) == 1}
    layer = next((fields[k] for k in ("layer", "layer_idx", "layer_index") if k in fields), None)
    name = next((fields[k] for k in ("model", "model_name", "model_id") if k in fields), None)
    return Contents(
        {key: value for key, value in entries.items() if isinstance(value, np.ndarray)},
        ModelInfo(name=name) if isinstance(name, str) else None,
        () if layer is None else [int(layer)],
    )


def floats(data: bytes, dtype: str) -> np.ndarray:
    """`dtype` as safetensors spells it. NumPy has no bfloat16, which is float32's upper half."""
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    return np.frombuffer(data, {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I64": "<i8"}[dtype])


def open_zip(path: Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise VectorError(f"it unpacks to over {MAX_BYTES >> 20} MB.")
    return archive


def read_numpy(path: Path) -> Contents:
    if zipfile.is_zipfile(path):
        open_zip(path)
    try:
        loaded = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        return with_fields({"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded))
    except ValueError as error:
        if "pickle" in str(error):  # NumPy would advise turning the protection off
            raise VectorError("it is not plain arrays. Save it with np.save or np.savez.") from None
        raise


def read_safetensors(path: Path) -> Contents:
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
    if metadata.get("format") == "steerline-vector":
        ours = Vector.from_bytes(path.read_bytes())
        return Contents(by_layer(ours), ours.model, (), ours.default_layers, ours.provenance)
    tensors = {
        name: floats(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(path.read_bytes())
        if tensor["dtype"] in {"BF16", "F16", "F32", "F64", "I64"}
    }
    return with_fields(metadata | tensors)


def by_layer(vector: Vector) -> dict[str, Any]:
    return {f"layer.{layer}": row for layer, row in vector.layers.items()}


def to_npy(vector: Vector) -> bytes:
    """[d], or [layers, d] from the lowest layer up."""
    output, rows = io.BytesIO(), np.array(list(vector.layers.values()))
    np.save(output, rows[0] if len(rows) == 1 else rows)
    return output.getvalue()


def to_npz(vector: Vector) -> bytes:
    output = io.BytesIO()
    np.savez(output, **by_layer(vector))
    return output.getvalue()
