"""Rows from JSON or JSON Lines, in the shapes that people and pandas write."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from steerline.kit.tables.rows import Row, Schema, TableError, is_blank


def json_rows(path: Path, text: str, schema: Schema) -> Iterator[Row]:
    documents = _json_documents(path, text)
    first = list(islice(documents, 2))
    for line, document in chain(first, documents):
        if len(first) == 1 or isinstance(document, list):
            yield from _document_rows(document, path, line, schema)
        elif not _is_empty(document):
            yield schema.item(document, path, f"line {line}")


def _document_rows(document: Any, path: Path, line: int, schema: Schema) -> Iterator[Row]:
    shared, rest = {}, document
    if isinstance(document, dict):
        keys = list(document)
        found = Schema({}, schema.shared).locate(keys, str(path))
        shared = {name: document[keys[i]] for name, i in found.items()}
        rest = {key: document[key] for i, key in enumerate(keys) if i not in found.values()}
    lists = _lists_in(rest, schema)
    if not lists and not _is_empty(document):
        yield schema.item(document, path, f"line {line}")
    elif isinstance(rest, dict) and "" not in lists:
        schema.notes.unused(*(key for key in rest if key not in lists))
    for key, items in lists.items():
        for n, item in enumerate(items, 1):
            if not _is_empty(item):
                place = f"item {n} of {key!r:.60}" if key else f"item {n}"
                row = schema.item(item, path, place, key if len(lists) > 1 else None)
                yield replace(row, values={**shared, **row.values}) if shared else row


def _is_empty(item: Any) -> bool:
    return (
        all(map(is_blank, item.values()))
        if isinstance(item, dict)
        else item == [] or is_blank(item)
    )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep only the last value of a repeated key."""
    if len(found := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


def _json_documents(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """One JSON value or many, each with the line that it starts on."""
    decoder, visible = json.JSONDecoder(object_pairs_hook=_object), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise TableError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except KeyError as key:
            raise TableError(
                f"{path}, from line {line}: an object has the key {key!s:.60} twice. Keep one."
            ) from None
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
        objects = {key: items for key, items in objects.items() if schema.fits(items[0])}
    # {"prompts": [...], "tags": [...]} is a list of prompts, not one row and not two lists of them.
    if len(schema.required) == 1:
        names = schema.names(*schema.required)
        for plural in (f"{name}s" for name in names if name == names[0] or f"{name}s" not in names):
            if own := {key: items for key, items in lists.items() if key.lower() == plural}:
                return own
    return objects if schema.fits(document) else objects or lists
