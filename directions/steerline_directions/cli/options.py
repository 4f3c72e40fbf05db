"""Options that the `vectors` and `directions` commands share."""

from typing import Annotated

import typer

Replace = Annotated[bool, typer.Option("--replace", help="Overwrite a different vector.")]
Layers = Annotated[
    list[str] | None,
    typer.Option(
        "--layer", "--layers", help="Such as 18, or 10,14,20-24, or all. May be repeated."
    ),
]
