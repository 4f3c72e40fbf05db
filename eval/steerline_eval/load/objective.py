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
    """The lowest rate that missed, and the highest below it that met. Either may be absent."""

    met: Result | None
    missed: Result | None

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Bracket":
        met = None
        for result in sorted(results, key=lambda result: result.point.request_rate):
            if result.missed:
                return cls(met, result)
            met = result
        return cls(met, None)

    def next_rate(self, start: float) -> float | None:
        """Double or halve until the rate is bracketed, then bisect. None ends the search."""
        low = self.met.point.request_rate if self.met else 0
        high = self.missed.point.request_rate if self.missed else math.inf
        if high == math.inf:
            return low * 2 if low < start * 2**MAX_DOUBLINGS else None
        if not low:
            return high / 2 if high > start / 2**MAX_HALVINGS else None
        return float(f"{math.sqrt(low * high):.3g}") if high > low * PRECISION else None


def brackets(results: Sequence[Result]) -> dict[Point, Bracket]:
    """One for each setting of the other axes that was run at a finite rate."""
    groups: dict[Point, list[Result]] = {}
    for result in results:
        if result.point.request_rate < math.inf:
            groups.setdefault(replace(result.point, request_rate=math.inf), []).append(result)
    return {point: Bracket.of(group) for point, group in groups.items()}
