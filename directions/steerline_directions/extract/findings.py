"""What an extraction shows: whether it is more than noise, and whether its layer is the one."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from statistics import NormalDist, fmean

from numpy.typing import NDArray

from steerline_directions.extract.summary import Summary

STABLE = 0.7  # the split-half cosine below which a direction is too noisy to rely on
ALIKE = 0.25  # by how much the cosine between a group's members must exceed an average pair's
FAR = 0.1  # the least gain in accuracy that makes a layer far better
LEVEL = 0.025  # one-sided, and shared among the layers that are compared
SPREAD = math.sqrt(2)  # folds share training stories, which doubles the variance under noise


def _accuracy(summary: Summary, layer: int, emotions: Collection[str]) -> tuple[float, float]:
    """The emotions' mean, and its standard error, which is not 0 even at 0% or 100%."""
    shares = summary.layers[layer].accuracy
    pad = 2 / len(emotions)  # Agresti and Coull's two successes and two failures, shared out
    variance = 0.0
    for emotion in emotions:
        n = summary.stories[emotion]
        share = (shares[emotion] * n + pad) / (n + 2 * pad)
        variance += share * (1 - share) / n
    return fmean(shares[e] for e in emotions), SPREAD * math.sqrt(variance) / len(emotions)


def _clear(gain: float, error: float, comparisons: int = 1) -> bool:
    return gain > NormalDist().inv_cdf(1 - LEVEL / comparisons) * error


def told_apart(summary: Summary, layer: int, emotions: Collection[str]) -> bool:
    """Whether their held-out stories are recognised more often than by guessing among them."""
    accuracy, error = _accuracy(summary, layer, emotions)
    return _clear(accuracy - 1 / max(2, len(emotions)), error)


def better_layer(summary: Summary, layer: int) -> int | None:
    best = max(summary.layers, key=lambda n: summary.layers[n].mean_accuracy)
    there, here = (_accuracy(summary, n, summary.stories) for n in (best, layer))
    gain, error = there[0] - here[0], math.hypot(there[1], here[1])
    far = gain > FAR and _clear(gain, error, len(summary.layers) - 1)
    return best if far and told_apart(summary, best, summary.stories) else None


def stability(summary: Summary, layer: int) -> dict[str, float]:
    """Split-half cosines. Where a group's was not stored, its members' mean stands for it."""
    here = summary.layers[layer]
    groups = {
        name: fmean(here.stability[member] for member in members)
        for name, members in summary.config.groups.items()
    }
    return here.stability | groups | here.derived_stability


def doubts(summary: Summary, layer: int) -> dict[str, str]:
    """Why each direction that should not be relied on may be noise.

    Centring gives labels that mean nothing one shared and stable direction, away from the real
    emotions. So a group's members must also be told apart.
    """
    cosines = stability(summary, layer)
    if not told_apart(summary, layer, summary.stories):
        return dict.fromkeys([*cosines, *summary.config.residuals], "cannot be told from noise")
    found = {name: "too noisy to rely on" for name, cosine in cosines.items() if cosine < STABLE}
    for name, members in summary.config.groups.items():
        if not told_apart(summary, layer, members):
            found.setdefault(name, "may be noise, since its members are not told apart")
    for name, residual in summary.config.residuals.items():
        if residual.of in found:
            found.setdefault(name, "made from a direction that is in doubt")
    return found


def headline(summary: Summary, layer: int) -> str:
    accuracy, chance = summary.layers[layer].mean_accuracy, 1 / len(summary.stories)
    if (best := better_layer(summary, layer)) is not None:
        return (
            f"Layer {best} is far better than layer {layer}: it recognises "
            f"{summary.layers[best].mean_accuracy:.0%} of held-out stories, against {accuracy:.0%}."
        )
    score, luck = f"{accuracy:.0%} of held-out stories", f"where chance is {chance:.0%}"
    if not told_apart(summary, layer, summary.stories):
        return f"These directions cannot be told from noise: they recognise {score}, {luck}."
    if found := doubts(summary, layer):
        total = len(stability(summary, layer).keys() | found)
        share = f"{len(found)} of the {total} {'is' if len(found) == 1 else 'are'}"
        return f"These directions recognise {score}, but {share} noisy."
    return f"These directions are stable, and recognise {score}, {luck}."


def mean_cosine(units: Mapping[str, NDArray], members: Iterable[str]) -> float:
    """Over pairs of members. Their cosines with the group say little: three of noise have 0.58."""
    return fmean([float(units[a] @ units[b]) for a, b in combinations(members, 2)] or [1])
