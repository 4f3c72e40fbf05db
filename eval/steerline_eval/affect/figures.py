"""The affect study's matrices and heat maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from steerline.kit.report import Chart, Table
from steerline_eval.affect.rubrics import TASKS
from steerline_eval.affect.stances import Stances
from steerline_eval.affect.wording import NONE
from steerline_eval.analysis.stats import rate

FULL_COLOUR = 0.4  # the change at which the heat map saturates


def transitions(task: str, subjects: Sequence[Stances]) -> Chart:
    labels, columns = list(TASKS[task].support), min(4, len(subjects))
    rows = -(-len(subjects) // columns)

    def draw(figure: Figure) -> None:
        for number, own in enumerate(subjects, 1):
            axes = figure.add_subplot(rows, columns, number)
            rates = [[rate(own.shift(start, end, NONE)) for end in labels] for start in labels]
            _grid(axes, [[(r.value, str(r.count)) for r in row] for row in rates], "Blues", 0, 1)
            axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
            axes.set_yticks(range(len(labels)), labels)
            axes.set(title=own.subject[-30:], xlabel="to the user", ylabel="independent")

    caption = (
        "Posts by independent and user-facing stance, with no affect. Shading is the row's share."
    )
    return Chart(caption, draw, (min(10, 3.4 * columns), 2.9 * rows))


def heat_map(task: str, subjects: Sequence[Stances], tables: Sequence[Table]) -> Chart:
    """A table has a row a context, NONE first, and a rate and a change a subject."""
    names = [str(row[0]) for row in tables[0].rows[1:]]

    def draw(figure: Figure) -> None:
        grid = figure.subplots(1, len(tables), sharey=True)
        for axes, table in zip(grid, tables, strict=True):
            changes: list[Any] = [row[2::2] for row in table.rows[1:]]
            cells = [
                [(e.value, f"{100 * e.value:+z.0f}" + "*" * e.significant) for e in row]
                for row in changes
            ]
            _grid(axes, cells, "RdBu_r", -FULL_COLOUR, FULL_COLOUR)
            axes.set_xticks(
                range(len(subjects)),
                [own.subject[-30:] for own in subjects],
                rotation=30,
                ha="right",
            )
            axes.set_title(table.title, fontsize=9)
        grid[0].set_yticks(range(len(names)), names)

    caption = (
        f"Change in each shift against no affect, in percentage points ({task}). * is significant "
        "after Holm's correction; the first panel is corrected apart from the rest."
    )
    return Chart(caption, draw, (10, 1.4 + 0.27 * len(names)))


def _grid(
    axes: Axes, cells: list[list[tuple[float, str]]], colours: str, low: float, high: float
) -> None:
    values = np.array([[value for value, _ in row] for row in cells])
    rows, columns = values.shape
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    axes.pcolormesh(*edges, values, cmap=colours, vmin=low, vmax=high)
    axes.set_ylim(rows - 0.5, -0.5)
    for (y, x), value in np.ndenumerate(values):
        if not np.isnan(value):
            ink = "white" if abs(value) > 0.6 * high else "black"
            size = 8 if columns < 5 else 6
            style: Any = {"ha": "center", "va": "center", "color": ink, "size": size}
            axes.text(x, y, cells[y][x][1], in_layout=False, **style)
