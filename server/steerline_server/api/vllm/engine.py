"""The one module of the API that touches vLLM: its engine client and its OpenAI front end."""

import asyncio
import copy
import logging
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import vllm
from pydantic import PrivateAttr
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import (
    get_max_tokens,
    validate_json_request,
    with_cancellation,
)
from vllm.exceptions import QueueOverflowError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.exceptions import EngineDeadError

from steerline.errors import APIError, InvalidRequestError
from steerline.wire import ModelInfo, Steering
from steerline_server.api.fingerprint import revision_of
from steerline_server.api.metrics import Metrics
from steerline_server.api.vllm.errors import as_api_error, from_body
from steerline_server.engine.order import KEY, Order
from steerline_server.engine.vllm.channel import attach_order, read_layout
from steerline_server.engine.vllm.support import can_share

__all__ = [
    "ChatRequest",
    "Engine",
    "Output",
    "Prompt",
    "TextRequest",
    "create_chat_completion",
    "create_completion",
    "reading_params",
    "validate_json_request",
    "with_cancellation",
]

_STEERED = KEY + "_steered"  # marks a request for the metrics


def _attach(params: Any, order: Order) -> Any:
    attach_order(params, order)
    if order.rows:
        params.extra_args[_STEERED] = True
    return params


class _Ordering:
    """Mixed into vLLM's request models, it adds our order to their sampling parameters."""

    _order: Order | None

    def to_sampling_params(self, *args: Any, **kwargs: Any) -> Any:
        params = super().to_sampling_params(*args, **kwargs)  # type: ignore[misc]
        return _attach(params, self._order) if self._order else params


class ChatRequest(_Ordering, ChatCompletionRequest):
    steering: Steering | None = None
    _order: Order | None = PrivateAttr(None)


class TextRequest(_Ordering, CompletionRequest):
    steering: Steering | None = None
    _order: Order | None = PrivateAttr(None)


@dataclass(frozen=True)
class Prompt:
    """A request as vLLM's own routes would have rendered it."""

    tokens: list[int]
    extras: Mapping[str, Any]  # the rest of the engine's input: its salt, its images
    params: Any = None  # None only reads the prompt
    lora: Any = None

    @property
    def salt(self) -> str:
        return self.extras.get("cache_salt") or ""

    @property
    def text_only(self) -> bool:
        return self.extras["type"] == "token"


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]
    finish_reason: str
    readout: np.ndarray


