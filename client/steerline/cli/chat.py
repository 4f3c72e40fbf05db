"""`steerline chat`: two conversations with the same user turns, one of them steered."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from steerline.cli.options import ApiKey, Url
from steerline.cli.terminal import side_by_side
from steerline.client import AsyncClient
from steerline.kit.llm.thinking import without_thinking
from steerline.sync import Client
from steerline.wire import Message, Sampling, Steer


def chat(
    steering: Annotated[str, typer.Argument(help="Such as positive@0.3, or a@0.2,b@-0.1.")],
    message: Annotated[str | None, typer.Argument(help="Answer this and exit.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: Annotated[int, typer.Option(help="Both sides sample with it.")] = 0,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Chat with the served model, unsteered and steered side by side. Ctrl-D ends it."""
    try:
        conditions = {"unsteered": [], steering: Steer.parse(steering)}
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, seed=seed)
    opening = [{"role": "system", "content": system}] if system else []
    histories: dict[str, list[Message]] = {title: list(opening) for title in conditions}

    async def answer(turn: str) -> None:
        replies = dict.fromkeys(conditions, "")

        async def stream(title: str) -> None:
            history = histories[title]
            history.append({"role": "user", "content": turn})
            async for piece in client.chat_stream(history, conditions[title], **sampling):
                replies[title] += piece.text
            history.append({"role": "assistant", "content": without_thinking(replies[title])})

        async with AsyncClient(url, api_key) as client:
            with Live(get_renderable=lambda: side_by_side(replies)):
                await asyncio.gather(*map(stream, conditions))

    with Client(url, api_key) as server:  # a mistake shows before anything is typed
        for entry in conditions[steering]:
            server.get_vector(entry.vector_id)
    for turn in [message] if message else _typed_turns():
        asyncio.run(answer(turn))


def _typed_turns() -> Iterator[str]:
    try:
        while True:
            if turn := Console().input("[bold]you>[/] ").strip():
                yield turn
    except EOFError:
        return
