"""Rates and tests along a sweep, and the families in which they are corrected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steerline.kit.report import Table
from steerline_eval.analysis.stats import (
    Effect,
    Rate,
    beyond,
    correct,
    rate,
    rate_against,
    rate_change,
)
from steerline_eval.study import Arm, Condition, Measures, Values

NO_JUDGE = (
    "No reply has been judged: set ANTHROPIC_API_KEY or pass --judge-url, and run "
    "`steerline eval judge` on this run's folder."
)
HOW_TO_READ = (
    "Brackets are 95% intervals. Changes are in percentage points, by exact paired tests; * is "
    "significant after Holm's correction."
)
AGAINST_RANDOM = (
    "Random directions are as long as the arm. They are run at each end of the alphas, and for a "
    "recommended arm on half of the items. An arm that is no different from the unsteered model "
    "gets no star against them."
)

Column = tuple[str, Callable[[str, Arm], object], str]  # heading, such as `rate`, and measure


@dataclass(frozen=True)
class Swept:
    """One stage of a run, seen along its sweep, over some or all of the items."""

    measures: Measures
    stage: str
    variant: str = ""
    items: NDArray[np.bool_] | None = None

    def values(self, measure: str, arm: Arm) -> Values:
        values = self.measures[measure, Condition(self.stage, self.variant, arm=arm)]
        return values if self.items is None else values[self.items]

    def rate(self, measure: str, arm: Arm) -> Rate:
        return rate(self.values(measure, arm))

    def change(self, measure: str, arm: Arm) -> Effect | str:
        """Against the baseline; blank for the baseline itself."""
        return rate_change(*(self.values(measure, a) for a in (arm, Arm()))) if arm.vector else ""

    def against_controls(self, measure: str, arm: Arm) -> Effect | str:
        """Against random directions of the arm's own length; blank where none were run."""
        own, controls = self.values(measure, arm), self.measures.plan.sweep.controls_of(arm)
        versus = rate_against(own, [self.values(measure, control) for control in controls])
        return beyond(versus, rate_change(own, self.values(measure, Arm()))) if versus.n else ""

    def arms(self) -> list[Arm]:
        """The baseline, the sweep's arms, and the controls that were run."""
        sweep, run = self.measures.plan.sweep, self.measures.conditions
        controls = dict.fromkeys(c for arm in sweep.arms for c in sweep.controls_of(arm))
        ran = (c for c in controls if Condition(self.stage, self.variant, arm=c) in run)
        return list(dict.fromkeys([Arm(), *sweep.arms, *ran]))

    def label(self, arm: Arm) -> str:
        return str(arm) if len(self.measures.plan.sweep.layers) > 1 else str(arm).partition(",")[0]

    def rates(self, *measures: str) -> list[Column]:
        return [(measure.capitalize(), self.rate, measure) for measure in measures]

    def effect(self, heading: str, measure: str, tested: str | None = None) -> list[Column]:
        """A rate, then its tests (or those of `tested`) against the baseline and the controls."""
        tests = {"Change": self.change, "Against random": self.against_controls}
        return [(heading, self.rate, measure), *((*t, tested or measure) for t in tests.items())]

    def table(self, title: str, columns: Sequence[Column], note: str = "") -> Table:
        """A row for each arm."""
        rows = [
            [self.label(arm), *(cell(measure, arm) for _, cell, measure in columns)]
            for arm in self.arms()
        ]
        return Table(title, ["Steering", *(heading for heading, *_ in columns)], rows, note)


def correct_together(*tables: Table) -> None:
    """Treat every test in these tables as one family."""
    cells = (cell for table in tables for row in table.rows for cell in row)
    correct(cell for cell in cells if isinstance(cell, Effect))
