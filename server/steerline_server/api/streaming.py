"""A streamed response that stops its producer the moment the client is gone."""

from contextlib import aclosing
from typing import Any

from fastapi.responses import StreamingResponse


class ClosingStream(StreamingResponse):
    """Starlette leaves a generator that waits at a `yield` to the garbage collector."""

    async def __call__(self, *asgi: Any) -> None:
        async with aclosing(self.body_iterator):  # type: ignore[type-var]
            await super().__call__(*asgi)
