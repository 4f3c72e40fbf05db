"""Before serving, measure on the real engine path that steering arrives at its full size.

A stale compile cache or an unusual architecture drops or distorts a hook without any error. So
each steerable layer gets a probe twice, by the path that requests take and by the plain one of
`engine/reference.py`, and both must move the log-probabilities alike.
"""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from steerline.errors import SteerlineError
from steerline_server.api.steering.trace import Trace
from steerline_server.api.vllm.engine import Engine
from steerline_server.api.vllm.prompts import Prompt, reading_params
from steerline_server.engine.order import Edit, Gate, Order, Probe, Projection, Segment, Share

logger = logging.getLogger("vllm.steerline")

LENGTH = 8  # shorter than a KV block, so the prefix cache plays no part
WATCHED = 64  # tokens, at each position
SIZE = 0.5  # of the stream's norm: well above rounding, and not so large that more looks the same
FELT = 1e-4  # the least change in the watched log-probabilities that counts as an effect
# How far the two paths may differ, as a share of the probe's effect.
EXACT, ROUNDED = 0.02, 0.3  # in float32; in anything narrower


async def check(engine: Engine, share: bool) -> dict[int, float]:
    """Returns the stream's usual norm at each layer, which it measures on the way."""
    meter = _Meter(engine)
    [plain] = await meter.read([Order()], reference=True)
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
        siblings = await meter.read([*probes.values()][-1:] * 3 + [Order()] * 3, share=Share.ALWAYS)
        errors = _distance(siblings, np.repeat([expected[-1], plain], 3, 0)) / effects[-1]
        judge("a probe on the shared trunk (see --no-shared-trunk)", np.median(errors, 1).max())
    if engine.layout.reads and engine.layout.projections:
        judge("a read-out", await meter.misread(probes[[*probes][-1]]))
    logger.info("Self-check passed: each probe is within %.2g of its effect.", prefills.max())
    return norms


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

    def probes(self, norms: dict[int, float]) -> dict[str, Order]:
        """An add on every steerable layer; on the middle one, also a gated add and a clamp."""
        layout, probes = self._engine.layout, {}
        unit = self._random.normal(size=layout.width).astype(np.float32)
        unit /= np.linalg.norm(unit)

        def applying(edit: Edit, row: np.ndarray, *gates: Gate) -> Order:
            """From position 1 on. Only the last lane has the edit, so a gate must fire."""
            keys = ((edit.layer, repr(edit).encode() + row.tobytes()),)
            lanes = ((),) * (3 if gates else 1) + ((edit,),)
            return Order(
                row.tobytes(), lanes, (Segment(), Segment(1, 1 << len(gates), keys)), gates
            )

        adds = {n: (Edit(n, (), 0), np.float32(SIZE * norms[n]) * unit) for n in layout.layers}
        for layer, add in adds.items():
            probes[f"an add at layer {layer}"] = applying(*add)
        layer = layout.layers[len(layout.layers) // 2]
        if layout.gates:
            always = Gate(layout.layers[0], 0, -np.inf, np.inf, False)
            probes[f"a gated add at layer {layer}"] = applying(*adds[layer], always)
        if layout.projections:
            clamp = Projection(0, 1, SIZE * norms[layer], SIZE * norms[layer])
            probes[f"a clamp at layer {layer}"] = applying(Edit(layer, (clamp,), None), unit)
        return probes

    async def read(
        self, probes: Iterable[Order], reference: bool = False, share: Share = Share.NEVER
    ) -> np.ndarray:
        """Log-probabilities, [probes, positions, watched]. The last position is a decoding step."""
        orders = (replace(probe, share=share, reference=reference) for probe in probes)
        return np.array(await asyncio.gather(*map(self._run, orders)))

    async def misread(self, clamping: Order) -> float:
        """How far a read-out of a clamped direction is from where the clamp holds it."""
        [edit], trace = clamping.lanes[-1], Trace([], ["clamped"])
        await self._run(replace(clamping, reads=(Probe(edit.layer, 0),)), trace)
        found = np.array(trace.take()["projections"]["clamped"])
        return np.abs(found / edit.projections[0].low - 1).max()

    async def _run(self, order: Order, trace: Trace | None = None) -> np.ndarray:
        order = replace(order, boundary=1, bulk=True, scores=self._scores)
        prompt = Prompt(self._tokens, {"type": "token"}, reading_params(2, only=self._next))
        # The first replica is the one that `stream_norms` asks.
        output = await self._engine.run(prompt, order, trace, replica=0)
        return output.readout.reshape(LENGTH, WATCHED)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.norm(a - b, axis=-1)


def _failure(what: str) -> SteerlineError:
    return SteerlineError(
        f"Steering failed its self-check on this model, so nothing is served: {what}."
    )
