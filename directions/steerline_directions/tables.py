"""Users' tables: the one reader, and the one CSV writer.

    for row in read_table(path, {"text": ["story"]}, optional={"topic": []}):
        row.text("text"), row.text("topic")

A column is found by its name or else an alias, whatever the letter case, spaces and punctuation.
The separator and the header line are those under which the required columns appear.
"""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from steerline.errors import SteerlineError
from steerline_directions.files import write_atomically

Columns = Mapping[str, Sequence[str]]  # name: aliases

MAX_BYTES = 512 * 2**20  # a file
_JSON = {".json", ".jsonl", ".ndjson"}
_TEXT = {".txt", ".md"}
_SUFFIXES = _JSON | _TEXT | {".csv", ".tsv"}
_HEADER_WITHIN = 50  # lines


class TableError(SteerlineError):
    """A table cannot be read, or could be read in more than one way."""


class MissingColumnError(TableError):
    """A required column is absent, so the table may have another shape."""


@dataclass(frozen=True, slots=True)
class Row:
    values: Mapping[str, Any]  # by the caller's names; blank cells are left out; JSON keeps types
    path: Path
    place: str  # "line 7", or "item 3" in a JSON list
    group: str | None = None  # the key above it, in JSON such as {"happy": [...], "sad": [...]}

    @property
    def where(self) -> str:
        return f"{self.path}, {self.place}"

    def error(self, cause: str) -> TableError:
        return TableError(f"{self.where}: {cause}")

    def text(self, column: str, default: str = "") -> str:
        value = self.values.get(column, default)
        if isinstance(value, list | dict):
            raise self.error(f"{column!r} must be text, not a list or an object.")
        return str(value)

    def number(self, column: str) -> float:
        """A finite number. A decimal comma is accepted unless it could mark thousands."""
        text = self.text(column).replace("−", "-")
        if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            raise self.error(f"the comma in {text!r} is ambiguous. Use a decimal point or none.")
        try:
            if math.isfinite(number := float(text.replace(",", "."))):
                return number
        except ValueError:
            pass
        raise self.error(f"{column!r} must be a number, not {text[:40]!r}.")


def read_table(path: Path | str, required: Columns, optional: Columns | None = None) -> list[Row]:
    """The rows of a CSV, TSV, JSON, JSON Lines or text file, or of all such files in a folder.

    Every row has every required column. Bare text fills the column when just one is required: a
    JSON string, a line of a text file or, in a folder, a whole text file.
    """
    path, schema = Path(path), _Schema(required, optional or {})
    files = table_files(path)
    rows = [row for file in files for row in _read_file(file, schema, whole=path.is_dir())]
    if not rows:
        raise TableError(f"{path} has no rows. Give CSV, TSV, JSON, JSON Lines or text.")
    return rows


def table_files(path: Path) -> list[Path]:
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


