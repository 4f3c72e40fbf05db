"""Vectors as files in one directory. The files are the truth, so replicas can share it."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from steerline.errors import APIError, ConflictError, InvalidRequestError, NotFoundError
from steerline.kit.files import write_atomically
from steerline.wire import ModelInfo, VectorInfo, check_vector_id, is_vector_id
from steerline_directions.models import mismatch, short_name
from steerline_directions.vector import Vector, VectorError
from steerline_server import limits

logger = logging.getLogger("vllm.steerline")

Stamp = tuple[int, int, int]  # inode, change time and size: a new file has a new stamp


@dataclass(frozen=True)
class Stored:
    info: VectorInfo
    vector: Vector


class VectorStore:
    def __init__(self, directory: Path, model: ModelInfo) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.model = directory, model
        self._load = lru_cache(maxsize=512)(self._read)
        self._seen: dict[str, tuple[Stamp, VectorInfo | str]] = {}  # a string names the damage
        self._by_hash: dict[str, str] = {}
        # Clear what a killed upload left, unless a replica is writing just now.
        with suppress(OSError), self._locked(fcntl.LOCK_EX | fcntl.LOCK_NB):
            for draft in directory.glob(".*.partial"):
                draft.unlink()

    def scan(self) -> tuple[list[VectorInfo], dict[str, str]]:
        """Every vector, and what is wrong with each file that cannot be read."""
        seen = {}
        for path in sorted(self.directory.glob("*.safetensors")):
            if is_vector_id(path.stem) and (stamp := _stamp(path)):
                known = self._seen.get(path.stem)
                fresh = known and known[0] == stamp
                seen[path.stem] = known if known and fresh else (stamp, self._inspect(path.stem))
        infos = [info for _, info in seen.values() if isinstance(info, VectorInfo)]
        usable_last = sorted(infos, key=lambda info: info.problem is None)
        self._seen, self._by_hash = seen, {info.sha256: info.id for info in usable_last}
        return infos, {name: why for name, (_, why) in seen.items() if isinstance(why, str)}

    def get(self, reference: str) -> Stored:
        """By ID, or by `sha256:<hash>`."""
        digest = reference.removeprefix("sha256:")
        if digest == reference:
            stored = self._named(reference) if is_vector_id(reference) else None
        elif not (stored := self._hashed(digest)):
            self.scan()
            stored = self._hashed(digest)
        if stored is None:
            raise NotFoundError(
                f"There is no vector {reference[:100]!r}. GET /v1/vectors lists them.",
                "vector_id",
                reason="unknown_vector",
            )
        return stored

    def put(self, vector_id: str, vector: Vector, overwrite: bool, any_model: bool) -> VectorInfo:
        path = self._path(vector_id)
        if problem := mismatch(vector, self.model, any_model=any_model or self._waived(vector)):
            raise InvalidRequestError(f"Vector {vector_id!r} {problem}")
        if any_model and mismatch(vector, self.model):
            waiver = {"accepted_for": short_name(self.model.name or "")}
            vector = replace(vector, provenance={**vector.provenance, **waiver})
        if overwrite:
            with suppress(APIError):  # there is none, or it is damaged
                vector = vector.with_calibration_of(self.get(vector_id).vector)
        if not path.exists() and len([*self.directory.iterdir()]) >= limits.STORED_VECTORS:
            raise ConflictError(f"The store holds {limits.STORED_VECTORS} vectors. Delete some.")
        try:
            with self._locked(fcntl.LOCK_SH):
                write_atomically(path, vector.to_bytes(), replace=overwrite)
        except FileExistsError:
            present = self._inspect(vector_id)
            if isinstance(present, str) or present.sha256 != vector.sha256:
                raise ConflictError(
                    f"A different vector is stored as {vector_id!r}. Choose another ID, or "
                    "replace it with --replace (?replace=true)."
                ) from None
            return self.put(vector_id, vector, True, any_model) if present.problem else present
        except OSError as error:
            raise APIError(f"The vector was not stored: {error.strerror}.", status=507) from None
        return self._describe(vector_id, vector)

    def delete(self, vector_id: str) -> None:
        try:
            self._path(vector_id).unlink()
        except FileNotFoundError:
            raise NotFoundError(
                f"There is no vector {vector_id!r}.", reason="unknown_vector"
            ) from None

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        folder = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(folder, mode)
            yield
        finally:
            os.close(folder)

    def _path(self, vector_id: str) -> Path:
        return self.directory / f"{check_vector_id(vector_id)}.safetensors"

    def _named(self, vector_id: str) -> Stored | None:
        stamp = _stamp(self._path(vector_id))
        try:
            return self._load(vector_id, stamp) if stamp else None
        except FileNotFoundError:
            return None
        except (VectorError, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else error
            raise ConflictError(f"The file of vector {vector_id!r} cannot be read. {why}") from None

    def _hashed(self, digest: str) -> Stored | None:
        stored = self._named(self._by_hash[digest]) if digest in self._by_hash else None
        return stored if stored and stored.info.sha256 == digest else None

    def _read(self, vector_id: str, _: Stamp) -> Stored:
        vector = Vector.from_bytes(self._path(vector_id).read_bytes())
        return Stored(self._describe(vector_id, vector), vector)

    def _inspect(self, vector_id: str) -> VectorInfo | str:
        try:
            return self.get(vector_id).info
        except APIError as error:
            logger.warning("%s", error)
            return str(error)

    def _waived(self, vector: Vector) -> bool:
        return vector.provenance.get("accepted_for") == short_name(self.model.name or "")

    def _describe(self, vector_id: str, vector: Vector) -> VectorInfo:
        """The directory may hold another model's vectors, so the fit is checked on reading."""
        problem = mismatch(vector, self.model, any_model=self._waived(vector))
        return VectorInfo(
            id=vector_id,
            sha256=vector.sha256,
            layers=list(vector.layers),
            default_layers=list(vector.default_layers),
            width=vector.width,
            norms=vector.norms,
            model=vector.model,
            provenance=dict(vector.provenance),
            problem=problem and f"Vector {vector_id!r} {problem}",
        )


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
