"""Options that several commands share."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

Url = Annotated[
    str | None,
    typer.Option(envvar="STEERLINE_URL", show_default="http://127.0.0.1:8000", help="The server."),
]
# Not `envvar`: the client reads the variable, and sends it only to the address that it is for.
ApiKey = Annotated[
    str | None, typer.Option(show_default="STEERLINE_API_KEY", help="The server's key.")
]


def parse_layers(texts: Sequence[str] | None, every: Iterable[int] = ()) -> list[int]:
    """In the order given. `every` is what "all" stands for."""
    layers: list[int] = []
    for part in filter(None, re.split(r"[,\s]+", ",".join(texts or []))):
        span = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else ()
        if not (found := list(every if part.lower() == "all" else numbers)):
            raise typer.BadParameter(f"{part!r} names no layer. Write 18, or 10,14,20-24.")
        layers += found
    return list(dict.fromkeys(layers))
