"""Which vectors an extraction makes: emotions, groups and residuals, from a TOML file."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from steerline.errors import SteerlineError, explain
from steerline.kit.tables import read_toml
from steerline.kit.text import slug

DATA = Path(__file__).parents[1] / "data"

Name = Annotated[str, AfterValidator(slug)]
Names = Annotated[list[Name], Field(min_length=1), AfterValidator(lambda n: list(dict.fromkeys(n)))]


class Residual(BaseModel):
    model_config = ConfigDict(extra="forbid")

    of: Name
    without: Names


class Taxonomy(BaseModel):
    model_config = ConfigDict(extra="forbid")

    emotions: dict[str, Names] = {}
    groups: dict[Name, Names] = {}
    residuals: dict[Name, Residual] = {}

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """By default the study's."""
        path = path or DATA / "directions.toml"
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError as error:
            raise SteerlineError(f"{path}: {explain(error)}.") from None

    def within(self, emotions: Collection[str]) -> tuple[Self, dict[str, str]]:
        """The part that `emotions` can make, and why each other group or residual is left out."""
        made, left_out = set(emotions), {}
        needs = [
            *self.groups.items(),
            *((name, [r.of, *r.without]) for name, r in self.residuals.items()),
        ]
        for name, parts in needs:
            known = emotions if name in self.groups else made
            if name in made:
                left_out[name] = "that name is already taken"
            elif missing := [part for part in parts if part not in known]:
                left_out[name] = f"it needs {', '.join(missing)}"
            else:
                made.add(name)
        groups = {name: g for name, g in self.groups.items() if name not in left_out}
        residuals = {name: r for name, r in self.residuals.items() if name not in left_out}
        return self.model_copy(update={"groups": groups, "residuals": residuals}), left_out
