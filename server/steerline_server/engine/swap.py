"""Change one of vLLM's objects for the length of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original, its_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if its_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
