"""Models that are not ours, as judges or subjects: Claude, or any OpenAI-compatible endpoint."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import openai
from pydantic import BaseModel

from steerline.errors import SteerlineError
from steerline.wire import Message
from steerline_directions.claude import DEFAULT_MODEL, Answer, Claude
from steerline_eval.cells import encodable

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


class OpenAICompatible:
    """The same calls and answers as `Claude`. The SDK does the retrying."""

    def __init__(self, url: str, address: Address) -> None:
        self.model = address.model or ""
        self.temperature: Any = 0
        self._client = openai.AsyncOpenAI(
            base_url=re.sub(r"^(https?://[^/]+)/?$", r"\1/v1", url),
            # Given none, the SDK would send OPENAI_API_KEY to whatever host this is.
            api_key=address.api_key or "none",
            timeout=address.timeout,
            max_retries=4,
        )

    async def close(self) -> None:
        await self._client.close()

    async def find_model(self) -> None:
        try:
            names = [model.id async for model in self._client.models.list()]
        except openai.OpenAIError as error:
            raise self._fatal(error) from None
        if len(names) != 1:
            raise SteerlineError(f"Name one of the models at {self._client.base_url}: {names[:8]}.")
        self.model = names[0]

    async def text(self, messages: Sequence[Message], *, max_tokens: int) -> Answer[str]:
        return await self._ask(messages, max_completion_tokens=max_tokens)

    async def structured(self, messages: Sequence[Message], schema: type[BaseModel]) -> Answer[Any]:
        form = {"name": schema.__name__, "schema": schema.model_json_schema(), "strict": True}
        answer = await self._ask(
            messages, response_format={"type": "json_schema", "json_schema": form}
        )
        return answer.parsed(schema)

    async def _ask(self, messages: Any, **options: Any) -> Answer[Any]:
        temperature = self.temperature
        try:
            reply = await self._client.chat.completions.create(
                model=self.model, messages=messages, temperature=temperature, **options
            )
        except openai.APITimeoutError:
            return Answer(None, "timed out")
        except openai.APIStatusError as error:
            if error.param == "temperature" and temperature == 0:  # reasoning models take none
                self.temperature = openai.omit
                return await self._ask(messages, **options)
            if error.status_code in (401, 402, 403, 404) or error.code == "insufficient_quota":
                raise self._fatal(error) from None
            return Answer(None, f"HTTP {error.status_code}: {error.message:.300}")
        except openai.OpenAIError as error:
            raise self._fatal(error) from None
        if not getattr(reply, "choices", None):
            return Answer(None, "the response was not a chat completion")
        choice, usage = reply.choices[0], reply.usage
        stop = "refusal" if choice.message.refusal else choice.finish_reason or "stop"
        text, problem = choice.message.content or "", None if stop == "stop" else stop
        tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        return Answer(None if problem else text, problem, text, stop, *tokens)

    def _fatal(self, error: openai.OpenAIError) -> SteerlineError:
        return SteerlineError(
            f"Cannot use {self._client.base_url} ({error!s:.300}). Check the URL, the model's "
            "name and the key."
        )


class Endpoint:
    """Bounds the requests in flight, and stops the run when none gets through."""

    def __init__(self, client: Claude | OpenAICompatible, concurrency: int) -> None:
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
    client: Claude | OpenAICompatible
    if address.url:
        client = OpenAICompatible(address.url, address)
    else:
        client = Claude(address.model or "", timeout=address.timeout)
    try:
        if isinstance(client, OpenAICompatible) and not client.model:
            await client.find_model()
        yield Endpoint(client, address.concurrency)
    finally:
        await client.close()
