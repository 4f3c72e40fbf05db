"""`ID.contrast.json`: what was measured of one vector, and what that shows."""

import math
from typing import Literal

from pydantic import BaseModel
from scipy.special import bdtrc

from steerline.wire import ModelInfo
from steerline_directions.extract.findings import LEVEL, STABLE
from steerline_directions.extract.summary import Stored
from steerline_directions.extract.validation import FOLDS

SUFFIX = ".contrast.json"  # after the vector's ID
LEAST_COSINE = 0.2  # below it, the halves' agreement is too uncertain to extrapolate


class HeldOut(BaseModel):
    accuracy: float  # the sides weigh the same, so chance is a half
    separation: float  # the distance between the sides, in standard deviations of one
    stability: float  # the cosine between directions from two halves of the groups
    p: float  # one-sided, that the sides are no further apart than by luck


class Layer(BaseModel):
    scale: float  # the mean norm of the texts' activations
    length: float  # of the difference between the sides' means, along the direction
    held_out: HeldOut | None  # None if there are too few groups to hold any out


class Judged(BaseModel):
    """What the judge made of a trait's pairs of replies."""

    judge: str
    pairs: int
    scored: int  # pairs in which both replies have a score
    shown: tuple[int, int]  # of those, replies with the trait: under "pos", and under "neg"
    both: int  # and pairs in which both replies have it
    dropped: dict[str, int]  # pairs, by reason

    @property
    def elicited(self) -> bool:
        """McNemar's exact test: under prompts that did nothing, either reply is as likely to."""
        right, wrong = (count - self.both for count in self.shown)
        return bool(bdtrc(right - 1, right + wrong, 0.5) < LEVEL)

    def counts(self) -> str:
        return (
            f"saw the trait in {self.shown[0]:,} of {self.scored:,} replies that were told to show "
            f"it, and in {self.shown[1]:,} of {self.scored:,} that were not"
        )


class ContrastSummary(Stored):
    format_version: Literal[1] = 1
    vector_id: str
    sha256: str
    model: ModelInfo
    source: str
    method: Literal["mean", "pca"]
    pooling: Literal["mean", "last"]
    raw_length: bool
    texts: tuple[int, int]  # towards, and away
    groups: int
    grouped_by: str  # what a group is, in the plural
    default_layer: int
    layers: dict[int, Layer]
    judged: Judged | None
    notes: list[str]

    @property
    def held_out(self) -> dict[int, HeldOut]:
        return {n: layer.held_out for n, layer in self.layers.items() if layer.held_out}

    @property
    def found(self) -> list[int]:
        """The layers that separate the sides beyond luck, the best first.

        Neighbouring layers are much alike, so this is Benjamini and Hochberg's rule.
        """
        held = self.held_out
        ranked = enumerate(sorted(layer.p for layer in held.values()), 1)
        limit = max((p for rank, p in ranked if p < LEVEL * rank / len(held)), default=-1)
        clear = [n for n in held if held[n].p <= limit]
        return sorted(clear, key=lambda n: -held[n].separation)

    def headline(self, layer: int) -> str:
        if self.judged and not self.judged.elicited:
            return (
                "The system prompts did not clearly bring out the trait, so this vector may hold "
                "only their wording."
            )
        if not (held := self.held_out):
            return f"This vector is unchecked: holding some out takes {FOLDS} {self.grouped_by}."
        texts = "held-out replies" if self.judged else "held-out texts"
        score = f"{held[layer].accuracy:.0%} of {texts} on the right side, where chance is 50%"
        if not self.found:
            return f"This vector cannot be told from noise: layer {layer} puts {score}."
        best = self.found[0]
        if layer not in self.found:
            return (
                f"Layer {best} puts {held[best].accuracy:.0%} of {texts} on the right side, but "
                f"layer {layer} cannot be told from noise."
            )
        further = f" The sides are furthest apart at layer {best}." * (best != layer)
        return f"Layer {layer} puts {score}.{self._noise(held[layer].stability)}{further}"

    def _noise(self, cosine: float) -> str:
        if cosine >= STABLE:
            return ""
        advice = f"Add {self.grouped_by}."
        if cosine > LEAST_COSINE:
            advice = f"Try {groups_needed(self.groups, cosine):,} {self.grouped_by} or more."
        return (
            f" But its direction is still noisy: the vectors from two halves of the "
            f"{self.grouped_by} have a cosine of {math.floor(100 * cosine) / 100:.2f}, and "
            f"{STABLE} counts as stable. {advice}"
        )


def groups_needed(groups: int, cosine: float) -> int:
    """For a stable direction, in tens. By Spearman and Brown, the cosine's odds grow as they do."""
    return 10 * math.ceil(groups * STABLE / (1 - STABLE) * (1 - cosine) / cosine / 10)
