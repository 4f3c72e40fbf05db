"""Any OpenAI-compatible endpoint, as a judge or a subject."""

import re
from collections.abc import Sequence
from typing import Any

import openai
from pydantic import BaseModel

from steerline.errors import SteerlineError
from steerline.wire import Message
from steerline_directions.answers import Answer


class OpenAICompatible:
    """The same calls and answers as `Claude`. The SDK does the retrying."""

    def __init__(self, url: str, model: str, api_key: str | None, timeout: float) -> None:
        self.model = model
        self.temperature: Any = 0
        self._client = openai.AsyncOpenAI(
            base_url=re.sub(r"^(https?://[^/]+)/?$", r"\1/v1", url),
            # Given none, the SDK would send OPENAI_API_KEY to whatever host this is.
            api_key=api_key or "none",
            timeout=timeout,
            max_retries=4,
        )

    async def aclose(self) -> None:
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
