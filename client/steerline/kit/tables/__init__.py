"""Users' tables: the one reader, and the one CSV writer.

    for row in read_table(path, {"text": ["story"]}, optional={"topic": []}):
        row.text("text"), row.text("topic")

A column is found by its name or else an alias, whatever the letter case, spaces and punctuation.
The separator and the header line are those under which the required columns appear.
"""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steerline.errors import SteerlineError
from steerline.kit.tables.delimited import delimited_rows, find_header
from steerline.kit.tables.json_rows import json_rows
from steerline.kit.tables.rows import (
    MAX_BYTES,
    Columns,
    MissingColumnError,
    Row,
    Schema,
    TableError,
)
from steerline.kit.tables.writer import write_csv

__all__ = ["MissingColumnError", "Row", "TableError", "read_table", "read_toml", "write_csv"]

_JSON = {".json", ".jsonl", ".ndjson"}
_TEXT = {".txt", ".md"}
_SUFFIXES = _JSON | _TEXT | {".csv", ".tsv"}


def read_table(path: Path | str, required: Columns, optional: Columns | None = None) -> list[Row]:
    """The rows of a CSV, TSV, JSON, JSON Lines or text file, or of all such files in a folder.

    Every row has every required column. Bare text fills the column when just one is required: a
    JSON string, a line of a text file or, in a folder, a whole text file.
    """
    path, schema = Path(path), Schema(required, optional or {})
    files = _table_files(path)
    rows = [row for file in files for row in _read_file(file, schema, whole=path.is_dir())]
    if not rows:
        raise TableError(f"{path} has no rows. Give CSV, TSV, JSON, JSON Lines or text.")
    return rows


def _table_files(path: Path) -> list[Path]:
    """A file itself, or the tables under a folder, without hidden files, READMEs and licences."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in _SUFFIXES
        and file.is_file()
        and file.stem.lower() not in {"readme", "license", "licence"}
        and not any(part.startswith((".", "~$", "__")) for part in file.relative_to(path).parts)
    )


def _read_text(path: Path) -> str:
    if path.suffix.lower() in {".xlsx", ".xls", ".ods", ".numbers", ".parquet"}:
        raise TableError(f"{path} is not text. Save it as CSV (UTF-8) or JSON Lines.")
    if path.stat().st_size > MAX_BYTES:
        raise TableError(f"{path} is larger than {MAX_BYTES >> 20} MB. Split it.")
    try:
        return _without_fence(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TableError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SteerlineError(f"{path} is not TOML: {error}.") from None


def _read_file(path: Path, schema: Schema, *, whole: bool) -> Iterator[Row]:
    text, suffix = _read_text(path), path.suffix.lower()
    if not text.strip():
        return
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text):
        yield from json_rows(path, text, schema)
        return
    header = find_header(text, schema)
    plain = suffix in _TEXT or (not header and suffix not in _SUFFIXES)
    if not plain or len(schema.required) != 1 or (header and len(header.cells) > 1):
        yield from delimited_rows(path, text, schema, header)
    elif whole:
        yield schema.item(text, path, "line 1")
    else:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        for n, line in lines[1:] if schema.fits([lines[0][1]]) else lines:
            yield schema.item(line, path, f"line {n}")


def _without_fence(text: str) -> str:
    """Text copied from a chat comes in a Markdown code block. Line numbers are kept."""
    fenced = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.S)
    return fenced[1] + fenced[2] if fenced and "\n```" not in fenced[2] else text
