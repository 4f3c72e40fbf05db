"""The HTML page: latency against throughput."""

import itertools
import math
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from steerline_directions.pages import MUTED, PALETTE, PAPER, chart, write_page
from steerline_eval.load.metrics import LATENCIES
from steerline_eval.load.objective import Result
from steerline_eval.load.report import HEADINGS, Report, figure

_TITLES = ["Time to first token", "Time per output token", "Inter-token latency", "End to end"]


def save_page(report: Report) -> None:
    results = sorted(
        report.results, key=lambda result: [getattr(result.point, axis) for axis in report.swept]
    )
    curves = chart(partial(_draw, report, results), "Latency against throughput", (10, 7))
    options = report.plan.model_dump(mode="json", exclude_none=True)
    write_page(
        report.path(".html"),
        __package__,
        "load.html",
        title=f"Load test of {report.target.model}",
        subtitle=f"{report.url} · {report.started:%Y-%m-%d %H:%M %Z}",
        report=report,
        curves=curves,
        results=results,
        along=HEADINGS[report.swept[-1]],
        options={name.replace("_", "-"): value for name, value in options.items() if value},
    )


def _draw(report: Report, in_order: list[Result], canvas: Figure) -> None:
    """A curve runs along the last swept axis, which is the load if that was swept."""
    along = report.swept[-1]
    curves: dict[str, list[Result]] = {}
    for result in in_order:
        curves.setdefault(report.label(result.point, without=along), []).append(result)
    panels = canvas.subplots(2, 2, gridspec_kw={"hspace": 0.08, "wspace": 0.05}).flatten()
    for axes, name, title in zip(panels, LATENCIES, _TITLES, strict=True):
        styles = itertools.cycle(itertools.product("os^Dv", PALETTE))
        for (label, results), (marker, colour) in zip(curves.items(), styles, strict=False):
            x = [result.summary["output_throughput"] for result in results]
            tail = _values(results, f"{report.tail}_{name}_ms")
            axes.plot(x, tail, color=colour, marker=marker, markersize=5, label=label)
            axes.plot(x, _values(results, f"median_{name}_ms"), ".:", color=colour, linewidth=1)
            for result, *place in zip(results, x, tail, strict=True):
                if result.summary["generator_limited"]:
                    axes.plot(*place, marker, color=colour, markerfacecolor=PAPER, markersize=7)
                if name == "ttft" and (len(report.results) <= 8 or result is results[-1]):
                    text = figure(getattr(result.point, along))
                    axes.annotate(
                        text, place, (-4, 5), textcoords="offset points", ha="right", color=colour
                    )
        if limit := report.plan.goodput.get(name):
            axes.axhline(limit, color=MUTED, linestyle="--", linewidth=1)
        _dress(axes, title)
    if len(curves) > 1:
        canvas.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)


def _values(results: list[Result], key: str) -> list[float]:
    return [result.summary.get(key) or math.nan for result in results]


def _dress(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="Output tokens a second", ylabel="ms")
    axes.margins(0.1)
    axes.grid()
    if 0 < axes.dataLim.ymin * 20 < axes.dataLim.ymax:  # overload would flatten everything else
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(lambda value, _: figure(value))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.dataLim.ymax * 1.15 if 0 < axes.dataLim.ymax < math.inf else 1)
    axes.set_xlim(left=0)
