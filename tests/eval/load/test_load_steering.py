"""`steerline load` against our own server."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from steerline import Client, SteerlineError
from steerline_directions.vector import Vector
from steerline_eval.load.prompts import _TOKENS
from steerline_eval.load.steerings import KEPT_FOR, MADE_BY
from tests.support.load_command import run_load

SMALL = "--input-len 12 --output-len 3 --num-prompts 8 --num-warmups 1"


@pytest.fixture
def client(tiny):
    with Client(tiny.url) as client:
        yield client


def store(client):
    return {vector.id: vector.sha256 for vector in client.list_vectors()}


def push(client, vector_id, **provenance):
    info = client.info()
    vector = Vector({info.default_layer: np.ones(info.model.width)}, provenance=provenance)
    client.push_vector(vector_id, vector.to_bytes())


def test_each_synthetic_word_is_one_token(client):
    assert client.complete("".join(_TOKENS), max_tokens=1).usage.prompt_tokens == len(_TOKENS)


def test_a_steering_sweep_is_steered_and_leaves_the_store_as_it_was(tiny, client, tmp_path):
    before = store(client)
    arguments = f"{SMALL} --distinct-steerings 0,1,6 --steered-share 0.5,1"
    saved, output = run_load(tiny.url, tmp_path, arguments)
    figures = [(r["steered"], r["distinct_steerings_sent"]) for r in saved["results"]]
    assert figures == [(0, 0), (4, 1), (8, 1), (4, 4), (8, 6)]
    tokens = {(r["total_input_tokens"], r["total_output_tokens"]) for r in saved["results"]}
    assert tokens == {(8 * 12, 8 * 3)}
    assert "Too few requests were steered" in output
    assert store(client) == before


def test_every_turn_of_a_conversation_is_steered_with_the_users_vector(tiny, client, tmp_path):
    push(client, "load-test-mine")
    arguments = f"{SMALL} --steering load-test-mine@0.3 --turns 2 --request-rate 50"
    [result] = run_load(tiny.url, tmp_path, arguments)[0]["results"]
    assert (result["steered"], result["failed"]) == (16, 0)
    assert "load-test-mine" in store(client)


def test_a_refusal_stops_the_test_with_the_servers_reason_and_cleans_up(tiny, client, tmp_path):
    before = store(client)
    with pytest.raises(SteerlineError, match=r"Every warm-up request failed\. HTTP 400"):
        run_load(tiny.url, tmp_path, "--distinct-steerings 3 --output-len 10000000")
    assert store(client) == before


def test_only_a_killed_runs_old_vectors_are_swept_away(tiny, client, tmp_path):
    old, name = time.time() - KEPT_FOR - 1, "load-0123456789abcdef-{}".format
    push(client, name(0), made_by=MADE_BY, made_at=old)
    push(client, name(1), made_by=MADE_BY, made_at=time.time())
    push(client, name(2), made_at=old)
    push(client, "load-test-kept-copy", made_by=MADE_BY, made_at=old)
    before = store(client)
    run_load(tiny.url, tmp_path, f"{SMALL} --distinct-steerings 1")
    assert before.keys() - store(client).keys() == {name(0)}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_sweep_keeps_its_results_and_deletes_its_vectors(tiny, client, tmp_path, stop):
    before = store(client)
    arguments = f"{SMALL} --distinct-steerings 3 --request-rate inf,0.05 --result-filename run"
    with subprocess.Popen(
        [sys.executable, "-m", "steerline", "load", "--url", tiny.url, *arguments.split()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(b"req/s" in line for line in process.stdout)  # the first point is done
        during = store(client)
        process.send_signal(stop)
        process.communicate(timeout=60)
    assert (len(during) - len(before), store(client), process.returncode) == (3, before, 1)
    saved = json.loads((tmp_path / "load-results/run.json").read_text())
    assert (saved["finished"], len(saved["results"])) == (False, 1)
    assert "cut short" in (tmp_path / "load-results/run.html").read_text()
