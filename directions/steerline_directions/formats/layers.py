"""Which layer each row of a file belongs to. Layer N is the output of block N."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from steerline.kit.text import slug
from steerline_directions.vector import VectorError

Choice = Sequence[int] | Literal["all"]

_MAX_LAYERS = 1024
_EMBEDDINGS = -1  # the input of block 0
# direction.18, layer_18__happy, model.layers.18.resid, happy_L18, or a dictionary's key 18
_LAYER = re.compile(
    r"(?:(?<![a-z])(?:direction\.|h\.|(?:layers?|blocks?|l)[-._ ]?)|(?<![^/])(?=-?\d+(?:/|$)))"
    r"(-?\d{1,9})",
    re.IGNORECASE,
)
# Sites as TransformerLens, Transformers and nnsight name them.
_BEFORE_BLOCK = re.compile(r"(?i)resid(ual)?[-_. ]?pre|pre[-_]resid|\d\.(hook_in|inputs?)\b")
_INSIDE_BLOCK = re.compile(
    r"(?i)resid(ual)?[-_. ]?mid|(?<![a-z])(mlp|attn|ffn|(layer|rms)_?norm|ln_?\d|ln_final)(?![a-z])"
    r"|hook_(?!resid|in\b|out\b)|\d\.(self_)?attention\b|^attention(_out(put)?)?$|_proj\b"
)
_FIELDS = {
    "layer": r"((target|hook|hook_point)_)?layers?(_?(idx|idxs|index|indices|ids?))?",
    "site": r"site|hook(_?(name|point))?|component|layer_type",
    "model": r"model(_name|_id)?",
}


class Fields:
    """The entries that describe arrays, as in {"vector": ..., "layer": 18, "model": "..."}."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.entries = dict(entries)  # fields become text
        self.used: set[str] = set()
        self._keys: dict[tuple[str, str], list[str]] = defaultdict(list)
        for key, value in entries.items():
            scope, _, name = key.lower().rpartition("/")
            scope = re.sub(r"(^|/)(meta|metadata|config|cfg)$", "", scope)
            for kind, names in _FIELDS.items():
                if re.fullmatch(names, name) and (plain := _as_text(value)):
                    self._keys[kind, scope].append(key)
                    self.entries[key] = plain

    def find(self, kind: str, array: str = "") -> list[str]:
        """The keys of such fields beside `array`, or else nearest above it."""
        scope = array.lower()
        while True:
            scope = scope.rpartition("/")[0]
            if (keys := self._keys.get((kind, scope), [])) or not scope:
                return keys

    def take(self, kind: str, array: str = "") -> list[str]:
        self.used.update(keys := self.find(kind, array))
        return [self.entries[key] for key in keys]


def _as_text(value: Any) -> str:
    """Text or whole numbers, however they are stored. Empty for anything else."""
    if np.size(value) > _MAX_LAYERS:
        return ""
    items = np.ravel(value).tolist()
    if all(isinstance(item, str) for item in items):
        return " ".join(items)[:10_000]
    whole = all(
        isinstance(item, int | float) and item % 1 == 0 and abs(item) < 1e9 for item in items
    )
    return " ".join(str(int(item)) for item in items) if whole else ""


def keys_by_vector(fields: Fields) -> dict[str, list[str]]:
    """The keys of each vector's arrays. Labels, counts and the like are not floats."""
    named = defaultdict(list)
    for key, value in fields.entries.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 1:
            named[slug(re.sub(r"#\d+", "", _LAYER.sub("", key, count=1)))].append(key)
    if not named:
        raise VectorError("the file has no array of floating-point numbers.")
    return named


