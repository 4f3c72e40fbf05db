"""What crosses HTTP. The server and the SDK share these models."""

import base64
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationError,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from steerline.errors import InvalidRequestError, explain
from steerline.positions import Positions

VECTOR_ID = r"[a-z0-9][a-z0-9_.-]{0,63}"
FINGERPRINT = "x-model-fingerprint"  # the header that has `ServerInfo.fingerprint`
MAX_ENTRIES = 64  # in one request's steering

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Op = Literal["add", "ablate", "clamp"]
Pooling = Literal["mean", "last", "none"]
Message = dict[str, Any]  # in OpenAI's chat format


def conversation(messages: str | Sequence[Message]) -> Sequence[Message]:
    """A string is a single user message."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def is_vector_id(text: str) -> bool:
    return bool(re.fullmatch(VECTOR_ID, text))


def check_vector_id(vector_id: str) -> str:
    if not is_vector_id(vector_id):
        raise InvalidRequestError(
            f"{vector_id[:100]!r} is not a vector ID. Use up to 64 of a-z 0-9 _ . -, "
            "starting with a letter or digit."
        )
    return vector_id


class Gate(BaseModel):
    """`when`: an entry applies only where this probe's h·u lies between `min` and `max`.

    With `hold` it watches the reply's positions, and stays on from the first that fires.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    vector_id: str = Field(max_length=71)
    layer: StrictInt | None = None  # h is read before this layer's steering
    min: Number | None = None
    max: Number | None = None
    hold: StrictBool = False

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("`when` takes min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self


class Steer(BaseModel):
    """One entry of `steering`. With h the residual stream, v the vector and u = v/‖v‖:

    add: h + alpha·v.  ablate: h − alpha·(h·u)u.  clamp: move h along u until min ≤ h·u ≤ max.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    vector_id: str = Field(max_length=71, description="A name, or sha256:<hash>")
    op: Op = "add"
    alpha: Number | None = None
    min: Number | None = None
    max: Number | None = None
    layers: (
        Annotated[list[StrictInt], Field(min_length=1, max_length=1024)] | Literal["all"] | None
    ) = None
    positions: Positions = "all"
    # Left out of a dump when unset, so that stored runs keep the keys that they were given.
    from_layer: StrictInt | None = Field(default=None, exclude_if=lambda value: value is None)
    when: Gate | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _fields_fit_the_op(self) -> Self:
        bounded = self.min is not None or self.max is not None
        if self.op == "add" and self.alpha is None:
            raise ValueError("op 'add' needs an alpha")
        if self.op != "clamp" and bounded:
            raise ValueError("min and max belong to op 'clamp'")
        if self.op == "clamp" and (self.alpha is not None or not bounded):
            raise ValueError("op 'clamp' takes min, max or both, and no alpha")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        if isinstance(self.layers, list) and len(set(self.layers)) < len(self.layers):
            raise ValueError("layers names a layer twice")
        return self

    @classmethod
    def parse(cls, text: str) -> list["Steer"]:
        """Read the short form, `name@alpha` with commas between several, or `steering`'s JSON."""
        if text.lstrip().startswith(("[", "{")):
            try:
                return TypeAdapter(Steering).validate_json(text)
            except ValidationError as error:
                raise ValueError(f"Cannot read this JSON as steering: {explain(error)}.") from None
        entries: list[Steer] = []
        for part in text.split(","):
            name, _, alpha = part.strip().rpartition("@")
            try:
                entries.append(cls(vector_id=name, alpha=float(alpha)))
            except ValueError:
                raise ValueError(
                    f"Cannot read {part[:100]!r} as steering. Write a vector and a finite "
                    "alpha, as in positive@0.3."
                ) from None
        return entries


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, dict | Steer) else value


Steering = Annotated[list[Steer], Field(max_length=MAX_ENTRIES), BeforeValidator(_as_list)]
ProjectOnto = Annotated[list[str], Field(min_length=1, max_length=MAX_ENTRIES)]  # vector IDs


class GateReceipt(Gate):
    model_config = ConfigDict(extra="ignore")

    sha256: str


class Receipt(Steer):
    """An entry as the server applied it, with its defaults filled in."""

    model_config = ConfigDict(extra="ignore")

    sha256: str
    layers: list[int] | None = None
    when: GateReceipt | None = Field(default=None, exclude_if=lambda value: value is None)
    ranges: list[list[int | None]] | None = None  # those known when the request was admitted


