"""The API process's settings. They travel in the environment, so that vLLM never logs a key."""

import os
import time
from pathlib import Path

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STEERLINE_", env_ignore_empty=True)

    vector_dir: Path | None = None
    layer: int | None = None
    api_key: str | None = Field(default=None, repr=False)
    admin_key: str | None = Field(default=None, repr=False)
    presets: Path | None = None
    default_steering: str | None = None
    lock_steering: bool = False
    shared_trunk: bool = True
    started: float = Field(default_factory=time.time)  # the same in every API process

    def export(self) -> None:
        for name, value in self.model_dump(exclude_none=True).items():
            os.environ[f"STEERLINE_{name.upper()}"] = str(value)
