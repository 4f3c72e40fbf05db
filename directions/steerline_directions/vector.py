"""A vector, its arithmetic, its hash and its file. The format is described in docs/api.md."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, Json, ValidationError

from steerline.errors import SteerlineError, explain
from steerline.kit.files import write_atomically
from steerline.wire import ModelInfo
from steerline_directions.models import describe, made_for, mismatch

FORMAT_VERSION = 1
NEGLIGIBLE = 1e-5  # a remainder this small a part of a float32 row is rounding, not a direction
ALIKE = 0.05  # rows this close share a calibration, whose ends are known only to within a third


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
        measured = self.provenance.get("calibration")
        if isinstance(measured, dict) and measured.get("sha256") not in (None, self.sha256):
            kept = {key: value for key, value in self.provenance.items() if key != "calibration"}
            object.__setattr__(self, "provenance", kept)  # it was rescaled, or its layers changed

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

    def __add__(self, other: "Vector") -> "Vector":
        """Steering with `a + b` is steering with both."""
        return Vector.sum([self, other])

    def __sub__(self, other: "Vector") -> "Vector":
        return self + -other

    def __mul__(self, factor: float) -> "Vector":
        layers = {n: row.astype(np.float64) * float(factor) for n, row in self.layers.items()}
        return _derived(layers, self.default_layers, [self], "scale", factor=float(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Vector":
        return self * (1 / divisor)

    def __neg__(self) -> "Vector":
        return self * -1

    @staticmethod
    def sum(vectors: Sequence["Vector"]) -> "Vector":
        _check_same_model(vectors)
        defaults = {n for vector in vectors for n in vector.default_layers}
        if all(len(vector.default_layers) == len(defaults) for vector in vectors):
            layers = {n: [v.layers[n] for v in vectors] for n in _shared_layers(vectors)}
        else:  # each acts only where it would have acted alone
            layers = {n: [v.layers[n] for v in vectors if n in v.default_layers] for n in defaults}
        sums = {n: np.array(rows, np.float64).sum(axis=0) for n, rows in layers.items()}
        return _derived(sums, tuple(defaults), vectors, "sum")

    @staticmethod
    def mean(vectors: Sequence["Vector"]) -> "Vector":
        mean = Vector.sum(vectors) / len(vectors)
        return _derived(mean.layers, mean.default_layers, vectors, "mean")

    def project_out(self, *others: "Vector") -> "Vector":
        """What is left at right angles to all of `others`, in the layers that they all have."""
        _check_same_model([self, *others])
        shared = _shared_layers([self, *others])
        if missing := set(self.default_layers) - shared:
            raise VectorError(f"Every vector to project out needs layer {min(missing)}.")
        layers = {n: project_out(self.layers[n], [v.layers[n] for v in others]) for n in shared}
        for n in self.default_layers:
            if np.linalg.norm(layers[n]) < NEGLIGIBLE * self.norms[n]:
                raise VectorError(f"Nothing is left of layer {n}: it lies along the other vectors.")
        return _derived(layers, self.default_layers, [self, *others], "project-out")

    def with_norms_of(self, other: "Vector") -> "Vector":
        """The same directions at `other`'s length, so that an alpha means the same for both."""
        layers = {}
        for n, row in self.layers.items():
            if n not in other.norms or self.norms[n] < NEGLIGIBLE * other.norms[n]:
                raise VectorError(f"Layer {n} cannot be rescaled: it is zero, or only one has it.")
            layers[n] = row * (other.norms[n] / (self.norms[n] or 1))
        return replace(self, layers=layers, provenance={**self.provenance, "norms": other.sha256})

    def with_calibration_of(self, earlier: "Vector") -> "Vector":
        """If it has none, and steers as `earlier` does. Two extractions differ by rounding."""
        measured = earlier.provenance.get("calibration")
        if (
            "calibration" in self.provenance
            or not isinstance(measured, dict)
            or (self.default_layers, self.width) != (earlier.default_layers, earlier.width)
            or any(
                np.linalg.norm(self.layers[n] - earlier.layers[n]) > ALIKE * earlier.norms[n]
                for n in self.default_layers
            )
        ):
            return self
        kept = measured | {"sha256": self.sha256}
        return replace(self, provenance={**self.provenance, "calibration": kept})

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


def project_out(rows: NDArray, directions: Sequence[NDArray] | NDArray) -> NDArray[np.float64]:
    """`rows` ([d] or [n, d]) without their part in the span of `directions` ([k, d])."""
    span = np.asarray(directions, np.float64)
    span = span / np.maximum(np.linalg.norm(span, axis=1, keepdims=True), 1e-300)
    return rows - (rows @ np.linalg.pinv(span, rtol=NEGLIGIBLE)) @ span


def _check_same_model(vectors: Sequence[Vector]) -> None:
    for vector, other in permutations(vectors, 2):
        if vector.width != other.width:
            raise VectorError(f"Cannot combine widths {vector.width} and {other.width}.")
        if other.model and mismatch(vector, made_for(other, vector.model or ModelInfo())):
            models = " and ".join(describe(v.model or ModelInfo()) for v in (vector, other))
            raise VectorError(f"Cannot combine vectors made for different models: {models}.")


def _shared_layers(vectors: Sequence[Vector]) -> set[int]:
    return set.intersection(*(set(vector.layers) for vector in vectors))


def _derived(
    layers: Mapping[int, NDArray],
    defaults: tuple[int, ...],
    sources: Sequence[Vector],
    method: str,
    **details: float,
) -> Vector:
    surest = max(sources, key=_how_well_known)
    provenance = {"method": method, "of": [vector.sha256 for vector in sources], **details}
    if hint := surest.provenance.get("model_hint"):
        provenance["model_hint"] = hint
    return Vector(layers, defaults, surest.model, provenance)


def _how_well_known(vector: Vector) -> tuple[bool, bool, bool]:
    """Its model: a name is surer than an architecture, and that than a hint."""
    model, hinted = vector.model or ModelInfo(), "model_hint" in vector.provenance
    return bool(model.name), bool(vector.model) and not hinted, hinted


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
