"""The production stack against Transformers. In 16 bits the yardstick is rounding itself."""

import httpx
import numpy as np
import torch

from steerline import Client
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import Oracle
from tests.support.servers import metric

CHOICES = [" Yes", " No", " Maybe so", " Never again", " Always", " Soon", " Well, it is not"]


def test_the_production_stack_is_compiled_and_asynchronous(production):
    log = production.log.read_text()
    assert "Scheduling with AsyncSteeringScheduler" in log
    assert "CompilationMode.NONE" not in log
    info = httpx.get(f"{production.url}/v1/info").json()
    assert (info["vllm_version"].partition("+")[0], info["dtype"]) == ("0.36.0", "bfloat16")


def test_bfloat16_is_as_close_to_float32_as_transformers_own_bfloat16_is(production):
    exact, rounded = (Oracle(tiny_checkpoint("qwen2"), t) for t in (torch.float32, torch.bfloat16))
    vector = exact.random_vector("a", [exact.layer], 1)
    rounded.vectors, scale = exact.vectors, float(exact.scales[exact.layer])
    sweep = [
        [{"vector_id": "a", "alpha": 0.5}],
        [{"vector_id": "a", "alpha": -0.5, "positions": "generation"}],
        [{"vector_id": "a", "op": "ablate", "alpha": 6}],
        [{"vector_id": "a", "op": "clamp", "min": 0.5 * scale}],
    ]
    prompt = exact.random_tokens(0, 24)
    with Client(production.url) as client:
        client.push_vector("a", vector, replace=True)
        cells = client.batch([{"prompt": prompt, "choices": CHOICES}], sweep)
    assert metric(production, "steerline:trunk_rows_saved") > 0
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "temperature": 0, "logprobs": 0}
    for steering, cell in zip(sweep, cells, strict=True):
        fields = body | {"steering": steering, "return_token_ids": True}
        response = httpx.post(f"{production.url}/v1/completions", json=fields, timeout=300)
        [reply] = response.json()["choices"]

        def expected(oracle, entries, tokens=reply["token_ids"]):
            scores = [oracle.score(prompt, choice, entries) for choice in CHOICES]
            return np.array([*scores, *oracle.logprobs(prompt, tokens, entries)])

        truth = expected(exact, steering)
        found = cell.choice_logprobs + reply["logprobs"]["token_logprobs"]
        error, rounding, effect = (
            np.linalg.norm(other - truth)
            for other in (found, expected(rounded, steering), expected(exact, []))
        )
        assert error < 2 * rounding and error < effect / 10, steering
