"""Defaults that suit the machine: its CPU, its memory and its network interfaces."""

import os
from argparse import Namespace
from typing import Any

import psutil
import torch
from vllm.platforms import current_platform

CPU_MEMORY = {
    # glibc would hand each large tensor back to the kernel, and spend a fifth of a step on faults.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    # oneDNN compiles a kernel for each number of tokens, and by default keeps 400 MiB of them.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
}
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_INSTRUCTIONS = {  # x86's, then Arm's
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def keep_sockets_local(args: Namespace) -> None:
    """The engine's own sockets have no key, so only an engine on several machines opens them."""
    several_machines = (
        args.nnodes > 1
        or args.headless
        or "ray" in (args.distributed_executor_backend, args.data_parallel_backend)
        or args.data_parallel_address not in (None, "127.0.0.1", "localhost")
    )
    if not several_machines:
        _set_defaults(LOOPBACK)


def fit_a_cpu(args: Namespace) -> None:
    """vLLM would take nearly all the memory, and leave a core idle however few there are."""
    if args.kv_cache_memory_bytes is None:
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "4")
    _set_defaults(CPU_MEMORY)
    if (os.cpu_count() or 1) <= 4:
        os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
        # A separate worker exists to pin its threads, and imports vLLM again to do so.
        ranks = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
        if ranks == 1 and "VLLM_CPU_OMP_THREADS_BIND" not in os.environ:
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def cpu_dtype(config: Any) -> str:
    """float32 where the CPU would emulate the checkpoint's 16 bits, several times slower."""
    model = config.model_config
    if model.quantization or is_native(model.dtype):
        return "auto"
    needed = 4 * _parameters(model) + (config.cache_config.kv_cache_memory_bytes or 0)
    copies = config.parallel_config.data_parallel_size
    return "float32" if copies * needed < 0.8 * psutil.virtual_memory().total else "auto"


def cache_is_cramped(config: Any) -> bool:
    """Whether the KV cache, and not the number of seats, is what will limit a sweep.

    A CPU's step takes longer for each request in it, so there fewer steps gain much less.
    """
    model, cache = config.model_config, config.cache_config
    heads, size = model.get_total_num_kv_heads(), model.dtype.itemsize
    token_bytes = 2 * model.get_total_num_hidden_layers() * heads * model.get_head_size() * size
    ranks = config.parallel_config.tensor_parallel_size
    if cache.num_gpu_blocks_override:
        tokens = cache.num_gpu_blocks_override * cache.block_size
    elif cache.kv_cache_memory_bytes:
        tokens = ranks * cache.kv_cache_memory_bytes / token_bytes
    else:
        cards = ranks * current_platform.get_device_total_memory()
        tokens = (
            (cache.gpu_memory_utilization or 1) * cards - size * _parameters(model)
        ) / token_bytes
    return tokens / config.scheduler_config.max_num_seqs < (
        256 if current_platform.is_cpu() else 2048
    )


def is_native(dtype: torch.dtype) -> bool:
    """The CPU has the instructions, and oneDNN has not been told to leave them alone."""
    if dtype not in _INSTRUCTIONS:
        return True
    onednn = torch.ops.mkldnn
    allowed = onednn._is_mkldnn_bf16_supported, onednn._is_mkldnn_fp16_supported
    present = any(map(torch.cpu.get_capabilities().get, _INSTRUCTIONS[dtype]))
    return present and allowed[dtype == torch.float16]()


def _parameters(model: Any) -> int:
    """Roughly, and before any weights are downloaded."""
    text, width = model.hf_text_config, model.get_hidden_size()
    inner = getattr(text, "moe_intermediate_size", 0) or getattr(text, "intermediate_size", 0)
    block = 4 * width + 3 * (inner or 4 * width) * max(model.get_num_experts(), 1)
    return width * (model.get_total_num_hidden_layers() * block + 2 * model.get_vocab_size())


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
