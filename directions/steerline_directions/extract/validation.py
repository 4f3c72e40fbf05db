"""Whether directions hold beyond the stories that made them."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from steerline_directions.extract.maths import Directions, Sets, fit_emotions, groups_and_residuals
from steerline_directions.stories.corpus import Passage
from steerline_directions.stories.taxonomy import Taxonomy

FOLDS = 5


@dataclass(frozen=True)
class Split:
    by: Literal["topic", "story"]
    folds: NDArray[np.int_]  # a fold for each story; every emotion is in two or more
    halves: NDArray[np.int_]  # likewise, 0 or 1


def split_stories(stories: Sequence[Passage]) -> Split:
    """By topic where possible: stories on one topic are alike, which would flatter the result."""
    topics = sorted({story.topic for story in stories}, key=_shuffled)
    rank_of_topic = {topic: rank for rank, topic in enumerate(topics)}
    ranks = np.array([rank_of_topic[story.topic] for story in stories])
    members = defaultdict(list)
    for index, story in enumerate(stories):
        members[story.label].append(index)
    spread = [len(set(ranks[indices] % k)) for indices in members.values() for k in (FOLDS, 2)]
    if "" not in topics and min(spread) > 1:
        return Split("topic", ranks % FOLDS, ranks % 2)
    for indices in members.values():
        ranks[sorted(indices, key=lambda i: _shuffled(stories[i].text))] = range(len(indices))
    return Split("story", ranks % FOLDS, ranks % 2)


def validate(
    rows: NDArray,
    labels: NDArray[np.str_],
    components: NDArray,
    sets: Sets,
    split: Split,
    taxonomy: Taxonomy,
) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
    """Each emotion's accuracy and stability, and each group's and residual's stability.

    Accuracy is the share of its held-out stories that project furthest along its direction.
    Stability is the cosine between its directions from two halves of the stories.
    """
    right = np.zeros(len(rows), bool)
    for fold in np.unique(split.folds):
        held = split.folds == fold
        fit = fit_emotions(rows, labels, components, sets, ~held)
        scores = rows[held] @ np.array(list(fit.directions.values())).T  # [held, emotions]
        scores -= [fit.centres[emotion] @ u for emotion, u in fit.directions.items()]
        right[held] = np.array(list(fit.directions))[scores.argmax(axis=1)] == labels[held]
    a, b = (fit_emotions(rows, labels, components, sets, split.halves == half) for half in (0, 1))
    accuracy = {emotion: float(right[labels == emotion].mean()) for emotion in a.directions}
    derived = (groups_and_residuals(half.directions, taxonomy) for half in (a, b))
    return accuracy, _cosines(a.directions, b.directions), _cosines(*derived)


def _cosines(a: Directions, b: Directions) -> dict[str, float]:
    return {name: float(a[name] @ b[name]) for name in a}


def _shuffled(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
