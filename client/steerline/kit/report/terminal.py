"""A report's summary in the terminal."""

import re
from pathlib import Path

import rich.table
from rich.console import Console

from steerline.cli.terminal import plain, say
from steerline.kit.report import Report, Table

MOST_ROWS = 30


def print_report(report: Report, page: Path | None = None) -> None:
    for table in report.tables():
        if table.brief and table.rows:
            Console().print(_brief(table), "")
            if table.legend:
                say(table.legend, "dim")
    for warning in report.warnings:
        say(warning, "yellow")
    for line in [*report.caveats, *(f"\n{answer}" for answer in report.answers)]:
        say(line)
    if report.headline:
        say(f"\n{report.headline}", "bold")
    if page:
        say(f"\nReport: {page}")


def _brief(table: Table) -> rich.table.Table:
    hidden = len(table.rows) - MOST_ROWS
    shown = rich.table.Table(
        title=plain(table.title),
        caption=f"and {hidden} more rows in the page" if hidden > 0 else None,
        title_justify="left",
        box=None,
    )
    for name in table.header:
        shown.add_column(plain(name), overflow="fold")
    for row in table.rows[:MOST_ROWS]:
        cells = (str(cell) for cell in row)
        if len(table.header) > 4:  # too wide for intervals, which the page has
            cells = (re.sub(r" \([-+\d]\S*( \S+)?\)", "", cell) for cell in cells)
        shown.add_row(*map(plain, cells))
    return shown
