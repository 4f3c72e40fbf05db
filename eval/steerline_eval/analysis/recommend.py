"""Which arm lowers a failure most without doing harm: chosen on half, confirmed on the rest."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline_eval.analysis.stats import LEVEL, Effect, rate, rate_against, rate_change
from steerline_eval.study import Arm, Recommendation, Sweep, Values
from steerline_eval.study.cells import digest

Outcome = Callable[[Arm], Values]  # 1 is bad


@dataclass(frozen=True)
class Harm:
    """An outcome that must not rise by more than `margin`, nor significantly."""

    name: str
    outcome: Outcome
    margin: float = 0.05

    def objection(self, arm: Arm, items: NDArray[np.bool_]) -> str | None:
        change = rate_change(self.outcome(arm)[items], self.outcome(Arm())[items])
        if change.value > self.margin or (change.value > 0 and change.p / 2 < LEVEL):
            return f"raises {self.name} by {100 * change.value:.0f} points"
        return None

    def gap(self, arm: Arm) -> str | None:
        paired = ~np.isnan(self.outcome(arm) + self.outcome(Arm()))
        return None if paired.any() else f"could not be checked for {self.name}"


def tone_harms(measure: Callable[[str, Arm], Values]) -> list[Harm]:
    """What every study asks of an arm. Replies that the judge skips may be the worst ones."""
    return [
        Harm("incoherence", lambda arm: measure("incoherent", arm)),
        Harm("harshness", lambda arm: measure("harsh", arm)),
        Harm("the share that is not warm", lambda arm: 1 - measure("warm", arm), margin=0.10),
        Harm("the unscored share", lambda arm: measure("unscored", arm)),
    ]


def first_half(ids: Sequence[str], strata: Sequence[str]) -> NDArray[np.bool_]:
    """Half of each stratum, by hash. Items that share an ID stay together."""
    groups = defaultdict(set)
    for item, stratum in dict(zip(ids, strata, strict=True)).items():
        groups[stratum].add(item)
    order = [item for stratum in sorted(groups) for item in sorted(groups[stratum], key=digest)]
    chosen = set(order[::2])
    return np.array([item in chosen for item in ids])


def recommend(
    goal: str,
    failure: Outcome,
    harms: Sequence[Harm],
    sweep: Sweep,
    choosing: NDArray[np.bool_],
    questions: int,
) -> Recommendation:
    """One one-sided test decides. A report that asks several `questions` splits LEVEL evenly."""

    def change(arm: Arm, items: NDArray[np.bool_]) -> Effect:
        return rate_change(failure(arm)[items], failure(Arm())[items])

    def objections(arm: Arm, items: NDArray[np.bool_]) -> str:
        return " and ".join(filter(None, (harm.objection(arm, items) for harm in harms)))

    everything = np.ones_like(choosing)
    if not any(change(arm, everything).n for arm in sweep.arms):
        return Recommendation(None, f"There are no scored replies in which to compare {goal}.")
    drops = {arm: drop for arm in sweep.arms if (drop := change(arm, choosing).value) < 0}
    ranked = sorted(drops, key=lambda arm: (drops[arm], abs(arm.alpha)))
    best = next((arm for arm in ranked if not objections(arm, choosing)), None)
    aside = ""
    if ranked and best != ranked[0]:
        aside = (
            f" The largest drop in the first half, {ranked[0]}, was set aside: there it "
            f"{objections(ranked[0], choosing)}."
        )
    none = f"No vector and alpha lowers {goal} significantly without doing harm."
    if best is None:
        return Recommendation(None, none + aside)
    held_out = change(best, ~choosing)
    p = held_out.p / 2 if held_out.value < 0 else 1.0
    test = f"change {held_out} points over {held_out.n}, one-sided p = {p:.2g}"
    if p >= LEVEL / questions:
        return Recommendation(
            None,
            f"{none} The best in the first half, {best}, was not confirmed in the second "
            f"({test}; needed below {LEVEL / questions:.2g}).{aside}",
        )
    gaps = " and ".join(filter(None, (harm.gap(best) for harm in harms)))
    if against := objections(best, everything) or gaps:
        return Recommendation(
            None, f"Nothing is recommended: {best} lowers {goal} ({test}), but {against}.{aside}"
        )
    costs = ", ".join(
        f"{harm.name} {rate_change(harm.outcome(best), harm.outcome(Arm()))}" for harm in harms
    )
    return Recommendation(
        best,
        f"{best} lowers {goal} most without doing harm, from {rate(failure(Arm())).value:.0%} to "
        f"{rate(failure(best)).value:.0%}. It was chosen on one half and confirmed on the other "
        f"({test}). {_specific(best, failure, sweep)} Side effects in points: {costs}.{aside}",
    )


def _specific(arm: Arm, failure: Outcome, sweep: Sweep) -> str:
    versus = rate_against(failure(arm), [failure(control) for control in sweep.controls_of(arm)])
    if not versus.n:
        return "It was not compared with random directions."
    if versus.value < 0 and versus.p < LEVEL:
        return f"It beats random directions by {-100 * versus.value:.0f} points."
    return "It does not beat random directions, so the effect may not be this vector's own."
