"""Refuse what vLLM would let through to its worker, where any exception ends the engine."""

from typing import Any

import msgspec
from vllm import envs
from vllm.exceptions import VLLMValidationError

from steerline_server import limits

# The sampler holds these in float32, where a smaller or larger one becomes zero or infinity.
_RANGES = {"repetition_penalty": (1e-6, 1e6), "top_p": (1e-12, 1)}
_encoder = msgspec.msgpack.Encoder(enc_hook=repr)


def refuse_long_rules(params: Any) -> None:
    """Before vLLM tokenises or compiles them, which it does on the event loop."""
    for name in ("stop", "bad_words", "structured_outputs"):
        if (rule := getattr(params, name)) and len(_encoded(rule)) > limits.RULE_BYTES:
            raise _refusal(name, f"is over {limits.RULE_BYTES >> 10} KiB")


def admitted(request: Any) -> Any:
    """`request` as it will cross to the engine, with the model's own stop tokens added."""
    params = request.sampling_params
    for name in ("logit_bias", "allowed_token_ids"):
        if (count := len(getattr(params, name) or ())) > limits.LISTED_TOKENS:
            raise _refusal(name, f"has {count} tokens, and the limit is {limits.LISTED_TOKENS}")
    if params.min_tokens and (count := len(params.all_stop_token_ids)) > limits.STOP_TOKENS:
        raise _refusal(
            "stop_token_ids",
            f"and the model's own end tokens make {count}, and with min_tokens the limit is "
            f"{limits.STOP_TOKENS}",
        )
    most = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS  # 0.36 checks this itself
    if (count := sum(map(len, params.bad_words_token_ids or ()))) > most:
        raise _refusal("bad_words", f"take {count} tokens, and the limit is {most}")
    for name, (low, high) in _RANGES.items():
        if not low <= getattr(params, name) <= high:
            raise _refusal(name, f"must be between {low:g} and {high:g}")
    _encoded((params, request.cache_salt, request.priority, request.session_id))
    return request


def _encoded(value: Any) -> bytes:
    """vLLM finds these two out only as it sends the request to the engine, and answers 500."""
    try:
        return _encoder.encode(value)
    except OverflowError:
        raise VLLMValidationError("A whole number in the request is over 64 bits.") from None
    except UnicodeError:
        raise VLLMValidationError("The request holds half of a surrogate pair.") from None


def _refusal(name: str, problem: str) -> Exception:
    return VLLMValidationError(f"`{name}` {problem}.", parameter=name)
