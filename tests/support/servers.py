"""Real servers for tests."""

import re
import time
from contextlib import contextmanager

import httpx

from steerline.launch import local_server
from tests.support.stacks import on_gpu

# One process fewer, so a quicker start.
ENV = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_KVCACHE_SPACE": "1"}


@contextmanager
def serve(model, folder, *flags, compiled=False, env=None, dtype="float32"):
    """By default in float32, where batch shape does not change the answer."""
    arguments = [model, "--vector-dir", str(folder / "vectors"), "--dtype", dtype]
    arguments += ["--max-model-len", "2048", *([] if compiled else ["--enforce-eager"])]
    if on_gpu():  # several servers share the card
        arguments += ["--gpu-memory-utilization", "0.1"]
    environment = ENV | (env or {})
    with local_server(
        [*arguments, *flags], folder / "server.log", env=environment, timeout=900
    ) as server:
        yield server


def metric(server, name, **options):
    """The sum of a Prometheus metric over its labels."""
    text = httpx.get(f"{server.url}/metrics", **options).text
    return sum(map(float, re.findall(rf"^{name}(?:_total)?(?:{{.*}})? (\S+)$", text, re.M)))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
