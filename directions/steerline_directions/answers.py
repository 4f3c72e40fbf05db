"""What another provider's model said. Imports no SDK: each takes most of a second to load."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from steerline.errors import explain

DEFAULT_MODEL = "claude-haiku-5-5"

T = TypeVar("T")
Schema = TypeVar("Schema", bound=BaseModel)


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T | None  # None exactly when there is a problem
    problem: str | None = None  # a stop reason such as "refusal", or what the service said
    text: str = ""  # as far as it got
    stop_reason: str | None = None  # None if the request itself failed; it may succeed later
    input_tokens: int = 0
    output_tokens: int = 0

    def parsed(self, schema: type[Schema]) -> "Answer[Schema]":
        """With the text read as `schema`, or else the reason why it cannot be."""
        answer: Answer[Any] = self
        if self.problem:
            return answer
        try:
            return replace(answer, value=schema.model_validate_json(self.text))
        except ValidationError as error:
            return replace(answer, value=None, problem=f"invalid output: {explain(error)}")
