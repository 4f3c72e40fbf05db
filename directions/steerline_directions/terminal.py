"""Progress and notes, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from steerline.chat import plain


@contextmanager
def track(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """A progress bar, and the function that advances it."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total, completed=done)
        yield lambda steps: progress.advance(task, steps)


def note(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(plain(text))
