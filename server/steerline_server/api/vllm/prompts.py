"""vLLM's OpenAI front end: its request models, its chat templates and its reasoning parsers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import PrivateAttr, model_validator
from vllm.entrypoints.openai.chat_completion.api_router import create_chat_completion
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.api_router import create_completion
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.utils.api_utils import (
    get_max_tokens,
    validate_json_request,
    with_cancellation,
)
from vllm.sampling_params import RequestOutputKind, SamplingParams

from steerline.errors import InvalidRequestError
from steerline.wire import Steering
from steerline_server.api.vllm.admission import refuse_long_rules
from steerline_server.api.vllm.errors import as_api_error, from_body
from steerline_server.engine.order import Order
from steerline_server.engine.vllm.channel import attach_order

__all__ = [
    "ChatRequest",
    "Prompt",
    "Renderer",
    "TextRequest",
    "create_chat_completion",
    "create_completion",
    "reading_params",
    "validate_json_request",
    "with_cancellation",
]

# From a reply's text and tokens to its reasoning and the rest.
Split = Callable[[str, list[int]], tuple[str | None, str]]


class _Ordering:
    """Mixed into vLLM's request models, it adds our order to their sampling parameters."""

    _order: Order | None

    @model_validator(mode="wrap")
    @classmethod
    def _never_crash(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        """Some of vLLM's validators read a field before its type has been checked."""
        try:
            return validate(data)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"a field has the wrong type ({error})") from None

    def to_sampling_params(self, *args: Any, **kwargs: Any) -> Any:
        params = super().to_sampling_params(*args, **kwargs)  # type: ignore[misc]
        refuse_long_rules(params)
        if self._order:
            attach_order(
                params, replace(self._order, prompt_logits=params.prompt_logprobs is not None)
            )
        return params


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
    options: Mapping[str, Any] = field(default_factory=dict)  # for the engine's `generate`
    split: Split | None = None

    @property
    def salt(self) -> str:
        return self.extras.get("cache_salt") or ""


class Renderer:
    def __init__(self, client: Any, state: Any) -> None:
        self._state, self._max_length = state, client.model_config.max_model_len
        self.tokenizer = tokenizer = client.renderer.tokenizer
        adds_bos = tokenizer and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self._bos = tokenizer.decode([tokenizer.bos_token_id]) if adds_bos else None

    def keep_one_bos(self, request: TextRequest) -> None:
        """Text that has its template already starts with the token that the tokenizer adds."""
        if not self._bos or "add_special_tokens" in request.model_fields_set:
            return
        texts = request.prompt if isinstance(request.prompt, list) else [request.prompt]
        if not (texts and isinstance(texts[0], str)):
            return
        if len(templated := {text.startswith(self._bos) for text in texts}) > 1:
            raise InvalidRequestError(
                f"Only some of the prompts start with {self._bos}. Send the two kinds apart, or "
                "set add_special_tokens.",
                "prompt",
            )
        request.add_special_tokens = templated != {True}

    async def render(self, fields: dict[str, Any], generate: bool = True) -> Prompt:
        """Template, tokenise and resolve sampling defaults with the OpenAI routes' own code."""
        try:
            return await self._render(fields, generate)
        except Exception as error:
            raise as_api_error(error) from error

    async def _render(self, fields: dict[str, Any], generate: bool) -> Prompt:
        request: Any
        if chat := "messages" in fields:
            request, serving = ChatRequest(**fields), self._state.openai_serving_chat
            rendered = await serving.online_renderer.render_chat(request)
        else:
            request, serving = TextRequest(**fields), self._state.openai_serving_completion
            self.keep_one_bos(request)
            rendered = await serving.online_renderer.render_completion(request)
        if error := getattr(rendered, "error", None):
            raise from_body(error.code, error.message, error.param)
        [extras] = rendered[1] if chat else rendered
        extras = {name: value for name, value in extras.items() if name != "arrival_time"}
        tokens = extras["prompt_token_ids"]
        options = {"lora_request": serving._maybe_get_adapters(request)}
        if not generate:
            return Prompt(tokens, extras, None, options)
        defaults = serving.default_sampling_params
        most = get_max_tokens(
            self._max_length, request.max_tokens, len(tokens), defaults, serving.override_max_tokens
        )
        params = request.to_sampling_params(most, defaults)
        if not (chat and serving._include_reasoning_tokens_details):  # it has a parser
            return Prompt(tokens, extras, params, options)
        switches = serving._effective_chat_template_kwargs(request)

        def new_parser() -> Any:  # a parser has state, so each reply needs its own
            return serving._make_parser(request, self.tokenizer, switches)

        def split(text: str, reply: list[int]) -> tuple[str | None, str]:
            (parser := new_parser()).set_prompt_token_ids(tokens)
            reasoning, content, _ = parser.parse(text, request, model_output_token_ids=reply)
            return reasoning, content or ""

        options |= serving._engine_reasoning_kwargs(request, new_parser(), switches, tokens)
        return Prompt(tokens, extras, params, options, split)


def reading_params(steps: int = 1, only: int | None = None) -> Any:
    """For a request that is run for its readout. What it samples is thrown away."""
    return SamplingParams(
        max_tokens=steps,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        allowed_token_ids=None if only is None else [only],
        output_kind=RequestOutputKind.FINAL_ONLY,
        skip_clone=True,
    )
