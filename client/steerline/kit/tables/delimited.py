"""Rows from CSV or TSV, under whichever line is the header."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from steerline.kit.tables.rows import MAX_BYTES, Row, Schema, TableError, is_blank

_HEADER_WITHIN = 50  # lines
_TOTAL = re.compile(r"\s*(grand )?totals?\b[\W\d]*", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]


def find_header(text: str, schema: Schema) -> Header | None:
    """The line that names the most columns; the first of those; split into the most cells."""
    headers = [
        # A lone column is read without a separator, so its commas need no quotes.
        Header(n, separator if len(cells) > 1 else "\x1f", cells)
        for n, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), 1)
        for separator in ",\t;|"
        if schema.fits(cells := _split(line, separator))
    ]
    return min(
        headers, key=lambda h: (-len(schema.match(h.cells)), h.line, -len(h.cells)), default=None
    )


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def delimited_rows(path: Path, text: str, schema: Schema, header: Header | None) -> Iterator[Row]:
    if header is None:  # take the first line, so that `locate` can say what it lacks
        blank, first = re.match(r"(\s*)(.*)", text).groups()  # type: ignore[union-attr]
        cells = max((_split(first, separator) for separator in ",\t;"), key=len)
        header = Header(blank.count("\n") + 1, ",", cells)
    positions = schema.locate(header.cells, f"{path}, line {header.line}")
    try:
        records = _records(path, text, header, csv.QUOTE_MINIMAL)
    except TableError:
        if header.separator != "\t":
            raise
        records = _records(path, text, header, csv.QUOTE_NONE)  # many TSV writers never quote
    width = max(i for i, name in enumerate(header.cells) if name.strip()) + 1
    # Files joined end to end repeat the header.
    records = [(n, c) for n, c in records if not all(map(is_blank, c)) and c != header.cells]
    if records[1:] and _TOTAL.fullmatch(" ".join(records[-1][1])):
        raise TableError(
            f"{path}, line {records[-1][0]}: this looks like a row of totals. Delete it or, if it "
            "is data, move it up."
        )
    for line, cells in records:
        if not all(map(is_blank, cells[width:])):
            raise TableError(
                f"{path}, line {line}: more cells than the header's {width}. Put double quotes "
                f"around text that contains {header.separator!r}, and name every column."
            )
        values = {name: cells[i] for name, i in positions.items() if i < len(cells)}
        yield schema.row(values, path, f"line {line}", None)


def _records(path: Path, text: str, header: Header, quoting: Any) -> list[tuple[int, list[str]]]:
    """The records below the header, each with the line that it starts on."""
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(
        islice(io.StringIO(text), header.line, None),
        delimiter=header.separator,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    records, line = [], header.line + 1
    try:
        for cells in reader:
            records.append((line, cells))
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise TableError(
            f"{path}, line {line}: a quoted cell is not closed properly. Inside one, write a "
            'double quote twice ("").'
        ) from None
    return records