class ModelInfo(BaseModel):
    """A model, as far as it is known."""

    model_config = ConfigDict(frozen=True)

    name: str | None = Field(default=None, max_length=1024)
    architecture: str | None = Field(default=None, max_length=128)  # Transformers' model_type
    width: int | None = None
    depth: int | None = None


class VectorInfo(BaseModel):
    id: str
    sha256: str
    layers: list[int]
    default_layers: list[int]
    width: int
    norms: dict[int, float]
    model: ModelInfo | None = None
    provenance: dict[str, Any] = {}
    problem: str | None = None  # why this server will not steer with it


class ServerInfo(BaseModel):
    version: str
    vllm_version: str
    served_name: str  # what `model` is in a request
    model: ModelInfo
    fingerprint: str  # of the weights, config, tokenizer, chat template and number formats
    revision: str | None  # the checkpoint's commit on the hub, or a sampled hash of a folder
    dtype: str
    quantization: str | None
    max_model_len: int
    default_layer: int
    steer_layers: list[int]
    shared_trunk: bool
    sampling_defaults: dict[str, Any]  # the checkpoint's own, such as a repetition penalty


@with_config(ConfigDict(extra="forbid"))
class Sampling(TypedDict, total=False):
    """Generation settings, with the meanings and defaults of vLLM's OpenAI routes."""

    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | list[str] | None
    stop_token_ids: list[int] | None
    ignore_eos: bool
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: dict[str, float] | None
    response_format: dict[str, Any] | None
    cache_salt: str | None
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: dict[str, Any] | None
    project_onto: ProjectOnto | None


@with_config(ConfigDict(extra="forbid"))
class BatchItem(Sampling, total=False):
    """One request of a batch: `messages` or `prompt`; scored instead of generated if `choices`."""

    id: str
    messages: list[Message]
    prompt: str | list[StrictInt]
    choices: Annotated[list[str], Field(min_length=1, max_length=256)]
    steering: Steering | None
    follow_up: Annotated[str, Field(min_length=1)]  # the user's next message, answered as well


class Reading(TypedDict, total=False):
    """How `/v1/activations` turns its inputs into tokens. The first three are as in chat."""

    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any] | None
    add_special_tokens: bool
    reply_start: int | None  # in a text or token IDs: the index of the reply's first token


class Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0
    cached_tokens: int | None = None  # of a follow-up's prompt, which were not computed again


class ErrorBody(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: int  # the HTTP status
    reason: str | None = None  # an `errors.Reason`


class BatchResult(BaseModel):
    """One cell: a request under a condition. Has `text`, `choice_logprobs` or `error`."""

    id: str
    index: int  # into the requests
    condition: int  # into the sweep
    steering: list[Receipt]
    usage: Usage = Usage()
    text: str | None = None
    reasoning: str | None = None  # where the server has a reasoning parser
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    choice_logprobs: list[float] | None = None
    projections: dict[str, list[float]] = {}  # by vector: h·u as each token was produced
    fired_at: list[int | None] = []  # for each gated entry: the first token that it steered
    error: ErrorBody | None = None
    follow_up: "BatchResult | None" = None  # the second turn
    history: str | None = None  # in a second turn: the first reply, as the model was shown it


class Reply(BaseModel):
    """A whole reply, or the next piece of a streamed one."""

    text: str
    finish_reason: str | None
    steering: list[Receipt]
    usage: Usage | None = None
    token_ids: list[int] | None = None  # with `project_onto` or a gate
    projections: dict[str, list[float]] = {}  # by vector: h·u as each token was produced
    fired_at: list[int | None] = []  # for each gated entry: the first token that it steered


def _as_array(value: str | list) -> NDArray[np.float32]:
    if isinstance(value, str):
        return np.frombuffer(base64.b64decode(value), "<f4")
    return np.asarray(value, np.float32)


class Activation(BaseModel):
    """One input's residual stream: `[d]` a layer, or `[tokens, d]` with pooling "none"."""

    index: int
    layers: dict[int, Annotated[np.ndarray, PlainValidator(_as_array)]] = {}
    projections: dict[str, float | list[float]] = {}
    tokens: list[str] | None = None
    token_ids: list[int] | None = None
    prompt_tokens: int
    positions: list[tuple[int, int]] = []  # the ranges that were read
    sinks: int = 0  # how many of their tokens the mean left out, at the layer with the most
    ranges: list[list[list[int | None]]] = []  # for each steering entry, where it applied

    @model_validator(mode="after")
    def _one_row_a_token(self) -> Self:
        if self.tokens is not None:
            self.layers = {n: a.reshape(len(self.tokens), -1) for n, a in self.layers.items()}
        return self
