"""Before serving, measure on the real engine path that steering arrives at its full size.

A stale compile cache or an unusual architecture drops or distorts a hook without any error. So
each steerable layer gets a probe twice, by the path that requests take and by the plain one of
`engine/reference.py`, and both must move the log-probabilities alike.
"""

import asyncio
import logging
from collections.abc import Iterable

import numpy as np

from steerline.errors import SteerlineError
from steerline_server.api.vllm.engine import Engine
from steerline_server.api.vllm.prompts import Prompt, reading_params
from steerline_server.engine.order import Edit, Order, Phase, Projection, Share

logger = logging.getLogger("vllm.steerline")

LENGTH = 8  # shorter than a KV block, so the prefix cache plays no part
WATCHED = 64  # tokens, at each position
SIZE = 0.5  # of the stream's norm: well above rounding, and not so large that more looks the same
FELT = 1e-4  # the least change in the watched log-probabilities that counts as an effect
# How far the two paths may differ, as a share of the probe's effect.
EXACT, ROUNDED = 0.02, 0.3  # in float32; in anything narrower

Probe = tuple[Edit, bytes]  # and its rows


async def check(engine: Engine, share: bool) -> None:
    meter = _Meter(engine)
    [plain] = await meter.read([None], reference=True)
    norms = await engine.stream_norms()
    if lost := sorted(set(range(engine.model.depth or 0)) - set(norms)):
        raise _failure(f"the hook on layer {lost[0]} did not run (weight offloading removes it)")
    probes = meter.probes(norms)
    expected = await meter.read(probes.values(), reference=True)
    effects = _distance(expected, plain).clip(min=FELT)  # [probes, positions]
    errors = _distance(await meter.read(probes.values()), expected) / effects
    errors[effects <= FELT] = 1  # a probe that moves nothing proves nothing
    allowed = EXACT if engine.exact else ROUNDED

    def judge(what: str, error: float) -> None:
        if not error <= allowed:
            size = min(error, 9.99)
            raise _failure(f"{what} is off by {size:.0%} of its effect, and {allowed:.0%} passes")

    # Medians, since in 16 bits a mixture of experts now and then picks another expert.
    prefills = np.median(errors[:, :-1], 1)
    judge(f"{[*probes][prefills.argmax()]}, in a prefill,", prefills.max())
    judge("a probe in a decoding step", np.median(errors[:, -1]))
    if share:  # several, since the first request may have a step to itself
        siblings = await meter.read([*probes.values()][-1:] * 3 + [None] * 3, share=Share.ALWAYS)
        errors = _distance(siblings, np.repeat([expected[-1], plain], 3, 0)) / effects[-1]
        judge("a probe on the shared trunk (see --no-shared-trunk)", np.median(errors, 1).max())
    logger.info("Self-check passed: each probe is within %.2g of its effect.", prefills.max())


class _Meter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._random = engine, np.random.default_rng(0)
        ordinary = min(engine.vocabulary, 20_000)  # special tokens may stand for an image
        *self._tokens, self._next = self._random.integers(
            ordinary // 20, ordinary, LENGTH + 1
        ).tolist()
        watched = self._random.integers(engine.vocabulary, size=WATCHED).tolist()
        # The first token is left alone: its norm is about 100 times the others'.
        self._scores = tuple((at, token) for at in range(1, LENGTH + 1) for token in watched)

    def probes(self, norms: dict[int, float]) -> dict[str, Probe]:
        """An add on every steerable layer, and a clamp on the middle one."""
        layout, probes = self._engine.layout, {}
        unit = self._random.normal(size=layout.width).astype(np.float32)
        unit /= np.linalg.norm(unit)
        for layer in layout.layers:
            add = SIZE * norms[layer] * unit
            probes[f"an add at layer {layer}"] = Edit(layer, (), 0), add.tobytes()
        if layout.projections:
            layer = layout.layers[len(layout.layers) // 2]
            clamp = Projection(0, 1, SIZE * norms[layer], SIZE * norms[layer])
            probes[f"a clamp at layer {layer}"] = Edit(layer, (clamp,), None), unit.tobytes()
        return probes

    async def read(
        self, probes: Iterable[Probe | None], reference: bool = False, share: Share = Share.NEVER
    ) -> np.ndarray:
        """Log-probabilities, [probes, positions, watched]. The last position is a decoding step."""

        async def one(probe: Probe | None) -> np.ndarray:
            phase = Phase((probe[0],), repr(probe).encode()) if probe else Phase()
            rows = probe[1] if probe else b""
            order = Order(
                rows, Phase(), phase, 1, True, share, scores=self._scores, reference=reference
            )
            prompt = Prompt(self._tokens, {"type": "token"}, reading_params(2, only=self._next))
            # The first replica is the one that `stream_norms` asks.
            output = await self._engine.run(prompt, order, replica=0)
            return output.readout.reshape(LENGTH, WATCHED)

        return np.array(await asyncio.gather(*map(one, probes)))


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(a - b, axis=-1)


def _failure(what: str) -> SteerlineError:
    return SteerlineError(
        f"Steering failed its self-check on this model, so nothing is served: {what}."
    )
