"""What every reader returns, and the limits that bound the cost of a damaged file."""

import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steerline.wire import ModelInfo
from steerline_directions.vector import VectorError

MAX_BYTES = 256 * 2**20  # a file, unpacked
MAX_ENTRIES = 50_000


@dataclass(frozen=True)
class Contents:
    entries: Mapping[str, Any]  # arrays and plain values; nested keys are joined by "/"
    model: ModelInfo | None = None
    default_layers: Sequence[int] = ()
    provenance: Mapping[str, Any] = field(default_factory=dict)


def check_size(sizes: Iterable[int]) -> None:
    """`sizes`: the bytes that each entry will take, asked before any is spent."""
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if total > MAX_BYTES or count > MAX_ENTRIES:
            raise VectorError(
                f"it unpacks to over {MAX_BYTES >> 20} MB or {MAX_ENTRIES:,} entries, so it is "
                "damaged or holds more than steering vectors."
            )


def unzip(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        members = archive.infolist()
        check_size(member.file_size for member in members)
        # Only these methods, and only a read of a given length, stop at the size declared.
        if {m.compress_type for m in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("unknown compression")
        return {m.filename: archive.open(m).read(m.file_size) for m in members}
