"""A request reuses only what was steered as it is."""

import pytest

from tests.server.parity.cases import add, one_engine
from tests.support.parity import BLOCK, TOLERANCE


def test_the_prefix_cache_is_keyed_by_steering(bench):
    one_engine(bench)
    prompt = bench.oracle.random_tokens(300, BLOCK + 4)
    steered = [add("a", 0.5)]
    assert bench.cached(prompt, steered) == 0
    assert bench.cached(prompt, steered) == BLOCK
    assert bench.cached(prompt, steered, cache_salt="mine") == 0
    assert bench.cached(prompt, []) == 0
    assert bench.cached(prompt, [add("a", 0.5, "generation")]) == BLOCK
    for other in (add("a", 0.4), add("b", 0.5), {"vector_id": "a", "op": "ablate", "alpha": 0.5}):
        assert bench.cached(prompt, [other]) == 0


@pytest.mark.parametrize("positions", ["prompt", "generation"])
def test_the_next_turn_does_not_reuse_a_reply_steered_otherwise(bench, positions):
    one_engine(bench)
    prompt = bench.oracle.random_tokens(400 + len(positions), 2 * BLOCK - 3)
    steering = [add("a", 0.6, positions)]
    bench.cached(prompt, steering, tokens=5)
    assert bench.cached([*prompt, *bench.reply, 500, 501], steering) <= BLOCK


def test_an_id_reused_for_new_content_is_a_new_vector(bench):
    prompt = bench.oracle.random_tokens(500, BLOCK + 4)
    for seed in (10, 11):
        bench.push("reused", [bench.oracle.layer], seed)
        assert bench.cached(prompt, [add("reused", 0.5)]) == 0


def test_a_warm_cache_skips_no_scored_token(bench):
    prompt, choice = bench.oracle.random_tokens(900, BLOCK - 2), " No, it is not at all so"
    steering = [add("a", 0.3)]
    expected = bench.oracle.score(prompt, choice, steering)
    for _ in range(2):
        [result] = bench.client.batch([{"prompt": prompt, "choices": [choice]}], [steering])
        assert result.choice_logprobs == pytest.approx([expected], abs=TOLERANCE)
