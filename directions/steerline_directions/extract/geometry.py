"""The shape of a set of emotion directions: their map, their groups and how people rate them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from steerline.kit.tables import TableError, read_table
from steerline.kit.text import slug

# A principal component's sign is arbitrary. It is set so that the first words lie above the second.
_POLES = (
    (
        "happy loving proud inspired calm joyful content excited grateful hopeful",
        "afraid angry desperate nervous sad guilty anxious depressed furious terrified",
    ),
    (
        "angry afraid desperate surprised nervous excited furious panicked terrified",
        "calm sad content weary resigned depressed bored relaxed tired",
    ),
)
_LEXICON = {
    "word": ["term", "emotion", "lemma", "description"],
    "valence": ["v", "v.mean.sum", "valence_mean", "val", "valmn", "pleasure"],
    "arousal": ["a", "a.mean.sum", "arousal_mean", "aro", "aromn"],
}
_MIN_WORDS = 4


@dataclass(frozen=True)
class Map:
    points: dict[str, NDArray]  # emotion: [PC1, PC2]
    explained: NDArray  # [2], shares of the variance


def emotion_map(directions: Mapping[str, NDArray]) -> Map:
    """PC1 points towards the pleasant emotions and PC2 towards the aroused, so models compare."""
    names = sorted(directions)
    rows = np.array([directions[name] for name in names])
    left, singular, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    points = left[:, :2] * singular[:2]
    for axis, (high, low) in zip(points.T, _POLES, strict=True):
        weights = np.isin(names, high.split()).astype(float) - np.isin(names, low.split())
        # With none of those words, the first emotion in the alphabet lies on the positive side.
        axis *= -1 if (weights @ axis if weights.any() else axis[0]) < 0 else 1
    return Map(dict(zip(names, points, strict=True)), singular[:2] ** 2 / (singular**2).sum())


def group_residuals(directions: Mapping[str, NDArray], members: Sequence[str]) -> dict[str, float]:
    """The length of each member's unit direction once the group's mean is subtracted."""
    mean = np.mean([directions[member] for member in members], axis=0)
    return {member: float(np.linalg.norm(directions[member] - mean)) for member in members}


def read_lexicon(path: Path, emotions: Collection[str]) -> dict[str, dict[str, float]]:
    """The valence and arousal of those `emotions` that the lexicon has."""
    ratings: dict[str, dict[str, float]] = {}
    for row in read_table(path, _LEXICON):
        if (word := slug(row.text("word"))) in emotions:
            rating = {name: row.number(name) for name in ("valence", "arousal")}
            if ratings.setdefault(word, rating) != rating:
                raise row.error(f"{word!r} was rated differently above. Keep one of the rows.")
    if len(ratings) < _MIN_WORDS:
        raise TableError(
            f"{path} rates {len(ratings)} of the emotions, and a correlation needs {_MIN_WORDS}. "
            f"Add rows for more of: {', '.join(emotions)}."
        )
    for name in ("valence", "arousal"):
        if len({rating[name] for rating in ratings.values()}) == 1:
            raise TableError(f"{path} gives every emotion the same {name}.")
    return ratings


def correlation(atlas: Map, axis: int, ratings: Mapping[str, Mapping], name: str) -> Any:
    """SciPy's test of Pearson's r, between an axis (0 for PC1) and a rating."""
    points = [atlas.points[word][axis] for word in ratings]
    return stats.pearsonr(points, [rating[name] for rating in ratings.values()])
