"""`steerline chat`: two conversations with the same user turns, one of them steered."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from rich.console import Console
from rich.live import Live
from rich.text import Text

from steerline.cli.options import ApiKey, Url, parse_layers
from steerline.cli.terminal import plain, side_by_side
from steerline.client import AsyncClient
from steerline.errors import explain
from steerline.kit.llm.thinking import without_thinking
from steerline.positions import parse_positions
from steerline.sync import Client
from steerline.wire import Message, Reply, Sampling, Steer

BARS = "▁▂▃▄▅▆▇█"


def chat(
    steering: Annotated[
        str, typer.Argument(help="Such as positive@0.3, a@0.2,b@-0.1, or a request's list in JSON.")
    ],
    message: Annotated[str | None, typer.Argument(help="Answer this and exit.")] = None,
    layers: Annotated[
        list[str] | None,
        typer.Option(help="Where to steer, such as 12 or 10-14.", show_default="the vector's own"),
    ] = None,
    positions: Annotated[
        str | None,
        typer.Option(
            help='Which tokens to steer: generation, or JSON such as {"roles": ["user"]}.'
        ),
    ] = None,
    when: Annotated[
        str | None, typer.Option(help="Steer only where a probe fires, as in distress>4.")
    ] = None,
    hold: Annotated[bool, typer.Option("--hold", help="Once --when fires, stay on.")] = False,
    project_onto: Annotated[
        list[str] | None, typer.Option(help="Show how far each token lies along this vector.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: Annotated[int, typer.Option(help="Both sides sample with it.")] = 0,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with the served model, unsteered and steered side by side. Ctrl-D ends it."""
    entries = _entries(steering, layers, positions, when, hold)
    conditions = {"unsteered": [], "steered" if "{" in steering else steering: entries}
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    if project_onto:
        sampling["project_onto"] = project_onto
    opening = [{"role": "system", "content": system}] if system else []
    histories: dict[str, list[Message]] = {title: list(opening) for title in conditions}

    async def answer(turn: str) -> None:
        replies: dict[str, list[Reply]] = {title: [] for title in conditions}

        async def stream(title: str) -> None:
            history, pieces = histories[title], replies[title]
            history.append({"role": "user", "content": turn})
            async for piece in client.chat_stream(history, conditions[title], **sampling):
                pieces.append(piece)
            said = without_thinking("".join(piece.text for piece in pieces))
            history.append({"role": "assistant", "content": said})

        async with AsyncClient(url, api_key) as client:
            with Live(get_renderable=lambda: side_by_side(_shown(replies))):
                await asyncio.gather(*map(stream, conditions))

    with Client(url, api_key) as server:  # a mistake shows before anything is typed
        named = [part.vector_id for entry in entries for part in (entry, entry.when) if part]
        for vector_id in {*named, *(project_onto or ())}:
            server.get_vector(vector_id)
    for turn in [message] if message else _typed_turns():
        asyncio.run(answer(turn))


def _entries(
    steering: str, layers: list[str] | None, positions: str | None, when: str | None, hold: bool
) -> list[Steer]:
    """The options apply to every entry."""
    fields: dict[str, Any] = {}
    try:
        if layers:
            fields["layers"] = "all" if "".join(layers).lower() == "all" else parse_layers(layers)
        if positions:
            fields["positions"] = parse_positions(positions)
        if gate := re.fullmatch(r"\s*(\S+?)\s*([<>])=?\s*([-+\d.e]+)\s*", when or ""):
            bound = {"min" if gate[2] == ">" else "max": float(gate[3])}
            fields["when"] = {"vector_id": gate[1], "hold": hold, **bound}
        elif when or hold:
            raise ValueError("Give --when a vector and a bound, in quotes, as in 'distress>4'.")
        return [Steer.model_validate(e.model_dump() | fields) for e in Steer.parse(steering)]
    except ValueError as error:
        cause = explain(error) if isinstance(error, ValidationError) else str(error)
        raise typer.BadParameter(cause) from None


def _shown(replies: dict[str, list[Reply]]) -> dict[str, Text]:
    """Each side's text, then its gates and read-outs. Both sides' bars have one scale."""
    shown = {title: plain("".join(p.text for p in pieces)) for title, pieces in replies.items()}
    for title, pieces in replies.items():
        for at in pieces[-1].fired_at if pieces else ():
            said = "The gate has not fired." if at is None else f"The gate fired at token {at}."
            shown[title].append(f"\n{said}", "bold")
    for name in {
        name: None for pieces in replies.values() for p in pieces for name in p.projections
    }:
        read = {
            t: [x for p in pieces for x in p.projections[name]] for t, pieces in replies.items()
        }
        both = [x for numbers in read.values() for x in numbers]
        for title, numbers in read.items():
            if numbers:
                summary = f"mean {fmean(numbers):.1f}, {min(numbers):.1f} to {max(numbers):.1f}"
                shown[title].append(f"\n{name}: {summary}\n{_bars(numbers, both)}", "dim")
    return shown


def _bars(numbers: Sequence[float], scale: Sequence[float]) -> str:
    low, span = min(scale), max(scale) - min(scale) or 1
    return "".join(BARS[round((x - low) / span * (len(BARS) - 1))] for x in numbers)


def _typed_turns() -> Iterator[str]:
    try:
        while True:
            if turn := Console().input("[bold]you>[/] ").strip():
                yield turn
    except EOFError:
        return
