import httpx
import numpy as np
import pytest

from steerline import Client
from tests.support.checkpoints import WIDTH


@pytest.fixture(scope="module")
def http(tiny):
    """Plain HTTP to the tiny server, which holds `probe` at layer 3."""
    with Client(tiny.url) as client:
        client.push_vector("probe", {3: np.random.default_rng(0).normal(size=WIDTH)})
    with httpx.Client(base_url=tiny.url, timeout=120) as http:
        yield http
