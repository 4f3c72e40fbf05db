"""What the API process asks of the engine for one request.

An order is complete in itself: it holds numbers, never vector IDs, so workers keep no store and
a request in flight is untouched by a vector's replacement. It is validated before it is sent.
"""

import hashlib
import math
from bisect import bisect_left
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

KEY = "steerline"  # in vLLM's extra_args, additional_config and kv_transfer_params
LANES = 32  # for each request. A lane is one set of its entries, applied together
GATES = 2


@dataclass(frozen=True)
class Projection:
    """Move the stream along a unit row u until h·u = clamp(keep × h·u, low, high)."""

    row: int
    keep: float
    low: float
    high: float


@dataclass(frozen=True)
class Edit:
    """Everything done at one layer: the projections in turn, then one add."""

    layer: int
    projections: tuple[Projection, ...]
    add: int | None  # a row


@dataclass(frozen=True)
class Probe:
    """h·u at one layer, for the unit row u."""

    layer: int
    row: int


@dataclass(frozen=True)
class Gate(Probe):
    """It fires where low ≤ h·u ≤ high, before its layer's edit."""

    low: float
    high: float
    hold: bool  # watch from the boundary on, and stay on once fired


@dataclass(frozen=True)
class Segment:
    """The positions from `start` to the next segment's start. The last segment has no end."""

    start: int = 0
    lane: int = 0  # with the gates' bits clear, and the markers' bits set as far as they are known
    keys: tuple[tuple[int, bytes], ...] = ()  # by rising layer: a digest of its steering so far

    def key(self, below: float = math.inf) -> bytes:
        """Equal for segments that are steered alike in every layer under `below`."""
        count = bisect_left(self.keys, (below,))
        return self.keys[count - 1][1] if count else b""


@dataclass(frozen=True)
class Capture:
    """Return the stream at `layers` and in `ranges`: its mean, or a row for each token."""

    layers: tuple[int, ...]
    ranges: tuple[tuple[int, int], ...]  # half-open and rising
    pooled: bool
    onto: bytes = b""  # float32 [k, d]; if given, return dot products with these
    # For each layer, the norm from which a token is left out of the mean. If given, how many
    # were left out follows each layer's numbers.
    sinks: tuple[float, ...] = ()

    def positions(self, first: int = 0, end: int = 2**31) -> list[int]:
        return [p for start, stop in self.ranges for p in range(max(start, first), min(stop, end))]


@dataclass(frozen=True)
class Turn:
    """One of two requests, of which the second continues the first's prompt and reply."""

    conversation: str  # the same in both
    then: int = 0  # in the first: about how many prompt tokens the second adds. In the second, 0


class Share(IntEnum):
    NEVER = 0
    IF_FASTER = 1
    ALWAYS = 2


@dataclass(frozen=True)
class Order:
    """A position takes its segment's lane, in which the device then sets the lowest bits.

    Those are a bit for each gate that has fired, then one for each pair of markers that is open.
    """

    rows: bytes = b""  # float32 [r, d], which edits and probes point into
    lanes: tuple[tuple[Edit, ...], ...] = ((),)  # each by rising layer
    segments: tuple[Segment, ...] = (Segment(),)
    gates: tuple[Gate, ...] = ()
    markers: tuple[tuple[int, int], ...] = ()  # an opening token and a closing one
    reads: tuple[Probe, ...] = ()  # after their layers' edits
    ticket: int = 0  # if not 0, each reply token's lane and reads go back under this number
    boundary: int | None = None  # the position that starts the reply; by default the prompt's last
    bulk: bool = False  # part of a batch, so it gives way to interactive requests
    share: Share = Share.NEVER
    salt: str = ""  # the caller's cache_salt; rows are shared only under equal salts
    scores: tuple[tuple[int, int], ...] = ()  # return log p(token) after each (position, token)
    capture: Capture | None = None
    prompt_logits: bool = False  # the caller wants the prompt's log-probabilities
    urgent: bool = False  # bulk, but so small a call that it ranks with interactive requests
    turn: Turn | None = None
    reference: bool = False  # for the self-check: steer it without the tables

    @property
    def steers(self) -> bool:
        return any(self.lanes)


@dataclass(frozen=True)
class Layout:
    """The shape of the hook's tables. It is part of vLLM's compile cache key."""

    layers: tuple[int, ...]  # steerable
    width: int
    slots: int  # running requests
    rows: int  # per slot
    projections: int  # per layer and request
    reads: int  # per request
    tokens: int  # per step
    gates: int = GATES  # per request
    drafts: bool = False  # whether a decoding step may hold several positions of one reply
    hook: str = ""  # the hook's source, hashed
    band: int = 0  # layers in each band of the KV cache; 0 leaves the cache as vLLM has it

    @classmethod
    def fit(
        cls,
        layers: tuple[int, ...],
        width: int,
        slots: int,
        projections: int,
        reads: int,
        tokens: int,
    ) -> "Layout":
        """As many rows as 400 MiB holds, but always an add on every layer and 16 more."""
        most = 2 * len(layers) * (1 + projections) + LANES + GATES + reads
        rows = min(most, max(len(layers) + 16, (400 << 20) // (slots * width * 4)))
        source = Path(__file__).with_name("hook.py").read_bytes()
        digest = hashlib.sha256(source).hexdigest()
        return cls(layers, width, slots, rows, projections, reads, tokens, hook=digest)
