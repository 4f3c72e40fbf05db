"""Rows from CSV or TSV, under whichever line is the header."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from steerline.kit.tables.rows import MAX_BYTES, Row, Schema, TableError, is_blank

_HEADER_WITHIN = 50  # lines
_SENTENCE = re.compile(r"[.?!]\s*$")
_TOTAL = re.compile(r"\s*(grand )?totals?\b[\W\d]*", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]
    known: int = 0  # how many of the cells name a column
    text: str = ""  # the line as written

    @property
    def names(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def find_header(text: str, schema: Schema) -> Header | None:
    """The line that names the most columns; the first of those; split into the most cells."""
    headers = [
        # A lone column is read without a separator, so its commas need no quotes.
        Header(n, separator if len(cells) > 1 else "\x1f", cells, len(schema.match(cells)), line)
        for n, line in enumerate(islice(_lines(text), _HEADER_WITHIN), 1)
        for separator in ",\t;|"
        if schema.fits(cells := _split(line, separator))
    ]
    best = min(headers, key=lambda h: (-h.known, h.line, -len(h.cells)), default=None)
    # Under a header as wide as itself, a line is a row, whatever words it holds.
    return best and next(
        h
        for h in headers
        if h is best or (h.separator == best.separator and len(h.names) >= len(best.names) > 1)
    )


def is_doubtful(header: Header, text: str, *, plain: bool) -> bool:
    """Whether the line may be a text that happens to name a column: "Question, is it so?".

    `plain`: nothing but this line suggests that the file is a table.
    """
    above, sentence = _above(header, text), bool(_SENTENCE.search(header.text))
    if header.known > 1 or (header.separator == "\t" and not (sentence and above)):
        return False
    # A blank line sets a title off.
    among_texts = header.line - 1 in above and any(map(_SENTENCE.search, above.values()))
    if len(header.names) == 1:
        return plain or among_texts
    below = (line for line in islice(_lines(text), header.line, header.line + 200) if line.strip())
    ragged = any(
        len(_split(line, header.separator)) != len(header.cells)
        for line in takewhile(lambda line: line.count('"') % 2 == 0, below)
    )
    spaced = f"{header.separator} " in header.text
    if plain:
        return spaced or sentence or among_texts or (ragged and bool(above))
    return sum([spaced, sentence, ragged, among_texts]) > 1


def _above(header: Header, text: str) -> dict[int, str]:
    lines = enumerate(islice(_lines(text), header.line - 1), 1)
    return {n: bare for n, line in lines if (bare := line.strip(' ,;|\t\n"'))}


def _lines(text: str) -> Iterator[str]:
    """io.StringIO would copy the text, at four bytes a character."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def delimited_rows(path: Path, text: str, schema: Schema, header: Header | None) -> Iterator[Row]:
    if header is None:  # take the first line, so that `locate` can say what it lacks
        blank, first = re.match(r"(\s*)(.*)", text).groups()  # type: ignore[union-attr]
        cells = max((_split(first, separator) for separator in ",\t;"), key=len)
        header = Header(blank.count("\n") + 1, ",", cells)
    schema.locate(header.cells, f"{path}, line {header.line}")
    if is_doubtful(header, text, plain=False):
        raise TableError(
            f"{path}, line {header.line}: {header.text.strip()!r:.60} could be a header or a row. "
            "Put a header of plain column names on line 1, or save one text a line as .txt."
        )
    titles = (f"{line!r:.60}" for line in _above(header, text).values() if line[:4] != "sep=")
    schema.notes.add("Lines above the header, not used", *titles)
    try:
        records = _records(path, text, header, csv.QUOTE_MINIMAL)
    except TableError:
        if header.separator != "\t":
            raise
        records = _records(path, text, header, csv.QUOTE_NONE)  # many TSV writers never quote
    width = max(i for i, name in enumerate(header.cells) if name.strip()) + 1
    records = [(n, cells) for n, cells in records if not all(map(is_blank, cells))]
    # Files joined end to end repeat the header.
    repeats = {n for n, cells in records if [c.lstrip("\ufeff") for c in cells] == header.cells}
    schema.notes.add("Repeats of the header, left out", *(f"line {n}" for n in sorted(repeats)))
    records = [(n, cells) for n, cells in records if n not in repeats]
    _check_uncut(path, text, header, {n: len(cells) for n, cells in records})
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
        yield schema.row(header.cells, cells, path, f"line {line}", None)


def _check_uncut(path: Path, text: str, header: Header, widths: dict[int, int]) -> None:
    """Where rows leave off their last cells, a comma in a sentence passes for a separator."""
    mark, fewest = f"{header.separator} ", min(widths.values(), default=0)
    if header.separator == "\t" or mark in header.text or fewest >= len(header.names):
        return
    for n, line in enumerate(_lines(text), 1):
        if widths.get(n, 0) > fewest and mark in line and '"' not in line:
            raise TableError(
                f"{path}, line {n}: {mark!r} could end a cell or be part of the text, since other "
                "rows have fewer cells. Put double quotes around the text."
            )


def _records(path: Path, text: str, header: Header, quoting: Any) -> list[tuple[int, list[str]]]:
    """The records below the header, each with the line that it starts on."""
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(
        islice(_lines(text), header.line, None),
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
