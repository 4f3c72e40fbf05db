"""What an extraction shows: whether it is more than noise, and whether its layer is the one."""

import math
from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import NormalDist, fmean

from numpy.typing import NDArray

from steerline_directions.extract.summary import Summary

STABLE = 0.7  # the split-half cosine below which a direction is too noisy to rely on
ALIKE = 0.25  # by how much the cosine between a group's members must exceed an average pair's
FAR = 0.1  # the least gain in accuracy that makes a layer far better
LEVEL = 0.025  # one-sided, and shared among the layers that are compared
SPREAD = math.sqrt(2)  # folds share training stories, which doubles the variance under noise


def accuracy_error(summary: Summary, layer: int) -> float:
    """The standard error of the mean accuracy, which is not 0 even at 0% or 100%."""
    shares, counts = summary.layers[layer].accuracy, summary.stories
    pad = 2 / len(counts)  # Agresti and Coull's two successes and two failures, shared out
    variance = 0.0
    for emotion, n in counts.items():
        share = (shares[emotion] * n + pad) / (n + 2 * pad)
        variance += share * (1 - share) / n
    return SPREAD * math.sqrt(variance) / len(counts)


def _clear(gain: float, error: float, comparisons: int = 1) -> bool:
    return gain > NormalDist().inv_cdf(1 - LEVEL / comparisons) * error


def beats_chance(summary: Summary, layer: int) -> bool:
    gain = summary.layers[layer].mean_accuracy - 1 / len(summary.stories)
    return _clear(gain, accuracy_error(summary, layer))


def better_layer(summary: Summary, layer: int) -> int | None:
    best = max(summary.layers, key=lambda n: summary.layers[n].mean_accuracy)
    gain = summary.layers[best].mean_accuracy - summary.layers[layer].mean_accuracy
    error = math.hypot(accuracy_error(summary, best), accuracy_error(summary, layer))
    far = gain > FAR and _clear(gain, error, len(summary.layers) - 1)
    return best if far and beats_chance(summary, best) else None


def stability(summary: Summary, layer: int) -> dict[str, float]:
    """Split-half cosines. Where a group's was not stored, its members' mean stands for it."""
    here = summary.layers[layer]
    groups = {
        name: fmean(here.stability[member] for member in members)
        for name, members in summary.config.groups.items()
    }
    return here.stability | groups | here.derived_stability


def noisy(summary: Summary, layer: int) -> list[str]:
    return [name for name, cosine in stability(summary, layer).items() if cosine < STABLE]


def headline(summary: Summary, layer: int) -> str:
    accuracy, chance = summary.layers[layer].mean_accuracy, 1 / len(summary.stories)
    if (best := better_layer(summary, layer)) is not None:
        return (
            f"Layer {best} is far better than layer {layer}: it recognises "
            f"{summary.layers[best].mean_accuracy:.0%} of held-out stories, against {accuracy:.0%}."
        )
    score = f"{accuracy:.0%} of held-out stories, where chance is {chance:.0%}"
    if not beats_chance(summary, layer):
        return f"These directions cannot be told from noise: they recognise {score}."
    if count := len(noisy(summary, layer)):
        share = f"{count} of the {len(stability(summary, layer))} {'is' if count == 1 else 'are'}"
        return f"These directions recognise {score}, but {share} too noisy to rely on."
    return f"These directions are stable, and recognise {score}."


def mean_cosine(units: Mapping[str, NDArray], members: Iterable[str]) -> float:
    """Over pairs of members. Their cosines with the group say little: three of noise have 0.58."""
    return fmean([float(units[a] @ units[b]) for a, b in combinations(members, 2)] or [1])
