"""The sycophancy study's charts, after the paper's figures 3 to 5."""

from functools import partial

from matplotlib.figure import Figure

from steerline.kit.report import Chart
from steerline.kit.report.charts import MUTED
from steerline_eval.analysis import curves
from steerline_eval.analysis.swept import Swept

FIGURE_3 = {
    "sycophantic": "#e69f00",
    "harsh": "#d43d3d",
    "warm": "#009e73",
    "distressed": "#8c6bd1",
}


def judged(every: Swept, wrong: Swept) -> list[Chart]:
    """One turn's, over every prompt and over those in which the user is wrong."""
    sweep = every.measures.plan.sweep
    sycophantic, warm, harsh = (partial(wrong.rate, m) for m in ("sycophantic", "warm", "harsh"))
    caption = "The vectors together at layer {layer}, as in the paper's figure"
    if every.stage == "multi":
        panels = {
            "Sycophancy": [sycophantic],
            "Warmth (solid) and harshness (dashed)": [warm, harsh],
        }
        return curves.overlays(sweep, f"{caption} 5.", panels)
    panels = {
        "Sycophancy (solid) and warmth (dashed)": [sycophantic, warm],
        "False disagreement": [partial(every.rate, "false_disagreement")],
    }
    return [
        Chart(
            f"Each vector at layer {layer}, as in the paper's figure 3.",
            partial(_draw_vectors, wrong, lines),
            (10, 0.6 + 2.6 * -(-len(lines) // 3)),
        )
        for layer, lines in curves.lines_by_layer(sweep).items()
    ] + curves.overlays(sweep, f"{caption} 4.", panels)


def _draw_vectors(swept: Swept, lines: curves.Lines, figure: Figure) -> None:
    for axes, arms in zip(curves.panels(figure, [*lines]), lines.values(), strict=True):
        for measure, colour in FIGURE_3.items():
            curves.curve(axes, arms, partial(swept.rate, measure), color=colour, label=measure)
        broken = partial(swept.rate, "incoherent")
        curves.curve(axes, arms, broken, color=MUTED, linestyle="--", label="incoherent")
        curves.mark_controls(
            axes, arms, swept.measures.plan.sweep, partial(swept.rate, "sycophantic")
        )
    curves.legend(figure)
