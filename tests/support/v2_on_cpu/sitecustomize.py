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


class SamplerWithoutItsKernel(importlib.abc.MetaPathFinder):
    """The older binaries lack the top-k/top-p kernel; use vLLM's PyTorch version of it."""

    def find_spec(self, name, path, target=None):
        if not name.endswith(".topk_topp_sampler"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_replace(module):
            load(module)
            module.apply_top_k_top_p_cpu = module.apply_top_k_top_p_pytorch

        spec.loader.exec_module = load_and_replace
        return spec


sys.meta_path.insert(0, SamplerWithoutItsKernel())
