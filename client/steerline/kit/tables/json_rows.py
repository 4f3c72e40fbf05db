"""Rows from JSON or JSON Lines, in the shapes that people and pandas write."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steerline.kit.tables.rows import Row, Schema, TableError, is_blank


def json_rows(path: Path, text: str, schema: Schema) -> Iterator[Row]:
    documents = list(_json_documents(path, text))
    for line, document in documents:
        lists = _lists_in(document, schema) if len(documents) == 1 else {}
        if not lists and not is_blank(document):
            yield schema.item(document, path, f"line {line}")
        for key, items in lists.items():
            for n, item in enumerate(items, 1):
                if not is_blank(item):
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


def _lists_in(document: Any, schema: Schema) -> dict[str, list[Any]]:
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
