"""Rows from plain text: one for each line, or one for the whole file."""

import re
from collections.abc import Iterator
from pathlib import Path

from steerline.kit.tables.rows import Row, Schema, TableError

# A sentence that runs over a line break, and ends its paragraph.
_WRAPPED = re.compile(r"[\w,] *\n(?=[a-z].*[.?!] *(\n\s*\n|\s*\Z))")


def line_rows(path: Path, text: str, schema: Schema) -> Iterator[Row]:
    if (wrapped := _WRAPPED.search(text)) and re.search(r"\n\s*\n", text.strip()):
        number = text.count("\n", 0, wrapped.end())
        raise TableError(
            f"{path}, line {number}: both line breaks and blank lines could separate the texts. "
            "Put each on one line with no blank lines between, or use CSV or JSON Lines."
        )
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    if re.fullmatch(r"[\w \"#:]+", lines[0][1]) and schema.fits([lines[0][1]]):
        schema.notes.add("Taken as a heading", f"{lines.pop(0)[1].strip()!r:.60}")
    for n, line in lines:
        yield schema.item(line, path, f"line {n}")


def file_row(path: Path, text: str, schema: Schema, *, whole: bool) -> Row:
    """A text file in a folder."""
    if not whole and "\n" in text.strip():
        raise TableError(
            f"{path} has several lines, so it could be one {next(iter(schema.required))} or one a "
            "line. For one a line, join the folder's files and give that file. Otherwise use CSV "
            "or JSON Lines."
        )
    return schema.item(text, path, "line 1")
