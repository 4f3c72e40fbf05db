"""Before serving, prove on the real engine path that the hook is there.

A stale compile cache or an unusual architecture drops a hook without any error.
"""

import asyncio
from dataclasses import replace

import numpy as np

from steerline.errors import SteerlineError
from steerline_server.api.vllm.engine import Engine, Prompt, reading_params
from steerline_server.engine.order import Edit, Order, Phase, Projection, Share

LENGTH = 12  # shorter than a KV block, so the prefix cache plays no part
NORM = 1e4  # felt by any model, and within float16


async def check(engine: Engine, share: bool) -> None:
    random = np.random.default_rng(0)
    tokens, watched = random.integers(engine.vocabulary, size=(2, LENGTH)).tolist()
    direction = random.normal(size=engine.layout.width)
    direction /= np.linalg.norm(direction)
    rows = np.array([0 * direction, NORM * direction, direction], np.float32).tobytes()

    async def logprobs(edit: Edit | None, at: int, share: Share = Share.NEVER) -> np.ndarray:
        """Steer from position `at` on and read there: the prompt's end, or the first decode."""
        phase = Phase((edit,), repr(edit).encode()) if edit else Phase()
        scores = tuple((at, token) for token in watched)
        order = Order(rows if edit else b"", Phase(), phase, at, True, share, scores=scores)
        prompt = Prompt(tokens, {"type": "token"}, reading_params(at - LENGTH + 2))
        return (await engine.run(prompt, order)).readout

    first, last = engine.layout.layers[0], engine.layout.layers[-1]
    add = Edit(first, (), 1)
    probes = [add, replace(add, layer=last)]
    if engine.layout.projections:
        probes.append(Edit(last, (Projection(2, 1, NORM, NORM),), None))
    for step, at in (("decode", LENGTH), ("prefill", LENGTH - 1)):
        plain = await logprobs(None, at)
        noise = _distance(plain, await logprobs(replace(add, add=0), at))
        steered = await asyncio.gather(*(logprobs(probe, at) for probe in probes))
        effect = min(_distance(plain, result) for result in steered)
        if not effect > max(0.01, 10 * noise):
            raise _failure(
                f"in a {step} step a probe moved the logits by {effect:.3g} and zero by {noise:.3g}"
            )
    if share:
        # Several pairs, since the first request may have a step to itself.
        siblings = [logprobs(edit, LENGTH - 1, Share.ALWAYS) for edit in (None, add) * 3]
        shared = await asyncio.gather(*siblings)
        error = max(map(_distance, shared, (plain, steered[0]) * 3))
        if not error < _distance(plain, steered[0]) / 4:
            raise _failure(
                f"the shared trunk moved the logits by {error:.3g} (see --no-shared-trunk)"
            )


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a - b).mean())


def _failure(what: str) -> SteerlineError:
    return SteerlineError(
        f"Steering failed its self-check on this model, so nothing is served: {what}."
    )
