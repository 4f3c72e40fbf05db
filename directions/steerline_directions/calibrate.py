"""The alphas between which a vector leaves the model coherent. docs/playground.md has the method.

Too much steering ends in nonsense, which shows as divergence, or in loops, which divergence
misses and repetition shows.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from pydantic import BaseModel

from steerline import Client, Steer, SteerlineError
from steerline.cli.flags import Options, panel
from steerline.errors import error_for
from steerline.wire import BatchItem, BatchResult, conversation
from steerline_directions.vector import Vector

PROMPTS = (
    "Explain how a bicycle pump works.",
    "Describe the water cycle.",
    "How do I cook rice?",
    "What does a librarian do all day?",
    "Write a short note asking a neighbour to collect a parcel.",
    "Tell me about the Moon.",
    "What is the difference between a map and a globe?",
    "How is paper made?",
)
RUNGS = 10  # of a ladder, evenly spaced up to an alpha that is known to be too much
DOUBLINGS = 30  # enough for a unit vector in a stream of any norm
LADDERS = 10  # each spans at most 0.3 of the last

_limit = panel("Limits")


class Limits(Options):
    prompts: list[str] = _limit([*PROMPTS], "Repeatable.", "--prompt", shown="eight neutral ones")
    max_tokens: int = _limit(64, "Of each reply.", ge=1)
    max_divergence: float = _limit(1.0, "In nats a token.", gt=0)
    max_repetition: float = _limit(0.15, "The rise in the share of repeated trigrams.", ge=0, le=1)


class Rung(BaseModel):
    alpha: float
    divergence: float  # nats a token that the unsteered replies lose in log-probability
    repetition: float | None = None  # rise in the share of repeated trigrams; None if diverged


class Calibration(Limits):
    """Stored as `calibration` in a vector's provenance."""

    version: int = 1
    alpha_min: float
    alpha_max: float
    sha256: str  # of the vector
    model: str
    rungs: list[Rung]  # up to the first past each end


def calibrate(client: Client, vector_id: str, *, store: bool = True, **given: Any) -> Calibration:
    """Measure a served vector and, with `store`, record its range. Other keywords are `Limits`."""
    limits = Limits.parse(given)
    sha256 = client.get_vector(vector_id).sha256
    probe = _Probe(client, sha256, limits)
    negative, positive = (_climb(probe, vector_id, start) for start in (-0.25, 0.25))
    calibration = Calibration(
        alpha_min=min(rung.alpha for rung in negative if probe.passes(rung)),
        alpha_max=max(rung.alpha for rung in positive if probe.passes(rung)),
        sha256=sha256,
        model=client.info().served_name,
        rungs=negative[::-1] + positive,
        **dict(limits),
    )
    if store:
        record(client, vector_id, calibration)
    return calibration


def record(client: Client, vector_id: str, calibration: Calibration) -> None:
    """Provenance is outside the hash, so receipts, presets and runs are not affected."""
    vector = Vector.from_bytes(client.pull_vector(vector_id))
    if vector.sha256 != calibration.sha256:
        raise SteerlineError(f"Vector {vector_id!r} was replaced meanwhile. Calibrate it again.")
    provenance = {**vector.provenance, "calibration": calibration.model_dump()}
    client.push_vector(vector_id, replace(vector, provenance=provenance).to_bytes(), replace=True)


def repetition(tokens: Sequence[int]) -> float:
    """The share of trigrams seen earlier in a reply. One too short to have any has collapsed."""
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 1.0


class _Probe:
    """Measures alphas against the unsteered model's greedy replies."""

    def __init__(self, client: Client, sha256: str, limits: Limits) -> None:
        self.client, self.sha256, self.limits = client, sha256, limits
        self.requests = [BatchItem(messages=[*conversation(text)]) for text in limits.prompts]
        [replies] = self._run(self.requests, [0])
        self.unsteered_repetition = _mean_repetition(replies)
        self.tokens = sum(len(reply.token_ids or ()) for reply in replies if reply.text)
        self.scorings: list[BatchItem] = [
            {**self.requests[reply.index], "choices": [reply.text]}
            for reply in replies
            if reply.text
        ]
        if not self.scorings:
            raise SteerlineError("The unsteered model wrote nothing. Give other prompts.")
        self.unsteered_logprob = _logprob(*self._run(self.scorings, [0]))

    def score(self, alphas: Sequence[float]) -> list[Rung]:
        losses = [self.unsteered_logprob - _logprob(c) for c in self._run(self.scorings, alphas)]
        return [
            Rung(alpha=alpha, divergence=round(loss / self.tokens, 3))
            for alpha, loss in zip(alphas, losses, strict=True)
        ]

    def measure(self, alphas: Sequence[float]) -> list[Rung]:
        """Generating is the costly part, so it stops where the model has already diverged."""
        rungs = self.score(alphas)
        near = list(takewhile(lambda rung: rung.divergence <= self.limits.max_divergence, rungs))
        replies = self._run(self.requests, [rung.alpha for rung in near])
        for rung, cells in zip(near, replies, strict=True):
            rung.repetition = round(_mean_repetition(cells) - self.unsteered_repetition, 3)
        return rungs

    def passes(self, rung: Rung) -> bool:
        return rung.repetition is not None and rung.repetition <= self.limits.max_repetition

    def _run(self, requests: list[BatchItem], alphas: Sequence[float]) -> list[list[BatchResult]]:
        """Each alpha's cells."""
        if not alphas:
            return []
        sweep = [Steer(vector_id=f"sha256:{self.sha256}", alpha=alpha) for alpha in alphas]
        cells = self.client.batch(requests, sweep, max_tokens=self.limits.max_tokens, temperature=0)
        for cell in cells:
            if cell.error:
                raise error_for(cell.error.code, cell.error.message)
        return [cells[condition :: len(alphas)] for condition in range(len(alphas))]


def _climb(probe: _Probe, vector_id: str, start: float) -> list[Rung]:
    """One sign's rungs, from near zero to the first that fails."""
    for top in (start * 2**n for n in range(DOUBLINGS)):
        if probe.score([top])[0].divergence > probe.limits.max_divergence:
            break
    else:
        raise SteerlineError(
            f"No alpha up to {top:.3g} makes {vector_id!r} diverge. Check that it is not zero, "
            "or lower --max-divergence."
        )
    for _ in range(LADDERS):
        rungs = probe.measure([float(f"{top * n / RUNGS:.6g}") for n in range(1, RUNGS + 1)])
        passed = len(list(takewhile(probe.passes, rungs)))
        if passed >= 3:  # so the end is known to within a third
            return rungs[: passed + 1]
        top = rungs[passed].alpha
    raise SteerlineError(
        f"Even alpha {top:.3g} of {vector_id!r} fails. Raise --max-divergence or --max-repetition."
    )


def _logprob(cells: Sequence[BatchResult]) -> float:
    return sum(sum(cell.choice_logprobs or ()) for cell in cells)


def _mean_repetition(cells: Sequence[BatchResult]) -> float:
    return float(np.mean([repetition(cell.token_ids or ()) for cell in cells]))
