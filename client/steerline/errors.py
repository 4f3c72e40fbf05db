"""The exception tree. The server raises an `APIError` and the SDK raises the same one again."""

from typing import Any

from pydantic import ValidationError


class SteerlineError(Exception):
    """A failure whose message is meant for the user. The CLI prints it without a traceback."""


class UnreachableError(SteerlineError):
    """The server did not answer, or stopped before its answer was whole."""


class NotSteeredError(SteerlineError):
    """Steering was asked for and the response has no receipt."""


class APIError(SteerlineError):
    """The server refused or failed a request."""

    status = 500

    def __init__(self, message: str, param: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status or self.status

    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        kind = type(self).__name__
        return {"message": str(self), "type": kind, "param": self.param, "code": self.status}


class InvalidRequestError(APIError):
    status = 400


class AuthError(APIError):
    status = 401


class NotFoundError(APIError):
    status = 404


class ConflictError(APIError):
    status = 409


def error_for(status: int, message: str, param: str | None = None) -> APIError:
    kinds = {kind.status: kind for kind in APIError.__subclasses__()} | {403: AuthError}
    return kinds.get(status, APIError)(message, param, status)


def explain(error: ValidationError) -> str:
    """Pydantic's first few complaints on one line, without echoing the input."""
    return "; ".join(
        ": ".join(
            filter(None, [".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")])
        )
        for e in error.errors()[:3]
    )
