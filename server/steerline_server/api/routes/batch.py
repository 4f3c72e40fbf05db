"""`POST /v1/batch`: every request under every condition, generated or scored."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Annotated, Any, Required

from fastapi import APIRouter, Depends, Request, Response
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json

from steerline.errors import APIError, InvalidRequestError, escaped, explain
from steerline.wire import BatchItem, Sampling, Steering
from steerline_server import limits
from steerline_server.api.cells import Cells, Result, Task, Work, failed
from steerline_server.api.routes.relay import split_model
from steerline_server.api.service import Seated, Served, Service
from steerline_server.api.steering.entries import Direction, Entry
from steerline_server.api.steering.program import Program
from steerline_server.api.streaming import SeatedStream
from steerline_server.api.vllm import prompts
from steerline_server.api.vllm.errors import RefusingRoute, as_api_error
from steerline_server.api.window import Job

router = APIRouter(dependencies=[Depends(prompts.validate_json_request)], route_class=RefusingRoute)
_ITEM = TypeAdapter(BatchItem)


@with_config(ConfigDict(extra="forbid"))
class BatchBody(Sampling, total=False):
    requests: Required[list[Any]]  # each is parsed alone, so that a bad one fails alone
    sweep: Annotated[list[Steering], Field(min_length=1)] | None
    model: str | None
    stream: bool


@router.post("/v1/batch")
@prompts.with_cancellation
async def batch(body: BatchBody, raw_request: Request, service: Served, seat: Seated) -> Response:
    cells = len(body["requests"]) * len(body.get("sweep") or [[]])
    if cells > limits.CELLS:
        raise InvalidRequestError(
            f"This batch has {cells} cells (requests × conditions), and the limit is "
            f"{limits.CELLS}. Send it in parts."
        )
    run = await asyncio.to_thread(_Batch, body, service)
    results = service.window.run(run.groups(), cells)
    if body.get("stream"):
        return SeatedStream(_ndjson(results), seat)
    async with aclosing(results):
        ordered = sorted([r async for r in results], key=lambda r: (r["index"], r["condition"]))
    return Response(to_json({"results": ordered}), media_type="application/json")


async def _ndjson(results: AsyncGenerator[Result, None]) -> AsyncGenerator[bytes, None]:
    count = errors = 0
    async with aclosing(results):
        async for result in results:
            count, errors = count + 1, errors + ("error" in result)
            yield to_json(result) + b"\n"
    yield to_json({"done": True, "results": count, "errors": errors}) + b"\n"


@dataclass(frozen=True)
class _Item:
    task: Task
    steering: Sequence[Entry] | None
    reads: Sequence[Direction]


class _Batch:
    def __init__(self, body: BatchBody, service: Service) -> None:
        """Every vector is found now, so a later change to the store does not reach this batch."""
        self.service, self.requests = service, body["requests"]
        self._find = cache(service.store.get)
        model, self._named = split_model(body.get("model"), service)
        self._defaults = {k: v for k, v in body.items() if k in Sampling.__annotations__}
        self._defaults["model"] = model
        self._reads = service.steerer.probes(body.get("project_onto"), self._find)
        self._defaults.pop("project_onto", None)
        _refuse_non_text(self._defaults)
        self._cells = Cells(service)
        self.sweep = [service.steerer.bind(one, self._find) for one in body.get("sweep") or ()]
        if self.sweep and self._named is not None:
            raise InvalidRequestError("Steer by the model's name or by `sweep`, not both.")
        self._of_condition = lru_cache(maxsize=1024)(partial(self._program, None, self._reads))
        for condition in range(len(self.sweep)):  # a bad condition would fail every request
            self._of_condition(condition).check()
        self.items = [self._parse(request) for request in self.requests]

    async def groups(self) -> AsyncIterator[list[Job[Result]]]:
        """A group is one request under every condition."""
        conditions = range(len(self.sweep) or 1)
        for index, item in enumerate(self.items):
            try:
                if isinstance(item, APIError):
                    raise item
                work, requests = await self._cells.prepare(item.task, index)
            except APIError as error:
                work, requests = partial(_fail, error), 1
            yield [Job(partial(self._cell, index, n, work), requests) for n in conditions]

    def _parse(self, request: Any) -> _Item | APIError:
        try:
            _refuse_non_text(request)
            fields: dict[str, Any] = dict(_ITEM.validate_python(request))
            if ("messages" in fields) == ("prompt" in fields):
                raise InvalidRequestError("A request has either `messages` or `prompt`.")
            fields.pop("id", None)
            steering, entries = fields.pop("steering", None), self._named
            if steering is not None:
                if entries is not None:
                    raise InvalidRequestError(
                        "Steer by the model's name or by `steering`, not both."
                    )
                entries = self.service.steerer.bind(steering, self._find)
            choices, reads = fields.pop("choices", None), self._reads
            if "project_onto" in fields:
                reads = self.service.steerer.probes(fields.pop("project_onto"), self._find)
            if choices and reads:
                raise InvalidRequestError(
                    "`project_onto` reads a generated reply, and `choices` generates none. "
                    "Use /v1/activations.",
                    "project_onto",
                )
            follow_up = fields.pop("follow_up", None)
            if follow_up and (choices or (self._defaults | fields).get("continue_final_message")):
                raise InvalidRequestError(
                    "`follow_up` needs a whole reply, so it cannot go with `choices` or "
                    "`continue_final_message`."
                )
            return _Item(Task(self._defaults | fields, choices, follow_up), entries, reads)
        except ValidationError as error:
            return InvalidRequestError(explain(error))
        except APIError as error:
            return error

    async def _cell(self, index: int, condition: int, work: Work) -> Result:
        request, item = self.requests[index], self.items[index]
        named = request.get("id") if isinstance(request, dict) else None
        cell: Result = {
            "id": escaped(str(index if named is None else named)),
            "index": index,
            "condition": condition,
        }
        try:
            if isinstance(item, _Item) and (
                item.steering is not None or item.reads is not self._reads
            ):
                result = await work(self._program(item.steering, item.reads, condition))
            else:
                result = await work(self._of_condition(condition))
        except APIError as error:
            result = failed(error)
        if "follow_up" in result:
            result["follow_up"] |= cell
        return cell | result

    def _program(
        self, own: Sequence[Entry] | None, reads: Sequence[Direction], condition: int
    ) -> Program:
        named = [*(own or ()), *self.sweep[condition]] if self.sweep else own
        return Program(self.service.steerer, self.service.policy.apply(named), reads)


def _refuse_non_text(fields: Any) -> None:
    """JSON can carry half of a surrogate pair, which nothing after this point can encode."""
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise as_api_error(error) from None


async def _fail(error: APIError, _: Program) -> Result:
    raise error.with_traceback(None)