class Engine:
    def __init__(self, client: Any, state: Any, metrics: Metrics) -> None:
        self._client, self._state, self._metrics = client, state, metrics
        self._generate, client.generate = client.generate, self._generate_counted
        self._shut_down, client.shutdown = client.shutdown, self._shut_down_or_fail
        self.stopping = False
        for handler in logging.getLogger("vllm").handlers:
            handler.addFilter(self._worth_logging)
        config, model = client.vllm_config, client.model_config
        self.version: str = vllm.__version__
        self.layout = read_layout(config)
        self.can_share = can_share(config)
        self.pipelined: bool = config.parallel_config.pipeline_parallel_size > 1
        self.replicas: int = config.parallel_config.data_parallel_size
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.quantization: str | None = model.quantization
        self.revision = revision_of(state.args.model, state.args.revision)
        self.max_length: int = model.max_model_len
        self.vocabulary: int = model.get_vocab_size()
        self.sampling_defaults: dict[str, Any] = model.get_diff_sampling_param()
        self.tokenizer = client.renderer.tokenizer
        self.model = ModelInfo(
            name=state.args.model,
            architecture=model.hf_config.model_type,
            width=self.layout.width,
            depth=model.get_total_num_hidden_layers(),
        )

    async def model_cards(self) -> list[dict[str, Any]]:
        """The served names, then the LoRA adapters."""
        return (await self._state.openai_serving_models.show_available_models()).model_dump()[
            "data"
        ]

    def names(self) -> list[str]:
        models = self._state.openai_serving_models
        return [path.name for path in models.base_model_paths] + list(models.lora_requests)

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise APIError("The server is shutting down.", status=503)

    async def slots(self) -> dict[str, int]:
        return (await self._client.collective_rpc("steering_state"))[0]

    async def render(self, fields: dict[str, Any], generate: bool = True) -> Prompt:
        """Template, tokenise and resolve sampling defaults with the OpenAI routes' own code."""
        self.refuse_if_stopping()
        try:
            if "messages" in fields:
                request, serving = ChatCompletionRequest(**fields), self._state.openai_serving_chat
                rendered = await serving.online_renderer.render_chat(request)
            else:
                request, serving = (
                    CompletionRequest(**fields),
                    self._state.openai_serving_completion,
                )
                rendered = await serving.online_renderer.render_completion(request)
            if error := getattr(rendered, "error", None):
                raise from_body(error.code, error.message, error.param)
            [extras] = rendered[1] if "messages" in fields else rendered
            tokens, params = extras["prompt_token_ids"], None
            if generate:
                defaults = serving.default_sampling_params
                most = get_max_tokens(
                    self.max_length,
                    request.max_tokens,
                    len(tokens),
                    defaults,
                    serving.override_max_tokens,
                )
                params = request.to_sampling_params(most, defaults)
            extras = {name: value for name, value in extras.items() if name != "arrival_time"}
            return Prompt(tokens, extras, params, serving._maybe_get_adapters(request))
        except Exception as error:
            raise as_api_error(error) from error

    async def run(self, prompt: Prompt, order: Order) -> Output:
        """One request to its end. Cancelling this frees the engine's work."""
        params = copy.copy(prompt.params) if prompt.params else reading_params()
        engine_input = {**prompt.extras, "prompt_token_ids": prompt.tokens}
        _attach(params, order)
        while True:
            self.refuse_if_stopping()
            outputs = self._client.generate(
                engine_input, params, uuid.uuid4().hex, lora_request=prompt.lora
            )
            try:
                [*_, last] = [output async for output in outputs]
                break
            except QueueOverflowError:  # interactive traffic has filled the queue
                await asyncio.sleep(0.5)
            except Exception as error:
                raise as_api_error(error) from error
        reply = last.outputs[0]
        if reply.finish_reason in ("abort", "error"):
            raise APIError("The engine stopped before this request was finished.", status=503)
        readout, rows_saved = (last.kv_transfer_params or {}).get(KEY, (b"", 0))
        self._metrics.rows_saved.inc(rows_saved)
        if (order.scores or order.capture) and not readout:
            raise APIError("The engine returned no readout for this request.")
        readout = np.frombuffer(readout, np.float32)
        return Output(reply.text, list(reply.token_ids), reply.finish_reason, readout)

    def _shut_down_or_fail(self, *args: Any, **kwargs: Any) -> None:
        """vLLM exits with 0 when its engine dies, which no supervisor takes for a failure."""
        died, self.stopping = self._client.errored and not self.stopping, True
        self._shut_down(*args, **kwargs)
        if died:
            raise SystemExit("The engine died. See the log above.")

    def _worth_logging(self, record: logging.LogRecord) -> bool:
        """vLLM logs a traceback for a stream that finds the queue full, and for a clean stop."""
        error = record.exc_info and record.exc_info[1]
        stopped = self.stopping and isinstance(error, EngineDeadError)
        return not (stopped or isinstance(error, QueueOverflowError))

    def _generate_counted(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        try:  # vLLM finds this out only as it sends the request to the engine, and answers 500
            msgspec.msgpack.encode(params, enc_hook=repr)
        except OverflowError:
            raise InvalidRequestError("A whole number in the request is over 64 bits.") from None
        outputs = self._generate(prompt, params, *args, **kwargs)
        return self._counted(outputs) if _STEERED in (params.extra_args or ()) else outputs

    async def _counted(self, outputs: AsyncGenerator) -> AsyncGenerator:
        output, generated = None, 0
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    for reply in output.outputs:
                        generated += len(reply.token_ids)
                    yield output
        finally:
            if output is not None:
                self._metrics.requests.inc()
                self._metrics.prompt_tokens.inc(len(output.prompt_token_ids or ()))
                self._metrics.generated_tokens.inc(generated)


def reading_params(steps: int = 1) -> Any:
    """For a request that is run for its readout. What it samples is thrown away."""
    return SamplingParams(
        max_tokens=steps,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )
