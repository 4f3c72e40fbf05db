"""One HTML page on an extraction: its geometry, and how far to trust it."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from steerline import SteerlineError
from steerline_directions import geometry
from steerline_directions.pages import MUTED, PALETTE, RULE, chart, write_page
from steerline_directions.summary import FILE_NAME, Summary
from steerline_directions.vector import Vector

_MOST_CELLS = 32  # a side; a larger matrix is drawn without its numbers


def write_report(
    extraction: Path,
    output: Path | None = None,
    *,
    lexicon: Path | None = None,
    layer: int | None = None,
) -> Path:
    """Report on an extraction's folder, or its extraction.json. Returns the page's path."""
    path = _find_summary(extraction)
    summary = Summary.load(path)
    layer = summary.default_layer if layer is None else layer
    if layer not in summary.layers:
        raise SteerlineError(f"Layer {layer} was not extracted; {list(summary.layers)} were.")
    derived = [*summary.config.groups, *summary.config.residuals]
    units = {n: _direction(path.parent, summary, n, layer) for n in [*summary.stories, *derived]}
    atlas = geometry.emotion_map({emotion: units[emotion] for emotion in summary.stories})
    emotions = sorted(atlas.points, key=lambda emotion: -atlas.points[emotion][0])
    ratings = geometry.read_lexicon(lexicon, emotions) if lexicon else {}
    ordered = {name: units[name] for name in emotions + derived}
    charts = {
        "map": chart(partial(_draw_map, atlas, summary), "Emotions on PC1 and PC2", (10, 6)),
        "cosines": chart(partial(_draw_cosines, ordered), "Cosines between directions", (10, 9)),
    }
    if len(summary.layers) > 1:
        charts["layers"] = chart(partial(_draw_layers, summary), "Measures by layer", (10, 2.8))
    if ratings:
        charts["ratings"] = chart(partial(_draw_ratings, atlas, ratings), "Ratings", (10, 4))
    return write_page(
        output or path.with_name(f"{summary.prefix}report.html"),
        "steerline_directions",
        "directions.html",
        title="Emotion directions",
        subtitle=f"{summary.model.name} · layer {layer} · {summary.recipe} recipe",
        summary=summary,
        layer=layer,
        emotions=emotions,
        atlas=atlas,
        charts=charts,
        residuals={
            name: geometry.group_residuals(units, members)
            for name, members in summary.config.groups.items()
        },
        cosine=lambda a, b: float(units[a] @ units[b]),
        lexicon=lexicon,
        ratings=ratings,
        correlations=geometry.correlations(atlas.points, ratings) if ratings else [],
    )


def _find_summary(path: Path) -> Path:
    if path.is_file():
        return path
    found = list(path.glob(FILE_NAME)) or sorted(path.glob(f"*{FILE_NAME}"))
    if not found:
        raise SteerlineError(f"{path} holds no extraction. Run `steerline directions extract`.")
    if len(found) > 1:
        raise SteerlineError(f"Name one of the extractions: {', '.join(map(str, found))}.")
    return found[0]


def _direction(folder: Path, summary: Summary, name: str, layer: int) -> NDArray[np.float64]:
    path = folder / f"{summary.prefix}{name}.safetensors"
    vector = Vector.load(path)
    if vector.sha256 != summary.vectors[name]:
        raise SteerlineError(f"{path} has changed since this extraction. Extract again.")
    return vector.layers[layer].astype(np.float64) / vector.norms[layer]


def _draw_map(atlas: geometry.Map, summary: Summary, figure: Figure) -> None:
    axes = figure.subplots()
    axes.axhline(0, color=RULE, zorder=0)
    axes.axvline(0, color=RULE, zorder=0)
    _scatter(axes, atlas.points.values(), MUTED, 24)
    for index, (group, members) in enumerate(summary.config.groups.items()):
        points = [atlas.points[member] for member in members]
        _scatter(axes, points, PALETTE[index % len(PALETTE)], 60, group)
    if summary.config.groups:
        figure.legend(loc="outside upper center", ncols=6)
    axes.set_xlabel(f"PC1 ({atlas.explained[0]:.0%} of variance)")
    axes.set_ylabel(f"PC2 ({atlas.explained[1]:.0%})")
    axes.margins(0.1)
    _label_points(figure, axes, atlas.points)


def _draw_cosines(units: Mapping[str, NDArray], figure: Figure) -> None:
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


def _draw_layers(summary: Summary, figure: Figure) -> None:
    measures: dict[str, list[float]] = {
        "Held-out accuracy": [layer.mean_accuracy for layer in summary.layers.values()],
        "Split-half cosine": [layer.mean_stability for layer in summary.layers.values()],
        "Neutral components removed": [s.components_removed for s in summary.layers.values()],
    }
    accuracy, _, removed = panels = figure.subplots(1, 3)
    for axes, (title, values) in zip(panels, measures.items(), strict=True):
        axes.axvline(summary.default_layer, color=RULE, linewidth=4)
        axes.plot(list(summary.layers), values, marker="o", markersize=3.5, clip_on=False)
        axes.set(title=title, xlabel="Layer", ylim=(min(0, *values), 1.1 * max(0.1, *values)))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    accuracy.axhline(1 / len(summary.stories), color=MUTED, linestyle="--", linewidth=1)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    removed.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def _draw_ratings(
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


def _scatter(
    axes: Axes, points: Iterable[NDArray], colour: str, area: int, label: str = ""
) -> None:
    x, y = np.transpose(list(points))
    axes.scatter(x, y, area, color=colour, label=label)


def _label_points(
    figure: Figure, axes: Axes, points: Mapping[str, NDArray], size: float = 9
) -> None:
    """Put each name on the side of its point where it covers the least."""
    figure.draw_without_rendering()  # settles the layout, and so the pixel positions
    pixels = axes.transData.transform(list(points.values()))
    taken = [Bbox.from_bounds(x - 4, y - 4, 8, 8) for x, y in pixels]
    unit = figure.dpi / 72  # pixels a point
    for (name, point), (x, y) in zip(points.items(), pixels, strict=True):
        width, height = 0.6 * size * len(name), 1.1 * size
        offsets = [
            (dx, dy - height / 2)
            for dy in (0, 0.6 * height, -0.6 * height, 1.1 * height, -1.1 * height)
            for dx in (6, -6 - width, -width / 2)
        ]
        boxes = [
            Bbox.from_bounds(x + dx * unit, y + dy * unit, width * unit, height * unit)
            for dx, dy in offsets
        ]
        outside = [box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1 for box in boxes]
        best = int(np.argmin(np.add([box.count_overlaps(taken) for box in boxes], outside)))
        taken.append(boxes[best])
        (dx, dy), side = offsets[best], best % 3
        axes.annotate(
            name,
            tuple(point),
            (dx + width * (0, 1, 0.5)[side], dy + height / 2),
            textcoords="offset points",
            ha=("left", "right", "center")[side],
            va="center",
            size=size,
            in_layout=False,
        )
