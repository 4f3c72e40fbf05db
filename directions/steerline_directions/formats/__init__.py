"""Other tools' vector files: GGUF control vectors, .npy, .npz, .pt and safetensors."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from steerline.wire import ModelInfo
from steerline_directions.config import slug
from steerline_directions.formats import arrays, control_vector, pytorch
from steerline_directions.formats.arrays import MAX_BYTES, Contents
from steerline_directions.vector import Vector, VectorError

_READERS = {
    ".gguf": control_vector.read,
    ".npy": arrays.read_numpy,
    ".npz": arrays.read_numpy,
    ".pt": pytorch.read,
    ".pth": pytorch.read,
    ".safetensors": arrays.read_safetensors,
}
_WRITERS = {
    ".gguf": control_vector.to_bytes,
    ".npy": arrays.to_npy,
    ".npz": arrays.to_npz,
    ".pt": pytorch.to_bytes,
    ".safetensors": Vector.to_bytes,
}
# direction.18, layer_18__happy, model.layers.18.resid, happy_L18, or a dictionary's key 18
_LAYER = re.compile(
    r"(?:(?<![a-z])(?:direction\.|(?:layers?|blocks?|l)[-._ ]?)|(?<![^/])(?=-?\d+(?:/|$)))(-?\d+)",
    re.IGNORECASE,
)


def import_vectors(
    path: Path,
    layers: Sequence[int] = (),
    *,
    key: str | None = None,
    shift: int = 0,
    model: str | None = None,
) -> dict[str, Vector]:
    """The file's vectors by name, at their own length. A lone one, or `key`'s, is named "".

    `layers` says where rows without a layer belong, or else picks the default layers. `shift` is
    added to the file's own layer numbers.
    """
    if not (read := _READERS.get(path.suffix.lower())):
        raise VectorError(f"Cannot import {path}. The formats are {', '.join(_READERS)}.")
    if path.stat().st_size > MAX_BYTES:
        raise VectorError(f"{path} is over {MAX_BYTES >> 20} MB, too large for steering vectors.")
    try:
        contents = read(path)
    except Exception as error:  # the parsers raise many kinds for a damaged file
        raise VectorError(f"Cannot read {path}: {error!s:.300}") from None
    if model:
        contents.model = (contents.model or ModelInfo()).model_copy(update={"name": model})
    defaults = tuple(layers or [layer + shift for layer in contents.default_layers])
    provenance = contents.provenance or {"method": "import", "source": path.name}
    try:
        named = _rows_by_name(contents, layers, shift)
        if key and slug(key) not in named:
            raise VectorError(f"there is no vector {key!r}. It has {list(named)}.")
        names = [slug(key)] if key else list(named)
        return {
            name if len(names) > 1 else "": Vector(
                named[name], defaults, contents.model, provenance
            )
            for name in names
        }
    except VectorError as error:
        raise VectorError(f"{path}: {error}") from None


def export_vector(vector: Vector, suffix: str, layers: Sequence[int] = ()) -> bytes:
    """Other tools apply every layer of a file, so theirs get the default layers unless told."""
    if not (write := _WRITERS.get(suffix.lower())):
        raise VectorError(f"Cannot export to {suffix!r}. The formats are {', '.join(_WRITERS)}.")
    chosen = set(layers or (vector.layers if write is Vector.to_bytes else vector.default_layers))
    if missing := chosen - vector.layers.keys():
        raise VectorError(f"The vector has no layer {min(missing)}; it has {list(vector.layers)}.")
    rows = {layer: vector.layers[layer] for layer in chosen}
    return write(replace(vector, layers=rows, default_layers=(*chosen & {*vector.default_layers},)))


def _rows_by_name(
    contents: Contents, layers: Sequence[int], shift: int
) -> dict[str, dict[int, np.ndarray]]:
    named: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for key, array in contents.arrays.items():
        if array.dtype.kind != "f" or array.size < 2:  # labels, counts and the like
            continue
        rows = np.atleast_2d(array.squeeze())
        found = _LAYER.search(key)
        if rows.ndim > 2 or (found and len(rows) > 1):
            raise VectorError(f"{key!r:.80} has shape {array.shape}. Save one row for each layer.")
        numbers = [int(found[1]) + shift] if found else layers or contents.layers
        if not numbers:
            hint = f"0-{len(rows) - 1} if its rows are the layers" if len(rows) > 1 else "N"
            raise VectorError(f"the file does not say which layer it is for. Pass --layer {hint}.")
        if min(numbers) < 0:
            raise VectorError(f"{key!r:.80} is layer {min(numbers)}. Correct it with --shift.")
        if len(rows) not in (1, len(numbers)):
            raise VectorError(f"{key!r:.80} has {len(rows)} rows. Give --layer one layer for each.")
        name = slug(_LAYER.sub("", key, count=1))
        if named[name].keys() & numbers:
            raise VectorError(f"{key!r:.80} is a second array for the same layer. Keep just one.")
        named[name].update(
            zip(numbers, np.resize(rows, (len(numbers), rows.shape[1])), strict=True)
        )
    if not named:
        raise VectorError("the file has no array of floating-point numbers.")
    return named
