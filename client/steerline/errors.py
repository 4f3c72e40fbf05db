"""The exception tree. The server raises an `APIError` and the SDK raises the same one again."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ValidationError

# Why a request was refused, for programs to act on. Most refusals need no more than their status.
Reason = Literal["context_length_exceeded", "chat_template", "unknown_vector", "unknown_model"]


class SteerlineError(Exception):
    """A failure whose message is meant for the user. The CLI prints it without a traceback."""


class UnreachableError(SteerlineError):
    """The server did not answer, or stopped before its answer was whole."""


class NotSteeredError(SteerlineError):
    """The response's receipt is missing, or names other steering than was asked for."""


class ModelChangedError(SteerlineError):
    """The server now has another model than the one that gave this client's earlier answers."""


class APIError(SteerlineError):
    """The server refused or failed a request."""

    status = 500

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int | None = None,
        reason: Reason | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.reason = param, reason
        self.status = status or self.status

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        return {
            "message": escaped(str(self)),
            "type": type(self).__name__,
            "param": self.param and escaped(self.param),
            "code": self.status,
            "reason": self.reason,
        }


def escaped(text: str) -> str:
    """A message may quote the request, and JSON can carry half of a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


class InvalidRequestError(APIError):
    status = 400


class AuthError(APIError):
    status = 401


class NotFoundError(APIError):
    status = 404


class ConflictError(APIError):
    status = 409


def error_for(
    status: int, message: str, param: str | None = None, reason: Reason | None = None
) -> APIError:
    kinds = {kind.status: kind for kind in APIError.__subclasses__()} | {403: AuthError}
    return kinds.get(status, APIError)(message, param, status, reason)


def explain(error: ValidationError | Sequence[Any]) -> str:
    """Pydantic's first few complaints on one line, without echoing the input."""
    problems = error.errors() if isinstance(error, ValidationError) else error
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")])
        )
        for e in problems[:3]
    )
