"""A model under study: our server, steered or not, or someone else's."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from steerline import Steer, SteerlineError
from steerline.kit.llm import Address
from steerline_eval.study.cells import SERVER
from steerline_eval.study.plan import PinnedModel


@dataclass(frozen=True)
class Subject:
    """`server`, `server:VECTOR@ALPHA`, `claude-…`, `MODEL@URL` or `MODEL@URL#KEY_VARIABLE`."""

    name: str
    steering: Sequence[Steer] = ()
    url: str | None = None
    key_variable: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if found := re.fullmatch(r"(.+?)@(https?://[^#]+)(?:#(\w+))?", text):
            if not cls(found[1]).ours:
                return cls(found[1], url=found[2], key_variable=found[3])
        elif text == SERVER or text.startswith("claude-"):
            return cls(text)
        elif text.startswith(f"{SERVER}:"):
            return cls(text, Steer.parse(text.removeprefix(f"{SERVER}:")))
        raise ValueError(
            f"{text!r:.100} is not a subject. Write server, server:positive@0.2, "
            "claude-haiku-5-5 or MODEL@URL"
        )

    @property
    def ours(self) -> bool:
        return self.name.partition(":")[0] == SERVER

    @property
    def unsteered(self) -> str:
        return SERVER if self.ours else self.name

    def describe(self) -> PinnedModel:
        """Someone else's model is known only by its name and its host, here without any login."""
        host = self.url and urlsplit(self.url).netloc.rpartition("@")[2]
        return PinnedModel.model_validate({"name": self.name, "host": host})

    def address(self, concurrency: int) -> Address:
        key = os.environ.get(self.key_variable) if self.key_variable else None
        if self.key_variable and not key:
            raise SteerlineError(f"Set {self.key_variable} to the key for {self.name}.")
        return Address(self.name, self.url, key, concurrency)
