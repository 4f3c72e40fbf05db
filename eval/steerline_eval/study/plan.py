"""Everything that decides a run's cells. It is stored, and a resumed run must have the same."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from steerline.wire import Positions, Steer
from steerline_eval.study.cells import Arm

_MAY_DIFFER = ("facts", "cells", "searched")

# Entries of a steering list. They are tried with each vector and layer, unless they name their own.
Edit = list[dict[str, Any]]


class PinnedVector(BaseModel):
    sha256: str
    norm: float  # at its first default layer
    recipe: str | None = None


class PinnedModel(BaseModel):
    """The fingerprint identifies our server's. Further fields describe it, or give a host."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    fingerprint: str | None = None
    sampling: dict[str, Any] = {}  # resolved, with the checkpoint's own defaults

    def identity(self, stored: "PinnedModel") -> dict[str, Any]:
        """What to compare with `stored`: the fingerprint, or failing that whatever it recorded."""
        if stored.fingerprint:
            return self.model_dump(include={"fingerprint", "sampling"})
        unknown = [] if getattr(stored, "revision", None) else ["revision"]
        return self.model_dump(exclude={"fingerprint", "sha256", *unknown})


class Sweep(BaseModel):
    arms: list[Arm] = []
    controls: list[tuple[Arm, list[Arm]]] = []  # the random directions at each end of the alphas
    edits: dict[str, Edit] = {}
    only: dict[str, list[Arm]] | None = Field(default=None, exclude=True)  # by question

    @model_validator(mode="after")
    def _at_the_ends(self) -> Self:
        """Older runs listed the controls of an end for every arm on its side."""
        self.controls = [(arm, group) for arm, group in self.controls if not self.beyond(arm)]
        return self

    def everything(self, question: str | None = None) -> list[Arm]:
        """What to run, each once: the baseline, the arms and the controls at their ends.

        In a later round it is the baseline and what that round needs, for one `question` or all.
        """
        groups = [self.arms, *(group for _, group in self.controls)]
        if self.only is not None:
            groups = [arms for name, arms in self.only.items() if question in (None, name)]
        return list(dict.fromkeys([Arm(), *chain(*groups)]))

    def beyond(self, arm: Arm) -> list[Arm]:
        """The larger doses of the same vector, sign and layer, from the nearest."""
        line = (a for a in self.arms if a.line == arm.line and not a.edit)
        return sorted((a for a in line if a.alpha / arm.alpha > 1), key=lambda a: abs(a.alpha))

    def controls_of(self, arm: Arm) -> list[Arm]:
        """Random directions as long as the arm. They are run at the ends, and if recommended."""
        end = [arm, *self.beyond(arm)][-1]
        controls = dict(self.controls).get(end, [])
        if arm.edit:  # they are ablated or clamped as it is
            return controls
        return [c._replace(alpha=float(f"{c.alpha * arm.alpha / end.alpha:.4g}")) for c in controls]

    def steering(self, arm: Arm, positions: Positions) -> list[Steer]:
        """A request's steering list, by vector ID."""
        if not arm.vector:
            return []
        layers, entries = [int(layer) for layer in arm.layer.split(",")], []
        for own in self.edits[arm.edit] if arm.edit else [{"alpha": arm.alpha}]:
            entry = {"layers": layers, "positions": positions} | own | {"vector_id": arm.vector}
            if entry["layers"] == "all":
                entry.setdefault("from_layer", layers[0])
            entries.append(Steer.model_validate(entry))
        return entries

    @cached_property
    def layers(self) -> set[str]:
        return {arm.layer for arm in self.arms}


class Plan(BaseModel):
    study: str
    settings: dict[str, Any]  # only for storage: `study.config` has them, typed
    items: str  # their hash
    wording: str  # the hash of the study's own prompts
    subjects: dict[str, PinnedModel]
    vectors: dict[str, PinnedVector] = {}
    sweep: Sweep = Sweep()
    searched: bool = False  # the first round is the baseline, and the verdicts decide the rest
    cells: int = 0  # of the first round, which without a search is the whole grid
    facts: dict[str, float] = {}  # measured before the run, such as cosines between vectors

    def narrowed(self, arms: dict[str, list[Arm]]) -> "Plan":
        """For a round that needs only these arms for each question."""
        return self.model_copy(update={"sweep": self.sweep.model_copy(update={"only": arms})})

    def pin(self, vector: str) -> str:
        """By content, so that replacing a vector during a run cannot change the run."""
        return f"sha256:{self.vectors[vector].sha256}"

    def pinned(self, steer: Steer) -> Steer:
        return steer.model_copy(update={"vector_id": self.pin(steer.vector_id)})

    def steering(self, arm: Arm, positions: Positions) -> list[Steer]:
        return [self.pinned(steer) for steer in self.sweep.steering(arm, positions)]

    def differences(self, new: "Plan") -> list[str]:
        """In words. The choice of vectors and the sweep are named only if nothing causes them."""
        both = self.vectors.keys() & new.vectors.keys()
        left_out: dict[str, Any] = dict.fromkeys(("subjects", "sweep", *_MAY_DIFFER), True)
        old, now = (
            {"subjects": {n: m.identity(self.subjects.get(n, m)) for n, m in plan.subjects.items()}}
            | plan.model_dump(
                mode="json", exclude=left_out | {"vectors": plan.vectors.keys() - both}
            )
            for plan in (self, new)
        )
        if causes := [*_differences(old, now, "")]:
            return causes
        if others := sorted(self.vectors.keys() ^ new.vectors.keys()):
            return [f"only one of the two uses {', '.join(others)}"]
        same = self.sweep.model_dump() == new.sweep.model_dump()
        return [] if same else ["the sweep's steering or controls differ"]


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name.removeprefix('settings.')} was {old!r:.80} and is now {new!r:.80}"
