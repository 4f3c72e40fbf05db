"""From settings to a plan: vectors pinned by hash, the arms, and their random controls."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from steerline import AsyncClient, AuthError, SteerlineError, UnreachableError, VectorInfo
from steerline_directions.answers import DEFAULT_MODEL
from steerline_directions.extraction import random_direction
from steerline_directions.vector import Vector
from steerline_eval.cells import Arm, Item, digest
from steerline_eval.config import Config
from steerline_eval.plan import Pinned, Plan, Sweep
from steerline_eval.study import Study
from steerline_eval.subjects import Subject, describe_server

ALPHA_RANGE = (-0.5, 0.5)  # unless a vector is calibrated
STEPS = 5  # on each side of zero


@dataclass
class Catalog:
    """The server's vectors. Without a `client`, for a dry run, every vector is taken to exist."""

    client: AsyncClient | None
    layers: Sequence[int]  # the ones asked for
    dry: bool
    vectors: dict[str, VectorInfo] = field(default_factory=dict)
    pinned: dict[str, Pinned] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return not self.client or name in self.vectors

    def pin(self, name: str) -> VectorInfo:
        if not self.client:
            norms = dict.fromkeys(self.layers or [0], 1.0)
            return self._note(name, "", norms, [min(norms)])
        by_hash = (v for v in self.vectors.values() if name == f"sha256:{v.sha256}")
        vector = self.vectors.get(name) or next(by_hash, None)
        if not vector:
            raise SteerlineError(
                f"The server has no vector {name!r}. See `steerline vectors list`, or make the "
                "study's with `steerline directions extract`."
            )
        if vector.problem:
            raise SteerlineError(vector.problem)
        norm, recipe = vector.norms[vector.default_layers[0]], vector.provenance.get("recipe")
        self.pinned[name] = Pinned(sha256=vector.sha256, norm=norm, recipe=recipe)
        return vector

    async def random_like(
        self, vector: VectorInfo, layers: list[int], count: int
    ) -> list[VectorInfo]:
        """The random directions that extraction stored or, failing those, new ones for `vector`."""
        prefix = "paper." * vector.id.startswith("paper.")
        names = [f"{prefix}random_{n}" for n in range(1, count + 1)]
        stored = [self.vectors.get(name) for name in names]
        fit = all(
            v and v.provenance.get("method") == "random" and layers[0] in v.layers for v in stored
        )
        if not self.client or (fit and len(layers) == 1):
            return [self.pin(name) for name in names]
        return [await self._make_random(self.client, vector, n) for n in range(1, count + 1)]

    async def _make_random(self, client: AsyncClient, like: VectorInfo, number: int) -> VectorInfo:
        name, rows = f"control.{like.sha256[:12]}.{number}", {}
        for layer, norm in like.norms.items():
            rows[layer] = (norm * random_direction(like.width, 0, number, layer)).astype(np.float32)
        made = Vector(rows, tuple(like.default_layers), provenance={"method": "random", "seed": 0})
        if name not in self.vectors and self.dry:
            return self._note(name, made.sha256, made.norms, like.default_layers)
        if name not in self.vectors:
            try:
                self.vectors[name] = await client.push_vector(name, made.to_bytes())
            except AuthError:
                raise SteerlineError(
                    f"The server has no random directions to control {like.id!r} with, and this "
                    "key may not add any. Run once with the admin key, or pass --controls 0."
                ) from None
        return self.pin(name)

    def _note(
        self, name: str, sha256: str, norms: dict[int, float], default: list[int]
    ) -> VectorInfo:
        self.pinned[name] = Pinned(sha256=sha256, norm=norms[default[0]])
        return VectorInfo(
            id=name, sha256=sha256, layers=[*norms], default_layers=default, width=0, norms=norms
        )


@dataclass(frozen=True)
class Job:
    """A study, ready to plan. `amend` checks and completes the plan, given the judge's model."""

    study: Study
    config: Config
    items: Sequence[Item]
    subjects: Sequence[Subject]
    usual_vectors: Sequence[str]  # if none are named, those of these that the server has
    amend: Callable[[Plan, Catalog, str | None], Awaitable[None]]
    usual_judge: str = DEFAULT_MODEL

    @property
    def folder(self) -> Path:
        return self.config.out or Path("runs", self.study.name)


async def make_plan(job: Job, client: AsyncClient, judge: str | None, *, dry: bool = False) -> Plan:
    config, catalog = job.config, Catalog(None, job.config.layers, dry)
    settings = config.model_dump(mode="json")
    server = {}
    try:
        if any(subject.ours for subject in job.subjects):
            server = describe_server(await client.info(), settings)
            catalog.client, catalog.vectors = client, {v.id: v for v in await client.list_vectors()}
    except UnreachableError:
        if not dry:
            raise
    for steer in (steer for subject in job.subjects for steer in subject.steering):
        catalog.pin(steer.vector_id)
    names = config.vectors or [name for name in job.usual_vectors if catalog.has(name)]
    plan = Plan(
        study=job.study.name,
        settings=settings,
        items=digest(job.items),
        wording=digest(job.study.wording),
        subjects={s.name: server if s.ours else s.describe() for s in job.subjects},
        sweep=await _sweep(names, config, catalog),
    )
    await job.amend(plan, catalog, judge)
    plan.vectors = catalog.pinned
    return plan


async def _sweep(names: Sequence[str], config: Config, catalog: Catalog) -> Sweep:
    arms, controls = [], []
    for name in names:
        vector = catalog.pin(name)
        alphas = [alpha for alpha in dict.fromkeys(config.alphas or _usual_alphas(vector)) if alpha]
        if not alphas:
            raise SteerlineError("Give an alpha other than 0; the unsteered baseline always runs.")
        for layers in [[layer] for layer in config.layers] or [vector.default_layers]:
            if not vector.norms.get(layers[0]) and len(layers) == 1:
                raise SteerlineError(
                    f"Vector {name!r} has nothing at layer {layers[0]}; it has {vector.layers}. "
                    "Extract it at that layer too."
                )
            label = ",".join(map(str, layers))
            randoms = await catalog.random_like(vector, layers, config.controls)
            for alpha in alphas:
                extreme = _length(vector, layers) * (max(alphas) if alpha > 0 else min(alphas))
                # Rounded, so that vectors of one norm share their controls.
                group = [
                    Arm(r.id, float(f"{extreme / _length(r, layers):.4g}"), label) for r in randoms
                ]
                arms.append(Arm(name, alpha, label))
                controls.append((arms[-1], group))
    return Sweep(arms=arms, controls=controls)


def _length(vector: VectorInfo, layers: Sequence[int]) -> float:
    return float(np.linalg.norm([vector.norms[layer] for layer in layers]))


def _usual_alphas(vector: VectorInfo) -> list[float]:
    calibration = vector.provenance.get("calibration")
    low, high = (calibration["alpha_min"], calibration["alpha_max"]) if calibration else ALPHA_RANGE
    steps = range(1, STEPS + 1)
    return sorted(float(f"{end * n / STEPS:.4g}") for end in (low, high) for n in steps)
