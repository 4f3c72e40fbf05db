"""The model that a control vector's hint stands for.

The hint is free text. repeng writes Transformers' model type, and llama.cpp its own name for the
architecture, which is spelled differently and may cover several types. People write a release
("qwen2.5") or a family ("qwen").
"""

import re

from steerline.wire import ModelInfo


def family(architecture: str) -> str:
    """Gemma 3's text model and its multimodal wrapper have the same blocks."""
    return architecture.lower().removesuffix("_text")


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


def covers(hint: str, architecture: str) -> bool:
    return _letters(architecture) in map(_letters, [hint, *_types(hint)])
