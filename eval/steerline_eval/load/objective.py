"""Whether a point met the latency objective, and the highest rate that did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steerline_eval.load.metrics import Summary
from steerline_eval.load.options import Point

MAX_GROWTH = 0.1  # of latency: the rate is more than a tenth above what the server can do
MAX_OVERRUN = 1.25  # of the time over which the requests arrived
PRECISION = 1.1  # a search ends when the rates that met and missed are this close
MAX_DOUBLINGS, MAX_HALVINGS = 14, 4


@dataclass(frozen=True)
class Result:
    point: Point
    summary: Summary
    missed: str | None = None  # why the objective was not met, where there is one

    @property
    def rate(self) -> float:
        return self.point.request_rate


def why_missed(summary: Summary, attainment: float, arrival_time: float) -> str | None:
    """A short burst can be fast at a rate that cannot last, so an open loop must also keep up."""
    if summary["attainment"] < attainment:
        return f"{summary['attainment']:.1%} of requests were within the limits"
    if not arrival_time:
        return None
    if summary["held_back"]:
        return "requests waited for a place under --max-concurrency"
    if (summary["latency_growth"] or 0) > MAX_GROWTH:
        return "latency kept growing"
    if summary["duration"] > MAX_OVERRUN * arrival_time:
        return "the server fell behind, or the run was too short to show that it keeps up"
    return None


@dataclass(frozen=True)
class Bracket:
    """The highest rate that met the objective, and the next above it. Either may be absent."""

    trials: list[Result]  # by rate
    met: Result | None
    missed: Result | None
    confirmed: bool  # that rate missed more than once
    against: list[Result]  # trials that missed at or below `met`, or met above it

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Bracket":
        """The rate that the fewest trials contradict, or else the higher.

        One stall can spoil a trial at any rate, but luck cannot hide a backlog.
        """
        ordered = sorted(results, key=lambda result: result.rate)

        def against(met: Result | None) -> list[Result]:
            return [r for r in ordered if bool(r.missed) == (r.rate <= (met.rate if met else 0))]

        candidates = [None, *(result for result in ordered if not result.missed)]
        met = min(reversed(candidates), key=lambda candidate: len(against(candidate)))
        above = [r for r in ordered if r.missed and r.rate > (met.rate if met else 0)]
        confirmed = len(above) > 1 and above[0].rate == above[1].rate
        return cls(ordered, met, next(iter(above), None), confirmed, against(met))

    def next_rate(self, start: float) -> float | None:
        """Double or halve until the rate is bracketed, then bisect. None ends the search.

        The miss that would end it is run again, since it may have been a stall.
        """
        low = self.met.rate if self.met else 0
        high = self.missed.rate if self.missed else math.inf
        if high == math.inf:
            return low * 2 if low < start * 2**MAX_DOUBLINGS else None
        if not low and high > start / 2**MAX_HALVINGS:
            return high / 2
        if low and high > low * PRECISION:
            return float(f"{math.sqrt(low * high):.3g}")
        return None if self.confirmed else high


def brackets(results: Sequence[Result]) -> dict[Point, Bracket]:
    """One for each setting of the other axes that was run at a finite rate."""
    groups: dict[Point, list[Result]] = {}
    for result in results:
        if result.rate < math.inf:
            groups.setdefault(replace(result.point, request_rate=math.inf), []).append(result)
    return {point: Bracket.of(group) for point, group in groups.items()}
