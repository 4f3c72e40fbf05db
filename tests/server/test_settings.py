"""What start-up refuses and what it chooses, on vLLM's real configuration."""

import os
from argparse import Namespace
from dataclasses import fields
from functools import reduce
from types import SimpleNamespace

import pytest
import torch
from vllm.engine.arg_utils import EngineArgs

from steerline_server import serve
from steerline_server.engine.vllm import host, support
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/someone"})


@pytest.fixture(scope="module")
def config():
    before = dict(os.environ)
    made = EngineArgs(tiny_checkpoint("qwen2"), dtype="bfloat16").create_engine_config()
    os.environ.clear()  # vLLM's CPU platform writes to it
    os.environ.update(before)
    return made


class Changed:
    """An object with one dotted attribute replaced or, given no value, renamed."""

    def __init__(self, original, path, *value):
        self._original, self._path, self._value = original, path, value

    def __getattr__(self, name):
        head, _, rest = self._path.partition(".")
        found = getattr(self._original, name)
        if name != head:
            return found
        if rest:
            return Changed(found, rest, *self._value)
        if not self._value:
            raise AttributeError(name)
        return self._value[0]


def drafts(method, adaptive=False):
    return SimpleNamespace(method=method, enable_adaptive_verification=adaptive)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("parallel_config.use_ubatching", True, "microbatching"),
        ("parallel_config.prefill_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.use_sequence_parallel_moe", True, "sequence parallelism"),
        ("parallel_config.enable_hc_sp", True, "sequence parallelism"),
        ("scheduler_config.policy", "priority", "--scheduling-policy priority"),
        ("cache_config.kv_offloading_size", 4, "KV offloading"),
        ("offload_config.prefetch.offload_group_size", 2, "--offload-group-size"),
        ("model_config.is_diffusion", True, "diffusion"),
        ("kv_transfer_config", SimpleNamespace(kv_connector="Any"), "KV connector"),
        ("speculative_config", drafts("eagle3"), "eagle3"),
        ("speculative_config", drafts("ngram", adaptive=True), "adaptive"),
    ],
)
def test_an_unsafe_setting_is_refused_and_a_renamed_one_is_an_error(config, path, value, named):
    assert support.refusals(config) == []
    [refusal] = support.refusals(Changed(config, path, value))
    assert named in refusal
    with pytest.raises(AttributeError):
        support.refusals(Changed(config, path))


EXPERTS, REPLICAS = ("model_config.is_moe", True), ("parallel_config.data_parallel_size", 2)
GEMMA4 = ("model_config.hf_text_config.model_type", "gemma4_text")
TRANSFORMERS = ("model_config.model_impl", "transformers")


def with_changes(config, changes):
    return reduce(lambda changed, change: Changed(changed, *change), changes, config)


def test_replicas_that_share_experts_never_exit_early(config):
    found = [
        support.can_exit_early(with_changes(config, changes))
        for changes in ([EXPERTS], [REPLICAS], [EXPERTS, REPLICAS])
    ]
    assert found == [True, True, False]


@pytest.mark.parametrize(
    ("changes", "rows", "pages"),
    [
        ([EXPERTS], True, True),
        ([REPLICAS], True, True),
        ([TRANSFORMERS], True, True),
        ([GEMMA4], True, False),
        ([EXPERTS, REPLICAS], False, False),
        ([EXPERTS, ("parallel_config.enable_expert_parallel", True)], False, False),
        ([EXPERTS, ("aux_output_config.enable_return_routed_experts", True)], False, False),
        ([EXPERTS, TRANSFORMERS], False, False),
        ([GEMMA4, TRANSFORMERS], False, False),
    ],
)
def test_the_trunk_is_shared_only_where_a_block_may_get_fewer_rows(config, changes, rows, pages):
    changed = with_changes(config, changes)
    assert (support.can_share(changed), support.can_band(changed)) == (rows, pages)


@pytest.mark.parametrize(
    ("instructions", "onednn", "change", "dtype"),
    [
        ({"avx512_bf16": True}, True, (), "auto"),
        ({"avx2": True}, False, (), "float32"),
        ({"avx512_f": True}, True, (), "float32"),  # oneDNN emulates it there
        ({"avx512_bf16": True}, False, (), "float32"),  # ONEDNN_MAX_CPU_ISA=AVX2
        ({"avx512_bf16": True}, True, ("model_config.dtype", torch.float16), "float32"),
        ({}, False, ("model_config.quantization", "gptq"), "auto"),
        ({}, False, ("model_config.get_hidden_size", lambda: 10**6), "auto"),  # it would not fit
    ],
)
def test_a_cpu_runs_the_dtype_that_it_does_well(
    config, monkeypatch, instructions, onednn, change, dtype
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn)
    assert host.cpu_dtype(Changed(config, *change) if change else config) == dtype


@pytest.mark.parametrize(
    ("flags", "local"),
    [
        ({"host": "0.0.0.0"}, True),
        ({"data_parallel_address": "127.0.0.1"}, True),
        ({"nnodes": 2}, False),
        ({"distributed_executor_backend": "ray"}, False),
        ({"data_parallel_address": "head.example"}, False),
    ],
)
def test_the_engines_sockets_stay_on_loopback_on_one_machine(flags, local):
    usual = {field.name: field.default for field in fields(EngineArgs)} | {"headless": False}
    host.keep_sockets_local(Namespace(**usual | flags))
    assert (host.LOOPBACK.items() <= os.environ.items()) == local


@pytest.mark.parametrize(
    ("cores", "flags", "env", "apart"),
    [
        (4, {}, {}, False),
        (8, {}, {}, True),
        (4, {"data_parallel_size": 2}, {}, True),
        (4, {}, {"VLLM_CPU_OMP_THREADS_BIND": "0-1"}, True),
        (4, {}, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, True),
    ],
)
def test_a_cpu_worker_has_its_own_process_only_if_its_threads_need_pinning(
    monkeypatch, cores, flags, env, apart
):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    os.environ.update(env)
    usual = {field.name: field.default for field in fields(EngineArgs)}
    host.fit_a_cpu(Namespace(**usual | flags))
    assert (os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0") == apart


def test_start_up_may_outlast_a_download_and_builds_nothing_in_the_temporary_folder():
    serve._prepare_environment()
    assert int(os.environ["VLLM_ENGINE_READY_TIMEOUT_S"]) >= 2 * 3600  # what Compose allows
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith("/home/someone/.cache/vllm/")
