"""A table's rows, and how its columns are found by name."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from steerline.errors import SteerlineError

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


@lru_cache(4096)
def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Schema:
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
        row = Row({name: c for name, c in stripped.items() if not is_blank(c)}, path, place, group)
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


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell != cell  # pandas writes NaN
