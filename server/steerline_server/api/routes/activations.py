"""`POST /v1/activations`: the residual stream, pooled on the device."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import to_json

from steerline.errors import APIError, InvalidRequestError, error_for
from steerline.wire import MAX_ENTRIES, Message, Pooling, Steering
from steerline_server import limits
from steerline_server.api.service import Seated, Served, Service
from steerline_server.api.steering import unit, usable
from steerline_server.api.vllm import prompts
from steerline_server.api.vllm.errors import RefusingRoute
from steerline_server.api.vllm.prompts import Prompt
from steerline_server.api.window import Job, Window
from steerline_server.engine.order import Capture, Order

router = APIRouter(dependencies=[Depends(prompts.validate_json_request)], route_class=RefusingRoute)
FEW_INPUTS = 4
Inputs = Field(max_length=limits.ACTIVATION_INPUTS)


class ActivationsBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: str | Annotated[list[str], Inputs] | None = None
    messages: Annotated[list[list[Message]], Inputs] | None = None
    layers: list[StrictInt] | None = Field(default=None, min_length=1)
    pooling: Pooling = "mean"
    skip_tokens: StrictInt = Field(default=1, ge=0)
    encoding_format: Literal["float", "base64"] = "float"
    project_onto: list[str] | None = Field(default=None, min_length=1, max_length=MAX_ENTRIES)
    steering: Steering = []

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("give either `input` or `messages`")
        if self.layers and self.project_onto:
            raise ValueError("`project_onto` reads each vector's default layer; leave `layers` out")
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
    reader = _Reader(body, service, service.steerer.order(entries))
    inputs = await reader.render()

    async def groups() -> AsyncIterator[list[Job[dict[str, Any]]]]:
        for index, prompt in enumerate(inputs):
            yield [Job(partial(reader.read, index, prompt, urgent))]

    # A few texts cost no more than a chat, so they need not queue behind batches.
    urgent = len(inputs) <= FEW_INPUTS
    window = Window(FEW_INPUTS) if urgent else service.window
    async with aclosing(window.run(groups(), len(inputs))) as results:
        data = sorted([item async for item in results], key=lambda item: item["index"])
    reply = {"data": data, "steering": [entry.receipt() for entry in entries]}
    content = await asyncio.to_thread(to_json, reply, fallback=np.ndarray.tolist)
    return Response(content, media_type="application/json")


class _Reader:
    def __init__(self, body: ActivationsBody, service: Service, order: Order) -> None:
        self.body, self.engine, self.order = body, service.engine, order
        self.onto: dict[str, int] = {}  # vector: the layer at which it is read
        units = []
        for name in dict.fromkeys(body.project_onto or ()):
            stored = usable(service.store.get(name))
            layer, *others = stored.vector.default_layers
            if others:
                raise InvalidRequestError(
                    f"Vector {name!r} has several default layers, so its projection is ambiguous. "
                    "Store it with one.",
                    "project_onto",
                )
            self.onto[name] = layer
            units.append(unit(stored, layer))
        self.units = np.array(units, np.float32).tobytes()
        asked = self.onto.values() or body.layers or [service.info.default_layer]
        self.layers = tuple(sorted(set(asked)))
        depth = service.info.model.depth or 0
        if outside := [layer for layer in self.layers if not 0 <= layer < depth]:
            raise InvalidRequestError(
                f"There is no layer {outside[0]}; the model has layers 0 to {depth - 1}.", "layers"
            )

    async def render(self) -> list[Prompt]:
        """Every input is checked before any is run."""
        body = self.body
        texts = [body.input] if isinstance(body.input, str) else body.input
        inputs: list[dict[str, Any]] = [{"prompt": text} for text in texts or ()]
        for messages in body.messages or ():
            answered = bool(messages) and messages[-1].get("role") == "assistant"
            inputs.append({"messages": messages, "add_generation_prompt": not answered})
        row_bytes = 4 * len(self.layers) * (len(self.onto) or self.engine.layout.width)
        rendered, size = [], 0
        for index, fields in enumerate(inputs):
            try:
                prompt = await self.engine.render(fields | {"max_tokens": 1}, generate=False)
            except APIError as error:
                raise error_for(
                    error.status, f"Input {index}: {error}", "input", error.reason
                ) from None
            if not 0 <= self._first(prompt) < len(prompt.tokens):
                raise InvalidRequestError(
                    f"Input {index} has {len(prompt.tokens)} tokens, so none is left after "
                    f"skip_tokens={body.skip_tokens}.",
                    "input",
                )
            rows = len(prompt.tokens) - self._first(prompt) if body.pooling == "none" else 1
            if (size := size + rows * row_bytes) > limits.ACTIVATION_BYTES:
                raise InvalidRequestError(
                    f"The reply would pass {limits.ACTIVATION_BYTES >> 20} MiB at input {index}. "
                    "Ask for fewer inputs or layers at a time."
                )
            rendered.append(prompt)
        return rendered

    async def read(self, index: int, prompt: Prompt, urgent: bool) -> dict[str, Any]:
        pooled = self.body.pooling != "none"
        capture = Capture(self.layers, self._first(prompt), pooled, self.units)
        order = replace(self.order, bulk=True, urgent=urgent, capture=capture)
        output = await self.engine.run(prompt, order)
        tokens = prompt.tokens[capture.first :]
        shape = (len(self.layers), -1) if pooled else (len(self.layers), len(tokens), -1)
        by_layer = dict(zip(self.layers, output.readout.reshape(shape), strict=True))
        item: dict[str, Any] = {"index": index, "prompt_tokens": len(prompt.tokens)}
        if not pooled:
            item["tokens"] = [self.engine.renderer.tokenizer.decode([token]) for token in tokens]
        if self.onto:
            item["projections"] = {
                name: by_layer[layer][..., k] for k, (name, layer) in enumerate(self.onto.items())
            }
        elif self.body.encoding_format == "base64":
            item["layers"] = {n: base64.b64encode(a).decode() for n, a in by_layer.items()}
        else:
            item["layers"] = by_layer
        return item

    def _first(self, prompt: Prompt) -> int:
        return len(prompt.tokens) - 1 if self.body.pooling == "last" else self.body.skip_tokens
