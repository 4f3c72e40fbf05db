"""What a report is made of. `page` writes one as HTML, and `terminal` prints its summary.

Every text is shown as it is, except that a page sets `this` as code.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from markupsafe import Markup
    from matplotlib.figure import Figure


class Estimate(Protocol):
    """A number to draw, with its 95% interval."""

    @property
    def value(self) -> float: ...
    @property
    def interval(self) -> tuple[float, float]: ...


@dataclass
class Table:
    """A cell is anything with a `str`. It may have a `hint`, and say that it is `significant`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    brief: bool = False  # also printed in the terminal
    folded: bool = False  # closed until the reader opens it
    bad_rows: Collection[int] = ()
    legend: str = ""  # unlike the note, it goes with the table to the terminal


@dataclass
class Chart:
    caption: str
    draw: Callable[["Figure"], object]
    size: tuple[float, float]  # in inches; the page is 10 wide


@dataclass
class Widget:
    """The only HTML that a page does not escape, and the only script that it may run."""

    html: "Markup"
    script: str = ""


@dataclass
class Section:
    title: str
    text: str
    blocks: Sequence[Table | Chart | Widget] = ()


@dataclass
class Report:
    """A page opens with `headline` and `picture`. The rest is the evidence."""

    answers: list[str] = field(default_factory=list)  # a sentence or two each
    sections: list[Section] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # reasons to doubt the answers
    figures: dict[str, str] = field(default_factory=dict)  # headline numbers, by what they are
    title: str = ""
    subtitle: str = ""
    headline: str = ""  # the answer in one line
    picture: Chart | None = None  # the chart that shows it

    def tables(self) -> list[Table]:
        return [b for section in self.sections for b in section.blocks if isinstance(b, Table)]
