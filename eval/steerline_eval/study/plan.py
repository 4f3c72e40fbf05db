"""Everything that decides a run's cells. It is stored, and a resumed run must have the same."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict

from steerline.wire import Positions, Steer
from steerline_eval.study.cells import Arm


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
    controls: list[tuple[Arm, list[Arm]]] = []  # each arm's random directions

    def everything(self) -> list[Arm]:
        """The baseline, the arms and the controls, each once."""
        controls = (control for _, group in self.controls for control in group)
        return list(dict.fromkeys([Arm(), *self.arms, *controls]))

    def controls_of(self, arm: Arm) -> list[Arm]:
        return self._controls.get(arm, [])

    @cached_property
    def layers(self) -> set[str]:
        return {arm.layer for arm in self.arms}

    @cached_property
    def _controls(self) -> dict[Arm, list[Arm]]:
        return dict(self.controls)


class Plan(BaseModel):
    study: str
    settings: dict[str, Any]  # only for storage: `study.config` has them, typed
    items: str  # their hash
    wording: str  # the hash of the study's own prompts
    subjects: dict[str, PinnedModel]
    vectors: dict[str, PinnedVector] = {}
    sweep: Sweep = Sweep()
    cells: int = 0  # when the run is whole
    facts: dict[str, float] = {}  # measured before the run, such as cosines between vectors

    def pin(self, vector: str) -> str:
        """By content, so that replacing a vector during a run cannot change the run."""
        return f"sha256:{self.vectors[vector].sha256}"

    def pinned(self, steer: Steer) -> Steer:
        return steer.model_copy(update={"vector_id": self.pin(steer.vector_id)})

    def steering(self, arm: Arm, positions: Positions) -> list[Steer]:
        if not arm.vector:
            return []
        pin, layers = self.pin(arm.vector), [int(layer) for layer in arm.layer.split(",")]
        return [Steer(vector_id=pin, alpha=arm.alpha, layers=layers, positions=positions)]

    def differences(self, new: "Plan") -> list[str]:
        """In words. The sweep follows from the rest, so it is named only if nothing else is."""
        old, now = (
            {"subjects": {n: m.identity(self.subjects.get(n, m)) for n, m in plan.subjects.items()}}
            | plan.model_dump(mode="json", exclude={"subjects", "sweep", "facts", "cells"})
            for plan in (self, new)
        )
        same = self.sweep.model_dump() == new.sweep.model_dump()
        return [*_differences(old, now, "")] or ["the sweep's alphas or controls differ"] * (
            not same
        )


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name.removeprefix('settings.')} was {old!r:.80} and is now {new!r:.80}"
