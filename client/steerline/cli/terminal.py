"""What the commands show: other people's text, progress and notes."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text


def plain(text: str) -> Text:
    """Someone else's text for the terminal: no markup, and no escape sequences."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text))


def side_by_side(replies: Mapping[str, str]) -> Table:
    table = Table(expand=True)
    for title in replies:
        table.add_column(plain(title), ratio=1, overflow="fold")
    table.add_row(*map(plain, replies.values()))
    return table


def note(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(plain(text))


def progress_bars() -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    console = Console(stderr=True)
    return Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)


@contextmanager
def track(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """One progress bar, and the function that advances it."""
    with progress_bars() as progress:
        task = progress.add_task(description, total=total, completed=done)
        yield lambda steps: progress.advance(task, steps)
