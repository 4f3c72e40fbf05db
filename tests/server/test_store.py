import errno
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from steerline import APIError, ConflictError, InvalidRequestError, ModelInfo, NotFoundError
from steerline_directions.vector import Vector
from steerline_server.api.store import VectorStore
from tests.support.checkpoints import WIDTH

MODEL = ModelInfo(name="lab/Base-7B", architecture="qwen2", width=4, depth=6)
ROW = [1.0] * WIDTH


def vector(value, **options):
    return Vector({3: np.full(4, value)}, **options)


def test_the_routes_store_describe_download_replace_and_delete(http):
    url, body = "/v1/vectors/cycle", {"layers": {"1": ROW, "3": ROW}, "default_layers": [3]}
    stored = http.put(url, json=body).json()
    assert (stored["id"], stored["layers"], stored["default_layers"]) == ("cycle", [1, 3], [3])
    assert http.put(url, json=body).json() == http.get(url).json() == stored
    assert stored in http.get("/v1/vectors").json()["data"]
    file = http.get(f"{url}/file").content
    assert http.put("/v1/vectors/copy", content=file).json()["sha256"] == stored["sha256"]
    other = {"layers": {"3": ROW}}
    assert http.put(url, json=other).status_code == 409
    assert http.put(url, json=other, params={"replace": True}).json()["sha256"] != stored["sha256"]
    assert [http.delete(url).status_code, http.delete(url).status_code] == [200, 404]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"layers": {"3": [1.0] * 5}}, "width 5"),
        ({"layers": {"6": ROW}}, "layer 6"),
        ({"layers": {"-1": ROW}}, "from 0"),
        ({"layers": {"3": [float("nan"), *ROW[1:]]}}, "NaN"),
        ({"layers": {"3": [1e39, *ROW[1:]]}}, "float32"),
        ({"layers": {"3": ROW}, "default_layers": [2]}, "Default layer 2"),
        ({"layers": {"3": ROW}, "model": "other/Model"}, "other/Model"),
        ({"path": "vector.npy"}, "path"),
        (Vector({3: ROW}).to_bytes()[:-9], "truncated"),
        (Vector({3: ROW}).to_bytes()[:-1] + b"\x40", "damaged"),
        (pickle.dumps(ROW), "not safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_upload_is_refused_by_name(http, body, cause):
    as_json = {"content-type": "application/json"} if isinstance(body, dict) else {}
    response = http.put(
        "/v1/vectors/bad", content=json.dumps(body) if as_json else body, headers=as_json
    )
    assert (response.status_code, http.get("/v1/vectors/bad").status_code) == (400, 404)
    assert cause in response.json()["error"]["message"]


def test_mutated_uploads_are_stored_or_refused_and_never_crash(http):
    choose = random.Random(0)
    whole = Vector({1: ROW, 3: ROW}, (3,), ModelInfo(depth=6), {"by": "hand"}).to_bytes()
    seeds = {
        "application/octet-stream": whole,
        "application/json": json.dumps({"layers": {"3": ROW}}).encode(),
    }
    statuses = set()
    for _ in range(600):
        kind = choose.choice(list(seeds))
        data = bytearray(seeds[kind])
        for _ in range(choose.randint(1, 3)):
            at = choose.randrange(len(data))
            data[at : at + choose.choice([1, 1, 1, 0, 9])] = choose.choice(
                b'019-e"{[,\\\xff\0'
            ).to_bytes()
        url = "/v1/vectors/fuzzed?replace=true"
        statuses.add(http.put(url, content=bytes(data), headers={"content-type": kind}).status_code)
    assert statuses == {200, 400}
    assert http.get("/v1/vectors").is_success


def test_replicas_and_restarts_see_the_same_directory(tmp_path):
    one, other = VectorStore(tmp_path, MODEL), VectorStore(tmp_path, MODEL)
    for value in range(1, 20):
        digest = one.put("shared", vector(value), True, False).sha256
        assert other.get("shared").info.sha256 == digest
        assert other.get(f"sha256:{digest}").info.id == "shared"
    assert VectorStore(tmp_path, MODEL).scan()[0] == one.scan()[0]
    one.delete("shared")
    for reference in ("shared", f"sha256:{digest}"):
        with pytest.raises(NotFoundError):
            other.get(reference)


def test_a_waiver_holds_for_one_model_only(tmp_path):
    store, foreign = VectorStore(tmp_path, MODEL), vector(1, model=ModelInfo(name="Chat-7B"))
    with pytest.raises(InvalidRequestError, match=r"Chat-7B.*Base-7B"):
        store.put("foreign", foreign, False, False)
    store.put("foreign", foreign, False, True)
    assert VectorStore(tmp_path, MODEL).get("foreign").info.problem is None
    third = MODEL.model_copy(update={"name": "Third-7B"})
    assert "Third-7B" in VectorStore(tmp_path, third).get("foreign").info.problem


def test_a_corrupt_file_is_reported_and_stops_no_other(tmp_path):
    store = VectorStore(tmp_path, MODEL)
    store.put("good", vector(1), False, False)
    (tmp_path / "broken.safetensors").write_bytes(b"half a file")
    vectors, damaged = store.scan()
    assert ([info.id for info in vectors], list(damaged)) == (["good"], ["broken"])
    with pytest.raises(ConflictError, match="truncated"):
        store.get("broken")


def test_a_full_disk_keeps_the_old_vector_and_leaves_no_half_file(tmp_path, monkeypatch):
    store = VectorStore(tmp_path, MODEL)
    old = store.put("kept", vector(1), False, False)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(APIError, match="No space") as refusal:
        store.put("kept", vector(2), True, False)
    assert (refusal.value.status, store.get("kept").info) == (507, old)
    assert [path.name for path in tmp_path.iterdir()] == ["kept.safetensors"]


WRITER = """
import itertools, pathlib, sys, numpy
from steerline import ModelInfo
from steerline_directions.vector import Vector
from steerline_server.api.store import VectorStore
store = VectorStore(pathlib.Path(sys.argv[1]), ModelInfo())
for n in itertools.count(1):
    store.put("busy", Vector({0: numpy.full(500_000, n)}), True, False)
    print(n, flush=True)
"""


def test_kill_9_during_uploads_loses_nothing_acknowledged(tmp_path):
    for pause in (0.003, 0.011, 0.017, 0.029):
        with subprocess.Popen(
            [sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE
        ) as writer:
            first = writer.stdout.readline()
            time.sleep(pause)
            writer.send_signal(signal.SIGKILL)
            acknowledged = int((first + writer.stdout.read()).split()[-1])
        store = VectorStore(tmp_path, ModelInfo())
        assert store.get("busy").vector.layers[0][-1] in (acknowledged, acknowledged + 1)
        assert [path.name for path in tmp_path.iterdir()] == ["busy.safetensors"]
