"""Feed batches and activation calls to the engine, a bounded number of requests at a time."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from steerline.errors import APIError
from steerline_server import limits

T = TypeVar("T")
TURN = 128  # engine requests that one call may add before the next call's turn
BACKLOG = 1024  # results that a call may have waiting for its client


@dataclass(frozen=True)
class Job(Generic[T]):
    run: Callable[[], Awaitable[T]]
    requests: int = 1  # that it has in the engine at once


@dataclass(eq=False)
class Seat:
    """One call's place among the `CONCURRENT_BATCHES`."""

    unread_since: float = math.inf  # finite while its stream waits for the client to read
    evict: Callable[[], None] = lambda: None


class Window:
    """One for all calls. They take turns by runs of jobs, so that siblings stay side by side."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._room = asyncio.Semaphore(size)
        self._turn = asyncio.Lock()
        self._seats: set[Seat] = set()

    @contextmanager
    def seat(self) -> Iterator[Seat]:
        """When all are taken, the stream that has gone unread for longest is closed."""
        if len(self._seats) >= limits.CONCURRENT_BATCHES:
            idlest = min(self._seats, key=lambda seat: seat.unread_since)
            if time.monotonic() - idlest.unread_since < limits.UNREAD_SECONDS:
                message = f"{len(self._seats)} batches are running. Try again shortly."
                raise APIError(message, status=429)
            self._seats.remove(idlest)
            idlest.evict()
        self._seats.add(seat := Seat())
        try:
            yield seat
        finally:
            self._seats.discard(seat)

    async def run(self, groups: AsyncIterator[list[Job[T]]], jobs: int) -> AsyncGenerator[T, None]:
        """Yield the jobs' results as they come. Closing the iterator cancels what is left."""
        running: set[asyncio.Future] = set()
        done: asyncio.Queue[asyncio.Future] = asyncio.Queue()
        read = asyncio.Event()

        async def start(job: Job[T]) -> None:
            taken = 0

            def leave(task: asyncio.Future | None = None) -> None:
                for _ in range(taken):
                    self._room.release()
                if task:
                    running.discard(task)
                    done.put_nowait(task)

            try:
                while taken < min(job.requests, self.size):
                    await self._room.acquire()
                    taken += 1
            except asyncio.CancelledError:
                leave()
                raise
            running.add(task := asyncio.ensure_future(job.run()))
            task.add_done_callback(leave)

        async def feed() -> None:
            async for group in groups:
                for turn in _turns(group):
                    while done.qsize() >= BACKLOG:
                        read.clear()
                        await read.wait()
                    async with self._turn:
                        for job in turn:
                            await start(job)
                    await asyncio.sleep(0)  # jobs that fail at once never wait for anything

        def fed(task: asyncio.Future) -> None:
            if not task.cancelled() and task.exception():
                done.put_nowait(task)

        feeder = asyncio.ensure_future(feed())
        feeder.add_done_callback(fed)
        try:
            for _ in range(jobs):
                yield (await done.get()).result()
                read.set()
        finally:
            for task in (feeder, *running):
                task.cancel()


def _turns(group: list[Job[T]]) -> Iterator[list[Job[T]]]:
    """A group's jobs are all of one size."""
    length = max(TURN // group[0].requests, 1)
    return (group[first : first + length] for first in range(0, len(group), length))
