"""Numbers read from the model for the API process: scores, activations and live read-outs.

A request's readout builds up over the steps of its prefill. After preemption some positions are
computed again; they count once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from steerline_server.engine.hook import Tables
from steerline_server.engine.order import LANES, Capture
from steerline_server.engine.spans import Span, ToDevice, Tracked

LOGIT_ROWS = 64  # at a time: 64 MiB with Gemma's vocabulary


@dataclass
class _Progress:
    seen: int = 0  # positions before this have been read
    parts: list[Tensor] = field(default_factory=list)  # on the host, one for each step


@dataclass
class _Piece:
    """A request's unread positions [start, end) in this step, at rows position + shift."""

    request: Tracked
    start: int
    end: int
    shift: int
    by_layer: dict[int, Tensor] = field(default_factory=dict)

    def rows(self, capture: Capture) -> np.ndarray:
        return np.array(capture.positions(self.start, self.end), np.int64) + self.shift


class _Bags:
    """The rows of one step that go into each mean."""

    def __init__(self, bags: Sequence[tuple[np.ndarray, Capture]], to_device: ToDevice) -> None:
        sizes = [len(rows) for rows, _ in bags]
        self._rows = to_device(np.concatenate([rows for rows, _ in bags]))
        self._offsets = to_device(np.cumsum([0, *sizes])[:-1])
        self._keeps_sinks = to_device(np.repeat([not c.sinks for _, c in bags], sizes))
        # One model has one such norm at a layer, whichever request brought it.
        self._sinks = dict(pair for _, c in bags for pair in zip(c.layers, c.sinks, strict=False))

    def sums(self, layer: int, stream: Tensor) -> Tensor:
        """[bags, d + 1]: the sum of the rows that are kept, then their number."""
        norms = stream.norm(dim=-1)[self._rows]
        sinks = (norms > self._sinks.get(layer, torch.inf)) & norms.isfinite()  # overflow must show
        kept = (~sinks | self._keeps_sinks).float()
        add = partial(
            embedding_bag, self._rows, offsets=self._offsets, mode="sum", per_sample_weights=kept
        )
        return torch.cat([add(stream), add(stream.new_ones(len(stream), 1))], 1)


@dataclass
class Traces:
    """A row for each position that may produce a reply token: its lane, then its reads."""

    table: np.ndarray  # on the host by the time that the step's sampled tokens are
    first: dict[str, int]  # each request's first row


def traces_of(
    spans: Sequence[Span], sampled_from: Mapping[str, int], tables: Tables, to_device: ToDevice
) -> Traces:
    """`sampled_from` has each traced request's first such row, counted within its span."""
    rows: list[int] = []
    first, row = {}, 0
    for request, _, count in spans:
        if request and request.id in sampled_from:
            first[request.id] = len(rows)
            rows += range(row + sampled_from[request.id], row + count)
        row += count
    at = to_device(np.array(rows, np.int64))
    table = torch.cat([(tables.lanes[at, None] % LANES).float(), tables.reads[at]], 1)
    return Traces(table.to("cpu", non_blocking=True).numpy(), first)


