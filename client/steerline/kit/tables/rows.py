"""A table's rows, and how its columns are found by name."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from steerline.errors import SteerlineError
from steerline.kit.tables.notes import Notes

Columns = Mapping[str, Sequence[str]]  # name: aliases

MAX_BYTES = 512 * 2**20  # a file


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
    others: Mapping[str, Any] | None = None  # with `keep_others`: by the file's names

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

    def texts(self, column: str) -> list[str]:
        """A list of texts, or one text as a list. Empty if the cell is blank."""
        value = self.values.get(column, [])
        items = [
            item for item in (value if isinstance(value, list) else [value]) if not is_blank(item)
        ]
        if not all(isinstance(item, str) for item in items):
            raise self.error(f"{column!r} must be text, or a list of texts.")
        return [item.strip() for item in items]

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


@lru_cache(4096)
def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Schema:
    """What one reading looks for, and its notes on the rest."""

    required: Columns
    optional: Columns
    named: Mapping[str, str] = field(default_factory=dict)
    shared: Columns = field(default_factory=dict)
    keep_others: bool = False
    notes: Notes = field(default_factory=Notes)
    _located: dict[tuple[str, ...], dict[str, int]] = field(default_factory=dict)

    def names(self, column: str) -> list[str]:
        """What a column may be called, its own name first."""
        if column in self.named:
            return [self.named[column]]
        return [column, *{**self.required, **self.optional}[column]]

    def match(self, header: Iterable[str]) -> dict[str, list[int]]:
        """Where each column is: under its own name, or else under its aliases."""
        keys = list(map(_key, header))
        found = {}
        for column in {**self.required, **self.optional}:
            own, *aliases = map(_key, self.names(column))
            for names in ([own], aliases):
                if positions := [i for i, key in enumerate(keys) if key in names]:
                    found[column] = positions
                    break
        return found

    def fits(self, header: Iterable[str]) -> bool:
        found = self.match(header)
        return bool(found) and found.keys() >= self.required.keys()

    def locate(self, header: Sequence[str], where: str) -> dict[str, int]:
        if known := self._located.get(tuple(header)):  # JSON repeats its keys in every row
            return known
        found = self.match(header)
        if missing := [name for name in self.required if name not in found]:
            names = " or ".join(map(repr, self.names(missing[0])))
            found_names = f"{list(header)!r:.200}"
            raise MissingColumnError(f"{where}: no column is named {names}. Found {found_names}.")
        for name, positions in found.items():
            if len(positions) > 1:
                both = " and ".join(repr(header[i]) for i in positions)
                raise TableError(f"{where}: {both} could each be {name!r}. Name just one {name!r}.")
        self._located[tuple(header)] = {name: positions[0] for name, positions in found.items()}
        return self._located[tuple(header)]

    def row(
        self, header: Sequence[str], cells: Sequence[Any], path: Path, place: str, group: str | None
    ) -> Row:
        positions = self.locate(header, f"{path}, {place}")
        filled = {
            i: cell.strip() if isinstance(cell, str) else cell
            for i, cell in enumerate(cells)
            if not is_blank(cell)
        }
        values = {name: filled[i] for name, i in positions.items() if i in filled}
        others = {
            header[i].strip() or f"column {i + 1}": cell
            for i, cell in filled.items()
            if i not in positions.values()
        }
        if not self.keep_others:
            self.notes.unused(*others)
        row = Row(values, path, place, group, others if self.keep_others else None)
        for name in self.required:
            if name not in values:
                raise row.error(f"{name!r} is empty. Fill it in or delete the row.")
        return row

    def item(self, item: Any, path: Path, place: str, group: str | None = None) -> Row:
        """A JSON object, or bare text."""
        if isinstance(item, str) and len(self.required) == 1:
            item = {self.names(column)[0]: item for column in self.required}
        if not isinstance(item, dict):
            raise MissingColumnError(f"{path}, {place}: expected the fields {list(self.required)}.")
        return self.row(list(item), list(item.values()), path, place, group)


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # pandas writes NaN
