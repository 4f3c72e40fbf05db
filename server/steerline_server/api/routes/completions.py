"""Chat and completions: resolve the steering, let vLLM answer, add the receipt."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from steerline.errors import APIError, InvalidRequestError, NotFoundError
from steerline.wire import Steer
from steerline_server import limits
from steerline_server.api.misplaced import refuse_misplaced
from steerline_server.api.service import Served, Service
from steerline_server.api.steering import Entry
from steerline_server.api.vllm import prompts
from steerline_server.api.vllm.errors import RefusingRoute, from_body
from steerline_server.engine.order import Share

router = APIRouter(dependencies=[Depends(prompts.validate_json_request)], route_class=RefusingRoute)
OpenAIRequest = prompts.ChatRequest | prompts.TextRequest


@router.post("/v1/chat/completions")
async def chat(request: prompts.ChatRequest, raw_request: Request, service: Served) -> Response:
    return await _steered(prompts.create_chat_completion, request, raw_request, service)


@router.post("/v1/completions")
async def complete(request: prompts.TextRequest, raw_request: Request, service: Served) -> Response:
    service.engine.renderer.keep_one_bos(request)
    return await _steered(prompts.create_completion, request, raw_request, service)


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
    refuse_misplaced(request, service.engine.reads_xargs)
    _refuse_misuse(request, steered=bool(entries))
    if entries:
        share, salt = Share(service.info.shared_trunk), request.cache_salt or ""
        request._order = replace(service.steerer.order(entries), share=share, salt=salt)
    response = await answer(request, raw_request) or Response(status_code=499)  # they hung up
    receipt = '{"steering":' + json.dumps([e.receipt() for e in entries]) + "," if entries else ""
    if isinstance(response, StreamingResponse):
        if (first := await _first_chunk(response.body_iterator, raw_request)) is None:
            return Response(status_code=499)
        response.body_iterator = _stream_with(receipt, first, response.body_iterator)
    elif 400 <= response.status_code < 499:  # vLLM returns some refusals instead of raising them
        raise _refusal(response.body)
    elif receipt and response.status_code == 200:
        response.body = receipt.encode() + response.body[1:]
        response.headers["content-length"] = str(len(response.body))
    return response


def _refuse_misuse(request: OpenAIRequest, steered: bool) -> None:
    if steered and request.use_beam_search:
        raise InvalidRequestError("Beam search cannot be steered.", "use_beam_search")
    prompt = getattr(request, "prompt", None)
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    if (request.n or 1) * (len(prompt) if prompt and several else 1) > limits.REPLIES:
        raise InvalidRequestError(
            f"A request has {limits.REPLIES} replies at most (n × prompts). Use /v1/batch.", "n"
        )


@prompts.with_cancellation
async def _first_chunk(chunks: Any, raw_request: Request) -> str:
    """vLLM queues a stream only as it is read, and would put a full queue's 503 inside a 200."""
    chunk = await anext(chunks)
    if chunk.startswith('data: {"error"'):
        await chunks.aclose()
        raise _refusal(chunk.removeprefix("data: "))
    return chunk


def _refusal(body: Any) -> APIError:
    error = json.loads(body)["error"]
    return from_body(error["code"], error["message"], error["param"])


async def _stream_with(receipt: str, chunk: str | None, rest: Any) -> AsyncGenerator[str, None]:
    async with aclosing(rest):
        while chunk is not None:
            if receipt and chunk.startswith("data: {"):
                chunk, receipt = "data: " + receipt + chunk.removeprefix("data: {"), ""
            yield chunk
            chunk = await anext(rest, None)
