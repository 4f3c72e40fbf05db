"""`steerline vectors`: the server's vector store."""

import json
from pathlib import Path
from typing import Annotated

import rich
import typer
from rich.table import Table

from steerline import Client, SteerlineError
from steerline.chat import plain
from steerline.cli import ApiKey, Url
from steerline_directions.vector import Vector

app = typer.Typer(no_args_is_help=True, add_completion=False, help="Manage steering vectors.")

Replace = Annotated[bool, typer.Option("--replace", help="Overwrite a different vector.")]
AnyModel = Annotated[bool, typer.Option("--any-model", help="Accept another model's vector.")]


@app.command("list")
def list_vectors(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """List the server's vectors."""
    with Client(url, api_key) as client:
        vectors = client.list_vectors()
    if as_json:
        print(json.dumps([vector.model_dump() for vector in vectors], indent=2))
        return
    table = Table("ID", "Default layers", "Layers", "Norm", "sha256", box=None)
    table.columns[0].overflow = "fold"
    for vector in vectors:
        table.add_row(
            vector.id,
            ", ".join(map(str, vector.default_layers)),
            str(len(vector.layers)),
            f"{vector.norms[vector.default_layers[0]]:.4g}",
            vector.sha256[:12],
        )
    rich.print(table if vectors else "The server has no vectors.")
    for vector in vectors:
        if vector.problem:
            rich.print(plain(vector.problem))


@app.command()
def push(
    files: Annotated[list[Path], typer.Argument(help="Steerline .safetensors files.")],
    vector_id: Annotated[str | None, typer.Option("--id", show_default="the file's name")] = None,
    replace: Replace = False,
    any_model: AnyModel = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Upload vector files."""
    if vector_id and len(files) > 1:
        raise typer.BadParameter("--id names one vector; give one file.")
    with Client(url, api_key) as client:
        for file in files:
            data = Vector.load(file).to_bytes()
            stored = client.push_vector(
                vector_id or file.stem.lower(), data, replace=replace, any_model=any_model
            )
            print(f"{stored.id}  sha256:{stored.sha256}")


@app.command()
def pull(
    vector_id: str,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", show_default="ID.safetensors")
    ] = None,
    replace: Replace = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Download a vector file."""
    with Client(url, api_key) as client:
        vector = Vector.from_bytes(client.pull_vector(vector_id))
    path = output or Path(f"{vector_id}.safetensors")
    if path.exists() and not replace and Vector.load(path).sha256 != vector.sha256:
        raise SteerlineError(f"{path} holds a different vector. Pass --replace to overwrite it.")
    vector.save(path)
    print(path)


@app.command("rm")
def remove(vector_ids: list[str], url: Url = None, api_key: ApiKey = None) -> None:
    """Delete vectors from the server. Requests in flight finish with them."""
    with Client(url, api_key) as client:
        for vector_id in vector_ids:
            client.delete_vector(vector_id)
            print(f"Deleted {vector_id}")
