"""A vector, its content hash and its file. The format is described in docs/api.md."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Json, ValidationError

from steerline.errors import SteerlineError, explain
from steerline.wire import ModelInfo
from steerline_directions.files import write_atomically

FORMAT_VERSION = 1


class VectorError(SteerlineError):
    """A vector, or its file, cannot be used."""


@dataclass(frozen=True, eq=False)
class Vector:
    """One scaled direction per layer. Without `default_layers`, all of them are the default."""

    layers: Mapping[int, NDArray[np.float32]]
    default_layers: tuple[int, ...] = ()
    model: ModelInfo | None = None
    provenance: Mapping[str, Any] = field(default_factory=dict)  # how it was made; JSON

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            layers = {int(n): np.array(self.layers[n], "<f4") for n in sorted(self.layers)}
        if not layers or min(layers) < 0:
            raise VectorError("A vector needs at least one layer, numbered from 0.")
        shapes = sorted({row.shape for row in layers.values()})
        if len(shapes) > 1 or len(shapes[0]) != 1 or not shapes[0][0]:
            raise VectorError(f"Each layer must be one row of the same width; found {shapes[:4]}.")
        for layer, row in layers.items():
            row.flags.writeable = False  # the hash is cached
            if not np.isfinite(row).all():
                raise VectorError(f"Layer {layer} holds NaN, infinity or a number beyond float32.")
        defaults = tuple(sorted(set(map(int, self.default_layers or layers))))
        if missing := set(defaults) - set(layers):
            raise VectorError(f"Default layer {min(missing)} is not one of the vector's layers.")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "default_layers", defaults)

    @property
    def width(self) -> int:
        return len(self.layers[self.default_layers[0]])

    @cached_property
    def norms(self) -> dict[int, float]:
        return {n: float(np.linalg.norm(row.astype(np.float64))) for n, row in self.layers.items()}

    @cached_property
    def sha256(self) -> str:
        """Covers what decides a steer: the numbers, their layers and the default layers."""
        digest = hashlib.sha256(json.dumps([list(self.layers), self.default_layers]).encode())
        for row in self.layers.values():
            digest.update(row.tobytes())
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        metadata = {
            "format": "steerline-vector",
            "format_version": str(FORMAT_VERSION),
            "sha256": self.sha256,
            "default_layers": json.dumps(self.default_layers),
            "model": self.model.model_dump_json() if self.model else "null",
            "provenance": json.dumps(dict(self.provenance)),
        }
        tensors = {f"layer.{layer}": row for layer, row in self.layers.items()}
        return safetensors.numpy.save(tensors, metadata)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            tensors = safetensors.deserialize(data)
        except safetensors.SafetensorError as error:
            raise VectorError(f"The file is truncated or is not safetensors ({error}).") from None
        metadata = _read_metadata(data)
        layers = {}
        for name, tensor in tensors:
            layer = re.fullmatch(r"layer\.(0|[1-9][0-9]{0,5})", name)
            if not layer or tensor["dtype"] != "F32" or len(tensor["shape"]) != 1:
                raise VectorError(f"Tensor {name[:80]!r} is not a float32 row named layer.<N>.")
            layers[int(layer[1])] = np.frombuffer(tensor["data"], "<f4")
        vector = cls(layers, tuple(metadata.default_layers), metadata.model, metadata.provenance)
        if metadata.sha256 not in (None, vector.sha256):
            raise VectorError("The file is damaged: its contents do not match its sha256.")
        return vector

    def save(self, path: Path | str) -> None:
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except VectorError as error:
            raise VectorError(f"{path}: {error}") from None


class _Metadata(BaseModel):
    sha256: str | None = None
    default_layers: Json[list[int]] = []
    model: Json[ModelInfo | None] = None
    provenance: Json[dict[str, Any]] = {}


def _read_metadata(data: bytes) -> _Metadata:
    """safetensors reads metadata only from a path. The header is JSON after its 8-byte length."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    version = metadata.get("format_version")
    if version is None:
        raise VectorError("Not a Steerline vector. Convert it with `steerline vectors import`.")
    if version != str(FORMAT_VERSION):
        raise VectorError(f"The file has format version {version[:20]}. Upgrade Steerline.")
    try:
        return _Metadata.model_validate(metadata)
    except ValidationError as error:
        raise VectorError(f"The file's metadata is damaged: {explain(error)}.") from None
