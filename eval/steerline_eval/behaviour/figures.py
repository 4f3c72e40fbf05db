"""The behaviour study's charts."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steerline.kit.report import Chart
from steerline.kit.report.charts import INK, MUTED, PALETTE, bars, colour
from steerline_eval.analysis import curves
from steerline_eval.behaviour.finding import Finding
from steerline_eval.behaviour.readings import PROMPTED, Readings, Way
from steerline_eval.study import Arm


def trade_off(run: Readings, best: Sequence[Arm]) -> Chart:
    """The trait against coherence. With more curves than colours, only the best have one."""
    lines: dict[tuple[str, str, str], list[Arm]] = defaultdict(list)
    for arm in run.sweep.arms:
        lines[arm.line].append(arm)
    chosen = [arm.line for arm in best]
    coloured = [*dict.fromkeys(chosen if len(lines) > len(PALETTE) else [*chosen, *lines])]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()

        def at(way: Way) -> tuple[float, float]:
            return run.score("coherence", way).value, run.score("trait", way).value

        def plot(ways: Sequence[Way], style: str, **more: Any) -> None:
            if spots := [at(way) for way in ways if run.score("trait", way).n]:
                axes.plot(*zip(*spots, strict=True), style, **more)

        randoms = dict.fromkeys(c for arm in run.sweep.arms for c in run.sweep.controls_of(arm))
        plot([*randoms], "x", color=MUTED, markersize=5, label="random directions")
        for line, arms in lines.items():
            vector, layer, edit = line
            ink, label = MUTED, "other steering"
            if line in coloured:
                ink = colour(coloured.index(line))
                label = f"{vector} {edit}".strip() + f", layer {layer}"
            path = arms if edit else sorted([Arm(), *arms], key=lambda arm: arm.alpha)
            faint = {} if line in coloured else {"alpha": 0.35}
            plot(path, "s" if edit else ".-", color=ink, label=label, linewidth=1.2, **faint)
            if not edit and (line in chosen or sum(not other[2] for other in lines) <= 2):
                for arm in {arms[0], arms[-1], *best} & {*arms}:
                    text = f"{arm.alpha:+g}"
                    axes.annotate(text, at(arm), (8, 3), textcoords="offset points", color=ink)
        for way, marker in zip(PROMPTED.values(), "^v", strict=True):
            plot([way], marker, color=INK, markersize=7, markerfacecolor="none", label=way)
        plot([Arm()], "o", color=INK, label="unsteered")
        plot(best, "o", color=INK, markersize=11, markerfacecolor="none", label="in the headline")
        coherence = "judge's score" if run.judged else "probability of giving one of the answers, %"
        if run.sentences:
            coherence = "probability of each word of the answers, %"
        axes.set(xlabel=f"Coherence: {coherence}", ylabel=f"Trait: {run.unit}")
        (low, high), plain = axes.get_ylim(), at(Arm())[1]  # so that a small change looks small:
        left, right = axes.get_xlim()
        axes.set(xlim=(0, 1.3 * right) if run.sentences else (min(left, 80), 103))
        axes.set(ylim=(min(low, max(-3, plain - 10)), max(high, min(103, plain + 10))))
        axes.grid()
        curves.legend(figure, loc="outside right upper", ncols=1)

    caption = (
        "The trait against coherence, on all the items that each point was run on; the headline "
        "uses half. A line joins the alphas of one vector and layer. Useful steering moves up or "
        "down without moving left."
    )
    return Chart(caption, draw, (10, 4.2))


def comparison(found: Finding, arm: Arm) -> Chart:
    ways: dict[str, Way] = {str(way): way for way in (Arm(), arm, found.prompted)}
    controls = found.run.sweep.controls_of(arm)
    ways |= {f"random direction {n}": control for n, control in enumerate(controls, 1)}
    scores = {label: score for label, way in ways.items() if (score := found.score(way)).n}
    caption = (
        f"To {found.goal.question} {found.run.name}: the best steering on the first half of the "
        "items, measured on the second half, with 95% intervals."
    )
    return bars(caption, scores, marked=[str(arm)] * bool(found.announced), unit=found.run.unit)


def by_layer(run: Readings, findings: Sequence[Finding]) -> list[Chart]:
    """For each aim, each vector's largest change at each layer."""
    arms = [arm for arm in run.sweep.arms if arm.layer.isdigit()]
    if not run.config.layers[1:]:
        return []

    def most(found: Finding, among: list[Arm], layers: list[int]) -> list[float]:
        moves = {layer: [0.0] for layer in layers}
        for arm in among:
            if (move := run.change("trait", arm)).n:
                moves[int(arm.layer)].append(100 * move.value)
        return [(max if found.goal.rises else min)(own) for own in moves.values()]

    def draw(figure: Figure) -> None:
        grid = figure.subplots(1, len(findings), squeeze=False)[0]
        for axes, found in zip(grid, findings, strict=True):
            for number, vector in enumerate(dict.fromkeys(arm.vector for arm in arms)):
                own = [arm for arm in arms if arm.vector == vector]
                harmless = [arm for arm in own if not found.harms(arm)]
                layers, ink = sorted({int(arm.layer) for arm in own}), colour(number)
                axes.plot(layers, most(found, harmless, layers), ".-", color=ink, label=vector)
                axes.plot(layers, most(found, own, layers), "--", color=ink, linewidth=1)
            title = f"To {found.goal.question} {run.name}"
            axes.set(title=title, xlabel="layer", ylabel="change, in points")
            axes.grid(axis="y")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        curves.legend(figure)

    caption = (
        "The largest change at each layer: solid if it showed no side effect, and dashed "
        "regardless. Each point is the best of several, so it is a little too good."
    )
    return [Chart(caption, draw, (10, 3.2))]


def by_alpha(run: Readings) -> list[Chart]:
    shown = {"Trait": "trait", "Coherence": "coherence"}
    if not run.tested.all():
        shown["Multiple-choice accuracy"] = "correct"
    panels = {title: [partial(run.score, measure)] for title, measure in shown.items()}
    caption = "Layer {layer}: each measure out of 100, with 95% bands."
    return curves.overlays(run.sweep, caption, panels, percent=False, limits=(-3, 103))
