import json
from dataclasses import replace

import numpy as np
import pytest

from steerline import Client, Steer, SteerlineError
from steerline_directions.calibrate import PROMPTS, calibrate, record, repetition
from steerline_directions.vector import Vector
from tests.support.checkpoints import WIDTH

ROW = np.random.default_rng(0).normal(size=WIDTH)
SMALL = {"prompts": PROMPTS[:3], "max_tokens": 16}


@pytest.fixture(scope="module")
def client(tiny):
    with Client(tiny.url) as client:
        yield client


def push(client, name, row):
    vector = Vector({3: row}, provenance={"method": "test"})
    return client.push_vector(name, vector.to_bytes(), replace=True)


@pytest.fixture(scope="module")
def found(client):
    push(client, "calibrated", ROW)
    return calibrate(client, "calibrated", **SMALL)


def test_repetition_is_the_share_of_trigrams_seen_before():
    assert repetition(range(20)) == 0
    assert repetition([1, 2, 3] * 4) == pytest.approx(0.7)
    assert repetition([2]) == 1


def test_range_ends_at_the_last_rung_that_passes(found):
    below, *inside, above = found.rungs
    assert below.alpha < inside[0].alpha == found.alpha_min < 0
    assert above.alpha > inside[-1].alpha == found.alpha_max > 0
    assert all(rung.divergence <= 1 and rung.repetition <= 0.15 for rung in inside)
    assert all(rung.divergence > 1 or rung.repetition > 0.15 for rung in (below, above))


def test_divergence_is_what_the_unsteered_replies_lose_a_token(client, found):
    steer, lost, tokens = Steer(vector_id="calibrated", alpha=found.alpha_max), 0, 0
    for prompt in SMALL["prompts"]:
        reply = client.chat(prompt, max_tokens=16, temperature=0)
        request = {"messages": [{"role": "user", "content": prompt}], "choices": [reply.text]}
        plain, steered = client.batch([request], [[], steer])
        lost += plain.choice_logprobs[0] - steered.choice_logprobs[0]
        tokens += reply.usage.completion_tokens
    assert found.rungs[-2].divergence == pytest.approx(lost / tokens, abs=2e-3)


def test_range_is_stored_beside_the_provenance_under_the_same_hash(client, found):
    stored = client.get_vector("calibrated")
    assert stored.sha256 == Vector({3: ROW}).sha256
    assert stored.provenance == {"method": "test", "calibration": found.model_dump()}


@pytest.mark.parametrize("scale", [0.03, 100])
def test_range_follows_the_vectors_length(client, found, scale):
    push(client, "calibrated_scaled", ROW * scale)
    scaled = calibrate(client, "calibrated_scaled", store=False, **SMALL)
    assert scaled.alpha_max * scale == pytest.approx(found.alpha_max, rel=1 / 3)
    assert scaled.alpha_min * scale == pytest.approx(found.alpha_min, rel=1 / 3)
    assert "calibration" not in client.get_vector("calibrated_scaled").provenance


def test_calibration_does_not_follow_a_vector_that_changes(client, found):
    vector = Vector.from_bytes(client.pull_vector("calibrated"))
    assert "calibration" in vector.provenance
    assert "calibration" not in vector.with_norms_of(vector * 2).provenance
    assert replace(vector, layers={2: ROW}, default_layers=()).provenance == {"method": "test"}


def test_vector_replaced_meanwhile_is_left_alone(client, found):
    newer = push(client, "calibrated_replaced", -ROW)
    with pytest.raises(SteerlineError, match="replaced meanwhile"):
        record(client, "calibrated_replaced", found)
    assert client.get_vector("calibrated_replaced") == newer


def test_zero_vector_has_no_range(client):
    push(client, "calibrated_zero", 0 * ROW)
    with pytest.raises(SteerlineError, match="not zero"):
        calibrate(client, "calibrated_zero", prompts=["Hi"], max_tokens=2)


def test_command_stores_a_range_that_loops_cut_short(client, tiny, steerline):
    """With divergence all but ignored, only repetition can end the range."""
    push(client, "calibrated_command", ROW)
    command = ["vectors", "calibrate", "calibrated_command", "--url", tiny.url]
    command += ["--prompt", PROMPTS[0], "--max-tokens", 16, "--max-divergence", 2]
    assert "repeats itself" in steerline(*command)
    stored = client.get_vector("calibrated_command").provenance["calibration"]
    printed = json.loads(steerline(*command, "--json", "--no-store").splitlines()[0])
    assert printed == {"id": "calibrated_command", **stored}
    with pytest.raises(SystemExit, match="no vector 'missing'"):
        steerline(*command, "missing")
