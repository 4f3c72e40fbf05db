"""Other providers' models, behind one interface: `async with connect(address) as endpoint`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from steerline.kit.llm.endpoint import DEFAULT_MODEL, Address, Answer, Endpoint

__all__ = ["DEFAULT_MODEL", "Address", "Answer", "Endpoint", "connect"]


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Endpoint]:
    """Imports only the SDK that it needs, since each takes most of a second to load."""
    if address.url:
        from steerline.kit.llm.openai_compatible import OpenAICompatible

        other = OpenAICompatible(address)
        async with other.sdk:
            other.model = other.model or await other.only_model()
            yield other
    else:
        from steerline.kit.llm.claude import Claude

        claude = Claude(address)
        async with claude.sdk:
            yield claude
