"""CSV for spreadsheets."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from steerline.kit.files import write_atomically


def write_csv(path: Path | str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """UTF-8 that Excel recognises. Text that a spreadsheet would run gets a leading apostrophe."""
    writer = csv.writer(SimpleNamespace(write=str))  # so that `writerow` returns its line
    lines = (writer.writerow(map(_inert, row)) for row in chain([columns], rows))
    write_atomically(Path(path), codecs.iterencode(lines, "utf-8-sig", "replace"))


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell
