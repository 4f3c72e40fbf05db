"""Saving over an earlier copy of a vector, without losing its calibration."""

from contextlib import suppress
from pathlib import Path

from steerline_directions.vector import Vector, VectorError


def save(path: Path, vector: Vector) -> None:
    with suppress(FileNotFoundError, VectorError):  # there is none, or it is damaged
        vector = vector.with_calibration_of(Vector.load(path))
    vector.save(path)
