"""The live table. Finished rows are printed once, since redrawing would delay the requests."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.text import Text

from steerline.cli.terminal import say
from steerline_eval.load.objective import Result
from steerline_eval.load.options import Point
from steerline_eval.load.record import Record, figure
from steerline_eval.load.stream import Outcome

_WIDTHS = {"TTFT": 11, "TPOT": 9, "ITL": 9, "E2EL": 11, "tok/s": 6, "good/s": 8}


class Display:
    def __init__(self, record: Record) -> None:
        self.record = record
        say(f"{record.target.model} at {record.url}")

    @contextmanager
    def progress(self, point: Point, total: int) -> Iterator[Callable[[Outcome], None]]:
        done = failed = 0
        recent: deque[float] = deque(maxlen=100)

        def advance(outcome: Outcome) -> None:
            nonlocal done, failed
            done += 1
            if outcome.error:
                failed += 1
            else:
                recent.append(outcome.ttft * 1000)

        def status() -> Text:
            ttft = figure(statistics.median(recent.copy()) if recent else None)
            counts = f"{done} of {total} done, {failed} failed"
            return Text(f"{self.record.label(point)}: {counts}, recent TTFT {ttft} ms", "dim")

        with Live(get_renderable=status, refresh_per_second=2, transient=True):
            yield advance

    def add(self, result: Result) -> None:
        """Save first, so that a sweep that is cut short keeps what it has measured."""
        self.record.results.append(result)
        self.record.save()
        if len(self.record.results) == 1:
            say(f"Latencies are in ms, as median/{self.record.tail}.", "dim")
            if self.record.options.goodput:
                say(f"'ok' is {self.record.objective}, and no backlog.", "dim")
            self._print_row(self.record.header(), "bold")
        spoilt = result.summary["failed"] or result.summary["generator_limited"]
        self._print_row(self.record.row(result), "yellow" if spoilt else "")

    def _print_row(self, cells: Sequence[str], style: str) -> None:
        widths = [_WIDTHS.get(heading, max(len(heading), 5)) for heading in self.record.header()]
        say(" ".join(map(str.rjust, cells, widths)), style)
