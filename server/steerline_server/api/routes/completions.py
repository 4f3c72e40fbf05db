"""Chat and completions: resolve the steering, let vLLM answer, add the receipt."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from steerline.errors import InvalidRequestError, NotFoundError
from steerline.wire import Steer
from steerline_server import limits
from steerline_server.api.service import Served, Service
from steerline_server.api.steering import Entry
from steerline_server.api.vllm import engine as adapter
from steerline_server.api.vllm.errors import from_body
from steerline_server.engine.order import KEY

router = APIRouter(dependencies=[Depends(adapter.validate_json_request)])
OpenAIRequest = adapter.ChatRequest | adapter.TextRequest


@router.post("/v1/chat/completions")
async def chat(request: adapter.ChatRequest, raw_request: Request, service: Served) -> Response:
    return await _steered(adapter.create_chat_completion, request, raw_request, service)


@router.post("/v1/completions")
async def complete(request: adapter.TextRequest, raw_request: Request, service: Served) -> Response:
    return await _steered(adapter.create_completion, request, raw_request, service)


def split_model(name: str | None, service: Service) -> tuple[str | None, Sequence[Entry] | None]:
    """`<model>:<preset>` or `<model>:<vector>@<alpha>,...` as a model and its steering."""
    names = service.engine.names()
    if not name or name in names:
        return name, None
    model = max((known for known in names if name.startswith(f"{known}:")), key=len, default=None)
    if model is None:
        raise NotFoundError(
            f"There is no model {name[:200]!r}; this is {names[0]!r}.",
            "model",
            reason="unknown_model",
        )
    steering = name.removeprefix(f"{model}:")
    if steering in service.policy.presets:
        return model, service.policy.presets[steering]
    try:
        return model, service.steerer.bind(Steer.parse(steering), service.store.get)
    except ValueError as error:
        raise InvalidRequestError(str(error), "model") from None


async def _steered(
    answer: Callable[[Any, Request], Awaitable[Response | None]],
    request: OpenAIRequest,
    raw_request: Request,
    service: Service,
) -> Response:
    request.model, named = split_model(request.model, service)
    if request.steering is not None:
        if named is not None:
            raise InvalidRequestError("Steer by the model's name or by `steering`, not both.")
        named = service.steerer.bind(request.steering, service.store.get)
    entries = service.policy.apply(named)
    _refuse_misuse(request, steered=bool(entries))
    if entries:
        request._order = service.steerer.order(entries)
    response = await answer(request, raw_request) or Response(status_code=499)  # they hung up
    receipt = '{"steering":' + json.dumps([e.receipt() for e in entries]) + "," if entries else ""
    if isinstance(response, StreamingResponse):
        if (first := await _first_chunk(response.body_iterator, raw_request)) is None:
            return Response(status_code=499)
        response.body_iterator = _stream_with(receipt, first, response.body_iterator)
    elif receipt and response.status_code == 200:
        response.body = receipt.encode() + response.body[1:]
        response.headers["content-length"] = str(len(response.body))
    return response


def _refuse_misuse(request: OpenAIRequest, steered: bool) -> None:
    """vLLM ignores what it does not know, which here would mean an unsteered reply."""
    smuggled = [name for name in request.vllm_xargs or () if name.startswith((KEY, "steering"))]
    stray = [
        name
        for name in request.model_extra or ()
        if name.lower().startswith(("steer", "vector_id")) or name in ("alpha", "extra_body")
    ]
    if misplaced := smuggled + stray:
        raise InvalidRequestError(
            f"{misplaced[0][:100]!r} would be ignored. Steering goes in a top-level field: "
            '"steering": [{"vector_id": "name", "alpha": 0.3}].',
            "steering",
        )
    if steered and request.use_beam_search:
        raise InvalidRequestError("Beam search cannot be steered.", "use_beam_search")
    prompt = getattr(request, "prompt", None)
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    if (request.n or 1) * (len(prompt) if prompt and several else 1) > limits.REPLIES:
        raise InvalidRequestError(
            f"A request has {limits.REPLIES} replies at most (n × prompts). Use /v1/batch.", "n"
        )


@adapter.with_cancellation
async def _first_chunk(chunks: Any, raw_request: Request) -> str:
    """vLLM queues a stream only as it is read, and would put a full queue's 503 inside a 200."""
    chunk = await anext(chunks)
    if chunk.startswith('data: {"error"'):
        await chunks.aclose()
        error = json.loads(chunk.removeprefix("data: "))["error"]
        raise from_body(error["code"], error["message"], error["param"])
    return chunk


async def _stream_with(receipt: str, chunk: str | None, rest: Any) -> AsyncGenerator[str, None]:
    async with aclosing(rest):
        while chunk is not None:
            if receipt and chunk.startswith("data: {"):
                chunk, receipt = "data: " + receipt + chunk.removeprefix("data: {"), ""
            yield chunk
            chunk = await anext(rest, None)
