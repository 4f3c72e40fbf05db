"""Charts as inline SVG, in colours that follow the page's theme."""

import io
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import matplotlib
from cycler import cycler
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from steerline.kit.report import Chart, Estimate

# Okabe and Ito's colours, which colour-blind readers can tell apart, and which suit both themes.
PALETTE = ("#2b8cd0", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6bd1", "#a6761d")
# In a chart these four stand for the page's own colours, and follow its theme.
INK, MUTED, RULE, PAPER = "#1c2128", "#68717d", "#d9dee4", "#fffffe"
_THEMED = {INK: "ink", MUTED: "muted", RULE: "rule", PAPER: "paper"}

_STYLE: Any = {
    "text.parse_math": False,  # a label is someone's text; so give log axes a plain formatter
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "steerline",  # the same data gives the same page
    "font.size": 9,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "grid.color": RULE,
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], MUTED),
}


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def bars(
    caption: str,
    estimates: Mapping[str, Estimate],
    *,
    marked: Collection[str] = (),
    unit: str = "%",
) -> Chart:
    """A bar and its interval for each label, in grey unless `marked`. "%" takes shares of 1."""

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for y, (label, estimate) in enumerate(estimates.items()):
            value, (low, high) = estimate.value, estimate.interval
            if not math.isnan(value):
                ink, opacity = (PALETTE[0], 1) if label in marked else (MUTED, 0.45)
                axes.barh(y, value, 0.62, color=ink, alpha=opacity)
                axes.plot([low, high], [y, y], color=INK, linewidth=1)
                text = f"{value:.0%}" if unit == "%" else f"{value:.3g}"
                end = max(0, value, high)
                axes.annotate(text, (end, y), (5, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(estimates)), [*estimates])
        axes.set_ylim(len(estimates) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.margins(x=0.08)
        axes.grid(axis="x")
        if unit == "%":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_xlabel(unit)

    return Chart(caption, draw, (9, 0.8 + 0.25 * len(estimates)))


def svg(chart: Chart) -> Markup:
    output = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(chart.size, layout="constrained")
        chart.draw(figure)
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(output, format="svg", transparent=True, metadata=blank)
    text = output.getvalue()
    text = re.sub(r"<defs>\s*<style.*?</defs>", "", text[text.index("<svg") :], count=1, flags=re.S)
    for code, name in _THEMED.items():
        text = re.sub(f"(fill|stroke): {code}", rf"\1: var(--{name})", text)
    frame = Markup('<div class="chart" role="img" aria-label="{}">{}</div>')
    return frame.format(chart.caption, Markup(text))
