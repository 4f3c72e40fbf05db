"""A server as a lab runs it: keys, presets, a lock, and a vector directory that outlives it."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from steerline import APIError, AuthError, Client, ModelInfo, SteerlineError, UnreachableError
from steerline.launch import SERVE
from steerline_directions.vector import Vector
from steerline_server.api.store import VectorStore
from tests.support import floods
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.servers import metric, serve
from tests.support.stacks import production_env

KEY, ADMIN = "user-secret-4821", "admin-secret-9377"
CALM = Vector({3: np.ones(WIDTH)})
TEXT = {"prompt": "confidential prompt", "max_tokens": 6, "temperature": 0}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def lab_flags(folder):
    (folder / "vectors").mkdir(exist_ok=True)
    CALM.save(folder / "vectors/calm.safetensors")
    (folder / "vectors/broken.safetensors").write_bytes(b"half a file")
    entry = {"vector_id": "calm", "sha256": CALM.sha256}
    presets = {"mild": [entry | {"alpha": 1}], "strong": [entry | {"alpha": 5}]}
    (folder / "presets.json").write_text(json.dumps(presets))
    return ["--presets", str(folder / "presets.json"), "--default-steering", "mild"]


@contextmanager
def lab_server(folder):
    model = shutil.copytree(tiny_checkpoint("qwen2"), folder / "model")
    defaults = {"repetition_penalty": 1.7, "temperature": 0.9, "top_k": 1}
    Path(model, "generation_config.json").write_text(json.dumps(defaults))
    flags = [*lab_flags(folder), "--api-key", KEY, "--admin-key", ADMIN, "--steer-layers", "1,3"]
    flags += ["--served-model-name", "lab", "--no-shared-trunk", "--max-num-queued-reqs", "8"]
    with (
        serve(str(model), folder, *flags) as server,
        httpx.Client(base_url=server.url, headers=bearer(KEY), timeout=120) as http,
    ):
        yield server, http


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    with lab_server(tmp_path_factory.mktemp("lab")) as both:
        yield both


@pytest.fixture
def lab(shared_lab):
    return shared_lab[0]


@pytest.fixture
def user(shared_lab):
    return shared_lab[1]


@pytest.fixture
def own_lab(tmp_path):
    with lab_server(tmp_path) as both:
        yield both


def race_for_the_queue(user):
    chat = {"messages": [{"role": "user", "content": "Hi " * 500}], "max_tokens": 8, "stream": True}
    with ThreadPoolExecutor(48) as pool:
        return list(pool.map(lambda _: user.post("/v1/chat/completions", json=chat), range(96)))


def test_no_route_is_open_but_health_and_the_playground(lab, user):
    paths = [*user.get("/openapi.json").json()["paths"], "/openapi.json", "/invocations", "/docs"]
    assert {"/tokenize", "/metrics", "/v1/batch", "/v1/vectors/{vector_id}"} < set(paths)
    answered = {
        (method, path)
        for path in [*paths, "/", "/health/../v1/info", "//v1/info", "/static/..%2fv1%2finfo"]
        for method in ("GET", "POST", "PUT", "DELETE", "OPTIONS")
        for headers in ({}, bearer("wrong"), {"Authorization": KEY})
        if httpx.request(method, lab.url + path, headers=headers).status_code != 401
    }
    assert answered == {("GET", "/health"), ("GET", "/")}


def test_changing_vectors_needs_the_admin_key(lab):
    with Client(lab.url, KEY) as user, Client(lab.url, ADMIN) as admin:
        for change in (
            lambda c: c.push_vector("new", CALM.to_bytes()),
            lambda c: c.delete_vector("new"),
        ):
            with pytest.raises(AuthError, match="admin key"):
                change(user)
            change(admin)
        assert [vector.id for vector in user.list_vectors()] == ["calm"]


def test_presets_are_models_and_the_default_fills_silence_only(user):
    assert [m["id"] for m in user.get("/v1/models").json()["data"]] == [
        "lab",
        "lab:mild",
        "lab:strong",
    ]

    def alphas(**fields):
        single = user.post("/v1/completions", json=TEXT | fields).json()
        request = {k: v for k, v in (TEXT | fields).items() if k != "model"}
        body = {"requests": [request], "model": fields.get("model")}
        [cell] = user.post("/v1/batch", json=body).json()["results"]
        assert (cell["steering"], cell["text"]) == (
            single.get("steering", []),
            single["choices"][0]["text"],
        )
        return [entry["alpha"] for entry in cell["steering"]]

    assert (alphas(), alphas(model="lab:strong"), alphas(steering=[])) == ([1], [5], [])


def test_the_checkpoints_sampling_defaults_reach_batches(user):
    request = {"prompt": "a a a", "max_tokens": 12, "seed": 1}
    [cell] = user.post("/v1/batch", json={"requests": [request]}).json()["results"]
    explicit = request | {"repetition_penalty": 1.7, "temperature": 0}
    assert cell["text"] == user.post("/v1/completions", json=explicit).json()["choices"][0]["text"]


def test_narrowed_layers_and_a_disabled_trunk_hold(lab, user):
    with Client(lab.url, ADMIN) as admin:
        admin.push_vector("low", {0: np.ones(WIDTH)})
        with pytest.raises(SteerlineError, match="--steer-layers 1,3"):
            admin.complete("Hi", {"vector_id": "low", "alpha": 1})
        admin.delete_vector("low")
        results = admin.batch([{"prompt": "word " * 40}], [[]] * 20, max_tokens=1)
    assert not any(result.error for result in results)  # though the queue holds eight
    assert metric(lab, "steerline:trunk_rows_saved", headers=bearer(KEY)) == 0


def test_a_full_queue_says_when_to_retry_and_the_sdk_does(lab, user):
    busy = {"prompt": "Hi", "n": 8, "max_tokens": 300, "ignore_eos": True, "stream": True}
    with user.stream("POST", "/v1/completions", json=busy) as response, Client(lab.url, KEY) as sdk:
        lines = response.iter_lines()
        next(lines)
        refused = user.post("/v1/completions", json=TEXT)
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert sdk.complete("Hi", max_tokens=1).usage.completion_tokens == 1


def test_streams_that_race_for_the_queue_are_served_or_told_to_retry(user):
    replies = race_for_the_queue(user)
    outcomes = {(r.status_code, r.headers.get("retry-after"), '"error"' in r.text) for r in replies}
    assert outcomes == {(200, None, False), (503, "1", True)}


def test_an_oversized_body_is_refused_while_it_streams(http):
    chunks = (b"\0" * 2**20 for _ in range(33))
    assert http.put("/v1/vectors/huge", content=chunks).status_code == 413


def test_request_ids_are_echoed_or_made(http):
    assert (
        http.get("/health", headers={"x-request-id": "trace-1"}).headers["x-request-id"]
        == "trace-1"
    )
    assert len(http.get("/absent", headers={"x-request-id": "a b"}).headers["x-request-id"]) == 32


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://site.example"}, {"Origin": "null"}, {"Host": "rebound.example"}],
)
def test_another_site_cannot_drive_a_keyless_server(http, headers):
    for method in ("POST", "OPTIONS"):
        assert (
            http.request(method, "/v1/completions", json=TEXT, headers=headers).status_code == 403
        )
    own = {"Origin": str(http.base_url).rstrip("/")}
    assert http.post("/v1/completions", json=TEXT, headers=own).status_code == 200


def test_sigterm_drains_and_the_log_holds_no_secret(own_lab):
    lab, user = own_lab
    race_for_the_queue(user)
    user.post("/v1/completions", json=TEXT | {"temperature": "hot"})
    long = TEXT | {"max_tokens": 600, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(user.post, "/v1/completions", json=long)
        while not user.get("/v1/slots").json()["requests"]:
            assert not reply.done()
        lab.process.terminate()
        while (health := user.get("/health")).is_success:
            assert not reply.done()
        assert health.status_code == user.post("/v1/completions", json=TEXT).status_code == 503
        assert reply.result().json()["usage"]["completion_tokens"] == 600
    assert lab.process.wait(60) == 0
    log = lab.log.read_text()
    assert "'broken' cannot be read" in log
    assert "Traceback" not in log  # neither a full queue nor a clean stop is a fault
    assert not [secret for secret in (KEY, ADMIN, TEXT["prompt"]) if secret in log]


@pytest.mark.parametrize("env", [dict, pytest.param(production_env, marks=pytest.mark.slow)])
def test_streams_that_outlast_the_drain_are_ended_and_the_server_exits(tmp_path, env):
    flags = "--shutdown-timeout", "1", "--max-num-seqs", "2"
    with (
        serve(tiny_checkpoint("qwen2"), tmp_path, *flags, env=env()) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        unread = {"requests": [{"id": "x" * 2**22, "prompt": "Hi"}] * 4, "stream": True}
        long = {"prompt": "Hi", **floods.ENDLESS, "n": 64, "temperature": 1, "stream": True}
        with floods.sent(server.url, "POST /v1/batch", unread | {"max_tokens": 1}) as connection:
            connection.recv(1)
            with http.stream("POST", "/v1/completions", json=long) as response:
                lines = response.iter_lines()
                next(lines)
                server.process.terminate()
                assert any('"error"' in line for line in list(lines))
            assert server.process.wait(120) == 0


def test_a_locked_server_steers_one_way_and_exits_when_its_engine_dies(tmp_path):
    flags = [*lab_flags(tmp_path), "--lock-steering", "--served-model-name", "lab"]
    with serve(tiny_checkpoint("qwen2"), tmp_path, *flags) as server:
        http = httpx.Client(base_url=server.url, timeout=120)
        http.delete("/v1/vectors/calm")  # a preset keeps the vector it was pinned to
        for fields in ({}, {"model": "lab:mild"}):
            [entry] = http.post("/v1/completions", json=TEXT | fields).json()["steering"]
            assert (entry["alpha"], entry["sha256"]) == (1, CALM.sha256)
        for fields in ({"steering": []}, {"model": "lab:strong"}):
            assert http.post("/v1/completions", json=TEXT | fields).status_code == 403
        assert http.post("/v1/batch", json={"requests": [TEXT], "sweep": [[]]}).status_code == 403
        for child in psutil.Process(server.process.pid).children():
            os.kill(child.pid, signal.SIGKILL)
        assert server.process.wait(60) != 0


@pytest.mark.slow
def test_a_write_cut_short_and_kill_9_lose_no_acknowledged_vector(tmp_path):
    with serve(tiny_checkpoint("qwen2"), tmp_path) as server, Client(server.url) as client:

        def push(n, padding=""):
            vector = Vector({3: np.full(WIDTH, n)}, provenance={"padding": padding})
            client.push_vector("busy", vector.to_bytes(), replace=True)

        push(1)
        api = psutil.Process(server.process.pid)
        api.rlimit(
            psutil.RLIMIT_FSIZE, (2**20, psutil.RLIM_INFINITY)
        )  # the kernel refuses the rest
        with pytest.raises(APIError, match="not stored") as refusal:
            push(2, "x" * 2**21)
        assert refusal.value.status == 507
        assert Vector.from_bytes(client.pull_vector("busy")).layers[3][0] == 1
        assert [path.name for path in tmp_path.glob("vectors/*")] == ["busy.safetensors"]

        threading.Timer(1, os.killpg, (api.pid, signal.SIGKILL)).start()
        with pytest.raises(UnreachableError):
            for sent in itertools.count(2):
                push(sent, "x" * 2**19)
    store = VectorStore(tmp_path / "vectors", ModelInfo())
    assert sent > 2 and store.get("busy").vector.layers[3][0] in (sent - 1, sent)
    assert [path.name for path in tmp_path.glob("vectors/*")] == ["busy.safetensors"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", ""], "needs a key"),
        (["--lock-steering"], "--default-steering"),
        (["--steer-layers", "9-2"], "names no layer"),
        (["--steer-layers", ","], "34,40-42"),
        (
            ["--kv-sharing-fast-prefill", "--offload-group-size", "2"],
            "silently wrong with --kv-sharing-fast-prefill and --offload-group-size",
        ),
    ],
)
def test_an_unsafe_start_is_refused(flags, cause):
    command = [*SERVE, tiny_checkpoint("qwen2"), "--port", "0", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode != 0
    assert cause in result.stderr
