"""Any OpenAI-compatible endpoint."""

import json
import os
import re
from typing import Any

import openai
from pydantic import BaseModel
from yarl import URL

from steerline.cli.terminal import note
from steerline.errors import SteerlineError
from steerline.kit.llm.endpoint import PAY, Address, Answer, Endpoint
from steerline.kit.llm.template import without_system
from steerline.settings import same_origin

RETRIES = 4
# What an endpoint may refuse and we can do without, by the words of the refusal.
_OPTIONAL = {
    "temperature": "temperature",
    "max_completion_tokens": r"(unsupported|unrecogni|unknown|extra).*max_completion_tokens",
    "response_format": "response_format|json_schema|structured output",
    "system": r"chat_template|system\W+(role|message|prompt)|\Wsystem\W+(with|is not)"
    "|roles must alternate|developer instruction",
}


class _Stranger(openai.AsyncOpenAI):
    """Sends none of OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS."""

    @property
    def default_headers(self) -> dict[str, Any]:
        kind = "application/json"
        return {"Accept": kind, "Content-Type": kind, "User-Agent": self.user_agent}


class OpenAICompatible(Endpoint):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        try:
            url = URL(address.url or "")
        except ValueError as error:
            raise SteerlineError(f"Cannot read the endpoint's URL: {error}.") from None
        self._refused: set[str] = set()  # of _OPTIONAL
        own = same_origin(str(url), os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com")
        self.sdk = (openai.AsyncOpenAI if own else _Stranger)(
            base_url=str(url / "v1" if url.path == "/" else url),
            # Given none, the SDK would send OPENAI_API_KEY to whatever host this is.
            api_key=address.api_key or "none",
            timeout=address.timeout,
            max_retries=RETRIES,
            # A redirect would take the SDK's own headers to another host.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=not own),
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
        body = self._body(messages, max_tokens, schema)
        try:
            reply = await self.sdk.chat.completions.create(model=self.model, **body)
        except openai.APITimeoutError:
            return Answer(None, "timed out")
        except openai.APIStatusError as error:
            if error.status_code in (401, 403, 404) or _unpaid(error):
                raise self._fatal(error) from None
            ours = isinstance(error.body, dict) and error.body.get("reason")  # a Steerline server's
            answer = Answer.failed(error.status_code, error.message, error.code, ours)
            if error.status_code in (400, 422) and not answer.too_long:
                self._do_without(f"{error.param} {error.message}")
                if self._body(messages, max_tokens, schema) != body:
                    return await self.request(messages, max_tokens, schema)
            return answer
        except openai.OpenAIError as error:
            raise self._fatal(error) from None
        if not getattr(reply, "choices", None):
            return Answer(None, "the response was not a chat completion")
        message, usage = reply.choices[0].message, reply.usage
        tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        details = usage and usage.completion_tokens_details
        thought = any(getattr(message, name, None) for name in ("reasoning", "reasoning_content"))
        thought = thought or bool(details and details.reasoning_tokens)
        # A model that declines in its own words has replied, though it has filled in no schema.
        reason = "refusal" if message.refusal and schema else reply.choices[0].finish_reason
        return Answer.of(
            message.refusal or message.content or "", reason or "stop", tokens, thought
        )

    def _body(
        self, messages: Any, max_tokens: int | None, schema: type[BaseModel] | None
    ) -> dict[str, Any]:
        body: dict[str, Any] = {"temperature": 0}
        if max_tokens:
            older = "max_completion_tokens" in self._refused
            body["max_tokens" if older else "max_completion_tokens"] = max_tokens
        if schema:
            form = {"name": schema.__name__, "schema": schema.model_json_schema(), "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
            # In words too, since many endpoints ignore `response_format`.
            first, *rest = messages
            shape = f"Answer in JSON with this schema: {json.dumps(form['schema'])}"
            messages = [first | {"content": f"{first['content']}\n\n{shape}"}, *rest]
        body["messages"] = without_system(messages) if "system" in self._refused else messages
        return {name: value for name, value in body.items() if name not in self._refused}

    def _do_without(self, refusal: str) -> None:
        for name, words in _OPTIONAL.items():
            if name not in self._refused and re.search(words, refusal, re.I):
                self._refused.add(name)
                note(f"{self.model} refuses `{name}`, so it is asked in another way.")

    def _fatal(self, error: openai.OpenAIError) -> SteerlineError:
        advice = PAY if _unpaid(error) else "Check the URL, the model's name and the key."
        return SteerlineError(f"Cannot use {self.sdk.base_url} ({error!s:.300}). {advice}")


def _unpaid(error: openai.OpenAIError) -> bool:
    return isinstance(error, openai.APIStatusError) and (
        error.status_code == 402
        or bool(re.search("insufficient_quota|billing_", f"{error.type} {error.code}"))
    )
