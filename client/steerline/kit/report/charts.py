"""Charts as inline SVG, in colours that follow the page's theme."""

import io
import re
import warnings
from typing import Any

import matplotlib
from cycler import cycler
from markupsafe import Markup
from matplotlib.figure import Figure

from steerline.kit.report import Chart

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
