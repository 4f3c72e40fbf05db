"""Which slot of the tables each running request has, and which lane each token takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from steerline_server.engine.hook import Tables
from steerline_server.engine.order import Layout, Order

Upload = Callable[[np.ndarray, Tensor], object]  # copy a fresh host array into a device tensor


@dataclass(eq=False)
class Tracked:
    """A request with an order, from its admission to its end."""

    id: str
    order: Order
    prompt: np.ndarray  # the original prompt's tokens, also after preemption
    slot: int | None = None
    boundary: int = field(init=False)

    def __post_init__(self) -> None:
        self.boundary = self.order.first_generation_position(len(self.prompt))


class Span(NamedTuple):
    """The positions [start, start + count) of a request, which are adjacent rows of a step."""

    request: Tracked | None
    start: int
    count: int  # type: ignore[assignment]


class Router:
    def __init__(self, tables: Tables, layout: Layout, upload: Upload) -> None:
        self.tables, self.layout, self.upload = tables, layout, upload
        self.free = list(range(layout.slots))  # as many as vLLM runs requests
        self._columns = {layer: column for column, layer in enumerate(layout.layers)}
        self._written = 0  # lanes past this are zero

    def release(self, request: Tracked) -> None:
        if request.slot is not None:
            self.free.append(request.slot)
            request.slot = None

    def route(self, spans: Sequence[Span]) -> None:
        """Point each row at its lane, by absolute position alone, and later rows at lane 0."""
        table = np.array([self._describe(*span) for span in spans], np.int32).reshape(-1, 3)
        lane, in_prompt, counts = table.T
        rows = int(counts.sum()) if lane.any() else 0
        lanes = np.zeros(max(rows, self._written), np.int32)
        if rows:
            runs = np.stack([in_prompt, counts - in_prompt], 1)
            phases = np.stack([lane, lane + (lane > 0)], 1)
            lanes[:rows] = np.repeat(phases.ravel(), runs.ravel())
        if len(lanes):
            self.upload(lanes, self.tables.lanes[: len(lanes)])
        self._written = rows

    def _describe(self, request: Tracked | None, start: int, count: int) -> tuple[int, int, int]:
        """A span's prompt lane, its rows before the boundary, and all its rows."""
        if request is None or not request.order.rows or request.order.reference:
            return 0, 0, count
        if request.slot is None:
            request.slot = self.free.pop()
            self._write(request.order, request.slot)
        return 1 + 2 * request.slot, min(max(request.boundary - start, 0), count), count

    def _write(self, order: Order, slot: int) -> None:
        rows = np.frombuffer(order.rows, np.float32).reshape(-1, self.layout.width).copy()
        first_row = 1 + slot * self.layout.rows
        index = np.zeros((2, *self.tables.index.shape[1:]), np.int32)
        limits = np.zeros((2, *self.tables.limits.shape[1:]), np.float32)
        for phase, edits in enumerate((order.prompt.edits, order.generation.edits)):
            for edit in edits:
                cell = phase, self._columns[edit.layer]
                if edit.add is not None:
                    index[cell][0] = first_row + edit.add
                for p, projection in enumerate(edit.projections):
                    index[cell][1 + p] = first_row + projection.row
                    limits[cell][p] = projection.keep, projection.low, projection.high
        lanes = slice(1 + 2 * slot, 3 + 2 * slot)
        self.upload(rows, self.tables.rows[first_row : first_row + len(rows)])
        self.upload(index, self.tables.index[lanes])
        self.upload(limits, self.tables.limits[lanes])


def logit_rows(spans: Sequence[Span]) -> np.ndarray:
    """The rows whose logits may be read: all but a sharing request's, before its boundary."""
    runs = []
    for request, start, count in spans:
        skips = request and request.order.share and not request.order.prompt_logits
        unread = request.boundary - start if request and skips else 0
        unread = min(max(unread, 0), count - 1)  # the runner samples from every span's last row
        runs += [unread, count - unread]
    return np.flatnonzero(np.repeat(np.arange(len(runs)) % 2, runs))


def steered_layers(spans: Sequence[Span]) -> dict[int, int]:
    """The layers that a step edits, each with the most projections that a request has there."""
    layers: dict[int, int] = {}
    for request, _, _ in spans:
        if request:
            for edit in (*request.order.prompt.edits, *request.order.generation.edits):
                layers[edit.layer] = max(layers.get(edit.layer, 0), len(edit.projections))
    return layers
