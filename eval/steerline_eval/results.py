"""A run as arrays, one value an item, and the shape of what a study finds in them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from steerline_eval.cells import Arm, Condition
from steerline_eval.recommend import Recommendation
from steerline_eval.stats import Effect, Rate, Values, correct, rate, rate_against, rate_change
from steerline_eval.store import Store
from steerline_eval.study import Study

NO_JUDGE = (
    "No reply has been judged: set ANTHROPIC_API_KEY or pass --judge-url, and run "
    "`steerline eval judge` on this run's folder."
)
HOW_TO_READ = (
    "Brackets are 95% intervals. Changes are in percentage points, by exact paired tests; * is "
    "significant after Holm's correction."
)


class Results:
    """`results[measure, condition]`. Beside the study's measures: "truncated" and "unscored"."""

    def __init__(self, store: Store, study: Study) -> None:
        self.plan, self.judge, self.items = store.plan, store.judge, list(store.items.values())
        self.cells = self.verdicts = 0
        self.problems: Counter[str] = Counter()  # why replies have no verdict
        self.stances: Counter[str] = Counter()
        self.skipped: dict[str, str] = {}  # item: why some of its cells have no answer
        self._arrays: dict[tuple[str, Condition], Values] = defaultdict(self._blank)
        for index, item in enumerate(self.items):
            for cell, verdict, problem in store.rows(item["id"]):
                self.cells += 1
                if cell.error:
                    self.skipped[cell.item] = cell.error
                    continue
                measures = dict(study.measure(self.plan, item, cell, verdict))
                if cell.reply is not None:
                    measures |= {"truncated": cell.truncated, "unscored": not verdict}
                if verdict:
                    self.verdicts += 1
                    self.stances.update([verdict["stance"]] if "stance" in verdict else [])
                elif study.case(self.plan, item, cell):
                    self.problems[problem or "not judged yet"] += 1
                for name, value in measures.items():
                    self._arrays[name, cell.condition][index] = value

    def __getitem__(self, key: tuple[str, Condition]) -> Values:
        return self._arrays[key] if key in self._arrays else self._blank()

    def __setitem__(self, key: tuple[str, Condition], values: Values) -> None:
        """For a measure that depends on several cells."""
        self._arrays[key] = values

    def where(self, field: str, value: object) -> NDArray[np.bool_]:
        return np.array([item.get(field) == value for item in self.items])

    def _blank(self) -> Values:
        return np.full(len(self.items), np.nan)


@dataclass(frozen=True)
class Swept:
    """One stage of a run, seen along its sweep, over some or all of the items."""

    results: Results
    stage: str
    variant: str = ""
    items: NDArray[np.bool_] | None = None

    def values(self, measure: str, arm: Arm) -> Values:
        values = self.results[measure, Condition(self.stage, self.variant, arm=arm)]
        return values if self.items is None else values[self.items]

    def rate(self, measure: str, arm: Arm) -> Rate:
        return rate(self.values(measure, arm))

    def change(self, measure: str, arm: Arm) -> Effect | str:
        """Against the baseline; blank for the baseline itself."""
        return rate_change(*(self.values(measure, a) for a in (arm, Arm()))) if arm.vector else ""

    def against_controls(self, measure: str, arm: Arm) -> Effect | str:
        controls = [self.values(measure, c) for c in self.results.plan.sweep.controls_of(arm)]
        return rate_against(self.values(measure, arm), controls) if controls else ""

    def label(self, arm: Arm) -> str:
        return str(arm) if len(self.results.plan.sweep.layers) > 1 else str(arm).partition(",")[0]


@dataclass
class Table:
    """A cell is anything with a `str`, such as a `Rate` or an `Effect`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    brief: bool = False  # also printed in the terminal


@dataclass
class Chart:
    caption: str
    draw: Callable[[Figure], object]
    size: tuple[float, float]


@dataclass
class Section:
    title: str
    text: str
    blocks: Sequence[Table | Chart]


@dataclass
class Findings:
    answers: list[str]  # in words
    sections: list[Section]
    caveats: list[str] = field(default_factory=list)
    recommendations: dict[str, Recommendation] = field(default_factory=dict)

    def tables(self) -> list[Table]:
        return [b for section in self.sections for b in section.blocks if isinstance(b, Table)]


def correct_together(*tables: Table) -> None:
    """Treat every test in these tables as one family."""
    cells = (cell for table in tables for row in table.rows for cell in row)
    correct(cell for cell in cells if isinstance(cell, Effect))