class Readouts:
    def __init__(self, to_device: ToDevice) -> None:
        self._to_device = to_device
        self._progress: dict[str, _Progress] = {}
        self._scoring: list[_Piece] = []
        self._capturing: list[tuple[_Piece, Capture]] = []
        self._sums: dict[int, Tensor] = {}  # layer: [pooled pieces, d + 1], ending in their counts

    def forget(self, request_id: str) -> None:
        self._progress.pop(request_id, None)

    def begin(self, spans: Sequence[Span]) -> dict[int, Callable[[Tensor], None]]:
        """Note what this step reads, and return a tap for each captured layer."""
        self._scoring, self._capturing, self._sums = [], [], {}
        for piece in self._unread(spans):
            if capture := piece.request.order.capture:
                self._capturing.append((piece, capture))
            else:
                self._scoring.append(piece)
        if not self._capturing:
            return {}
        pooled = [(p.rows(c), c) for p, c in self._capturing if c.pooled]
        bags = _Bags(pooled, self._to_device) if pooled else None
        layers = {layer for _, capture in self._capturing for layer in capture.layers}
        return {layer: partial(self._tap, layer, bags) for layer in layers}

    def finish(self, logits_at: Callable[[Tensor], Tensor | None]) -> dict[str, bytes]:
        """After the forward pass: the readouts that this step completes."""
        return dict(self._finish_scores(logits_at)) | dict(self._finish_captures())

    def _unread(self, spans: Sequence[Span]) -> Iterator[_Piece]:
        row = 0
        for request, start, count in spans:
            if request and (request.order.scores or request.order.capture):
                progress = self._progress.setdefault(request.id, _Progress())
                end = start + count
                if request.order.capture:  # speculation may pad a prompt with draft rows
                    end = min(end, len(request.prompt))
                if end > progress.seen:
                    yield _Piece(request, max(start, progress.seen), end, row - start)
                    progress.seen = end
            row += count

    def _tap(self, layer: int, bags: _Bags | None, stream: Tensor) -> None:
        if bags:
            self._sums[layer] = bags.sums(layer, stream)
        for piece, capture in self._capturing:
            if not capture.pooled and layer in capture.layers:
                tokens = stream[self._to_device(piece.rows(capture))]
                # To the host at once, so the device holds one layer at most.
                piece.by_layer[layer] = _project(tokens, capture).to("cpu", copy=True)

    def _finish_captures(self) -> Iterator[tuple[str, bytes]]:
        """Each is [layers, tokens or 1, d or k]."""
        sums = {layer: iter(total.cpu()[:, None]) for layer, total in self._sums.items()}
        for piece, capture in self._capturing:
            if capture.pooled:
                piece.by_layer = {layer: next(totals) for layer, totals in sums.items()}
            parts = self._progress[piece.request.id].parts
            parts.append(torch.stack([piece.by_layer[layer] for layer in capture.layers]))
            if piece.end == len(piece.request.prompt):
                whole = torch.cat(parts, 1)
                if capture.pooled:
                    whole = _mean(whole.sum(1), capture)
                yield piece.request.id, whole.numpy().tobytes()

    def _finish_scores(
        self, logits_at: Callable[[Tensor], Tensor | None]
    ) -> Iterator[tuple[str, bytes]]:
        """An order lists its scores by rising position, so each step takes the next few."""
        wanted = [
            [(at + p.shift, token) for at, token in p.request.order.scores if p.start <= at < p.end]
            for p in self._scoring
        ]
        pairs = np.array([pair for piece in wanted for pair in piece], np.int64)
        if not len(pairs) or (logprobs := self._logprobs(logits_at, *pairs.T)) is None:
            return
        for piece, part in zip(self._scoring, logprobs.split([*map(len, wanted)]), strict=True):
            parts = self._progress[piece.request.id].parts
            parts.append(part)
            if len(part) and piece.end > piece.request.order.scores[-1][0]:
                yield piece.request.id, torch.cat(parts).numpy().tobytes()

    def _logprobs(
        self, logits_at: Callable[[Tensor], Tensor | None], rows: np.ndarray, tokens: np.ndarray
    ) -> Tensor | None:
        """Logits are computed once for each distinct row, and for no other."""
        distinct, place = np.unique(rows, return_inverse=True)
        found = []
        for first in range(0, len(distinct), LOGIT_ROWS):
            logits = logits_at(self._to_device(distinct[first : first + LOGIT_ROWS]))
            if logits is not None:  # not on every tensor-parallel rank
                here = (place >= first) & (place < first + LOGIT_ROWS)
                at = self._to_device(place[here] - first), self._to_device(tokens[here])
                found.append(logits.log_softmax(-1, dtype=torch.float32)[at])
        return torch.cat(found).cpu() if found else None


def _mean(sums: Tensor, capture: Capture) -> Tensor:
    count = sums[:, -1:]
    mean = _project(sums[:, :-1] / count, capture)
    return torch.cat([mean, len(capture.positions()) - count], 1) if capture.sinks else mean


def _project(stream: Tensor, capture: Capture) -> Tensor:
    if not capture.onto:
        return stream
    units = torch.frombuffer(bytearray(capture.onto), dtype=torch.float32)
    return stream @ units.view(-1, stream.shape[-1]).T.to(stream.device)
