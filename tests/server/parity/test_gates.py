"""Gates, markers and read-outs, which depend on what the model computes and writes."""

import numpy as np
import pytest

from steerline import InvalidRequestError
from tests.server.parity.cases import add, one_engine
from tests.support.checkpoints import SMOL
from tests.support.parity import BLOCK, TOLERANCE
from tests.support.servers import metric

MARKERS = ["<repo_name>", "<reponame>"]  # two tokens that no ordinary text holds
BETWEEN = {"between": MARKERS}


def dynamic(bench):
    if "-pp" in bench.stack.flags:
        for steering in ([add("a", 1, BETWEEN)], [add("a", 1, when={"vector_id": "b", "min": 0})]):
            with pytest.raises(InvalidRequestError, match="pipeline"):
                bench.client.complete("Hello", steering)
        pytest.skip("gates, markers and read-outs are refused")
    return bench.oracle.tokenizer.convert_tokens_to_ids(MARKERS)


def gate(bench, name, prompt, share, hold=False, layer=None):
    """It fires at about this share of a prompt's positions."""
    when = {"vector_id": name, "hold": hold} | ({} if layer is None else {"layer": layer})
    bench.oracle.run(prompt, len(prompt), [add("a", 0, when=when | {"min": 0})])
    # Just off any value that was seen, so that rounding cannot decide.
    return when | {"min": float(np.quantile(bench.oracle.probed[0][1:], 1 - share)) + 0.01}


def test_gates_markers_and_read_outs_match_when_chunked_preempted_and_cached(bench):
    """Replies are drawn from a few tokens, so markers open and close, and drafts are made."""
    opening, closing = dynamic(bench)
    quick = bench.stack.model == SMOL or bench.stack.env is not dict
    before = metric(bench.server, "vllm:num_preemptions")
    requests = []
    for n in range(8 * (2 if "-dp" in bench.stack.flags else 1)):
        length = bench.stack.chunk + 7 if n == 7 else 2 * BLOCK - 6 if n % 2 else BLOCK - 6
        prompt = bench.oracle.random_tokens(3100 + n, length)
        prompt[3], prompt[8], prompt[-3] = opening, closing, opening if n % 3 else 200
        held = gate(bench, "early", prompt, 0.2, hold=True)
        each = gate(bench, "b", prompt, 0.5)
        steering = [
            [add("a", 0.5, BETWEEN)],
            [add("a", 0.5, when=held)],
            [add("a", 0.5, when=each), add("b", 0.3, {"reply": [2, 6]}, when=held)],
            [add("a", 0.4, BETWEEN, when=held), add("deep", 0.2, {"between": MARKERS[::-1]})],
        ][n // 2 % 4]
        fields = {"project_onto": ["a", "early"], "seed": n, "temperature": 2}
        fields["allowed_token_ids"] = [opening, closing, *prompt[4:7]]
        if bench.stack.model == SMOL and n < 2:  # a real model writes a marker only if it must
            fields |= {"allowed_token_ids": [opening, closing], "frequency_penalty": 2}
        requests.append(([prompt], steering, fields))
    choices = [r.choices[0] for r in bench.generate(*requests, tokens=10 if quick else 14)]
    assert metric(bench.server, "vllm:num_preemptions") > before
    marked = [token for choice in choices[:2] + choices[6:8] for token in choice.token_ids[:-1]]
    assert {opening, closing} <= set(marked)
    assert any(at for choice in choices for at in choice.model_extra.get("fired_at", ()))
    for request in requests[1 :: 4 if quick else 2]:  # alone, and then from the cache
        bench.generate(request, tokens=3)
        [response] = bench.generate(request, tokens=4)
        assert "-dp" in bench.stack.flags or response.usage.prompt_tokens_details.cached_tokens
    if "--speculative-config" in bench.stack.flags:
        drafted = metric(bench.server, "vllm:spec_decode_num_draft_tokens")
        assert 0 < metric(bench.server, "vllm:spec_decode_num_accepted_tokens") < drafted


def test_a_later_turn_reuses_only_what_was_gated_and_selected_alike(bench):
    one_engine(bench)
    opening, _ = dynamic(bench)
    prompt = bench.oracle.random_tokens(3200, 2 * BLOCK - 3)
    prompt[BLOCK + 5] = opening
    always = {"vector_id": "early", "min": -1e9}
    assert bench.cached(prompt, []) == 0
    for steering, first, second in [
        ([add("a", 0.5, when=always | {"hold": True})], BLOCK, BLOCK),
        ([add("a", 0.5, {"reply": [0, 2]})], BLOCK, BLOCK),
        ([add("a", 0.5, BETWEEN)], BLOCK, BLOCK),
        ([add("a", 0.5, {"tokens": [BLOCK, 2 * BLOCK - 1]})], BLOCK, 2 * BLOCK),
        ([add("a", 0.5, when=always)], 0, 2 * BLOCK),
        ([add("a", 0.5, when=always | {"min": 1e9})], 0, 2 * BLOCK),
    ]:
        bench.cached(prompt[: BLOCK + 1], [])
        prompt[-1] += 1  # or two steerings that give one reply would share its second turn
        assert bench.cached(prompt, steering, tokens=5) == first, steering
        assert bench.cached([*prompt, *bench.reply, 500], steering) == second, steering


def test_a_gated_sweep_shares_its_trunk_and_equals_its_replay(bench):
    opening, closing = dynamic(bench)
    oracle, before = bench.oracle, metric(bench.server, "steerline:trunk_rows_saved")
    prompt = oracle.random_tokens(3300, 14)
    prompt[4], prompt[9] = opening, closing
    each, held = gate(bench, "early", prompt, 0.5), gate(bench, "early", prompt, 0.4, hold=True)
    common = add("deep", 0.05, {"tokens": [2, None]}, layers=[0])
    sweep = [[common, add("a", 0.4, when=when)] for when in (each, held)]
    sweep += [[common, add("a", -0.4, when=each)], [common, add("a", 0.4, BETWEEN)], [common]]
    reads, choice = ["early", "a"], " No, it is not so"
    request = {"prompt": prompt, "project_onto": reads, "ignore_eos": True}
    cells = bench.client.batch([request], sweep, max_tokens=4, temperature=0)
    scored = bench.client.batch([{"prompt": prompt, "choices": [choice]}], sweep)
    for cell, score, steering in zip(cells, scored, sweep, strict=True):
        expected = oracle.score(prompt, choice, steering)
        assert score.choice_logprobs == pytest.approx([expected], abs=TOLERANCE), steering
        tokens = prompt + cell.token_ids[:-1]
        oracle.run(tokens, len(prompt), steering)
        bench.check_trace(cell.model_dump(), len(prompt), reads)
        where = {"positions": "generation", "reply_start": len(prompt), "pooling": "none"}
        [replay] = bench.client.activations(
            [tokens], project_onto=reads, steering=steering, **where
        )
        for name in reads:
            assert replay.projections[name] == pytest.approx(cell.projections[name], abs=TOLERANCE)
    assert (metric(bench.server, "steerline:trunk_rows_saved") > before) == bench.stack.shares
