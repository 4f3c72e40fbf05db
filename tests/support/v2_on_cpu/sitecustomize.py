"""Runs in each process of a server that uses vLLM's V2 runner on a CPU."""

import importlib.abc
import importlib.machinery
import sys
import types

import triton.backends

# vLLM looks for a CPU backend before it lets Triton's interpreter run its kernels.
triton.backends.backends["cpu"] = types.SimpleNamespace(
    compiler=None, driver=types.SimpleNamespace(is_active=bool)
)


def sampler_without_its_kernel(module):
    """The older binaries lack the top-k/top-p kernel; use vLLM's PyTorch version of it."""
    module.apply_top_k_top_p_cpu = module.apply_top_k_top_p_pytorch


def asynchronous_as_on_a_gpu(module):
    """A CPU has nothing to gain from asynchronous scheduling, so its platform turns it off."""
    update = module.CpuPlatform.check_and_update_config

    def update_but_keep_it(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    module.CpuPlatform.check_and_update_config = staticmethod(update_but_keep_it)


CHANGES = {
    "vllm.v1.sample.ops.topk_topp_sampler": sampler_without_its_kernel,
    "vllm.platforms.cpu": asynchronous_as_on_a_gpu,
}


class ChangeOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in CHANGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_change(module):
            load(module)
            CHANGES[name](module)

        spec.loader.exec_module = load_and_change
        return spec


sys.meta_path.insert(0, ChangeOnImport())
