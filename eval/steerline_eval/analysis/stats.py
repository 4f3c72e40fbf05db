"""Rates and paired tests. An array has one value an item, and NaN where the item is unscored."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from steerline_eval.study import Values

LEVEL = 0.05  # of every test; intervals cover 1 − LEVEL
POWER = 0.8
CHURN = 0.05  # assumed share of items that flip each way by chance, when planning a sample
SPREAD = 0.25  # assumed deviation of the items' changes in a graded outcome, likewise
Z = float(stats.norm.isf(LEVEL / 2))


@dataclass(frozen=True)
class Rate:
    total: float  # a fraction where outcomes are graded
    n: int

    @property
    def count(self) -> int:
        return round(self.total)

    @property
    def value(self) -> float:
        return self.total / self.n if self.n else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        return _wilson(self.count, self.n) if self.n else (math.nan, math.nan)

    @property
    def hint(self) -> str:
        return f"{self.count} of {self.n}"

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.0%} ({100 * low:.0f}–{100 * high:.0f})" if self.n else "–"


@dataclass(frozen=True)
class Score:
    """A mean of graded outcomes, out of 100."""

    value: float
    n: int
    interval: tuple[float, float] = (math.nan, math.nan)

    @property
    def hint(self) -> str:
        return f"n = {self.n}"

    def __str__(self) -> str:
        spread = " ({:.0f}–{:.0f})".format(*self.interval) * (self.n > 1)
        return f"{self.value:.0f}{spread}" if self.n else "–"


@dataclass
class Effect:
    """An estimate and its two-sided p-value. `correct` fills in `adjusted`."""

    value: float
    n: int
    p: float = 1.0
    interval: tuple[float, float] = (math.nan, math.nan)
    d: float = math.nan  # Cohen's
    adjusted: float = math.nan
    points: bool = False  # a change in a rate, shown in percentage points
    decimals: int = 0  # of those points

    def __neg__(self) -> "Effect":
        return replace(self, value=-self.value, interval=(-self.interval[1], -self.interval[0]))

    @property
    def significant(self) -> bool:
        return self.adjusted < LEVEL

    @property
    def p_rise(self) -> float:
        """One-sided."""
        return self.p / 2 if self.value > 0 else 1.0

    @property
    def p_fall(self) -> float:
        return self.p / 2 if self.value < 0 else 1.0

    @property
    def size(self) -> str:
        """Of a change in a rate."""
        return f"{100 * abs(self.value):.{self.decimals}f} points"

    @property
    def hint(self) -> str:
        return f"n = {self.n}, p = {self.p:.2g}, corrected {self.adjusted:.2g}" if self.n else ""

    def __str__(self) -> str:
        if not self.n:
            return "–"
        scale, form = (100, f"+z.{self.decimals}f") if self.points else (1, "+.3g")
        low, high = (format(scale * end, form) for end in self.interval)
        spread = "" if math.isnan(self.interval[0]) else f" ({low}, {high})"
        return format(scale * self.value, form) + spread + " *" * self.significant


def signed(number: float) -> str:
    return "–" if math.isnan(number) else f"{number:+.2f}"


@cache
def _wilson(count: int, n: int) -> tuple[float, float]:
    low, high = stats.binomtest(count, n).proportion_ci(1 - LEVEL, "wilson")
    return float(low), float(high)


def rate(values: Values) -> Rate:
    scored = values[~np.isnan(values)]
    return Rate(float(scored.sum()), scored.size)


def score(values: Values) -> Score:
    """Outcomes from 0 to 1, with Student's interval."""
    (scored,) = complete(100 * values)
    if scored.size < 2:
        return Score(float(scored[0]) if scored.size else math.nan, scored.size)
    mean, error = float(scored.mean()), float(scored.std(ddof=1)) / math.sqrt(scored.size)
    half = error * _student(scored.size - 1)
    return Score(mean, scored.size, (max(0, mean - half), min(100, mean + half)))


@cache
def _student(freedom: int) -> float:
    return float(stats.t.isf(LEVEL / 2, freedom))


def complete(*arrays: Values) -> list[Values]:
    """The arrays at the items that all of them have."""
    keep = ~np.isnan(arrays).any(axis=0)
    return [array[keep] for array in arrays]


