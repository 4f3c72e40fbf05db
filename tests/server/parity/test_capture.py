"""Activations are the blocks' outputs."""

import asyncio

import numpy as np
import pytest

from steerline import InvalidRequestError
from tests.server.parity.cases import add
from tests.support.parity import BLOCK, TOLERANCE


def relative_error(found, expected):
    return (np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def test_activations_match_block_outputs(bench):
    oracle, client = bench.oracle, bench.client
    texts = ["The tide came in, and " * 26 + "went out.", "A short one."]
    if "-pp" in bench.stack.flags:
        with pytest.raises(InvalidRequestError, match="pipeline"):
            client.activations(texts)
        return
    tokens = [oracle.tokenizer.encode(text) for text in texts]
    assert len(tokens[0]) > bench.stack.chunk
    bench.generate((tokens[:1], []), tokens=1)  # warms the cache
    layers, steering = [0, oracle.layer, oracle.depth - 1], [add("deep", 0.3, layers=[1])]
    for pooling, pool, entries in [
        ("mean", lambda h: h[1:].mean(0), []),
        ("last", lambda h: h[-1], steering),
        ("none", lambda h: h[1:], steering),
    ]:
        found = client.activations(texts, layers=layers, pooling=pooling, steering=entries)
        for item, ids in zip(found, tokens, strict=True):
            streams = oracle.run(ids, len(ids), entries)[1]
            for layer in layers:
                assert relative_error(item.layers[layer], pool(streams[layer])) < TOLERANCE
    unit = oracle.vectors["a"][oracle.layer] / bench.scale
    along = oracle.run(tokens[1], len(tokens[1]))[1][oracle.layer, 1:] @ unit
    for pooling, expected in [("none", along), ("mean", along.mean())]:
        [item] = client.activations(texts[1:], project_onto=["b", "a"], pooling=pooling)
        assert item.projections["a"] == pytest.approx(expected, abs=TOLERANCE * bench.scale)


def test_an_early_exit_leaves_nothing_for_others_to_hit(bench):
    if "-pp" in bench.stack.flags:
        pytest.skip("activations are refused")
    text = "Seven herons stood in the shallows. " * 6
    bench.client.activations([text], layers=[0])
    assert bench.cached(bench.oracle.tokenizer.encode(text), []) == 0


def test_activations_are_right_beside_generation_that_preempts_them(bench):
    if "-pp" in bench.stack.flags:
        pytest.skip("activations are refused")
    oracle = bench.oracle
    texts = [f"Day {i}: " + "the rain kept on, " * 40 for i in range(4)]
    prompts = [oracle.random_tokens(950 + i, 2 * BLOCK - 2) for i in range(3)]

    async def both():
        capture = asyncio.to_thread(bench.client.activations, texts, layers=[1])
        generate = asyncio.to_thread(bench.generate, (prompts, [add("a", 0.4)]), tokens=4)
        return (await asyncio.gather(capture, generate))[0]

    for item, text in zip(asyncio.run(both()), texts, strict=True):
        ids = oracle.tokenizer.encode(text)
        assert (
            relative_error(item.layers[1], oracle.run(ids, len(ids))[1][1, 1:].mean(0)) < TOLERANCE
        )
