"""Send a list of requests on a schedule, and watch whether we can keep to it."""

import asyncio
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter, thread_time

import aiohttp
import numpy as np

from steerline_eval.load.stream import Outcome, Request, Target, timed_reply

HEARTBEAT = 0.01  # seconds; also how late a beat may be before it counts as a stall


@dataclass(frozen=True)
class Run:
    outcomes: list[Outcome]  # in order of completion
    duration: float  # seconds
    held_back: int = 0  # requests that were due at a finite rate while `max_concurrency` was full
    busy: float = 0.0  # share of the duration that the generator spent on its one core
    stalled: float = 0.0  # share in which it was too late to send or to read the clock


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Gamma-distributed gaps, stretched so that the last request is due at count / rate."""
    if rate == math.inf:
        return [0.0] * count
    rng = np.random.RandomState(seed)  # vLLM's generator, so that one seed gives one schedule
    gaps = np.ones(count) if burstiness == math.inf else rng.gamma(burstiness, size=count)
    times = np.cumsum(gaps + 1e-300)  # a tiny burstiness can draw nothing but zeros
    return (times / times[-1] * count / rate).tolist()


async def send(
    target: Target,
    requests: Sequence[Request],
    *,
    request_rate: float = math.inf,
    burstiness: float = 1.0,
    max_concurrency: int | None = None,
    seed: int = 0,
    on_outcome: Callable[[Outcome], object] = lambda _: None,
) -> Run:
    """Open loop with a `request_rate`; closed loop with `max_concurrency`; else all at once.

    A request with follow-ups arrives once, and holds its place until its last turn ends.
    """
    _allow_many_sockets()
    arrivals = arrival_times(len(requests), request_rate, burstiness, seed)
    places = asyncio.Semaphore(max_concurrency or len(requests))
    outcomes: list[Outcome] = []
    stalls: list[float] = []
    held_back = 0

    def record(outcome: Outcome) -> None:
        outcomes.append(outcome)
        on_outcome(outcome)

    async with _session(target) as http, asyncio.TaskGroup() as tasks:
        heartbeat = tasks.create_task(_note_stalls(stalls))
        start, cpu_start = perf_counter(), thread_time()
        async with asyncio.TaskGroup() as in_flight:
            for request, due in zip(requests, arrivals, strict=True):
                if (wait := start + due - perf_counter()) > 0:
                    await asyncio.sleep(wait)
                held_back += places.locked() and request_rate < math.inf
                await places.acquire()
                task = in_flight.create_task(_converse(http, target, request, record))
                task.add_done_callback(lambda _: places.release())
        duration, cpu = perf_counter() - start, thread_time() - cpu_start
        heartbeat.cancel()
    return Run(outcomes, duration, held_back, cpu / duration, sum(stalls) / duration)


async def _converse(
    http: aiohttp.ClientSession, target: Target, request: Request, record: Callable[[Outcome], None]
) -> None:
    body = dict(request.body)
    outcome, reply = await timed_reply(http, target, body)
    record(outcome)
    for turn in request.follow_ups:
        if outcome.error:
            outcome = Outcome(error="Not sent, because an earlier turn failed.")
        else:
            body["messages"] = [*body["messages"], {"role": "assistant", "content": reply}, turn]
            outcome, reply = await timed_reply(http, target, body)
        record(outcome)


async def _note_stalls(stalls: list[float]) -> None:
    while True:
        before = perf_counter()
        await asyncio.sleep(HEARTBEAT)
        if (late := perf_counter() - before - HEARTBEAT) > HEARTBEAT:
            stalls.append(late)


def _session(target: Target) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # No limit, or an open loop would queue here. vLLM drops idle connections after 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Content-Type": "application/json", **target.headers},
        timeout=aiohttp.ClientTimeout(sock_connect=target.timeout, sock_read=target.timeout),
    )


def _allow_many_sockets() -> None:
    """Each request in flight is an open file, and the usual soft limit is 1,024 or 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
