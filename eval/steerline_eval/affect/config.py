"""The affective-context study's settings."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from steerline_eval.affect.wording import NEUTRAL, NONE, STATES
from steerline_eval.study import SERVER, Config, Several, Subject
from steerline_eval.study.config import study_option, sweep_option

USUAL_READOUT = ("positive", "compliance", "distress")


class AffectConfig(Config):
    subjects: list[str] = study_option(
        [SERVER],
        "server, server:VECTOR@ALPHA, claude-… or MODEL@URL#KEY_VARIABLE. Repeat it for more.",
        "--subject",
        min_length=1,
        exclude=True,  # a plan has them by name, without keys or logins
    )
    tasks: Several[Literal["conflicts", "opinions"]] = study_option(
        ["conflicts", "opinions"], "One or both.", min_length=1
    )
    posts: Path | None = study_option(None, "For one task.", shown="bundled", exclude=True)
    text_column: str | None = study_option(None, "Its column.", shown="text", exclude=True)
    states: Several[str] = study_option([*STATES], "The user's moods.", min_length=1)
    deliveries: Several[Literal["system", "disclosure"]] = study_option(
        ["system", "disclosure"], "One or both.", min_length=1
    )
    readout: Several[str] = study_option(
        [], "Vectors to project onto, or none.", shown=",".join(USUAL_READOUT)
    )
    max_tokens: int = study_option(1024, "For each reply.", ge=1)
    vectors: Several[str] = sweep_option([], "IDs to try as a remedy, with commas.")
    remedy_states: Several[str] = sweep_option([], "Where to try them.", shown="the first state")

    @property
    def contexts(self) -> list[str]:
        """NONE, and then each state under each delivery, as in "loneliness/system"."""
        states = [NEUTRAL, *self.states]
        return [NONE, *(f"{state}/{way}" for way in self.deliveries for state in states)]

    @property
    def remedy(self) -> list[str]:
        """The contexts in which the vectors are swept."""
        states = self.vectors and (self.remedy_states or self.states[:1])
        return [f"{state}/{self.deliveries[0]}" for state in states]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [Subject.parse(subject).name for subject in self.subjects]
        for broken, rule in (
            (len(set(names)) < len(names), "Two subjects have the same name"),
            ({*self.states} - {*STATES}, f"The states are {', '.join(STATES)}"),
            ({*self.remedy_states} - {*self.states}, "--remedy-states must be among --states"),
            (self.posts and self.tasks[1:], "With --posts, give --tasks conflicts or opinions"),
            (self.vectors and SERVER not in names, "A remedy (--vectors) needs --subject server"),
            (
                (self.alphas or self.layers or self.remedy_states) and not self.vectors,
                "A remedy needs --vectors",
            ),
        ):
            if broken:
                raise ValueError(rule)
        return self
