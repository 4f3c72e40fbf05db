"""Our Prometheus configuration and dashboard, on a real Prometheus that scrapes a real server."""

import json
import math
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
import yaml

from steerline import Client, Steer
from steerline.launch import free_port
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.servers import serve

KEY = "metrics-secret"
LONG = {"max_tokens": 24, "ignore_eos": True}


def panels(folder):
    return json.loads((folder / "grafana/dashboards/steerline.json").read_text())["panels"]


def test_every_panel_uses_the_provisioned_datasource(folder):
    provisioned = yaml.safe_load((folder / "grafana/datasources/prometheus.yaml").read_text())
    [source] = provisioned["datasources"]
    assert {panel["datasource"]["uid"] for panel in panels(folder)} == {source["uid"]}


@contextmanager
def prometheus(program, folder, server):
    """Only the target's address, the key's path and the interval differ from the shipped file."""
    config = folder / "prometheus.yml"
    (folder / "api_key").write_text(KEY)
    text = config.read_text().replace("/run/secrets", str(folder)).replace("15s", "1s")
    config.write_text(text.replace("server:8000", server.url.removeprefix("http://")))
    subprocess.run([program("promtool"), "check", "config", config], check=True)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--web.listen-address={address}"]
    flags += [f"--storage.tsdb.path={folder / 'data'}"]
    with subprocess.Popen([program("prometheus"), *flags]) as process:
        try:
            yield f"http://{address}"
        finally:
            process.terminate()


def values(url, expression):
    """Empty until Prometheus is ready and has data."""
    query = expression.replace("$__rate_interval", "1m")
    with suppress(httpx.ConnectError):
        response = httpx.get(f"{url}/api/v1/query", params={"query": query})
        if response.status_code != 503:
            return [float(row["value"][1]) for row in response.json()["data"]["result"]]
    return []


@pytest.mark.slow
def test_every_dashboard_query_shows_the_traffic(program, folder, tmp_path):
    program("prometheus"), program("promtool")
    unseen = {target["expr"] for panel in panels(folder) for target in panel["targets"]}
    # Few slots and little KV cache, so that requests wait and are preempted.
    flags = ["--api-key", KEY, "--max-num-seqs", "4", "--max-model-len", "512"]
    flags += ["--num-gpu-blocks-override", "6"]
    sweep = [[]] + [Steer(vector_id="ones", alpha=alpha) for alpha in range(1, 8)]
    with (
        serve(tiny_checkpoint("qwen2"), tmp_path, *flags) as server,
        prometheus(program, folder, server) as url,
        Client(server.url, KEY) as client,
    ):
        client.push_vector("ones", {3: np.ones(WIDTH)})
        deadline = time.monotonic() + 90
        while unseen and time.monotonic() < deadline:
            assert httpx.get(f"{server.url}/metrics").status_code == 401
            for _ in range(2):  # the second hits the prefix cache
                client.chat("word " * 200, max_tokens=2)
            for _ in client.batch_stream([{"prompt": [1000] * 120}], sweep, **LONG):
                unseen -= {e for e in unseen if any(0 < v < math.inf for v in values(url, e))}
    assert not unseen
