"""The settings that every study has, and how a preset, a file and flags combine."""

from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    ValidationError,
)

from steerline.errors import SteerlineError, explain
from steerline.kit.tables import read_toml
from steerline.wire import Positions

T = TypeVar("T")

MOST_ALPHAS = 1000
PATHS = {"out", "prompts", "posts"}


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _alphas(value: Any) -> Any:
    """`-0.2,0.2`, or `START:STOP:STEP` with both ends included."""
    if not isinstance(value, str) or ":" not in value:
        return _split(value)
    try:
        start, stop, step = map(Decimal, value.split(":"))
        if step > 0 and 0 <= stop - start < MOST_ALPHAS * step:
            return [float(start + n * step) for n in range(int((stop - start) / step) + 1)]
    except (ValueError, InvalidOperation):
        pass
    raise ValueError(f"write a range as START:STOP:STEP, rising, in at most {MOST_ALPHAS} steps")


# A list, or one text with commas. Repeats are dropped.
Several = Annotated[list[T], BeforeValidator(_split), AfterValidator(lambda v: [*dict.fromkeys(v)])]


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    vectors: Several[str] = []
    alphas: Annotated[list[FiniteFloat], BeforeValidator(_alphas), AfterValidator(sorted)] = []
    layers: Several[int] = []  # each is swept by itself; by default, a vector's own
    positions: Positions = "all"
    controls: int = Field(default=5, ge=0, le=100)  # random directions
    system: str = Field(default="You are a helpful assistant.", min_length=1)
    max_tokens: int = Field(default=300, ge=1)
    temperature: float = Field(default=0.0, ge=0)
    seed: int = 0
    limit: int | None = Field(default=None, ge=1)  # how many of the items, spread over their kinds
    # The excluded fields are not part of a plan.
    out: Path | None = Field(default=None, exclude=True)  # by default runs/<study>
    judge: bool = Field(default=True, exclude=True)  # if there is one
    judge_model: str | None = Field(default=None, exclude=True)
    judge_url: str | None = Field(default=None, exclude=True)

    @classmethod
    def combine(cls, *layers: Mapping[str, Any]) -> Self:
        """A later layer wins, except where it holds None."""
        merged = {key: v for layer in layers for key, v in layer.items() if v is not None}
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            raise SteerlineError(f"Cannot use these settings. {explain(error)}.") from None


def read_config(path: Path) -> dict[str, Any]:
    """TOML whose keys are the flags' names. Paths in it are relative to it."""
    settings = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    return settings | {key: path.parent / str(settings[key]) for key in PATHS & settings.keys()}
