"""Everything that decides a run's cells. It is stored, and a resumed run must have the same."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from steerline.wire import Steer
from steerline_eval.cells import Arm


class Pinned(BaseModel):
    sha256: str
    norm: float  # at its first default layer
    recipe: str | None = None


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
    settings: dict[str, Any]  # the study's configuration, without the paths of files
    items: str  # their hash
    wording: str  # the hash of the study's own prompts
    subjects: dict[str, dict[str, Any]]  # each one's model, its hash and the resolved sampling
    vectors: dict[str, Pinned] = {}
    sweep: Sweep = Sweep()
    cells: int = 0  # when the run is whole
    facts: dict[str, float] = {}  # measured before the run, such as cosines between vectors

    def pin(self, vector: str) -> str:
        """By content, so that replacing a vector during a run cannot change the run."""
        return f"sha256:{self.vectors[vector].sha256}"

    def steering(self, arm: Arm) -> list[Steer]:
        if not arm.vector:
            return []
        layers = [int(layer) for layer in arm.layer.split(",")]
        positions = self.settings["positions"]
        return [
            Steer(
                vector_id=self.pin(arm.vector), alpha=arm.alpha, layers=layers, positions=positions
            )
        ]

    def differences(self, other: "Plan") -> list[str]:
        """In words. The sweep follows from the rest, so it is named only if nothing else is."""
        mine, theirs = (
            plan.model_dump(mode="json", exclude={"facts", "cells"}) for plan in (self, other)
        )
        sweeps = mine.pop("sweep"), theirs.pop("sweep")
        found = list(_differences(mine, theirs, ""))
        return found or ["the sweep's alphas or controls differ"] * (sweeps[0] != sweeps[1])


def _differences(old: Any, new: Any, name: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
    elif old != new:
        yield f"{name.removeprefix('settings.')} was {old!r:.80} and is now {new!r:.80}"
