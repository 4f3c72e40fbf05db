"""What the API process asks of the engine for one request.

An order is complete in itself: it holds numbers, never vector IDs, so workers keep no store and
a request in flight is untouched by a vector's replacement. It is validated before it is sent.
"""

import hashlib
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

KEY = "steerline"  # in vLLM's extra_args, additional_config and kv_transfer_params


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
class Phase:
    """The edits at one run of positions, by rising layer. Equal keys mean equal edits."""

    edits: tuple[Edit, ...] = ()
    key: bytes = b""


@dataclass(frozen=True)
class Capture:
    """Return the stream at `layers` from token `first` on: its mean, or a row for each token."""

    layers: tuple[int, ...]
    first: int
    pooled: bool
    onto: bytes = b""  # float32 [k, d]; if given, return dot products with these


class Share(IntEnum):
    NEVER = 0
    IF_FASTER = 1
    ALWAYS = 2


@dataclass(frozen=True)
class Order:
    rows: bytes = b""  # float32 [r, d], which the edits point into
    prompt: Phase = Phase()
    generation: Phase = Phase()
    boundary: int | None = None  # the first generation position; by default the prompt's last
    bulk: bool = False  # part of a batch, so it gives way to interactive requests
    share: Share = Share.NEVER
    salt: str = ""  # the caller's cache_salt; rows are shared only under equal salts
    scores: tuple[tuple[int, int], ...] = ()  # return log p(token) after each (position, token)
    capture: Capture | None = None
    prompt_logits: bool = False  # the caller wants the prompt's log-probabilities
    urgent: bool = False  # bulk, but so small a call that it ranks with interactive requests
    reference: bool = False  # for the self-check: steer it without the tables

    def first_generation_position(self, prompt_length: int) -> int:
        return prompt_length - 1 if self.boundary is None else self.boundary


@dataclass(frozen=True)
class Layout:
    """The shape of the hook's tables. It is part of vLLM's compile cache key."""

    layers: tuple[int, ...]  # steerable
    width: int
    slots: int  # running requests
    rows: int  # per slot
    projections: int  # per layer and request
    tokens: int  # per step
    hook: str  # the hook's source, hashed
    band: int = 0  # layers in each band of the KV cache; 0 leaves the cache as vLLM has it

    @classmethod
    def fit(
        cls, layers: tuple[int, ...], width: int, slots: int, projections: int, tokens: int
    ) -> "Layout":
        """As many rows as 400 MiB holds, but always an add on every layer and 16 more."""
        most = 2 * len(layers) * (1 + projections)
        rows = min(most, max(len(layers) + 16, (400 << 20) // (slots * width * 4)))
        source = Path(__file__).with_name("hook.py").read_bytes()
        digest = hashlib.sha256(source).hexdigest()
        return cls(layers, width, slots, rows, projections, tokens, digest)
