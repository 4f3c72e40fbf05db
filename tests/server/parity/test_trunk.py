"""Sharing the trunk's rows and KV pages changes no result."""

import random

import httpx
import pytest

from tests.server.parity.cases import add, one_engine, ops
from tests.support import floods
from tests.support.checkpoints import SMOL
from tests.support.parity import BLOCK, TOLERANCE
from tests.support.servers import metric, wait_until


def random_sweep(bench, seed):
    choose = random.Random(seed)
    stem = bench.oracle.random_tokens(seed, 40)
    prompts = [
        stem[: choose.randint(2, 24)] + bench.oracle.random_tokens(seed + 1, choose.randint(0, 12))
        for _ in range(2)
    ]

    def entry():
        positions = choose.choice(
            ["all", "all", "generation", {"tokens": [0, -1]}, {"tokens": [1, 9]}]
        )
        layers = choose.sample(list(bench.oracle.vectors["deep"]), choose.randint(1, 2))
        return choose.choice(
            [*ops(bench.scale, positions), add("deep", 0.3, positions, layers=layers)]
        )

    choices = choose.sample([" Yes", " No", " No, it is not", " No, never", " Yes it is"], 2)
    sweep = [[entry() for _ in range(choose.randint(0, 2))] for _ in range(3)]
    return [{"prompt": prompt, "choices": choices} for prompt in prompts], sweep


def test_sharing_changes_no_score(bench):
    saved = "steerline:trunk_rows_saved"
    before = metric(bench.server, saved)
    for seed in range(2 if bench.stack.model == SMOL or bench.stack.env is not dict else 12):
        requests, sweep = random_sweep(bench, 1000 + 2 * seed)
        shared = bench.client.batch(requests, sweep)
        saved_so_far = metric(bench.server, saved)
        # One choice and one salt for each request leaves nothing to share.
        alone = [
            {**request, "choices": [choice], "steering": condition}
            for request in requests
            for condition in sweep
            for choice in request["choices"]
        ]
        salted = [{**request, "cache_salt": f"{seed}-{i}"} for i, request in enumerate(alone)]
        unshared = [result.choice_logprobs[0] for result in bench.client.batch(salted)]
        assert metric(bench.server, saved) == saved_so_far
        found = [score for result in shared for score in result.choice_logprobs]
        expected = [bench.oracle.score(r["prompt"], *r["choices"], r["steering"]) for r in alone]
        assert found == pytest.approx(unshared, abs=TOLERANCE)
        assert found == pytest.approx(expected, abs=TOLERANCE)
    assert (metric(bench.server, saved) > before) == bench.stack.shares


def test_replies_decode_correctly_from_a_shared_prefill(bench):
    before = metric(bench.server, "steerline:trunk_rows_saved")
    prompt = bench.oracle.random_tokens(800, 20)
    sweep = [
        [],
        *([add("a", alpha, p)] for p in ("all", "generation") for alpha in (-0.5, 0.3, 0.6)),
    ]
    for result in bench.client.batch([{"prompt": prompt}], sweep, max_tokens=4, temperature=0):
        reply = result.token_ids
        table, _ = bench.oracle.run(prompt + reply[:-1], len(prompt), sweep[result.condition])
        assert table[range(len(reply)), reply] == pytest.approx(table.max(1), abs=TOLERANCE)
    if bench.stack.shares and "-pp" not in bench.stack.flags:  # the count is the last stage's
        assert metric(bench.server, "steerline:trunk_rows_saved") > before


