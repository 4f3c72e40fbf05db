"""A run as arrays, one value an item."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from steerline.errors import SteerlineError
from steerline_eval.study.cells import Condition, Item
from steerline_eval.study.plan import Plan

Values = NDArray[np.float64]  # NaN where the item is unscored


class Measures:
    """`measures[name, condition]`. Beside the study's own names: "truncated" and "unscored"."""

    def __init__(self, plan: Plan, items: Sequence[Item], names: Iterable[str]) -> None:
        self.plan, self.items = plan, items
        self.cells = self.verdicts = 0
        self.conditions: Counter[Condition] = Counter()  # how many cells each has
        self.problems: Counter[str] = Counter()  # why replies have no verdict
        self.stances: Counter[str] = Counter()
        self.skipped: dict[str, str] = {}  # item: why some of its cells have no answer
        self._arrays: dict[str, dict[Condition, Values]] = {
            name: {} for name in (*names, "truncated", "unscored")
        }

    def __getitem__(self, key: tuple[str, Condition]) -> Values:
        name, condition = key
        if condition not in self._of(name):
            self[key] = np.full(len(self.items), np.nan)
        return self._arrays[name][condition]

    def __setitem__(self, key: tuple[str, Condition], values: Values) -> None:
        """For a measure that depends on several cells."""
        self._of(key[0])[key[1]] = values

    def where(self, field: str, value: object) -> NDArray[np.bool_]:
        return np.array([item.get(field) == value for item in self.items])

    def _of(self, name: str) -> dict[Condition, Values]:
        if name not in self._arrays:
            raise SteerlineError(
                f"The study has no measure {name!r}. Its `measures` are {', '.join(self._arrays)}."
            )
        return self._arrays[name]
