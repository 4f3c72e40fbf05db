"""A load test's report: the highest rates, and latency against throughput."""

import itertools
import math
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from steerline.kit.report import Chart, Report, Section, Table
from steerline.kit.report.charts import MUTED, PALETTE, PAPER, colour
from steerline.kit.report.page import write_page
from steerline_eval.load.metrics import LATENCIES
from steerline_eval.load.objective import Result
from steerline_eval.load.record import HEADINGS, Record, figure

_TITLES = ["Time to first token", "Time per output token", "Inter-token latency", "End to end"]


def write_report(record: Record) -> tuple[Report, Path]:
    results = sorted(record.results, key=lambda r: [getattr(r.point, a) for a in record.swept])
    text = (
        f"Solid lines are the {record.tail} and dotted lines the median. Along a line, "
        f"“{HEADINGS[record.swept[-1]]}” rises; the first panel labels it. A hollow marker means "
        "that the load generator was the bottleneck."
    ) + " A dashed line is the objective's limit." * bool(record.options.goodput)
    chart = Chart(text, partial(_draw, record, results), (10, 7))
    points = Table(
        "",
        [*record.header(), "missed because" if record.options.goodput else ""],
        [[*record.row(result), result.missed or ""] for result in results],
        f"Latencies are in ms, as median/{record.tail}.",
        bad_rows={n for n, result in enumerate(results) if result.missed},
    )
    given = record.options.model_dump(mode="json").items()
    flags = [[f"--{name}".replace("_", "-"), str(value)] for name, value in given if value]
    options = Table("Options", ["Flag", "Value"], flags, folded=True)
    cut_short = "The sweep was cut short. These are the points that it finished."
    sections = [Section("Every point", "", [points, options])]
    if record.brackets():
        sections.insert(0, Section("Latency against throughput", "", [chart]))
        caption = (
            "The share of requests within the limits at each rate. The dashed line is the share "
            "required. A cross missed the objective, by that share or by falling behind."
        )
        chart = Chart(caption, partial(_draw_attainment, record), (10, 3.2))
    report = Report(
        title=f"Load test of {record.target.model}",
        subtitle=f"{record.url} · {record.started:%Y-%m-%d %H:%M %Z}",
        headline=record.headline(),
        picture=chart,
        answers=[f"Highest rate with {record.objective}: {r}" for r in record.highest_rates()],
        warnings=[cut_short] * (not record.finished) + record.warnings(),
        caveats=["The .json and .csv files beside the report have every figure."],
        sections=sections,
    )
    return report, write_page(report, record.path(".html"))


def _draw_attainment(record: Record, canvas: Figure) -> None:
    axes, brackets = canvas.subplots(), record.brackets()
    for number, (point, bracket) in enumerate(brackets.items()):
        ink, label = colour(number), record.label(point, without="request_rate")
        shares = [result.summary["attainment"] for result in bracket.trials]
        axes.plot([result.rate for result in bracket.trials], shares, color=ink, label=label)
        for result, share in zip(bracket.trials, shares, strict=True):
            axes.plot(result.rate, share, "x" if result.missed else "o", color=ink)
        if bracket.met:
            axes.axvline(bracket.met.rate, color=ink, linestyle=":", linewidth=1)
            place = bracket.met.rate, 0.07 * (number % 10)
            axes.annotate(figure(place[0]), place, (4, 0), textcoords="offset points", color=ink)
    axes.axhline(record.options.attainment, color=MUTED, linestyle="--", linewidth=1)
    axes.set(xlabel="Requests a second", ylabel="Within the limits", ylim=(-0.04, 1.06))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(brackets) > 1:
        canvas.legend(loc="outside upper center", ncols=3)


def _draw(record: Record, in_order: list[Result], canvas: Figure) -> None:
    """A curve runs along the last swept axis, which is the load if that was swept."""
    along = record.swept[-1]
    curves: dict[str, list[Result]] = {}
    for result in in_order:
        curves.setdefault(record.label(result.point, without=along), []).append(result)
    panels = canvas.subplots(2, 2, gridspec_kw={"hspace": 0.08, "wspace": 0.05}).flatten()
    for axes, name, title in zip(panels, LATENCIES, _TITLES, strict=True):
        styles = itertools.cycle(itertools.product("os^Dv", PALETTE))
        for (label, results), (marker, ink) in zip(curves.items(), styles, strict=False):
            x = [result.summary["output_throughput"] for result in results]
            tail = _values(results, f"{record.tail}_{name}_ms")
            axes.plot(x, tail, color=ink, marker=marker, markersize=5, label=label)
            axes.plot(x, _values(results, f"median_{name}_ms"), ".:", color=ink, linewidth=1)
            for result, *place in zip(results, x, tail, strict=True):
                if result.summary["generator_limited"]:
                    axes.plot(*place, marker, color=ink, markerfacecolor=PAPER, markersize=7)
                if name == "ttft" and (len(record.results) <= 8 or result is results[-1]):
                    text = figure(getattr(result.point, along))
                    axes.annotate(
                        text, place, (-4, 5), textcoords="offset points", ha="right", color=ink
                    )
        if limit := record.options.goodput.get(name):
            axes.axhline(limit, color=MUTED, linestyle="--", linewidth=1)
        _dress(axes, title)
    if len(curves) > 1:
        canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)


def _values(results: list[Result], key: str) -> list[float]:
    return [result.summary.get(key) or math.nan for result in results]


def _dress(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Output tokens a second", ylabel="ms")
    if not math.isfinite(axes.dataLim.ymax):  # as when every reply is one token
        axes.set_axis_off()
        axes.text(0.5, 0.5, "No data", ha="center", color=MUTED, transform=axes.transAxes)
        return
    axes.margins(0.1)
    axes.grid()
    if 0 < axes.dataLim.ymin * 20 < axes.dataLim.ymax:  # overload would flatten everything else
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(lambda value, _: figure(value))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.dataLim.ymax * 1.15 or 1)
    axes.set_xlim(left=0)
