"""The live table. Finished rows are printed once, since redrawing would delay the requests."""

import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from steerline.cli.terminal import plain
from steerline_eval.load.objective import Result
from steerline_eval.load.plan import Point
from steerline_eval.load.report import Report, figure
from steerline_eval.load.stream import Outcome

_WIDTHS = {"TTFT": 11, "TPOT": 9, "ITL": 9, "E2EL": 11, "tok/s": 6, "good/s": 8}


class Display:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.console = Console(highlight=False)
        self._say(f"{report.target.model} at {report.url}")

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
            return Text(f"{self.report.label(point)}: {counts}, recent TTFT {ttft} ms", "dim")

        with Live(
            get_renderable=status, console=self.console, refresh_per_second=2, transient=True
        ):
            yield advance

    def add(self, result: Result) -> None:
        """Save first, so that a sweep that is cut short keeps what it has measured."""
        self.report.results.append(result)
        self.report.save_data()
        if len(self.report.results) == 1:
            self._say(f"Latencies are in ms, as median/{self.report.tail}.", "dim")
            if self.report.plan.goodput:
                self._say(f"'ok' is {self.report.objective}, and no backlog.", "dim")
            self._print_row(self.report.header(), "bold")
        spoilt = result.summary["failed"] or result.summary["generator_limited"]
        self._print_row(self.report.row(result), "yellow" if spoilt else "")

    def conclude(self) -> None:
        self._say("")
        for warning in self.report.warnings():
            self._say(warning, "yellow")
        if findings := self.report.findings():
            self._say(f"Highest rate with {self.report.objective}:", "bold")
            self._say("\n".join(f"  {finding}" for finding in findings))
        self._say(f"Saved {self.report.path('.html')}, with .json and .csv beside it.")

    def _print_row(self, cells: Sequence[str], style: str) -> None:
        widths = [_WIDTHS.get(heading, max(len(heading), 5)) for heading in self.report.header()]
        self._say(" ".join(map(str.rjust, cells, widths)), style)

    def _say(self, text: str, style: str = "") -> None:
        text = text.encode(self.console.encoding, "replace").decode(self.console.encoding)
        self.console.print(plain(text), style=style, soft_wrap=True)
