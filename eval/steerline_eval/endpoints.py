"""Models that are not ours, as judges or subjects: Claude, or any OpenAI-compatible endpoint."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from steerline.errors import SteerlineError
from steerline.wire import Message
from steerline_directions.answers import DEFAULT_MODEL, Answer
from steerline_eval.cells import encodable

if TYPE_CHECKING:
    from steerline_directions.claude import Claude
    from steerline_eval.openai_compatible import OpenAICompatible

GIVE_UP = 25  # failed requests in a row, each already retried by its SDK
TOO_LONG = re.compile(r"too long|context (length|window|size|is)|maximum model length", re.I)


@dataclass(frozen=True)
class Address:
    """With a `url`, an OpenAI-compatible endpoint (by default its only model); else Claude."""

    model: str | None = None
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)  # for `url` alone
    concurrency: int = 16
    timeout: float = 300


def find_judge(address: Address, usual: str = DEFAULT_MODEL) -> Address | None:
    """The endpoint that was named, or else Claude if it was named or there is a key for it."""
    if address.url:
        return address
    if address.model or os.environ.get("ANTHROPIC_API_KEY"):
        return replace(address, model=address.model or usual)
    return None


class Endpoint:
    """Bounds the requests in flight, and stops the run when none gets through."""

    def __init__(self, client: "Claude | OpenAICompatible", concurrency: int) -> None:
        self.model, self.concurrency = client.model, concurrency
        self._client, self._slots, self._failures = client, asyncio.Semaphore(concurrency), 0

    async def text(self, messages: Sequence[Message], max_tokens: int) -> Answer[str]:
        async with self._slots:
            return await self._watch(self._client.text(messages, max_tokens=max_tokens))

    async def structured(self, messages: Sequence[Message], schema: type[BaseModel]) -> Answer[Any]:
        async with self._slots:
            return await self._watch(self._client.structured(messages, schema))

    async def _watch(self, request: Awaitable[Answer[Any]]) -> Answer[Any]:
        answer = await request
        if answer.stop_reason:
            self._failures = 0
        elif not TOO_LONG.search(answer.problem or ""):
            self._failures += 1
        if self._failures >= GIVE_UP:
            raise SteerlineError(
                f"{self.model} failed {GIVE_UP} requests in a row ({answer.problem}). What is "
                "done is stored; run the command again once it is back."
            )
        return replace(answer, text=encodable(answer.text))


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Endpoint]:
    if address.url:
        from steerline_eval.openai_compatible import OpenAICompatible

        other = OpenAICompatible(address.url, address.model or "", address.api_key, address.timeout)
        async with aclosing(other):
            if not other.model:
                await other.find_model()
            yield Endpoint(other, address.concurrency)
    else:
        from steerline_directions.claude import Claude

        async with Claude(address.model or "", timeout=address.timeout) as claude:
            yield Endpoint(claude, address.concurrency)