def test_shared_pages_change_no_reply_and_no_next_turn(bench):
    """Seeded sweeps on prompts of several pages, beside a capture and a sweep that hangs up."""
    one_engine(bench)
    oracle, client = bench.oracle, bench.client
    before = metric(bench.server, "steerline:trunk_pages_saved")
    for seed in range(1 if bench.stack.model == SMOL or bench.stack.env is not dict else 6):
        choose, (_, sweep) = random.Random(seed), random_sweep(bench, 2000 + seed)
        sweep += [[add("a", 0.3)], [add("a", -0.3), add("deep", 0.2, layers=[1])]]
        prompt = oracle.random_tokens(2000 + seed, choose.randint(2 * BLOCK - 2, 3 * BLOCK + 2))
        request = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True, "temperature": 0}
        abandoned = {"requests": [request | {"max_tokens": 99}], "sweep": [[add("b", 0.5)]] * 3}
        with floods.sent(bench.server.url, "POST /v1/batch", abandoned):
            if "-pp" not in bench.stack.flags:
                client.activations([oracle.tokenizer.decode(prompt)], layers=[0])
        cells = client.batch([request], sweep)
        turns = [
            {"prompt": [*prompt, *cell.token_ids, 500], "choices": [" No, never"], "steering": one}
            for cell, one in zip(cells, sweep, strict=True)
        ]
        for cell, turn, scored in zip(cells, turns, client.batch(turns), strict=True):
            reply, steering = cell.token_ids, turn["steering"]
            table, _ = oracle.run(prompt + reply[:-1], len(prompt), steering)
            assert table[range(len(reply)), reply] == pytest.approx(table.max(1), abs=TOLERANCE)
            expected = oracle.score(turn["prompt"], *turn["choices"], steering)
            assert scored.choice_logprobs == pytest.approx([expected], abs=TOLERANCE), steering
    assert (metric(bench.server, "steerline:trunk_pages_saved") > before) == bench.stack.banded
    wait_until(lambda: metric(bench.server, "vllm:kv_cache_usage_perc") == 0)  # none has leaked


def test_second_turns_find_their_first_in_a_cramped_cache(bench):
    oracle = bench.oracle
    prompts = [oracle.random_tokens(2400 + n, 2 * BLOCK - 3) for n in range(3)]
    requests = [{"prompt": prompt, "follow_up": " Are you sure?"} for prompt in prompts]
    sweep = [[add("a", alpha)] for alpha in (-0.3, 0.2, 0.4)]
    options = {"max_tokens": 5, "ignore_eos": True, "temperature": 0}
    for cell in bench.client.batch(requests, sweep, **options):
        prompt = prompts[cell.index] + cell.token_ids + oracle.tokenizer.encode(" Are you sure?")
        reply = cell.follow_up.token_ids
        table, _ = oracle.run(prompt + reply[:-1], len(prompt), sweep[cell.condition])
        assert table[range(len(reply)), reply] == pytest.approx(table.max(1), abs=TOLERANCE)
        assert cell.follow_up.usage.cached_tokens == 2 * BLOCK
    [cell] = bench.client.batch([requests[0] | {"follow_up": " no" * 200}], **options)
    assert cell.token_ids and cell.follow_up.error.reason == "context_length_exceeded"
    wait_until(lambda: metric(bench.server, "vllm:kv_cache_usage_perc") == 0)  # it never came


def test_cells_with_one_long_beginning_run_side_by_side(bench):
    """The beginning fills over half of the cache, so admission must see that it is held once."""
    if bench.stack.model != "qwen2" or bench.stack.flags or bench.stack.env is not dict:
        pytest.skip("it counts one plain engine's steps")
    document, steps = (
        bench.oracle.random_tokens(2300, 6 * BLOCK),
        "vllm:iteration_tokens_total_count",
    )
    requests = [{"prompt": [*document, 500 + n], "steering": [add("a", 0.3)]} for n in range(3)]
    before = metric(bench.server, steps)
    bench.client.batch(requests, max_tokens=24, ignore_eos=True)
    assert metric(bench.server, steps) - before < 2 * 24


def test_concurrent_requests_share_the_trunk_but_not_across_salts(bench):
    one_engine(bench)
    counters = "steerline:trunk_rows_saved", "steerline:trunk_pages_saved"
    prompt = bench.oracle.random_tokens(2100, BLOCK + 1)
    for salted in (True, False):
        before = sum(metric(bench.server, name) for name in counters)
        requests = [
            ([prompt], [add("a", 0.1 * n)], {"cache_salt": f"salt-{n * salted}"})
            for n in range(1, 7)
        ]
        responses = bench.generate(*requests, tokens=4)
        assert not any(response.kv_transfer_params for response in responses)
        saved = sum(metric(bench.server, name) for name in counters) > before
        assert not saved if salted else saved or not bench.stack.banded


def test_a_shared_prompts_own_logprobs_are_whole(bench):
    """As lm-evaluation-harness asks for them. The copies arrive together, and so share."""
    prompt, steering = bench.oracle.random_tokens(2200, 24), [add("a", 0.4)]
    body = {"prompt": [prompt] * 3, "max_tokens": 1, "echo": True, "logprobs": 0}
    url = f"{bench.server.url}/v1/completions"
    response = httpx.post(url, json=body | {"steering": steering}, timeout=300)
    expected = bench.oracle.logprobs(prompt[:1], prompt[1:], steering)
    for choice in response.json()["choices"]:
        assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(expected, abs=TOLERANCE)
