"""A streamed response that stops its producer when the client is gone, or its seat is needed."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from fastapi.responses import StreamingResponse

from steerline_server.api.window import Seat


class SeatedStream(StreamingResponse):
    def __init__(self, lines: AsyncGenerator[bytes, None], seat: Seat) -> None:
        super().__init__(lines, media_type="application/x-ndjson")
        self._lines, self._seat = lines, seat

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def watched(message: Any) -> None:
            self._seat.unread_since = time.monotonic()
            await send(message)  # waits only when the connection's buffers are full
            self._seat.unread_since = math.inf

        with suppress(TimeoutError):
            # Starlette leaves a generator that waits at a `yield` to the garbage collector.
            async with aclosing(self._lines), asyncio.timeout(None) as deadline:
                self._seat.evict = lambda: deadline.reschedule(0)
                await super().__call__(scope, receive, watched)
