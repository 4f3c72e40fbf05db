"""Saving and pushing over an earlier copy of a vector, without losing its calibration."""

from contextlib import suppress
from pathlib import Path

from steerline import Client, ConflictError, NotFoundError, VectorInfo
from steerline_directions.vector import Vector, VectorError


def save(path: Path, vector: Vector) -> None:
    with suppress(FileNotFoundError, VectorError):  # there is none, or it is damaged
        vector = vector.with_calibration_of(Vector.load(path))
    vector.save(path)


def push(
    client: Client, vector_id: str, vector: Vector, replace: bool, any_model: bool = False
) -> VectorInfo:
    with suppress(NotFoundError, ConflictError):  # likewise
        if replace and "calibration" in client.get_vector(vector_id).provenance:
            vector = vector.with_calibration_of(Vector.from_bytes(client.pull_vector(vector_id)))
    return client.push_vector(vector_id, vector.to_bytes(), replace=replace, any_model=any_model)
