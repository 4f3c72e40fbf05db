"""The vectors that a run may use, each pinned by its hash when it is first asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from steerline import AsyncClient, AuthError, SteerlineError, VectorInfo
from steerline_directions.extract.maths import random_direction
from steerline_directions.vector import Vector
from steerline_eval.study.plan import PinnedVector


@dataclass
class Catalog:
    """The server's vectors. Without a `client`, for a dry run, every vector is taken to exist."""

    client: AsyncClient | None
    layers: Sequence[int]  # the ones asked for
    dry: bool
    vectors: dict[str, VectorInfo] = field(default_factory=dict)
    pinned: dict[str, PinnedVector] = field(default_factory=dict)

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
        self.pinned[name] = PinnedVector(sha256=vector.sha256, norm=norm, recipe=recipe)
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
        self.pinned[name] = PinnedVector(sha256=sha256, norm=norms[default[0]])
        return VectorInfo(
            id=name, sha256=sha256, layers=[*norms], default_layers=default, width=0, norms=norms
        )
