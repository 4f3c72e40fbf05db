"""Fused norms and rotary embeddings, for our uncompiled steps.

A compiled engine leaves these to Inductor, so without it each runs as a dozen separate passes
over the stream: a sixth of a prefill on a CPU. We use vLLM's hand-written kernels where they
fit, and compile the other two cases by themselves.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm import ir
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.rotary_embedding import (
    LinearScalingRotaryEmbedding,
    Llama3RotaryEmbedding,
    RotaryEmbedding,
)
from vllm.platforms import current_platform

from steerline_server.engine.swap import swapped

_PROVIDER = "vllm_c"

if current_platform.is_cpu():  # vLLM builds this kernel for the CPU too, but registers it for GPUs
    _PROVIDER = "steerline"

    def _fits(x, x_residual, weight, epsilon, variance_size=None):  # type: ignore[no-untyped-def]
        alike = weight is not None and x.dtype == x_residual.dtype == weight.dtype
        dense = x.is_contiguous() and x_residual.is_contiguous() and x.shape[-1] % 32 == 0
        return alike and dense and variance_size is None

    @ir.ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=_fits, inplace=True)
    def _add_and_norm(
        x: Tensor,
        x_residual: Tensor,
        weight: Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        ops.fused_add_rms_norm(x, x_residual, weight, epsilon)
        return x, x_residual


_PLAIN_ROTARIES = (RotaryEmbedding, LinearScalingRotaryEmbedding, Llama3RotaryEmbedding)
_compiled = cache(partial(torch.compile, dynamic=True))


def _gemma_norm(weight: Tensor, epsilon: float, x: Tensor, residual: Tensor | None = None) -> Any:
    """Gemma scales by 1 + weight in float32, which vLLM's kernel does not take."""
    scale = weight.float() + 1.0
    if residual is None:
        return ir.ops.rms_norm.impls["native"].impl_fn(x, scale, epsilon)
    return ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, scale, epsilon)


def replacements(model: nn.Module, may_compile: bool) -> list[tuple[Any, str, Any]]:
    """Each is an owner, one of its attributes, and the fused function to put there."""
    found: list[tuple[Any, str, Any]] = []
    sources = set()
    for module in model.modules():
        kind: Any = type(module)
        if kind in _PLAIN_ROTARIES:
            kernel = kind.forward_cpu if current_platform.is_cpu() else kind.forward_cuda
            found.append((module, "_forward_method", partial(kernel, module)))
        elif may_compile and isinstance(module, GemmaRMSNorm):
            norm = partial(_compiled(_gemma_norm), module.weight.data, module.variance_epsilon)
            found.append((module, "_forward_method", norm))
        elif may_compile and kind.__module__.startswith("transformers.models."):
            sources.add(sys.modules[kind.__module__])
    # vLLM 0.36 runs Qwen2 and Llama through Transformers' own code, rotary embedding included.
    for source in sources:
        if rotate := getattr(source, "apply_rotary_pos_emb", None):
            found.append((source, "apply_rotary_pos_emb", _compiled(rotate)))
    return found


@contextmanager
def fused(replacements: list[tuple[Any, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding"):
            if (op := getattr(ir.ops, name, None)) and _PROVIDER in op.impls:
                stack.enter_context(op.set_priority([_PROVIDER, "native"]))
        for replacement in replacements:
            stack.enter_context(swapped(*replacement))
        yield
