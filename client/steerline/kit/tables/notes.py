"""What a reading left out, so that nothing is dropped in silence."""

from collections import defaultdict
from collections.abc import Iterator

_SHOWN = 20


class Notes:
    def __init__(self) -> None:
        self._items: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, kind: str, *items: str) -> None:
        for item in items:
            self._items[kind][item] = None

    def unused(self, *names: str) -> None:
        self.add("Columns or keys not used", *(f"{name!r:.60}" for name in names))

    def __iter__(self) -> Iterator[str]:
        """One sentence for each kind."""
        for kind, items in self._items.items():
            more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
            yield f"{kind}: {', '.join(list(items)[:_SHOWN])}{more}."