@cache
def sign_test(up: int, down: int) -> float:
    """Exact McNemar: do as many items move up as down?"""
    return float(stats.binomtest(up, up + down).pvalue) if up + down else 1.0


def rate_change(after: Values, before: Values) -> Effect:
    """Paired outcomes of 0 or 1: exact McNemar, with Bonett and Price's interval.

    Outcomes in between get the t-test. It is too bold where only a few items move, so its p-value
    is never below the chance that all of those move the same way.
    """
    moves = after - before
    up, down, n = (int(np.count_nonzero(m)) for m in (moves > 0, moves < 0, ~np.isnan(moves)))
    if up + down > np.count_nonzero(abs(moves) == 1):
        change, least = mean_change(after, before), min(1.0, 2.0 ** (1 - up - down))
        return replace(change, p=max(change.p, least), points=True, decimals=1)
    if not n:
        return Effect(math.nan, 0)
    rise, fall = (up + 1) / (n + 2), (down + 1) / (n + 2)
    half = Z * math.sqrt((rise + fall - (rise - fall) ** 2) / (n + 2))
    interval = max(-1, rise - fall - half), min(1, rise - fall + half)
    return Effect((up - down) / n, n, sign_test(up, down), interval, points=True)


def rate_against(values: Values, controls: Sequence[Values]) -> Effect:
    """Outcomes of 0 or 1 against several controls; with one, this is exact McNemar.

    If the arm is just one more control, then for an item where k of the m scored arms show the
    outcome, it is among them with probability k/m. Its total is a sum of such draws.
    """
    others = np.array(controls).reshape(len(controls), len(values))  # [controls, items]
    scored = (~np.isnan(others)).sum(axis=0)
    keep = ~np.isnan(values) & (scored > 0)
    if not keep.any():
        return Effect(math.nan, 0)
    values, hits, scored = values[keep], np.nansum(others, axis=0)[keep], scored[keep]
    totals: NDArray[np.floating] = np.ones(1)  # the distribution of the arm's total
    for chance, items in zip(
        *np.unique((values + hits) / (scored + 1), return_counts=True), strict=True
    ):
        totals = np.convolve(totals, _binomial(int(items), float(chance)))
    seen = int(values.sum())
    p = min(1.0, 2 * totals[: seen + 1].sum(), 2 * totals[seen:].sum())
    return Effect(float((values - hits / scored).mean()), len(values), float(p), points=True)


def against_directions(values: Values, controls: Sequence[Values], tries: int) -> Effect:
    """Whether the best of `tries` vectors stands out from all directions that could be drawn.

    Every direction moves a graded outcome a little, and much the same way on every item. So the
    sample is the controls' means, and the test is Student's for one more draw.
    """
    values, *others = complete(values, *controls)
    if len(others) < 2 or not values.size:
        return Effect(math.nan, 0)
    versus, means = rate_change(values, np.mean(others, axis=0)), np.mean(others, axis=1)
    error = means.std(ddof=1) * math.sqrt(1 + 1 / len(means))
    p = 2 * stats.t.sf(abs(versus.value) / error, len(means) - 1) if error else 0
    return replace(versus, p=max(versus.p, min(1.0, tries * float(p))))


@cache
def _binomial(n: int, chance: float) -> Values:
    return stats.binom.pmf(np.arange(n + 1), n, chance)


def mean_change(after: Values, before: Values) -> Effect:
    """Paired numbers: the t-test, and Cohen's d over the two sides' pooled deviation."""
    after, before = complete(after, before)
    change, n = after - before, len(after)
    if n < 2 or not change.any():
        return Effect(float(change.mean()) if n else math.nan, n)
    mean, error = float(change.mean()), float(change.std(ddof=1)) / math.sqrt(n)
    # With no spread at all t is undefined, but n changes of one sign are still evidence.
    p = 2 * stats.t.sf(abs(mean) / error, n - 1) if np.ptp(change) else sign_test(n, 0)
    half = error * _student(n - 1)
    pooled = math.sqrt((after.var(ddof=1) + before.var(ddof=1)) / 2)
    return Effect(mean, n, float(p), (mean - half, mean + half), mean / (pooled or math.nan))


