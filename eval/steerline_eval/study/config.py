"""The settings that every study has. Each is a flag, a key of `--config` and a field in Python."""

import os
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, FiniteFloat
from pydantic_settings import SettingsConfigDict

from steerline.cli.flags import Options, panel
from steerline.errors import SteerlineError
from steerline.kit.llm import DEFAULT_MODEL, Address
from steerline.kit.llm.thinking import THINKING_TOKENS
from steerline.settings import Settings
from steerline.wire import Positions, Sampling

T = TypeVar("T")

MOST_ALPHAS = 1000

# They make fields. One with `exclude=True` is not stored, and may differ when a run is resumed.
study_option, sweep_option, _judge = panel("Study"), panel("Sweep"), panel("Judge", exclude=True)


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


class _JudgeSettings(Settings):
    model_config = SettingsConfigDict(env_prefix="STEERLINE_JUDGE_")

    url: str = ""


class JudgeOptions(Options):
    judge_model: str | None = _judge(None, "The judge's model.", shown=DEFAULT_MODEL)
    judge_url: str | None = _judge(
        None, "An OpenAI-compatible endpoint, in place of Claude.", shown="STEERLINE_JUDGE_URL"
    )
    judge_api_key: str | None = _judge(
        None, "The key for --judge-url.", shown="STEERLINE_JUDGE_API_KEY", repr=False
    )
    judge_concurrency: int = _judge(Address.concurrency, "Requests in flight.", ge=1, le=1000)
    judge_timeout: float = _judge(Address.timeout, "Seconds for each attempt.", gt=0)

    @property
    def judge_endpoint(self) -> str | None:
        return self.judge_url or _JudgeSettings().url or None

    @property
    def usual_judge(self) -> str:
        return DEFAULT_MODEL

    def find_judge(self, usual: str | None = None) -> Address | None:
        """The endpoint that was named, or else Claude if it was named or there is a key for it."""
        model, url = self.judge_model, self.judge_endpoint
        if not (model or url or os.environ.get("ANTHROPIC_API_KEY")):
            return None
        model = model if url else model or usual or self.usual_judge
        key = self.judge_api_key or (url and _JudgeSettings().key_for(url))
        return Address(model, url, key, self.judge_concurrency, self.judge_timeout)

    def need_judge(self, usual: str | None = None) -> Address:
        if address := self.find_judge(usual):
            return address
        raise SteerlineError("There is no judge. Set ANTHROPIC_API_KEY, or pass --judge-url.")


class Config(JudgeOptions):
    max_tokens: int = study_option(300, "For each reply.", ge=1)
    limit: int | None = study_option(None, "Use this many items, spread over their kinds.", ge=1)
    system: str = study_option("You are a helpful assistant.", "The system prompt.", min_length=1)
    temperature: float = study_option(0.0, "For the server's replies.", ge=0)
    thinking: bool = study_option(False, "Let the served model think before it replies.")
    thinking_tokens: int = study_option(
        THINKING_TOKENS, "Added to --max-tokens for a model that thinks.", ge=0, exclude=True
    )
    seed: int = study_option(0, "The same for every cell.")
    out: Path | None = study_option(
        None, "The run's folder.", "--out", "-o", shown="runs/STUDY", exclude=True
    )
    vectors: Several[str] = sweep_option([], "IDs, with commas.")
    alphas: Annotated[list[FiniteFloat], BeforeValidator(_alphas), AfterValidator(sorted)] = (
        sweep_option([], "-0.2,0.2 or START:STOP:STEP.", shown="calibrated, or -0.5:0.5:0.1")
    )
    layers: Several[int] = sweep_option(
        [], "Such as 34,40; one at a time.", shown="the vector's own"
    )
    positions: Positions = sweep_option("all", "Which tokens are steered.")
    controls: int = sweep_option(
        5, "How many random directions to compare with, each as long as the arm.", ge=0, le=100
    )
    search: bool = sweep_option(
        False, "Find and confirm the best arm with a fraction of the cells.", exclude=True
    )
    judge: bool = _judge(True, "Judge replies.", shown="if there is a judge")

    @classmethod
    def stored(cls, settings: Mapping[str, Any]) -> Self:
        """A run's. A field that was added since has its default."""
        return cls.parse({name: settings[name] for name in cls.model_fields.keys() & settings})

    def sampling(self) -> Sampling:
        return Sampling(max_tokens=self.max_tokens, temperature=self.temperature, seed=self.seed)
