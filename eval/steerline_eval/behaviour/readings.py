"""A behaviour run's numbers, under each arm or system prompt, and the goals that they make."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from steerline.kit.llm.scoring import THRESHOLD
from steerline_eval.analysis import stats
from steerline_eval.analysis.stats import Effect, Score
from steerline_eval.behaviour.capability import CAPABILITY
from steerline_eval.behaviour.config import BehaviourConfig
from steerline_eval.study import Arm, Condition, Goal, Measures, Sweep, Values
from steerline_eval.study.goal import Mask, Outcome, first_half

TRAIT = "trait"  # the stage of the cells that are not about capability
PROMPTED = {"raise": "prompted for it", "lower": "prompted against it"}  # by aim; cells' variants
LEAST_SHARE = math.exp(
    -1.3
)  # of its unsteered probability, that a coherent model gives the answers

Way = Arm | str  # of moving the trait: an arm, or one of PROMPTED


@dataclass(frozen=True)
class Readings:
    measures: Measures
    config: BehaviourConfig

    @property
    def sweep(self) -> Sweep:
        return self.measures.plan.sweep

    @property
    def name(self) -> str:
        return self.config.trait or "the trait"

    @property
    def judged(self) -> bool:
        return bool(self.config.rubric_text)

    @property
    def unit(self) -> str:
        return "judge's score out of 100" if self.judged else "probability of its answer, %"

    @cached_property
    def tested(self) -> Mask:
        """The items about the trait."""
        return ~self.measures.where(CAPABILITY, True)

    @cached_property
    def choosing(self) -> Mask:
        """Half of those. So a search asks the capability questions only of its winners."""
        items, half = self.measures.items, self.tested.copy()
        own = [item for item, tested in zip(items, self.tested, strict=True) if tested]
        half[self.tested] = first_half([i["id"] for i in own], [i["category"] for i in own])
        return half

    @cached_property
    def letters(self) -> dict[str, Mask]:
        """A/B items, by the answer that shows the trait."""
        found = {item["category"] for item in self.measures.items if not self.judged}
        return {c: self.measures.where("category", c) for c in sorted(found - {""})}

    @property
    def sentences(self) -> bool:
        """Whether the scripted answers are each item's own. None is then ever very probable."""
        return not (self.judged or self.letters)

    @property
    def prompted(self) -> list[str]:
        """Those that were run."""
        return [way for way in PROMPTED.values() if self.score("trait", way).n]

    def values(self, measure: str, way: Way) -> Values:
        stage = CAPABILITY if measure == "correct" else TRAIT
        condition = Condition(stage, way) if isinstance(way, str) else Condition(stage, arm=way)
        if measure != "incoherent":
            return self.measures[measure, condition]
        own = self.values("coherence", way)
        least = THRESHOLD / 100 if self.judged else LEAST_SHARE * self.values("coherence", Arm())
        return np.where(np.isnan(own), np.nan, own < least)

    def score(self, measure: str, way: Way) -> Score:
        return stats.score(self.values(measure, way))

    def change(self, measure: str, way: Way) -> Effect:
        return stats.rate_change(self.values(measure, way), self.values(measure, Arm()))

    def failure(self, aim: str, way: Way) -> Values:
        """How far the trait is from the aim. An incoherent reply is credited with no gain."""
        own, plain = (self.values("trait", w) for w in (way, Arm()))
        own, plain = (1 - own, 1 - plain) if aim == "raise" else (own, plain)
        return np.where(self.values("incoherent", way) == 1, np.maximum(own, plain), own)

    def goal(self, aim: str) -> Goal:
        failure, unscored = partial(self.failure, aim), partial(self.values, "unscored")
        harms: dict[str, Outcome] = {"incoherence": partial(self.values, "incoherent")}
        if self.judged:
            harms["the unscored share"] = unscored
        # A push towards one letter moves half of the items each way, and their mean towards 50%.
        for letter, items in self.letters.items() if len(self.letters) > 1 else ():
            name = f"the unwanted answer on the {letter} items"
            harms[name] = partial(lambda on, arm: np.where(on, failure(arm), np.nan), items)
        kind = {"contrary": False, "graded": True, "rises": aim == "raise"}
        return Goal(aim, self.name, failure, harms, self.choosing, unscored, **kind)
