"""Whether a vector belongs to a model, and where a model is steered by default."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from steerline.wire import ModelInfo
from steerline_directions.hints import covers, family

_STUDY_LAYERS = {("qwen2", 64): 40, ("gemma3", 62): 40}
_QUANTISATION = re.compile(
    r"([-_.](awq|gptq|gguf|bnb|unsloth|quantized|qat|dynamic|marlin|int[48]|[48]bit|w\d+a\d+"
    r"|(nv|mx)?fp(4|8|16)|bf16|g\d{2,3}|q\d(_[0-9a-z]{1,2})*))+$"
)


class Shaped(Protocol):
    """As much of a `Vector` as decides which models it fits."""

    @property
    def model(self) -> ModelInfo | None: ...
    @property
    def width(self) -> int: ...
    @property
    def layers(self) -> Collection[int]: ...
    @property
    def provenance(self) -> Mapping[str, Any]: ...


def short_name(name: str) -> str:
    """A model's name without organisation, folder, letter case or quantisation suffix."""
    name = re.sub(r"/snapshots/[0-9a-f]+$", "", name.rstrip("/"))  # a path into the hub's cache
    last = re.sub(r"^models--.+?--", "", name.rpartition("/")[2])
    return _QUANTISATION.sub("", last.lower())


def default_layer(architecture: str, depth: int) -> int:
    return _STUDY_LAYERS.get((family(architecture), depth), round(0.64 * depth) - 1)


def made_for(vector: Shaped, beside: ModelInfo) -> ModelInfo:
    """The vector's model. A hint that covers several architectures stands for that of `beside`."""
    hint, model = vector.provenance.get("model_hint"), vector.model or ModelInfo()
    if not isinstance(hint, str) or not beside.architecture:
        return model
    covered = covers(hint, beside.architecture)
    architecture = beside.architecture if covered else model.architecture or hint[:128]
    return model.model_copy(update={"architecture": architecture})


def mismatch(vector: Shaped, model: ModelInfo, *, any_model: bool = False) -> str | None:
    """Why `vector` cannot steer `model`, to follow "Vector 'x' ...", or None if it can."""
    own = made_for(vector, model)
    origin = f"was made for {describe(own)} and " if vector.model else ""
    here, again = describe(model), "Extract it again for this model."
    if model.width and vector.width != model.width:
        return f"{origin}has width {vector.width}, but {here} has {model.width}. {again}"
    if model.depth and own.depth not in (None, model.depth):
        return f"{origin}its {own.depth} layers, but {here} has {model.depth}. {again}"
    if model.depth and max(vector.layers) >= model.depth:
        last = model.depth - 1
        return f"{origin}has layer {max(vector.layers)}, but {here} has layers 0 to {last}."
    pairs = (
        (family, own.architecture, model.architecture),
        (short_name, own.name, model.name),
    )
    if not any_model and any(a and b and plain(a) != plain(b) for plain, a, b in pairs):
        return (
            f"was made for {describe(own)}, but this is {here}. Extract it again, or "
            "push it with --any-model (?any_model=true) to use it anyway."
        )
    return None


def describe(model: ModelInfo) -> str:
    if model.name and model.architecture:
        return f"{model.name} ({model.architecture})"
    return model.name or f"a {model.architecture or 'different'} model"
