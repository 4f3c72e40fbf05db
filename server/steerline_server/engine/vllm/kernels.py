"""vLLM's hand-written norm and rotary kernels, for our uncompiled steps.

A compiled engine leaves these to Inductor, so without it each runs as a dozen separate passes
over the stream: a sixth of a prefill on a CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm import ir
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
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


def rotary_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) is RotaryEmbedding]


@contextmanager
def fused(rotaries: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name in ("rms_norm", "fused_add_rms_norm", "rotary_embedding"):
            if (op := getattr(ir.ops, name, None)) and _PROVIDER in op.impls:
                stack.enter_context(op.set_priority([_PROVIDER, "native"]))
        for rotary in rotaries:
            kernel = rotary.forward_cpu if current_platform.is_cpu() else rotary.forward_cuda
            stack.enter_context(swapped(rotary, "_forward_method", kernel))
        yield
