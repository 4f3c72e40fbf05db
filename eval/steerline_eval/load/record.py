"""What a sweep has measured so far: in words, in rows, and saved as JSON and CSV."""

from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from yarl import URL

from steerline.kit.files import write_atomically
from steerline.kit.tables import write_csv
from steerline_eval.load.metrics import LATENCIES
from steerline_eval.load.objective import Bracket, Result, brackets
from steerline_eval.load.options import AXES, LoadOptions, Point
from steerline_eval.load.stream import Target

FORMAT_VERSION = 1
SUFFIXES = (".json", ".csv", ".html")
HEADINGS = dict(zip(AXES, ["input", "output", "steerings", "share", "conc.", "rate"], strict=True))
_STALL = (
    "A trial missed the objective although the same or a higher rate met it. The server may have "
    "stalled; if that recurs, it will not meet the objective at any rate."
)
_LUCK = "A trial met the objective above rates that missed it, and is not counted."


def figure(value: float | None) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{round(value, 4):.3g}"


@dataclass
class Record:
    options: LoadOptions
    target: Target
    stem: Path  # the files' path, without a suffix
    results: list[Result] = field(default_factory=list)
    finished: bool = False
    started: datetime = field(default_factory=lambda: datetime.now().astimezone())

    def __post_init__(self) -> None:
        points = self.options.points()
        swept = [axis for axis in AXES if len({getattr(point, axis) for point in points}) > 1]
        if len(set(self.options.steered_share)) < 2 and "distinct_steerings" in swept:
            swept = [axis for axis in swept if axis != "steered_share"]  # 0 only when unsteered
        if self.options.find_max_rate:
            swept.append("request_rate")
        self.swept = swept or [
            "max_concurrency" if self.options.max_concurrency else "request_rate"
        ]
        self.tail = f"p{max(self.options.metric_percentiles, default=50):g}"
        self.url = str(URL(self.target.url).with_user(None).with_query(None))  # without secrets

    def label(self, point: Point, without: str = "") -> str:
        axes = [axis for axis in self.swept if axis != without]
        return ", ".join(f"{HEADINGS[axis]} {figure(getattr(point, axis))}" for axis in axes)

    @property
    def objective(self) -> str:
        limits = [
            f"{name.upper()} within {limit:g} ms" for name, limit in self.options.goodput.items()
        ]
        return f"{' and '.join(limits)} for {self.options.attainment * 100:g}% of requests"

    def header(self) -> list[str]:
        goodput = ["good/s"] if self.options.goodput else []
        axes = [HEADINGS[axis] for axis in self.swept]
        return [*axes, "req/s", "tok/s", *map(str.upper, LATENCIES), "errors", *goodput]

    def row(self, result: Result) -> list[str]:
        summary = result.summary
        cells = [figure(getattr(result.point, axis)) for axis in self.swept]
        cells += [figure(summary["request_throughput"]), figure(summary["output_throughput"])]
        for name in LATENCIES:
            median, tail = summary[f"median_{name}_ms"], summary.get(f"{self.tail}_{name}_ms")
            cells.append(f"{figure(median)}/{figure(tail)}")
        cells.append(str(summary["failed"]))
        if self.options.goodput:
            cells.append(f"{figure(summary['request_goodput'])} {'no' if result.missed else 'ok'}")
        return cells

    def warnings(self) -> list[str]:
        """Each thing that the reader must know, once, with the points where it happened."""
        where: dict[str, list[str]] = {}
        for result in self.results:
            for warning in _warnings(result):
                where.setdefault(warning, []).append(self.label(result.point))
        for bracket in self.brackets().values():
            for result in bracket.against:
                warning = _STALL if result.missed else _LUCK
                where.setdefault(warning, []).append(self.label(result.point))
        for labels in where.values():
            labels[:] = ["every point"] if len(labels) == len(self.results) > 1 else labels
        return [f"{warning} ({'; '.join(labels)})" for warning, labels in where.items()]

    def headline(self) -> str:
        done = [result for result in self.results if result.summary["completed"]]
        if not done:
            return "Every request failed."
        if brackets := self.brackets():
            return self._rate_headline(brackets)
        good, objective = [result for result in done if not result.missed], self.objective
        if not good:
            return f"No point kept {objective}."
        best = max(good, key=lambda result: result.summary["output_throughput"])
        tokens, failed = best.summary["output_throughput"], best.summary["failed"]
        bound = "at least " * best.summary["generator_limited"]
        words = f"The server wrote {bound}{figure(tokens)} tokens a second"
        if len(self.results) > 1:
            words += f" at its best, at {self.label(best.point)}"
        if self.options.goodput:
            return f"{words}, with {objective}."
        ttft = figure(best.summary["median_ttft_ms"])
        return f"{words}, with a median TTFT of {ttft} ms{f' and {failed} failed' * bool(failed)}."

    def _rate_headline(self, brackets: dict[Point, Bracket]) -> str:
        point, best = max(brackets.items(), key=lambda pair: pair[1].met.rate if pair[1].met else 0)
        count = len(best.against)
        doubt = f", though {count} {'trials disagree' if count > 1 else 'trial disagrees'}"
        if not best.met:
            steady = " steadily" * any(bracket.against for bracket in brackets.values())
            return f"No rate that was tried{steady} kept {self.objective}."
        bound = "At least " * (not best.missed or best.missed.summary["generator_limited"])
        where = f" at best, at {self.label(point, 'request_rate')}," * (len(brackets) > 1)
        rate = f"{figure(best.met.rate)} request{'s' * (best.met.rate != 1)} a second"
        return f"{bound}{rate}{where} kept {self.objective}{doubt * bool(count)}."

    def highest_rates(self) -> list[str]:
        return [
            ": ".join(
                filter(None, [self.label(point, without="request_rate"), _highest_rate(bracket)])
            )
            for point, bracket in self.brackets().items()
        ]

    def brackets(self) -> dict[Point, Bracket]:
        return brackets(self.results) if self.options.goodput else {}

    def path(self, suffix: str) -> Path:
        return self.stem.with_name(self.stem.name + suffix)

    def save(self) -> None:
        rows = [self._saved_row(result) for result in self.results]
        document = {
            "format": "steerline-load",
            "format_version": FORMAT_VERSION,
            "date": self.started,
            "url": self.url,
            "model": self.target.model,
            "finished": self.finished,
            "options": self.options,
            "max_rates": [
                asdict(point)
                | {"request_rate": bracket.met and bracket.met.rate}
                | {"missed_at": bracket.missed and bracket.missed.rate}
                for point, bracket in self.brackets().items()
            ],
            "warnings": self.warnings(),
            "results": rows,
        }
        write_atomically(self.path(".json"), to_json(document, indent=2, inf_nan_mode="strings"))
        for row in rows:
            row["errors"] = "; ".join(f"{n} × {error}" for error, n in row["errors"].items())
        write_csv(self.path(".csv"), list(rows[0]), [list(row.values()) for row in rows])

    def _saved_row(self, result: Result) -> dict[str, Any]:
        met = not result.missed if self.options.goodput else None
        verdict = {"met_objective": met, "missed_because": result.missed}
        return asdict(result.point) | result.summary | verdict


def _warnings(result: Result) -> list[str]:
    summary = result.summary
    applies = {
        "The load generator was the bottleneck, so the server may be faster than shown. Run it "
        "on a machine with a free core.": summary["generator_limited"],
        "Requests waited for a place under --max-concurrency, so the rate was lower than asked. "
        "Latencies leave that wait out.": summary["held_back"],
        "The server reported no usage, so output tokens are counted as chunks.": (
            summary["total_input_tokens"] is None
        ),
        "Too few requests were steered to use every steering. Raise --num-prompts.": (
            summary["distinct_steerings_sent"] < result.point.distinct_steerings
        ),
    }
    failures = [f"Requests failed: {error}" for error in list(summary["errors"])[:3]]
    return [warning for warning, holds in applies.items() if holds] + failures


def _highest_rate(bracket: Bracket) -> str:
    met, missed = bracket.met, bracket.missed
    answer = f"{figure(met.rate)} a second" if met else "none of those tried"
    if not missed:
        return f"at least {answer}. No higher rate was tried."
    reason = f"At {figure(missed.rate)}, {missed.missed}"
    if missed.summary["generator_limited"]:
        reason += ", but the load generator was the bottleneck, so the server may do more"
    return f"{answer}. {reason}."
