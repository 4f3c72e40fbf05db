"""`steerline vectors calibrate`."""

import json
from typing import Annotated

import typer

from steerline import Client
from steerline.cli.flags import with_flags
from steerline.cli.options import ApiKey, Url
from steerline.cli.terminal import note
from steerline_directions import calibrate as method


@with_flags
def calibrate(
    limits: method.Limits,
    vector_ids: Annotated[list[str], typer.Argument(help="Vectors on the server.")],
    store: Annotated[bool, typer.Option(help="Record the range in the vector.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print every measurement.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Find the alphas between which the model stays coherent, for the playground and eval."""
    with Client(url, api_key) as client:
        names = [client.get_vector(vector_id).id for vector_id in vector_ids]  # a typo fails now
        for name in names:
            note(f"Calibrating {name}…")
            found = method.calibrate(client, name, store=store, **dict(limits))
            print(json.dumps({"id": name, **found.model_dump()}) if as_json else _line(name, found))


def _line(name: str, found: method.Calibration) -> str:
    below, above = (
        "diverges" if rung.repetition is None else "repeats itself"
        for rung in (found.rungs[0], found.rungs[-1])
    )
    return (
        f"{name}: coherent from alpha {found.alpha_min:g} to {found.alpha_max:g}. "
        f"Below that the model {below}; above, it {above}."
    )
