"""The model that a control vector's hint stands for.

The hint is free text. repeng writes Transformers' model type, and llama.cpp its own name for the
architecture, which is spelled differently and may cover several types. People write a release
("qwen2.5") or a family ("qwen").
"""

import re
from dataclasses import replace

from steerline.wire import ModelInfo
from steerline_directions.models import family
from steerline_directions.vector import Vector


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", family(name))


_RESPELLED = """ernie4_5 ernie4_5_moe exaone_moe falcon_h1 glm4_moe gpt_neox gpt_oss kimi_linear
lfm2_moe llama4 minimax_m2 nemotron_h qwen2_5_vl qwen2_moe qwen3_5 qwen3_5_moe qwen3_moe qwen3_next
qwen3_vl qwen3_vl_moe seed_oss"""
_TYPES = {_letters(name): [name] for name in _RESPELLED.split()} | {
    "commandr": ["cohere"],
    "deepseek2": ["deepseek_v2", "deepseek_v3"],
    "glmdsa": ["glm_moe_dsa"],
    "granitehybrid": ["granitemoehybrid"],
    "hunyuandense": ["hunyuan_v1_dense"],
    "hunyuanmoe": ["hunyuan_v1_moe"],
    "llama": ["llama", "mistral", "mixtral"],
    "nemotronhmoe": ["nemotron_h"],
    "olmo2": ["olmo2", "olmo3"],
    "phi2": ["phi"],
    "qwen": ["qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"],
    "qwen15": ["qwen2"],
    "qwen2vl": ["qwen2_vl", "qwen2_5_vl"],
}


def _types(hint: str) -> list[str]:
    release = re.sub(r"(?<=llama)[-\d.]+$|\.\d+$|-", "", hint.lower())
    return _TYPES.get(_letters(hint), [release])


def hinted_model(hint: str) -> ModelInfo | None:
    first, *others = _types(hint)
    names_one = not others or _letters(first) == _letters(hint)
    return ModelInfo(architecture=first) if names_one else None


def settle_hint(vector: Vector, served: ModelInfo) -> Vector:
    """With the served architecture if its hint covers that, or else with the hint's own."""
    hint, model = vector.provenance.get("model_hint"), vector.model or ModelInfo()
    if not isinstance(hint, str) or not served.architecture:
        return vector
    covered = _letters(served.architecture) in map(_letters, [hint, *_types(hint)])
    architecture = served.architecture if covered else model.architecture or hint[:128]
    return replace(vector, model=model.model_copy(update={"architecture": architecture}))
