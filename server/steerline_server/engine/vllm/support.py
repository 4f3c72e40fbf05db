"""Which of vLLM's configurations can be steered, and which can share a trunk."""

from operator import attrgetter
from typing import Any

# Each moves token rows where the hook cannot follow, or finds KV without our cache keys.
_REFUSED = {
    "speculative_config.enable_adaptive_verification": "adaptive verification",
    "parallel_config.use_ubatching": "microbatching (--enable-dbo, --ubatch-size)",
    "parallel_config.use_sequence_parallel_moe": "sequence parallelism",
    "parallel_config.enable_hc_sp": "sequence parallelism",
    "compilation_config.pass_config.enable_sp": "sequence parallelism",
    "cache_config.kv_sharing_fast_prefill": "--kv-sharing-fast-prefill",
    "cache_config.kv_offloading_size": "KV offloading",
    "kv_transfer_config.kv_connector": "a KV connector",
    "model_config.is_encoder_decoder": "an encoder-decoder model",
    "model_config.is_diffusion": "a diffusion model",
}

# Architectures whose blocks are tested on a subset of a step's rows.
SHARING_ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3", "gemma3_text"}


def refusals(config: Any) -> list[str]:
    """The features in use under which steering could be silently wrong."""
    found = [feature for path, feature in _REFUSED.items() if _setting(config, path)]
    if config.parallel_config.prefill_context_parallel_size > 1:
        found.append("prefill context parallelism")
    if config.scheduler_config.policy != "fcfs":  # it preempts requests that it has just scheduled
        found.append("--scheduling-policy priority")
    if config.model_config.runner_type != "generate":
        found.append("a model that does not generate")
    if not _drafts_without_a_model(config):
        found.append(f"speculative decoding by {config.speculative_config.method} (ngram works)")
    return found


def can_share(config: Any) -> bool:
    """LoRA picks each row's adapter by its index in the step, which sharing changes."""
    architecture = config.model_config.hf_text_config.model_type
    return architecture in SHARING_ARCHITECTURES and config.lora_config is None


def _drafts_without_a_model(config: Any) -> bool:
    return _setting(config, "speculative_config.method") in (None, "ngram", "ngram_gpu")


def _setting(config: Any, path: str) -> Any:
    """None where a section is off, or this version of vLLM lacks the feature."""
    try:
        return attrgetter(path)(config)
    except AttributeError:
        return None