@dataclass(frozen=True)
class Numbering:
    """The user's word on the layers: `--layer` and `--shift`."""

    choice: Choice
    shift: int | None
    model_layers: Callable[[], Sequence[int]]
    note: Callable[[str], None]

    def place(self, keys: Sequence[str], fields: Fields) -> tuple[dict[int, np.ndarray], list[int]]:
        """One vector's rows by layer, and the layers that the user picked from those."""
        placed: dict[int, np.ndarray] = {}
        picked = [] if self.choice == "all" else list(self.choice)
        for key in keys:
            rows, label = _rows(key, fields), f"{key!r:.80}" if key else "the array"
            offset = _site_offset(key, fields) + (self.shift or 0)
            if not (numbers := _stated(key, len(rows), fields)):
                numbers = self._given(label, len(rows))
                if self.choice == "all" and len(rows) == 1:
                    offset = 0  # the model's own numbers
                elif numbers == picked:
                    picked = []  # they named the rows, so they pick none
                else:
                    moved = f" {'-+'[offset > 0]} {abs(offset)}" if offset else ""
                    self.note(f"Row N of {label} is layer N{moved}.")
            for n, number in enumerate(numbers):
                layer = number + offset
                if layer == _EMBEDDINGS and number >= 0:
                    self.note("The row for the embeddings is left out: no layer comes before 0.")
                elif not 0 <= layer < _MAX_LAYERS:
                    raise VectorError(f"{label} has layer {layer}. Correct it with --shift.")
                elif layer in placed:
                    raise VectorError(f"{label} has a second row for layer {layer}. Keep just one.")
                else:
                    placed[layer] = rows[n % len(rows)]
        if not placed:
            raise VectorError("it is for the embeddings, and only a block's output can be steered.")
        if missing := set(picked) - placed.keys():
            raise VectorError(f"there is no layer {min(missing)}. It has {spans(list(placed))}.")
        return placed, picked

    def _given(self, label: str, count: int) -> list[int]:
        """The numbers of rows for which the file states none."""
        if self.choice == "all":
            return list(self.model_layers() if count == 1 else range(count))
        if self.choice and count in (1, len(self.choice)):
            return list(self.choice)
        if count == 1:
            raise VectorError("the file does not say which layer it is for. Pass --layer N.")
        if self.shift is None:
            raise VectorError(
                f"{label} has {count} rows, and the file does not say their layers. Pass --shift 0 "
                "if the first is layer 0, or --shift -1 if it is the embeddings; --layer then "
                "picks among them. Or give --layer one layer for each row."
            )
        return list(range(count))


def _rows(key: str, fields: Fields) -> np.ndarray:
    array = fields.entries[key]
    rows = np.atleast_2d(array.squeeze())
    if rows.ndim > 2 or len(rows) > (1 if _LAYER.search(key) else _MAX_LAYERS):
        raise VectorError(f"{key!r:.80} has shape {array.shape}. Save one row for each layer.")
    return rows


def _stated(key: str, count: int, fields: Fields) -> list[int]:
    """The file's own numbers for an array of `count` rows: in its key, a field, or a site."""
    if found := _LAYER.search(key):
        return [int(found[1])]
    stated = {}
    for name in fields.find("layer", key) + fields.find("site", key):
        text = fields.entries[name]
        listed = not re.search(r"(?i)[a-z]|\d-", text)
        if (
            len(numbers := re.findall(r"-?\d{1,9}", text) if listed else _LAYER.findall(text))
            == count
        ):
            stated[name] = list(map(int, numbers))
    if len(set(map(tuple, stated.values()))) > 1:
        raise VectorError(f"its entries disagree about the layer: {stated!r:.200}. Keep just one.")
    fields.used.update(stated)
    return next(iter(stated.values()), [])


def _site_offset(key: str, fields: Fields) -> int:
    """The input of block N is the output of block N - 1."""
    sites = [
        key,
        *fields.take("site", key),
        *(fields.entries[k] for k in fields.find("layer", key)),
    ]
    for site in filter(_INSIDE_BLOCK.search, sites):
        raise VectorError(
            f"{site!r:.80} is not the residual stream between two blocks, which is all that "
            "Steerline steers. Use a vector from resid_pre or resid_post; --key picks one."
        )
    return -any(map(_BEFORE_BLOCK.search, sites))


def spans(layers: Sequence[int]) -> str:
    """ "layer 3" or "layers 0-5,9", as --layer takes them."""
    starts = sorted(set(layers) - {layer + 1 for layer in layers})
    ends = sorted(set(layers) - {layer - 1 for layer in layers})
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True)]
    return f"layer{'s' * (len(layers) > 1)} {','.join(runs)}"