def read_text(path: Path) -> str:
    if path.suffix.lower() in {".xlsx", ".xls", ".ods", ".numbers", ".parquet"}:
        raise TableError(f"{path} is not text. Save it as CSV (UTF-8) or JSON Lines.")
    if path.stat().st_size > MAX_BYTES:
        raise TableError(f"{path} is larger than {MAX_BYTES >> 20} MB. Split it.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TableError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def write_csv(path: Path | str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """UTF-8 that Excel recognises. Text that a spreadsheet would run gets a leading apostrophe."""
    writer = csv.writer(SimpleNamespace(write=str))  # so that `writerow` returns its line
    lines = (writer.writerow(map(_inert, row)) for row in chain([columns], rows))
    write_atomically(Path(path), codecs.iterencode(lines, "utf-8-sig", "replace"))


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell


@lru_cache(4096)
def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class _Schema:
    required: Columns
    optional: Columns

    def match(self, header: Iterable[str]) -> dict[str, list[int]]:
        """Where each column is: under its own name, or else under its aliases."""
        keys = list(map(_key, header))
        found = {}
        for name, aliases in {**self.required, **self.optional}.items():
            for names in ({_key(name)}, set(map(_key, aliases))):
                if positions := [i for i, key in enumerate(keys) if key in names]:
                    found[name] = positions
                    break
        return found

    def fits(self, header: Iterable[str]) -> bool:
        found = self.match(header)
        return bool(found) and found.keys() >= self.required.keys()

    def locate(self, header: Sequence[str], where: str) -> dict[str, int]:
        found = self.match(header)
        if missing := [name for name in self.required if name not in found]:
            names = " or ".join(map(repr, [missing[0], *self.required[missing[0]]]))
            found_names = f"{list(header)!r:.200}"
            raise MissingColumnError(f"{where}: no column is named {names}. Found {found_names}.")
        for name, positions in found.items():
            if len(positions) > 1:
                both = " and ".join(repr(header[i]) for i in positions)
                raise TableError(f"{where}: {both} could each be {name!r}. Name just one {name!r}.")
        return {name: positions[0] for name, positions in found.items()}

    def row(self, cells: Mapping[str, Any], path: Path, place: str, group: str | None) -> Row:
        stripped = {name: c.strip() if isinstance(c, str) else c for name, c in cells.items()}
        row = Row({name: c for name, c in stripped.items() if not _blank(c)}, path, place, group)
        for name in self.required:
            if name not in row.values:
                raise row.error(f"{name!r} is empty. Fill it in or delete the row.")
        return row

    def item(self, item: Any, path: Path, place: str, group: str | None = None) -> Row:
        """A JSON object, or bare text."""
        if isinstance(item, str) and len(self.required) == 1:
            item = dict.fromkeys(self.required, item)
        if not isinstance(item, dict):
            raise MissingColumnError(f"{path}, {place}: expected the fields {list(self.required)}.")
        cells = list(item.values())
        positions = self.locate(list(item), f"{path}, {place}")
        return self.row({name: cells[i] for name, i in positions.items()}, path, place, group)


def _blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # pandas writes NaN


def _read_file(path: Path, schema: _Schema, *, whole: bool) -> Iterator[Row]:
    text, suffix = read_text(path), path.suffix.lower()
    if not text.strip():
        return
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text):
        yield from _json_rows(path, text, schema)
        return
    header = _find_header(text, schema)
    plain = suffix in _TEXT or (not header and suffix not in _SUFFIXES)
    if not plain or len(schema.required) != 1 or (header and len(header.cells) > 1):
        yield from _delimited_rows(path, text, schema, header)
    elif whole:
        yield schema.item(text, path, "line 1")
    else:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        for n, line in lines[1:] if schema.fits([lines[0][1]]) else lines:
            yield schema.item(line, path, f"line {n}")


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    cells: list[str]


def _find_header(text: str, schema: _Schema) -> _Header | None:
    """The line that names the most columns; the first of those; split into the most cells."""
    headers = [
        # A lone column is read without a separator, so its commas need no quotes.
        _Header(n, separator if len(cells) > 1 else "\x1f", cells)
        for n, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), 1)
        for separator in ",\t;|"
        if schema.fits(cells := _split(line, separator))
    ]
    return min(
        headers, key=lambda h: (-len(schema.match(h.cells)), h.line, -len(h.cells)), default=None
    )


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])


def _delimited_rows(
    path: Path, text: str, schema: _Schema, header: _Header | None
) -> Iterator[Row]:
    if header is None:  # take the first line, so that `locate` can say what it lacks
        blank, first = re.match(r"(\s*)(.*)", text).groups()  # type: ignore[union-attr]
        cells = max((_split(first, separator) for separator in ",\t;"), key=len)
        header = _Header(blank.count("\n") + 1, ",", cells)
    positions = schema.locate(header.cells, f"{path}, line {header.line}")
    try:
        records = _records(path, text, header, csv.QUOTE_MINIMAL)
    except TableError:
        if header.separator != "\t":
            raise
        records = _records(path, text, header, csv.QUOTE_NONE)  # many TSV writers never quote
    width = max(i for i, name in enumerate(header.cells) if name.strip()) + 1
    for line, cells in records:
        if all(map(_blank, cells)) or cells == header.cells:  # files joined end to end repeat it
            continue
        if not all(map(_blank, cells[width:])):
            raise TableError(
                f"{path}, line {line}: more cells than the header's {width}. Put double quotes "
                f"around text that contains {header.separator!r}, and name every column."
            )
        values = {name: cells[i] for name, i in positions.items() if i < len(cells)}
        yield schema.row(values, path, f"line {line}", None)


def _records(path: Path, text: str, header: _Header, quoting: Any) -> list[tuple[int, list[str]]]:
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


def _json_rows(path: Path, text: str, schema: _Schema) -> Iterator[Row]:
    documents = list(_json_documents(path, text))
    for line, document in documents:
        lists = _lists_in(document, schema) if len(documents) == 1 else {}
        if not lists and not _blank(document):
            yield schema.item(document, path, f"line {line}")
        for key, items in lists.items():
            for n, item in enumerate(items, 1):
                if not _blank(item):
                    place = f"item {n} of {key!r:.60}" if key else f"item {n}"
                    yield schema.item(item, path, place, key if len(lists) > 1 else None)


def _json_documents(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """One JSON value or many, each with the line that it starts on."""
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise TableError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise TableError(f"{path}, line {line}: the JSON is too deep or too large.") from None
        yield line, document


def _lists_in(document: Any, schema: _Schema) -> dict[str, list[Any]]:
    """The lists of rows in a whole JSON file, by key. None if the file is itself one row."""
    if not isinstance(document, dict):
        return {"": document} if isinstance(document, list) else {}
    if schema.fits(document):  # one row, or pandas' {column: cells}
        columns = [list(c.values()) if isinstance(c, dict) else c for c in document.values()]
        if all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns):
            rows = [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]
            if not any(isinstance(cell, dict) for cell in rows[0].values()):
                return {"": rows}
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    objects = {key: items for key, items in lists.items() if isinstance(items[0], dict)}
    if schema.fits(document):
        return {key: items for key, items in objects.items() if schema.fits(items[0])}
    return objects or lists
