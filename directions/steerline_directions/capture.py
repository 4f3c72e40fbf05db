"""Pooled activations of many texts, kept on disk as they arrive so that a run can resume."""

import hashlib
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from steerline import Activation, Client, InvalidRequestError, SteerlineError
from steerline.cli.terminal import track
from steerline_directions.corpus import Passage

_CALLS_IN_FLIGHT = 3  # so that the server has the next chunk when it finishes one
_CHUNK_TEXTS, _CHUNK_BYTES = 64, 32 * 2**20
_DRIFT = 0.05  # relative; well above what batch shape does to bfloat16


class Capture:
    """An SQLite file of activations, keyed by model, pooling, text and layer."""

    def __init__(
        self,
        client: Client,
        database: sqlite3.Connection,
        pooling: Literal["mean", "last"],
        skip_tokens: int,
    ) -> None:
        self._client, self._database = client, database
        self._pooling, self._skip_tokens = pooling, skip_tokens
        info = client.info()
        self.width = info.model.width or 1
        self._salt = repr((info.model, info.revision, info.dtype, info.quantization)).encode()
        self._salt += f"{pooling} {skip_tokens} ".encode()
        database.execute(
            "CREATE TABLE IF NOT EXISTS pooled_v1"
            " (text BLOB, layer INTEGER, activation BLOB, PRIMARY KEY (text, layer))"
        )

    def fill(self, passages: Sequence[Passage], layers: Sequence[int], folder: Path) -> None:
        """Fetch whatever is not stored yet."""
        self._forget_if_the_weights_changed(passages)
        unique = {passage.text: passage for passage in passages}.values()
        wanted = [p for p in unique if not set(layers) <= set(self._stored_layers(p))]
        text_bytes = 4 * self.width * len(layers)
        needed = (text_bytes + 2048 * len(layers)) * len(wanted)  # SQLite's pages are part empty
        if needed > shutil.disk_usage(folder).free:
            raise SteerlineError(
                f"The activations need {needed / 1e9:.1f} GB in {folder} while this runs. Free "
                "some space, choose another --output, or extract fewer layers."
            )
        size = max(1, min(_CHUNK_TEXTS, _CHUNK_BYTES // text_bytes))
        chunks = [wanted[i : i + size] for i in range(0, len(wanted), size)]
        with track("Activations", len(unique), len(unique) - len(wanted)) as advance:
            for chunk, results in zip(chunks, self._fetch_all(chunks, layers), strict=True):
                with self._database:
                    self._database.executemany(
                        "INSERT OR IGNORE INTO pooled_v1 VALUES (?, ?, ?)",
                        (
                            (self._key(chunk[result.index]), layer, row.tobytes())
                            for result in results
                            for layer, row in result.layers.items()
                        ),
                    )
                advance(len(chunk))

    def rows(self, passages: Sequence[Passage], layer: int) -> NDArray[np.float32]:
        """[passages, d]. Only one layer is ever in memory."""
        rows = np.empty((len(passages), self.width), np.float32)
        query = "SELECT activation FROM pooled_v1 WHERE text = ? AND layer = ?"
        for row, passage in zip(rows, passages, strict=True):
            (stored,) = self._database.execute(query, (self._key(passage), layer)).fetchone()
            row[:] = np.frombuffer(stored, "<f4")
            if not np.isfinite(row).all():
                raise SteerlineError(
                    f"{passage.where}: layer {layer} overflowed. Serve the model in bfloat16."
                )
        return rows

    def _key(self, passage: Passage) -> bytes:
        return hashlib.sha256(self._salt + passage.text.encode()).digest()

    def _stored_layers(self, passage: Passage) -> list[int]:
        query = "SELECT layer FROM pooled_v1 WHERE text = ?"
        return [layer for (layer,) in self._database.execute(query, (self._key(passage),))]

    def _forget_if_the_weights_changed(self, passages: Sequence[Passage]) -> None:
        """A local checkpoint's revision only samples its weights, and can miss a change."""
        if probe := next(filter(self._stored_layers, passages), None):
            layer = max(self._stored_layers(probe))
            now, then = self._fetch([probe], [layer])[0].layers[layer], self.rows([probe], layer)
            if np.linalg.norm(now - then) > _DRIFT * np.linalg.norm(now):
                with self._database:
                    self._database.execute("DELETE FROM pooled_v1")

    def _fetch_all(
        self, chunks: Sequence[Sequence[Passage]], layers: Sequence[int]
    ) -> Iterator[list[Activation]]:
        with ThreadPool(_CALLS_IN_FLIGHT) as threads:  # unlike an executor's, Ctrl-C ends these
            calls: deque[AsyncResult[list[Activation]]] = deque()
            for chunk in chunks:
                calls.append(threads.apply_async(self._fetch, (chunk, layers)))
                if len(calls) == _CALLS_IN_FLIGHT:
                    yield calls.popleft().get()
            while calls:
                yield calls.popleft().get()

    def _fetch(self, chunk: Sequence[Passage], layers: Sequence[int]) -> list[Activation]:
        try:
            return self._client.activations(
                [passage.text for passage in chunk],
                layers=layers,
                pooling=self._pooling,
                skip_tokens=self._skip_tokens,
            )
        except InvalidRequestError as error:
            if len(chunk) == 1:
                raise SteerlineError(f"{chunk[0].where}: {error}") from None
            for passage in sorted(chunk, key=lambda passage: -len(passage.text)):
                self._fetch([passage], layers)  # to name the text at fault
            raise


@contextmanager
def capture(
    client: Client,
    passages: Sequence[Passage],
    layers: Sequence[int],
    path: Path,
    *,
    pooling: Literal["mean", "last"] = "mean",
    skip_tokens: int = 1,
    keep: bool = False,
) -> Iterator[Capture]:
    """The file at `path` outlives an interrupted block, and a finished one only with `keep`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=60)) as database:
            activations = Capture(client, database, pooling, skip_tokens)
            activations.fill(passages, layers, path.parent)
            yield activations
    except sqlite3.Error as error:
        raise SteerlineError(f"{path}: {error}. Check the disk, or delete the file.") from None
    if not keep:
        path.unlink(missing_ok=True)
