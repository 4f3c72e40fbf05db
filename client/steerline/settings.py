"""Where the server is, from STEERLINE_URL and STEERLINE_API_KEY."""

from urllib.parse import urlsplit

from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STEERLINE_", env_ignore_empty=True)

    url: str = "http://127.0.0.1:8000"
    api_key: str | None = None

    def key_for(self, url: str) -> str | None:
        """A key that was set beside a URL is for that address alone."""
        bound = "url" in self.model_fields_set
        return None if bound and not same_origin(url, self.url) else self.api_key


def same_origin(one: str, other: str) -> bool:
    """Whether two URLs have the same scheme, host and port."""

    def origin(url: str) -> tuple[object, ...]:
        parts = urlsplit(url)
        host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
        return parts.scheme, host, parts.port or {"http": 80, "https": 443}.get(parts.scheme)

    try:
        return origin(one) == origin(other)
    except ValueError:
        return False
