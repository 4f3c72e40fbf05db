"""Claude, for text or a structured result. The SDK does the retrying; nothing here adds to it.

A failure of one request is an `Answer` with a `problem`. A failure that every request would share
(the key, the model's name, the spend limit, the network) raises `ClaudeError`.
"""

from collections.abc import Sequence
from typing import Any, Self

import anthropic

from steerline.errors import SteerlineError
from steerline.wire import Message, conversation
from steerline_directions.answers import DEFAULT_MODEL, Answer, Schema

MAX_TOKENS = 4096  # thinking counts against it


class ClaudeError(SteerlineError):
    """No request can succeed until the user acts, so the run should stop."""


class Claude:
    """`async with Claude() as claude`. Defaults: ANTHROPIC_API_KEY and ANTHROPIC_BASE_URL."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        max_retries: int = 6,
        timeout: float = 600,  # seconds, for each attempt
    ) -> None:
        self.model = model
        self._client = client = anthropic.AsyncAnthropic(
            api_key=api_key, base_url=base_url, max_retries=max_retries, timeout=timeout
        )
        if not (client.api_key or client.auth_token or client.credentials):
            raise ClaudeError(f"Set ANTHROPIC_API_KEY to use {model}.")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._client.close()

    async def text(
        self,
        messages: str | Sequence[Message],
        *,
        system: str | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> Answer[str]:
        """A whole reply. A string is one user message; system messages join `system`."""
        return await self._ask(messages, system, max_tokens)

    async def structured(
        self,
        messages: str | Sequence[Message],
        schema: type[Schema],
        *,
        system: str | None = None,
        max_tokens: int = MAX_TOKENS,
    ) -> Answer[Schema]:
        """A reply in the shape of `schema`."""
        # Not `messages.parse`, which raises on cut-off JSON before the stop reason can be read.
        output = {"format": {"type": "json_schema", "schema": anthropic.transform_schema(schema)}}
        answer = await self._ask(messages, system, max_tokens, output_config=output)
        return answer.parsed(schema)

    async def _ask(
        self, messages: str | Sequence[Message], system: str | None, max_tokens: int, **options: Any
    ) -> Answer[Any]:
        turns: Any = conversation(messages)
        prompts = [system, *(turn["content"] for turn in turns if turn["role"] == "system")]
        try:
            reply = await self._client.messages.create(
                model=self.model,
                max_tokens=max_tokens,
                system="\n\n".join(filter(None, prompts)) or anthropic.omit,
                messages=[turn for turn in turns if turn["role"] != "system"],
                **options,
            )
        except anthropic.APIStatusError as error:
            said = f"HTTP {error.status_code}: {error.api_message or error.message:.300}"
            if advice := self._advice(error):
                raise ClaudeError(f"Anthropic refused the request ({said}). {advice}") from None
            return Answer(None, said)
        except anthropic.APITimeoutError:
            return Answer(None, "timed out")
        except anthropic.AnthropicError as error:
            raise ClaudeError(f"No answer from {self._client.base_url} ({error})") from None
        text = "".join(block.text for block in reply.content if block.type == "text")
        problem = None if text.strip() else "empty reply"
        if reply.stop_reason != "end_turn":
            problem = str(reply.stop_reason)
        tokens = reply.usage.input_tokens, reply.usage.output_tokens
        return Answer(None if problem else text, problem, text, reply.stop_reason, *tokens)

    def _advice(self, error: anthropic.APIStatusError) -> str | None:
        """What to do about an error that would meet every other request too."""
        if error.status_code == 402 or "spend_limit" in (error.error_code or ""):
            return "Raise the account's spend limit or add credit, then run the command again."
        return {
            401: "Check ANTHROPIC_API_KEY.",
            403: f"Check that ANTHROPIC_API_KEY may use {self.model}.",
            404: f"Check the model's name, {self.model!r}.",
        }.get(error.status_code)
