"""Any OpenAI-compatible endpoint."""

from typing import Any

import openai
from pydantic import BaseModel
from yarl import URL

from steerline.errors import SteerlineError
from steerline.kit.llm.endpoint import Address, Answer, Endpoint

RETRIES = 4


class OpenAICompatible(Endpoint):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        try:
            url = URL(address.url or "")
        except ValueError as error:
            raise SteerlineError(f"Cannot read the endpoint's URL: {error}.") from None
        self._temperature: Any = 0
        self.sdk = openai.AsyncOpenAI(
            base_url=str(url / "v1" if url.path == "/" else url),
            # Given none, the SDK would send OPENAI_API_KEY to whatever host this is.
            api_key=address.api_key or "none",
            timeout=address.timeout,
            max_retries=RETRIES,
        )

    async def only_model(self) -> str:
        try:
            names = [model.id async for model in self.sdk.models.list()]
        except openai.OpenAIError as error:
            raise self._fatal(error) from None
        if len(names) != 1:
            raise SteerlineError(f"Name one of the models at {self.sdk.base_url}: {names[:8]}.")
        return names[0]

    async def request(
        self, messages: Any, max_tokens: int | None, schema: type[BaseModel] | None
    ) -> Answer[str]:
        options: dict[str, Any] = {"temperature": self._temperature}
        if max_tokens:
            options["max_completion_tokens"] = max_tokens
        if schema:
            form = {"name": schema.__name__, "schema": schema.model_json_schema(), "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": form}
        try:
            reply = await self.sdk.chat.completions.create(
                model=self.model, messages=messages, **options
            )
        except openai.APITimeoutError:
            return Answer(None, "timed out")
        except openai.APIStatusError as error:
            if error.param == "temperature" and options["temperature"] == 0:
                self._temperature = openai.omit  # reasoning models take none
                return await self.request(messages, max_tokens, schema)
            if error.status_code in (401, 402, 403, 404) or error.code == "insufficient_quota":
                raise self._fatal(error) from None
            ours = isinstance(error.body, dict) and error.body.get("reason")  # a Steerline server's
            return Answer.failed(error.status_code, error.message, error.code, ours)
        except openai.OpenAIError as error:
            raise self._fatal(error) from None
        if not getattr(reply, "choices", None):
            return Answer(None, "the response was not a chat completion")
        choice, usage = reply.choices[0], reply.usage
        reason = "refusal" if choice.message.refusal else choice.finish_reason or "stop"
        tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        return Answer.of(choice.message.content or "", reason, tokens)

    def _fatal(self, error: openai.OpenAIError) -> SteerlineError:
        return SteerlineError(
            f"Cannot use {self.sdk.base_url} ({error!s:.300}). Check the URL, the model's name "
            "and the key."
        )
