"""Any number of distinct steerings: the user's with alphas varied, or temporary vectors."""

import asyncio
import math
import re
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import numpy as np

from steerline import APIError, AsyncClient, NotFoundError, Steer, SteerlineError, VectorInfo
from steerline_directions.vector import Vector

MADE_BY = "steerline load"
KEPT_FOR = 24 * 3600  # seconds, after which a temporary vector is taken for a killed run's


def vary(given: Sequence[Sequence[Steer]], count: int) -> list[list[Steer]]:
    """`given` in turn, with smaller alphas on each round, down to no less than half."""
    rounds = math.ceil(count / len(given)) if count else 0
    return [
        [
            entry.model_copy(update={"alpha": (entry.alpha or 0) * (1 - n / rounds / 2)})
            for entry in entries
        ]
        for n in range(rounds)
        for entries in given
    ][:count]


@asynccontextmanager
async def temporary_steerings(client: AsyncClient, count: int) -> AsyncIterator[list[list[Steer]]]:
    """Random unit vectors under IDs that nobody else has, deleted however the block ends."""
    try:
        info = await client.info()
    except NotFoundError:
        raise SteerlineError(
            "This is not a Steerline server, so it cannot steer. Leave out the steering options."
        ) from None
    layer = min(info.steer_layers, key=lambda layer: abs(layer - info.default_layer))
    prefix, rng = f"load-{uuid.uuid4().hex[:16]}-", np.random.default_rng()
    uploads: dict[str, asyncio.Task[VectorInfo]] = {}
    try:
        for n in range(count):
            row = rng.standard_normal(info.model.width or 0, np.float32)
            provenance = {"made_by": MADE_BY, "made_at": time.time()}
            vector = Vector({layer: row / np.linalg.norm(row)}, provenance=provenance)
            upload = asyncio.create_task(client.push_vector(f"{prefix}{n}", vector.to_bytes()))
            uploads[f"{prefix}{n}"] = upload
            try:
                await asyncio.shield(upload)  # if cancelled, it could land after its own deletion
            except APIError as refusal:
                uploads.popitem()
                raise SteerlineError(
                    f"The server refused a temporary vector: {refusal} To store nothing, steer "
                    "with a vector that it has: --steering NAME@ALPHA."
                ) from None
        await _delete(client, [v.id for v in await client.list_vectors() if _abandoned(v)])
        yield [[Steer(vector_id=vector_id, alpha=1.0, layers=[layer])] for vector_id in uploads]
    finally:
        await asyncio.gather(*uploads.values(), return_exceptions=True)
        try:
            await _delete(client, list(uploads))
        except SteerlineError as error:
            raise SteerlineError(
                f"The temporary vectors {prefix}* could not be deleted. Remove them with "
                f"`steerline vectors rm`. {error}"
            ) from None


def _abandoned(vector: VectorInfo) -> bool:
    match vector.provenance:
        case {"made_by": str(maker), "made_at": float(made_at)} if maker == MADE_BY:
            ours = re.fullmatch(r"load-[0-9a-f]{16}-\d+", vector.id)  # not a copy under a new name
            return bool(ours) and time.time() - made_at > KEPT_FOR
    return False


async def _delete(client: AsyncClient, vector_ids: Sequence[str]) -> None:
    for vector_id in vector_ids:
        with suppress(NotFoundError):
            await client.delete_vector(vector_id)
