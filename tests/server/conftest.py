import httpx
import numpy as np
import pytest

from steerline import Client
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.servers import serve
from tests.support.stacks import production_env


@pytest.fixture(scope="module")
def http(tiny):
    """Plain HTTP to the tiny server, which holds `probe` at layer 3."""
    with Client(tiny.url) as client:
        client.push_vector("probe", {3: np.random.default_rng(0).normal(size=WIDTH)})
    with httpx.Client(base_url=tiny.url, timeout=120) as http:
        yield http


@pytest.fixture(scope="session")
def production(tmp_path_factory):
    """What users run: vLLM 0.36 and its V2 runner, compiled, asynchronous and in bfloat16."""
    flags = "--max-model-len", "256", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"
    options = {"compiled": True, "env": production_env(), "dtype": "bfloat16"}
    folder = tmp_path_factory.mktemp("production")
    with serve(tiny_checkpoint("qwen2"), folder, *flags, **options) as server:
        yield server
