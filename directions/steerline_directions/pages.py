"""Self-contained HTML reports: one file, no script, nothing fetched, light and dark.

A template lives in its package's `templates/` folder, starts with `{% extends "page.html" %}` and
fills the block `body`. Its context needs a `title`, and may have a `subtitle`.
"""

import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from cycler import cycler
from markupsafe import Markup
from matplotlib.figure import Figure

from steerline.kit.files import write_atomically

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


def chart(
    draw: Callable[[Figure], object], description: str, size: tuple[float, float] = (8, 4)
) -> Markup:
    """Inline SVG of what `draw` puts on a figure. `size` is in inches; the page is 10 wide."""
    output = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure = Figure(size, layout="constrained")
        draw(figure)
        blank = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(output, format="svg", transparent=True, metadata=blank)
    svg = output.getvalue()
    svg = re.sub(r"<defs>\s*<style.*?</defs>", "", svg[svg.index("<svg") :], count=1, flags=re.S)
    for colour, name in _THEMED.items():
        svg = re.sub(f"(fill|stroke): {colour}", rf"\1: var(--{name})", svg)
    return Markup('<div class="chart" role="img" aria-label="{}">{}</div>').format(
        description, Markup(svg)
    )


def render_page(package: str, template: str, /, **context: Any) -> str:
    """Fill `package`'s `templates/<template>`. Everything but a `chart` is escaped."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "steerline_directions")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(context)


def write_page(path: Path, package: str, template: str, /, **context: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, render_page(package, template, **context).encode(errors="replace"))
    return path
