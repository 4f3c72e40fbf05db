"""Claude, at ANTHROPIC_BASE_URL and with ANTHROPIC_API_KEY."""

import re
from typing import Any

import anthropic
from pydantic import BaseModel

from steerline.errors import SteerlineError
from steerline.kit.llm.endpoint import PAY, Address, Answer, Endpoint

MAX_TOKENS = 8192  # unless the caller gives a limit; thinking counts against it
RETRIES = 6
# These come as a plain 400, with no code.
_UNPAID = re.compile(r"credit balance is too low|reached your specified .*usage limits", re.I)


class Claude(Endpoint):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.sdk = sdk = anthropic.AsyncAnthropic(
            max_retries=RETRIES,
            timeout=address.timeout,
            # A redirect would take ANTHROPIC_CUSTOM_HEADERS to another host.
            http_client=anthropic.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        if not (sdk.api_key or sdk.auth_token or sdk.credentials):
            raise SteerlineError(f"Set ANTHROPIC_API_KEY to use {self.model}.")

    async def request(
        self, messages: Any, max_tokens: int | None, schema: type[BaseModel] | None
    ) -> Answer[str]:
        system = "\n\n".join(turn["content"] for turn in messages if turn["role"] == "system")
        # Not `messages.parse`, which raises on cut-off JSON before the stop reason can be read.
        form: Any = schema and {"type": "json_schema", "schema": anthropic.transform_schema(schema)}
        try:
            reply = await self.sdk.messages.create(
                model=self.model,
                max_tokens=max_tokens or MAX_TOKENS,
                system=system or anthropic.omit,
                messages=[turn for turn in messages if turn["role"] != "system"],
                output_config={"format": form} if form else anthropic.omit,
            )
        except anthropic.APIStatusError as error:
            answer = Answer.failed(error.status_code, error.api_message or error.message)
            if advice := self._advice(error):
                said = f"Anthropic refused the request ({answer.problem})."
                raise SteerlineError(f"{said} {advice}") from None
            return answer
        except anthropic.APITimeoutError:
            return Answer(None, "timed out")
        except anthropic.AnthropicError as error:
            raise SteerlineError(f"No answer from {self.sdk.base_url} ({error})") from None
        text = "".join(block.text for block in reply.content if block.type == "text")
        tokens = reply.usage.input_tokens, reply.usage.output_tokens
        thought = any(block.type.endswith("thinking") for block in reply.content)
        return Answer.of(text, str(reply.stop_reason), tokens, thought)

    def _advice(self, error: anthropic.APIStatusError) -> str | None:
        """What to do about an error that would meet every other request too."""
        unpaid = "spend_limit" in (error.error_code or "") or _UNPAID.search(error.message)
        if unpaid or error.status_code == 402:
            return PAY
        return {
            401: "Check ANTHROPIC_API_KEY.",
            403: f"Check that ANTHROPIC_API_KEY may use {self.model}.",
            404: f"Check the model's name, {self.model!r}.",
        }.get(error.status_code)
