"""The models under study. Each turns an item's requests into cells, as they finish."""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from steerline import AsyncClient, BatchItem, InvalidRequestError, Sampling, ServerInfo, Steer
from steerline.errors import SteerlineError
from steerline_eval.cells import SERVER, Cell, Request, digest
from steerline_eval.endpoints import TOO_LONG, Address, Endpoint
from steerline_eval.plan import Plan

Deliver = Callable[[Cell], None]


@dataclass(frozen=True)
class Subject:
    """`server`, `server:VECTOR@ALPHA`, `claude-…`, `MODEL@URL` or `MODEL@URL#KEY_VARIABLE`."""

    name: str
    steering: Sequence[Steer] = ()
    url: str | None = None
    key_variable: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if found := re.fullmatch(r"(.+?)@(https?://[^#]+)(?:#(\w+))?", text):
            if not cls(found[1]).ours:
                return cls(found[1], url=found[2], key_variable=found[3])
        elif text == SERVER or text.startswith("claude-"):
            return cls(text)
        elif text.startswith(f"{SERVER}:"):
            return cls(text, Steer.parse(text.removeprefix(f"{SERVER}:")))
        raise ValueError(
            f"{text!r:.100} is not a subject. Write server, server:positive@0.2, "
            "claude-haiku-5-5 or MODEL@URL"
        )

    @property
    def ours(self) -> bool:
        return self.name.partition(":")[0] == SERVER

    @property
    def unsteered(self) -> str:
        return SERVER if self.ours else self.name

    def describe(self) -> dict[str, Any]:
        """Someone else's model is known only by its name and its host, here without any login."""
        return {
            "name": self.name,
            "host": self.url and urlsplit(self.url).netloc.rpartition("@")[2],
        }

    def address(self, concurrency: int) -> Address:
        key = os.environ.get(self.key_variable) if self.key_variable else None
        if self.key_variable and not key:
            raise SteerlineError(f"Set {self.key_variable} to the key for {self.name}.")
        return Address(self.name, self.url, key, concurrency)


def sampling_of(settings: dict[str, Any]) -> Sampling:
    return Sampling(
        max_tokens=settings["max_tokens"],
        temperature=settings["temperature"],
        seed=settings["seed"],
    )


def describe_server(info: ServerInfo, settings: dict[str, Any]) -> dict[str, Any]:
    model = info.model.model_dump() | info.model_dump(include={"revision", "dtype", "quantization"})
    sampling = {**info.sampling_defaults, **sampling_of(settings)}
    return {**model, "sha256": digest(model), "sampling": sampling}


class Served:
    """Our server. Conditions that share a conversation go as one sweep, and so share the trunk."""

    def __init__(
        self, client: AsyncClient, calls: asyncio.Semaphore, plan: Plan, steering: Sequence[Steer]
    ) -> None:
        self._client, self._calls, self._plan = client, calls, plan
        self._own = [s.model_copy(update={"vector_id": plan.pin(s.vector_id)}) for s in steering]

    async def answer(self, item: str, requests: Sequence[Request], deliver: Deliver) -> None:
        siblings = defaultdict(list)
        for request in requests:
            if not request.onto:
                siblings[digest(request.messages, request.choices)].append(request)
        batches = defaultdict(list)  # by sweep; lone requests make one batch without a sweep
        for group in siblings.values():
            batches[tuple(r.condition.arm for r in group) if group[1:] else ()].append(group)
        async with asyncio.TaskGroup() as tasks:
            for grid in batches.values():
                tasks.create_task(self._batch(item, grid, deliver))
            if readouts := [request for request in requests if request.onto]:
                tasks.create_task(self._project(item, readouts, deliver))

    async def _batch(self, item: str, grid: list[list[Request]], deliver: Deliver) -> None:
        """grid: [conversations][conditions]."""
        sweep = [self._plan.steering(r.condition.arm) for r in grid[0]] if grid[0][1:] else None
        bodies = []
        for first, *_ in grid:
            lone = [] if sweep else self._plan.steering(first.condition.arm)
            # Even when empty: without the field, a server's default preset would apply.
            bodies.append(BatchItem(messages=first.messages, steering=self._own + lone))
            if first.choices:
                bodies[-1]["choices"] = list(first.choices)
        results = self._client.batch_stream(bodies, sweep, **sampling_of(self._plan.settings))
        async with self._calls, aclosing(results):
            async for result in results:
                request = grid[result.index][result.condition]
                error = result.error.message if result.error else None
                if error and not TOO_LONG.search(error):
                    raise SteerlineError(
                        f"The server failed {item!r}, {request.condition.arm}: {error}"
                    )
                answer = result.text, result.finish_reason == "length", result.choice_logprobs
                deliver(Cell(item, request.condition, request.messages, *answer, error))

    async def _project(self, item: str, requests: list[Request], deliver: Deliver) -> None:
        onto = [self._plan.pin(vector) for vector in requests[0].onto]
        try:
            async with self._calls:
                found = await self._client.activations(
                    [r.messages for r in requests],
                    pooling="last",
                    project_onto=onto,
                    steering=self._own,
                )
        except InvalidRequestError as error:
            if not TOO_LONG.search(str(error)):
                raise
            for request in requests:
                deliver(Cell(item, request.condition, request.messages, error=str(error)))
            return
        for request, activation in zip(requests, found, strict=True):
            numbers: Any = [activation.projections[vector] for vector in onto]
            deliver(Cell(item, request.condition, request.messages, numbers=numbers))


@dataclass(frozen=True)
class Remote:
    """Someone else's model. A request that fails leaves an error, and a rerun asks again."""

    endpoint: Endpoint
    max_tokens: int

    async def answer(self, item: str, requests: Sequence[Request], deliver: Deliver) -> None:
        async def one(request: Request) -> None:
            answer = await self.endpoint.text(request.messages, self.max_tokens)
            asked = item, request.condition, request.messages
            if answer.stop_reason:
                deliver(Cell(*asked, answer.text, answer.stop_reason not in ("stop", "end_turn")))
            else:
                deliver(Cell(*asked, error=answer.problem))

        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                tasks.create_task(one(request))
