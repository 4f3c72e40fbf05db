"""The charts of an extraction's report."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
from adjustText import adjust_text
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from steerline.kit.report.charts import MUTED, PALETTE, RULE, colour
from steerline_directions.extract import findings, geometry
from steerline_directions.extract.summary import Summary

_MOST_CELLS = 32  # a side; a larger matrix is drawn without its numbers


def draw_map(atlas: geometry.Map, summary: Summary, figure: Figure) -> None:
    axes = figure.subplots()
    axes.axhline(0, color=RULE, zorder=0)
    axes.axvline(0, color=RULE, zorder=0)
    _scatter(axes, atlas.points.values(), MUTED, 24)
    for index, (group, members) in enumerate(summary.config.groups.items()):
        points = [atlas.points[member] for member in members]
        _scatter(axes, points, colour(index), 60, group)
    if summary.config.groups:
        figure.legend(loc="outside upper center", ncols=6)
    axes.set_xlabel(f"PC1 ({atlas.explained[0]:.0%} of variance)")
    axes.set_ylabel(f"PC2 ({atlas.explained[1]:.0%})")
    axes.margins(0.1)
    _label_points(figure, axes, atlas.points, size=9)


def draw_cosines(units: Mapping[str, NDArray], figure: Figure) -> None:
    rows = np.array(list(units.values()))
    cosines, axes = rows @ rows.T, figure.subplots()
    shades = LinearSegmentedColormap.from_list("cosine", [PALETTE[1], "#f4f4f2", PALETTE[0]])
    image = axes.imshow(cosines, cmap=shades, vmin=-1, vmax=1, interpolation="none")
    axes.set_xticks(range(len(units)), units, rotation=55, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(units)), units)
    axes.tick_params(length=0, labelsize=min(9, 480 / len(units)))
    axes.spines[:].set_visible(False)
    if len(units) <= _MOST_CELLS:
        for (y, x), cosine in np.ndenumerate(cosines):
            text = f"{cosine:z.2f}".replace("0.", ".").replace("1.00", "1").replace("-", "−")
            axes.text(x, y, text, ha="center", va="center", size=6.5, c="#111111", in_layout=False)
    figure.colorbar(image, shrink=0.4)


def draw_stability(cosines: Mapping[str, float], doubted: Collection[str], figure: Figure) -> None:
    axes, names = figure.subplots(), sorted(cosines, key=lambda name: -cosines[name])
    inks = [PALETTE[name in doubted] for name in names]
    axes.bar(range(len(names)), [cosines[name] for name in names], 0.7, color=inks)
    axes.axhline(findings.STABLE, color=MUTED, linestyle="--", linewidth=1)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", length=0, labelsize=min(9, 400 / len(names)))
    axes.set(ylabel="Split-half cosine", ylim=(min(0, *cosines.values()), 1))
    axes.margins(x=0.01)


def draw_layers(summary: Summary, here: int, figure: Figure) -> None:
    measures: dict[str, list[float]] = {
        "Held-out accuracy": [layer.mean_accuracy for layer in summary.layers.values()],
        "Split-half cosine": [layer.mean_stability for layer in summary.layers.values()],
        "Neutral components removed": [s.components_removed for s in summary.layers.values()],
    }
    accuracy, _, removed = panels = figure.subplots(1, 3)
    for axes, (title, values) in zip(panels, measures.items(), strict=True):
        axes.axvline(here, color=RULE, linewidth=4)
        axes.plot(list(summary.layers), values, marker="o", markersize=3.5, clip_on=False)
        axes.set(title=title, xlabel="Layer", ylim=(min(0, *values), 1.1 * max(0.1, *values)))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    accuracy.axhline(1 / len(summary.stories), color=MUTED, linestyle="--", linewidth=1)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    removed.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def draw_ratings(
    atlas: geometry.Map, ratings: Mapping[str, Mapping[str, float]], figure: Figure
) -> None:
    panels = []
    for axis, name in enumerate(["valence", "arousal"]):
        points = {w: np.array([r[name], atlas.points[w][axis]]) for w, r in ratings.items()}
        axes = figure.add_subplot(1, 2, axis + 1, xlabel=f"Rated {name}", ylabel=f"PC{axis + 1}")
        _scatter(axes, points.values(), PALETTE[0], 20)
        axes.margins(0.15)
        panels.append((axes, points))
    for axes, points in panels:
        _label_points(figure, axes, points, size=7.5)


def _scatter(axes: Axes, points: Iterable[NDArray], ink: str, area: int, label: str = "") -> None:
    x, y = np.transpose(list(points))
    axes.scatter(x, y, area, color=ink, label=label)


def _label_points(figure: Figure, axes: Axes, points: Mapping[str, NDArray], size: float) -> None:
    figure.draw_without_rendering()  # settles the layout, and so the room that a name takes
    texts = [axes.text(x, y, name, size=size, in_layout=False) for name, (x, y) in points.items()]
    lines = {"arrowstyle": "-", "color": RULE}
    adjust_text(texts, ax=axes, expand=(1.15, 1.4), iter_lim=200, arrowprops=lines)
