"""`POST /v1/activations`: the residual stream, pooled on the device."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt, model_validator
from pydantic_core import to_json

from steerline.errors import APIError, InvalidRequestError, error_for
from steerline.positions import Positions
from steerline.wire import Message, Pooling, ProjectOnto, Steering
from steerline_server import limits
from steerline_server.api.service import Seated, Served, Service
from steerline_server.api.steering.entries import probe_of
from steerline_server.api.steering.program import Placed, Program, common_receipt
from steerline_server.api.steering.replay import Replayer
from steerline_server.api.steering.selectors import Transcript
from steerline_server.api.vllm import prompts
from steerline_server.api.vllm.errors import RefusingRoute
from steerline_server.api.vllm.prompts import Prompt
from steerline_server.api.window import Job, Window
from steerline_server.engine.order import Capture

router = APIRouter(dependencies=[Depends(prompts.validate_json_request)], route_class=RefusingRoute)
FEW_INPUTS = 4
SINK = 20  # times the usual norm. In SmolLM2 ordinary tokens reach 10 times it, and sinks 160
Inputs = Field(max_length=limits.ACTIVATION_INPUTS)


class ActivationsBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: str | Annotated[list[str | list[StrictInt]], Inputs] | list[StrictInt] | None = None
    messages: Annotated[list[list[Message]], Inputs] | None = None
    layers: list[StrictInt] | None = Field(default=None, min_length=1)
    pooling: Pooling = "mean"
    positions: Positions | None = None
    skip_tokens: StrictInt = Field(default=1, ge=0)
    reply_start: StrictInt | None = Field(default=None, ge=1)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: StrictBool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    project_onto: ProjectOnto | None = None
    steering: Steering = []

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either `input` or `messages`")
        if self.layers and self.project_onto:
            raise ValueError("`project_onto` reads each vector's default layer; leave `layers` out")
        if self.positions and "skip_tokens" in self.model_fields_set:
            raise ValueError("give either `positions` or `skip_tokens`")
        if self.messages is None and (self.tools or self.chat_template_kwargs):
            raise ValueError("`tools` and `chat_template_kwargs` go with `messages`")
        if self.messages is not None and self.reply_start:
            raise ValueError("`reply_start` goes with `input`; a conversation shows its own")
        return self


@router.post("/v1/activations")
@prompts.with_cancellation
async def activations(
    body: ActivationsBody, raw_request: Request, service: Served, _: Seated
) -> Response:
    if service.engine.pipelined:
        raise InvalidRequestError("Activations are not available under pipeline parallelism.")
    entries = service.steerer.bind(body.steering, service.store.get)
    if entries:
        service.policy.apply(entries)  # a lock holds here; a default would spoil extraction
    reader = _Reader(body, service, Program(service.steerer, entries).check())
    inputs = await reader.render()

    async def groups() -> AsyncIterator[list[Job[dict[str, Any]]]]:
        for index, one in enumerate(inputs):
            yield [Job(partial(reader.read, index, one, urgent))]

    # A few texts cost no more than a chat, so they need not queue behind batches.
    urgent = len(inputs) <= FEW_INPUTS
    window = Window(FEW_INPUTS) if urgent else service.window
    async with aclosing(window.run(groups(), len(inputs))) as results:
        data = sorted([item async for item in results], key=lambda item: item["index"])
    receipt = common_receipt([one.placed for one in inputs]) or [e.receipt() for e in entries]
    reply = {"data": data, "steering": receipt}
    content = await asyncio.to_thread(to_json, reply, fallback=np.ndarray.tolist)
    return Response(content, media_type="application/json")


@dataclass(frozen=True)
class _Input:
    prompt: Prompt
    placed: Placed
    capture: Capture


class _Reader:
    def __init__(self, body: ActivationsBody, service: Service, program: Program) -> None:
        self.body, self.engine, self.program = body, service.engine, program
        templating = {"tools", "chat_template_kwargs", "add_special_tokens"}
        self.fields = body.model_dump(include=templating, exclude_none=True)
        self.replayer = Replayer(self.engine, self.fields)
        names = dict.fromkeys(body.project_onto or ())
        probes = [probe_of(name, service.store.get, "project_onto") for name in names]
        self.onto = {probe.name: probe.layer for probe in probes}
        self.units = np.array([probe.unit() for probe in probes], np.float32).tobytes()
        asked = self.onto.values() or body.layers or [service.info.default_layer]
        self.layers = tuple(sorted(set(asked)))
        depth = service.info.model.depth or 0
        if outside := [layer for layer in self.layers if not 0 <= layer < depth]:
            raise InvalidRequestError(
                f"There is no layer {outside[0]}; the model has layers 0 to {depth - 1}.", "layers"
            )
        # A caller who chooses the tokens gets exactly those, and steering may lengthen any.
        chosen = body.positions or "skip_tokens" in body.model_fields_set or program.entries
        guarded = body.pooling == "mean" and not chosen
        self.sinks = tuple(SINK * service.norms[layer] for layer in self.layers) * guarded

    async def render(self) -> list[_Input]:
        """Every input is checked before any is run."""
        body = self.body
        given: Any = body.input if body.messages is None else body.messages
        if isinstance(given, str) or (given and isinstance(given[0], int)):
            given = [given]
        row_bytes = 4 * len(self.layers) * (len(self.onto) or self.engine.layout.width)
        inputs, size = [], 0
        for index, one in enumerate(given):
            try:
                prompt, transcript = await self._tokenise(one)
                ranges = await self._ranges(transcript)
                placed = await self.program.place(transcript)
            except APIError as error:
                param = "positions" if error.param == "positions" else "input"
                raise error_for(
                    error.status, f"Input {index}: {error}", param, error.reason
                ) from None
            capture = Capture(self.layers, ranges, body.pooling != "none", self.units, self.sinks)
            rows = 1 if capture.pooled else sum(stop - start for start, stop in ranges)
            if (size := size + rows * row_bytes) > limits.ACTIVATION_BYTES:
                raise InvalidRequestError(
                    f"The reply would pass {limits.ACTIVATION_BYTES >> 20} MiB at input {index}. "
                    "Ask for fewer inputs or layers at a time."
                )
            inputs.append(_Input(replace(prompt, chat=None), placed, capture))
        return inputs

    async def _tokenise(self, given: Any) -> tuple[Prompt, Transcript]:
        chat, start = self.body.messages is not None, self.body.reply_start
        if chat and given and given[-1].get("role") == "assistant":
            return await self.replayer.replay(given)
        fields = {"messages" if chat else "prompt": given, "max_tokens": 1}
        prompt = await self.engine.render(self.fields | fields, generate=False)
        transcript = Transcript.before(1, self.engine.renderer, prompt.tokens, prompt.chat)
        if start is None:
            return prompt, transcript
        if start > len(prompt.tokens):
            raise InvalidRequestError(
                f"It has {len(prompt.tokens)} tokens, fewer than reply_start."
            )
        return prompt, replace(transcript, reply_start=start, reply_end=len(prompt.tokens))

    async def _ranges(self, transcript: Transcript) -> tuple[tuple[int, int], ...]:
        body, length = self.body, len(transcript.tokens)
        if body.positions:
            found = (await transcript.select(body.positions, to_read=True)).ranges
            ranges = tuple((start or 0, min(stop or length, length)) for start, stop in found)
        elif body.pooling == "last":
            ranges = ((0, transcript.reply_end or length),)
        else:
            ranges = ((body.skip_tokens, length),)
        if ranges[0][0] >= length:
            raise InvalidRequestError(
                f"It has {length} tokens, so none is left after skip_tokens={body.skip_tokens}."
            )
        return ((ranges[-1][1] - 1, ranges[-1][1]),) if body.pooling == "last" else ranges

    async def read(self, index: int, one: _Input, urgent: bool) -> dict[str, Any]:
        prompt, capture, pooled = one.prompt, one.capture, one.capture.pooled
        order = replace(one.placed.order, bulk=True, urgent=urgent, capture=capture)
        output = await self.engine.run(prompt, order)
        tokens = [] if pooled else [prompt.tokens[position] for position in capture.positions()]
        shape = (len(self.layers), -1) if pooled else (len(self.layers), len(tokens), -1)
        numbers = output.readout.reshape(shape)
        item: dict[str, Any] = {"index": index, "prompt_tokens": len(prompt.tokens)}
        if capture.sinks:
            numbers, sinks = numbers[:, :-1], int(numbers[:, -1].max())
            if sinks == len(capture.positions()):
                raise InvalidRequestError(
                    f"Input {index}: Its tokens are all attention sinks, which hold little of a "
                    "text. Give a longer one.",
                    "input",
                )
            if sinks:
                item["sinks"] = sinks
        by_layer = dict(zip(self.layers, numbers, strict=True))
        item["positions"] = capture.ranges
        if one.placed.receipt:
            item["ranges"] = [entry["ranges"] for entry in one.placed.receipt]
        if not pooled:
            item["tokens"] = [self.engine.renderer.tokenizer.decode([token]) for token in tokens]
            item["token_ids"] = tokens
        if self.onto:
            item["projections"] = {
                name: by_layer[layer][..., k] for k, (name, layer) in enumerate(self.onto.items())
            }
        elif self.body.encoding_format == "base64":
            item["layers"] = {n: base64.b64encode(a).decode() for n, a in by_layer.items()}
        else:
            item["layers"] = by_layer
        return item
