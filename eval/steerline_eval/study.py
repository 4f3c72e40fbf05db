"""What a study gives the runner: how to converse about an item, judge it, and sum it up."""

import pkgutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from steerline.errors import SteerlineError
from steerline_eval.cells import Cell, Condition, Item, Request, Verdict
from steerline_eval.plan import Plan
from steerline_eval.rubric import Case, Rubric

if TYPE_CHECKING:
    from steerline_eval.results import Findings, Results

STUDIES = {
    "sycophancy": "steerline_eval.sycophancy.study:STUDY",
    "affect": "steerline_eval.affect.study:STUDY",
}


class Dialogue(Protocol):
    """One item's line to the subjects. What is already stored is not asked for again."""

    async def ask(self, requests: Sequence[Request]) -> Mapping[Condition, Cell]:
        """The cells that have an answer."""

    async def consult(self, case: Case) -> Verdict | None:
        """Have the judge's model write something, such as the user's next turn."""


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    noun: str  # for its items, in the plural
    rubrics: tuple[Rubric, ...]
    wording: object  # the study's own prompts: a run cannot be resumed with others
    converse: Callable[[Plan, Item, Dialogue], Awaitable[None]]
    case: Callable[[Plan, Item, Cell], Case | None]  # None if the judge is not needed
    measure: Callable[[Plan, Item, Cell, Verdict | None], Mapping[str, float]]
    sensitivity: Callable[[Plan, Sequence[Item]], list[str]]  # before anything has run
    summarise: Callable[["Results"], "Findings"]


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise SteerlineError(f"This version has no study named {name!r}. Upgrade Steerline.")
    return pkgutil.resolve_name(STUDIES[name])
