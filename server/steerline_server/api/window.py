"""Feed batches to the engine a bounded number of requests at a time."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from steerline.errors import APIError
from steerline_server import limits

T = TypeVar("T")
Job = Callable[[], Awaitable[T]]


class Window:
    """One for all batches. They take turns by whole groups, so siblings stay side by side."""

    def __init__(self, size: int) -> None:
        self._room = asyncio.Semaphore(size)
        self._turn = asyncio.Lock()
        self._batches = 0

    def refuse_if_crowded(self) -> None:
        if self._batches >= limits.CONCURRENT_BATCHES:
            raise APIError(f"{self._batches} batches are running. Try again shortly.", status=429)

    async def run(
        self, groups: AsyncIterator[Iterable[Job[T]]], jobs: int
    ) -> AsyncGenerator[T, None]:
        """Yield the jobs' results as they come. Closing the iterator cancels what is left."""
        running: set[asyncio.Future] = set()
        done: asyncio.Queue[asyncio.Future] = asyncio.Queue()

        def finished(task: asyncio.Future) -> None:
            self._room.release()
            running.discard(task)
            done.put_nowait(task)

        async def feed() -> None:
            async for group in groups:
                async with self._turn:
                    for job in group:
                        await self._room.acquire()
                        running.add(task := asyncio.ensure_future(job()))
                        task.add_done_callback(finished)

        def fed(task: asyncio.Future) -> None:
            if not task.cancelled() and task.exception():
                done.put_nowait(task)

        feeder = asyncio.ensure_future(feed())
        feeder.add_done_callback(fed)
        self._batches += 1
        try:
            for _ in range(jobs):
                yield (await done.get()).result()
        finally:
            self._batches -= 1
            for task in (feeder, *running):
                task.cancel()
