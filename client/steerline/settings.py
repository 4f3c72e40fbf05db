"""Where the server is, from STEERLINE_URL and STEERLINE_API_KEY."""

from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STEERLINE_", env_ignore_empty=True)

    url: str = "http://127.0.0.1:8000"
    api_key: str | None = None
