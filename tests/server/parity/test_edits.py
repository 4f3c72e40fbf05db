"""Each op, at the positions asked for, however the scheduler cuts a request."""

import httpx
import numpy as np
import pytest

from steerline import InvalidRequestError
from tests.server.parity.cases import add, ops
from tests.support.parity import BLOCK, TOLERANCE
from tests.support.servers import metric
from tests.support.stacks import on_gpu, production_env, v2_env


def test_the_stack_is_what_it_claims_to_be(bench):
    log = bench.server.log.read_text()
    v2 = bench.stack.env in (production_env, v2_env)
    assert "Scheduling with AsyncSteeringScheduler" in log or not v2
    assert ("Graph capturing finished" in log) == (on_gpu() and bench.stack.compiled)


def test_every_op_and_position_matches_in_a_mixed_batch(bench):
    steerings = [[op] for p in ("all", "prompt", "generation") for op in ops(bench.scale, p)]
    steerings += [
        [],
        [add("a", 0)],
        [add("deep", 0.2), add("a", -0.3, "generation"), add("b", 0.2, "prompt")],
        [add("deep", 0.3, layers=[1]), {"vector_id": "deep", "op": "ablate"}],
        [add("b", 0.3), *ops(bench.scale, "all")[::-1]],  # projections first, in the order given
        [{"vector_id": "a", "op": "clamp", "max": -0.3 * bench.scale}],
    ]
    prompts = [bench.oracle.random_tokens(i, 5 + 2 * i) for i in range(len(steerings))]
    responses = bench.generate(*(([p], s) for p, s in zip(prompts, steerings, strict=True)))
    for prompt, response in zip(prompts[:9], responses, strict=False):  # or parity proves nothing
        [choice] = response.choices
        plain = bench.oracle.logprobs(prompt, choice.token_ids)
        assert np.abs(plain - choice.logprobs.token_logprobs).max() > 3 * TOLERANCE


def test_ranges_and_one_direction_at_many_layers_match_in_a_mixed_batch(bench):
    layer = bench.oracle.layer
    steerings = [
        [add("a", 0.5, {"tokens": [1, None]})],
        [add("a", 0.5, {"tokens": [3, -2]}), add("b", -0.4, {"tokens": [-4, 14]})],
        [add("a", 0.5, {"reply": [1, 3]}), add("deep", 0.2, {"reply": [2, None]})],
        [add("a", 0.3, {"tokens": [n, n + 1]}) for n in range(1, 14, 2)],
        [{"vector_id": "a", "op": "ablate", "from_layer": layer, "layers": "all"}],
        [add("deep", 0.2, from_layer=1, layers=[0, 2]), add("deep", 0.1, layers="all")],
        [{"vector_id": name, "op": "ablate", "layers": [layer]} for name in ("a", "deep")],
        [{"vector_id": "a", "op": "ablate", "positions": p} for p in ("all", "generation")],
    ]
    prompts = [bench.oracle.random_tokens(3000 + i, 12) for i in range(len(steerings))]
    requests = [([p], s) for p, s in zip(prompts, steerings, strict=True)]
    responses = bench.generate(*requests, tokens=5)
    assert [entry["ranges"] for entry in responses[1].steering] == [[[3, 10]], [[8, 14]]]
    assert [entry["ranges"] for entry in responses[2].steering] == [[[12, 14]], [[13, None]]]


def test_a_one_token_chunk_is_still_prompt(bench):
    # The first fills a step. The second leaves one token of the next for the third, whose last
    # token then has a step to itself.
    chunk = bench.stack.chunk
    prompts = [bench.oracle.random_tokens(100 + n, n) for n in (chunk, chunk - 1, chunk + 2)]
    for positions in ("prompt", "generation"):
        bench.generate((prompts, [add("a", 0.5, positions)], {"cache_salt": positions}), tokens=1)


def test_preempted_requests_keep_their_boundary(bench):
    before = metric(bench.server, "vllm:num_preemptions")
    engines = 2 if "-dp" in bench.stack.flags else 1
    prompts = [bench.oracle.random_tokens(200 + i, BLOCK - 8) for i in range(8 * engines)]
    steering = [add("a", 0.5, "prompt"), add("b", -0.5, "generation")]
    bench.generate((prompts, steering), tokens=18)  # all are replying when blocks run out
    assert metric(bench.server, "vllm:num_preemptions") > before
    assert httpx.get(f"{bench.server.url}/v1/slots").json()["slots_in_use"] <= 1  # the last to end


def test_a_seeded_reply_is_the_same_however_its_prefill_is_cut(bench):
    """First in two or three chunks beside the others, then alone and mostly from the cache."""
    requests = [
        {"prompt": bench.oracle.random_tokens(250 + seed, bench.stack.chunk + 9), "seed": seed}
        | {"steering": [add("a", 0.3)], "temperature": 2, "max_tokens": 2}
        for seed in range(3)
    ]
    for request, together in zip(requests, bench.client.batch(requests), strict=True):
        [alone] = bench.client.batch([request])
        assert together.token_ids and together.token_ids == alone.token_ids


def test_the_largest_accepted_steering_leaves_later_requests_intact(bench):
    prompt = bench.oracle.random_tokens(600, BLOCK + 4)
    for alpha in (3e38, 1e30, 1e20, 1e15):
        with pytest.raises(InvalidRequestError, match="overflow"):
            bench.client.complete(prompt, [add("a", alpha)], max_tokens=2)
    request = {"prompt": prompt, "choices": [" Yes indeed"]}
    sweep = [[add("a", 0.99e15 / bench.scale)], [{"vector_id": "a", "op": "ablate", "alpha": 9e8}]]
    for result in bench.client.batch([request] * 3, sweep):
        assert np.isfinite(result.choice_logprobs).all()
    bench.generate(([prompt[:5], prompt[:9]], []), tokens=2)


def test_repeated_text_matches_when_it_could_be_drafted(bench):
    prompt = bench.oracle.random_tokens(700, 4) * 6
    bench.generate(*(([prompt], [add("a", 0.2, p)]) for p in ("prompt", "generation")), tokens=8)
    if "--speculative-config" in bench.stack.flags:
        forced = {"allowed_token_ids": prompt[:1]}  # so that drafts are made and accepted
        bench.generate(([prompt], [add("a", 0.5, "generation")], forced), tokens=12)
        assert metric(bench.server, "vllm:spec_decode_num_accepted_tokens") > 0
