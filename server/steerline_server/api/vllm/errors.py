"""vLLM's and FastAPI's failures as ours: one shape, a sentence, and a reason to act on."""

from collections.abc import Callable, Coroutine
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import ValidationError
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMClientError

from steerline.errors import APIError, InvalidRequestError, Reason, error_for, explain

# vLLM's only mark of a prompt that does not fit is its wording. The tests try each.
_TOO_LONG = ("maximum context length", "maximum model length", "max_model_len=")


class RefusingRoute(APIRoute):
    """Not the application's exception handlers, since vLLM sets those after its plugins."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_refuse(request: Request) -> Response:
            try:
                return await handle(request)
            except (APIError, RequestValidationError, VLLMClientError, ValueError) as error:
                refusal = as_api_error(error)
                return JSONResponse({"error": refusal.body()}, refusal.status)

        return handle_or_refuse


def as_api_error(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, ValidationError | RequestValidationError):
        return _invalid(error)
    if isinstance(error, UnicodeError):
        return InvalidRequestError("The request holds half of a surrogate pair, which is not text.")
    if isinstance(error.__cause__, jinja2.TemplateError):
        message = f"The model's chat template refuses this conversation: {error}"
        return InvalidRequestError(message, "messages", reason="chat_template")
    body = create_error_response(error).error
    return from_body(body.code, body.message, body.param)


def from_body(status: int, message: str, param: str | None) -> APIError:
    too_long = status == 400 and any(words in message for words in _TOO_LONG)
    reason: Reason | None = "context_length_exceeded" if too_long else None
    return error_for(status, message, param, reason)


def _invalid(error: ValidationError | RequestValidationError) -> APIError:
    problems = [dict(problem) for problem in error.errors()]
    for problem in problems:
        place = problem["loc"][problem["loc"][:1] == ("body",) :]  # type: ignore[index]
        # Pydantic also names each branch of a union, and each validator.
        problem["loc"] = [part for part in place if "[" not in str(part)]
        if problem["type"] == "json_invalid":
            problem |= {"loc": [], "msg": f"The body is not JSON, from character {place[0]}"}
    param = ".".join(map(str, problems[0]["loc"]))  # type: ignore[call-overload]
    return InvalidRequestError(f"{explain(problems).rstrip('.')}.", param[:100] or None)