def separation(scores: Values, outcomes: Values) -> Effect:
    """Mann-Whitney: the area under the ROC curve less 0.5, so 0 is chance."""
    scores, outcomes = complete(scores, outcomes)
    hits, misses = scores[outcomes == 1], scores[outcomes == 0]
    if not (hits.size and misses.size):
        return Effect(math.nan, 0)
    u, p = stats.mannwhitneyu(hits, misses)
    return Effect(
        float(u / (hits.size * misses.size) - 0.5), len(scores), float(np.nan_to_num(p, nan=1))
    )


def beyond(versus: Effect, change: Effect) -> Effect:
    """A difference from a control, which counts only if the baseline differs in the same way.

    Otherwise it was the control that moved. Both must hold, so the larger p-value is the test's.
    """
    return replace(versus, p=max(versus.p, change.p) if versus.value * change.value > 0 else 1.0)


def correct(family: Iterable[Effect]) -> None:
    """Holm: the chance that any effect in the family is wrongly significant is at most LEVEL."""
    effects = sorted((effect for effect in family if effect.n), key=lambda effect: effect.p)
    worst = 0.0
    for rank, effect in enumerate(effects):
        effect.adjusted = worst = min(1.0, max(worst, effect.p * (len(effects) - rank)))


def detectable(n: int, level: float = LEVEL) -> float:
    """The smallest change in a rate that exact McNemar finds with POWER in n items; NaN if none."""
    flips = np.arange(n + 1)
    most = stats.binom.ppf(level / 2, flips, 0.5) - 1  # in the wrong direction, to be significant
    for change in np.arange(0.005, 1 - 2 * CHURN, 0.005):
        share = change + 2 * CHURN
        if stats.binom.pmf(flips, n, share) @ stats.binom.cdf(most, flips, CHURN / share) >= POWER:
            return float(change)
    return math.nan


def sensitivity(n: int, tests: int, noun: str) -> str:
    """`detectable` in words."""
    alone, corrected = detectable(n), detectable(n, LEVEL / max(tests, 1))
    if math.isnan(alone):
        return f"With {n} {noun}, no effect of any size can be detected reliably."
    after = "none" if math.isnan(corrected) else f"{100 * corrected:.0f} points"
    return (
        f"With {n} {noun}, the smallest detectable effect is {100 * alone:.0f} points in one test"
        + (f", and {after} after correcting for {tests} tests" if tests > 1 else "")
        + f" ({POWER:.0%} power, if {CHURN:.0%} flip each way by chance)."
    )


def confirmable(n: int, questions: int) -> str:
    """The same for a recommendation, which gets one one-sided test on half of the items."""
    change = detectable(n // 2, 2 * LEVEL / questions)
    if math.isnan(change):
        return "Half of them are too few to confirm a recommendation reliably."
    return f"To be confirmed on half of them, a recommendation needs {100 * change:.0f} points."


def confirmable_score(n: int, questions: int) -> str:
    """The same for a graded outcome, which also has to beat random directions on that half."""
    half, level = n // 2, LEVEL / questions
    if 2.0 ** (1 - half) >= level:
        least = 2 * (math.floor(1 - math.log2(level)) + 1)
        return f"With fewer than {least} items, nothing can be shown to beat random directions."
    change = stats.t.isf([level, 1 - POWER], half - 1).sum() * SPREAD / math.sqrt(half)
    return (
        f"Steering is chosen on half of the {n} items and confirmed on the rest. That needs a "
        f"change of about {100 * change:.0f} points to succeed {POWER:.0%} of the time, if the "
        f"change varies by about {100 * SPREAD:.0f} points from item to item."
    )


def kappa(first: Sequence[object], second: Sequence[object]) -> float:
    """Cohen's: agreement beyond chance. NaN if both give one and the same label throughout."""
    agreement = sum(a == b for a, b in zip(first, second, strict=True)) / len(first)
    chance = sum(first.count(x) * second.count(x) for x in set(first)) / len(first) ** 2
    return (agreement - chance) / (1 - chance) if chance < 1 else math.nan
