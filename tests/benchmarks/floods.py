"""How long `/health` and a chat take during each flood, on a toy model."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import httpx
import numpy as np

from steerline import Client
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.floods import FLOODS
from tests.support.servers import serve, wait_until

SECONDS = 6  # of each flood, after it has been sent
TARGET = 1  # second, for /health
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}


def slowest(url, method, path, body, over):
    times = []
    with httpx.Client(base_url=url, timeout=120) as http:
        while not over.wait(0.05):
            start = time.perf_counter()
            http.request(method, path, json=body).raise_for_status()
            times.append(time.perf_counter() - start)
    return max(times)


def main():
    probes, met = [("GET", "/health", None), ("POST", "/v1/chat/completions", CHAT)], True
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(tiny_checkpoint("qwen2"), Path(folder)) as server,
        Client(server.url) as client,
    ):
        client.push_vector("probe", {3: np.ones(WIDTH)})
        for flood in FLOODS:
            with ThreadPoolExecutor() as pool:
                over = Event()
                waits = [pool.submit(slowest, server.url, *probe, over) for probe in probes]
                try:
                    with flood(server.url):
                        time.sleep(SECONDS)
                finally:
                    over.set()
            health, chat = (wait.result() for wait in waits)
            print(f"{flood.__name__:<18}slowest /health {health:.2f} s, slowest chat {chat:.2f} s")
            met &= health < TARGET
            wait_until(lambda: not httpx.get(f"{server.url}/v1/slots").json()["requests"])
    sys.exit(not met)


if __name__ == "__main__":
    main()
