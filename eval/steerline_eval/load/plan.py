"""What the user asked for, checked, and the grid of points that it spans."""

import itertools
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from steerline import Steer

MAX_REQUESTS = 200_000  # at one point
MAX_TOKENS = 50_000_000  # of synthetic prompts at one point, which are made before it starts
MAX_STEERINGS = 4096
MAX_POINTS = 1000


@dataclass(frozen=True)
class Point:
    """One setting of everything that can be swept."""

    input_len: int | None = None
    output_len: int | None = None
    distinct_steerings: int = 0
    steered_share: float = 0
    max_concurrency: int | None = None
    request_rate: float = math.inf


AXES = [field.name for field in fields(Point)]


def _split(values: list[Any] | None) -> list[str]:
    return [part for value in values or [] for part in str(value).replace(",", " ").split()]


T = TypeVar("T")
Several = Annotated[list[T], BeforeValidator(_split)]  # 1,2,4 or a repeated flag
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


class Plan(BaseModel):
    """The command's options, by the same names. An empty list is an option not given."""

    model_config = ConfigDict(frozen=True)

    request_rate: Several[Positive]
    max_concurrency: Several[PositiveInt]
    burstiness: Positive
    num_prompts: PositiveInt | None
    duration: Annotated[Positive, Field(allow_inf_nan=False)] | None
    num_warmups: int = Field(ge=0, le=10_000)
    timeout: Annotated[Positive, Field(allow_inf_nan=False)]
    seed: int = Field(ge=0, lt=2**32)

    input_len: Several[PositiveInt]
    output_len: Several[PositiveInt]
    random_range_ratio: float = Field(ge=0, lt=1)
    random_prefix_len: int = Field(ge=0, le=MAX_TOKENS)
    turns: PositiveInt
    system_prompt: str | None
    dataset_path: Path | None
    disable_shuffle: bool
    backend: Literal["openai", "vllm", "openai-chat"] | None
    ignore_eos: bool | None
    temperature: float | None = Field(ge=0, allow_inf_nan=False)
    extra_body: dict[str, Any]

    distinct_steerings: Several[Annotated[int, Field(ge=0, le=MAX_STEERINGS)]]
    steered_share: Several[Share]
    steering: list[list[Steer]]

    goodput: dict[str, Positive]  # in ms
    attainment: Annotated[Share, Field(gt=0)]
    find_max_rate: bool
    metric_percentiles: Several[Annotated[float, Field(ge=0, le=100)]]

    @field_validator("steering", mode="before")
    @classmethod
    def _read_steerings(cls, texts: list[str] | None) -> list[list[Steer]]:
        return [Steer.parse(text) for text in dict.fromkeys(texts or [])]

    @field_validator("goodput", mode="before")
    @classmethod
    def _read_limits(cls, texts: list[str] | None) -> dict[str, str]:
        limits = dict(text.lower().partition(":")[::2] for text in _split(texts))
        if not limits.keys() <= {"ttft", "tpot", "e2el"}:
            raise ValueError("write limits in ms on ttft, tpot or e2el, as in ttft:500,tpot:50")
        return limits

    @model_validator(mode="after")
    def _options_fit_together(self) -> Self:
        synthetic = self.input_len or self.random_range_ratio or self.turns > 1
        rates = self.request_rate
        faults = {
            "--input-len, --random-range-ratio and --turns shape synthetic prompts. Leave them "
            "out with --dataset-path": self.dataset_path and synthetic,
            "--find-max-rate needs an objective, such as --goodput ttft:500,tpot:50": (
                self.find_max_rate and not self.goodput
            ),
            "--find-max-rate searches an open loop from one finite --request-rate, without "
            "--max-concurrency": self.find_max_rate
            and (self.max_concurrency or len(rates) > 1 or math.inf in rates),
            "--duration and --find-max-rate decide how many prompts are sent. Leave out "
            "--num-prompts": self.num_prompts and (self.duration or self.find_max_rate),
            "--duration needs a finite --request-rate": self.duration
            and math.inf in self._axes["request_rate"],
            "Give `steering` in --extra-body or through the steering options, not both": (
                "steering" in self.extra_body and any(self._axes["distinct_steerings"])
            ),
            "An alpha of 0 cannot be varied to make more --distinct-steerings. Give another": (
                max(self.distinct_steerings, default=0) > len(self.steering)
                and not all(any(entry.alpha for entry in entries) for entries in self.steering)
            ),
            f"The sweep has more than {MAX_POINTS:,} points. Give fewer values": (
                math.prod(map(len, self._axes.values())) > MAX_POINTS
            ),
        }
        for message, faulty in faults.items():
            if faulty:
                raise ValueError(message)
        return self

    @property
    def _axes(self) -> dict[str, list[Any]]:
        defaults = {
            "input_len": None if self.dataset_path else 1024,
            "output_len": None if self.dataset_path else 128,
            "distinct_steerings": len(self.steering) or (1 if self.steered_share else 0),
            "steered_share": 1.0,
            "max_concurrency": None,
            "request_rate": 1.0 if self.find_max_rate else math.inf,
        }
        return {axis: getattr(self, axis) or [defaults[axis]] for axis in AXES}

    def points(self) -> list[Point]:
        """Every combination, with the ways of saying "unsteered" folded into one."""
        points = []
        for values in itertools.product(*self._axes.values()):
            point = dict(zip(AXES, values, strict=True))
            if not (point["distinct_steerings"] and point["steered_share"]):
                point |= {"distinct_steerings": 0, "steered_share": 0}
            points.append(Point(**point))
        return list(dict.fromkeys(points))
