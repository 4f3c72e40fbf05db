"""One streamed request, timed as `vllm bench serve` times it."""

import errno
import re
from array import array
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from steerline.kit.llm.thinking import without_thinking
from steerline.wire import Message

NO_RECEIPT = (
    "The stream has no steering receipt, so it may be unsteered. Check that the URL is a "
    "Steerline server and that no proxy drops the `steering` field."
)
NO_SOCKETS = "The load generator ran out of sockets. Raise `ulimit -n`."


@dataclass(frozen=True)
class Target:
    """An OpenAI-compatible server."""

    url: str
    model: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    timeout: float = 600  # the longest silence, in seconds
    endpoint: str | None = None  # a path other than OpenAI's own

    def address(self, chat: bool) -> URL:
        path = self.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
        base = URL(self.url)
        root = base.with_path(base.path.rstrip("/").removesuffix("/v1") + "/")
        return root.join(URL(f"./{path.lstrip('/')}")).extend_query(base.query)


@dataclass(frozen=True)
class Request:
    """`body` holds `prompt` or `messages`, and any other fields. A None is left out.

    Each of `follow_ups` is a further user turn, sent with the server's own replies so far.
    """

    body: Mapping[str, Any]
    follow_ups: Sequence[Message] = ()


@dataclass(slots=True)
class Outcome:
    """What became of one request. Times are in seconds."""

    sent: float = 0.0  # by perf_counter
    ttft: float = 0.0
    e2el: float = 0.0
    itl: array = field(default_factory=lambda: array("f"))
    input_tokens: int | None = None  # None if the server reports no usage
    output_tokens: int = 0
    steered: bool = False
    error: str | None = None

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else 0


class _Failure(Exception):
    """The server answered, but not with a whole reply."""


async def timed_reply(
    http: aiohttp.ClientSession, target: Target, fields: Mapping[str, Any]
) -> tuple[Outcome, str]:
    """Send one request and read its stream to the end. A failure is an outcome too."""
    defaults = {"model": target.model, "stream_options": {"include_usage": True}}
    body = {k: v for k, v in {**defaults, **fields, "stream": True}.items() if v is not None}
    data = to_json(body, exclude_none=True)
    outcome = Outcome(perf_counter(), steered=_asks_for_steering(body))
    try:
        address = target.address(chat="messages" in body)
        async with http.post(address, data=data, allow_redirects=False) as response:
            if response.status != 200:
                raise _Failure(f"HTTP {response.status}: {_complaint(await response.read())}")
            return outcome, without_thinking(await _read(response.content, outcome))
    except _Failure as failure:
        outcome.error = str(failure)
    except TimeoutError:
        outcome.error = f"The server was silent for {target.timeout:g} s."
    except (aiohttp.ClientError, OSError) as error:
        ours = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE)
        outcome.error = NO_SOCKETS if ours else f"{type(error).__name__}: {error}"[:300]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        outcome.error = f"The stream is not in OpenAI's format ({error})."[:300]
    return outcome, ""


async def _read(content: aiohttp.StreamReader, outcome: Outcome) -> str:
    """Every chunk that has a choice counts as a token's arrival, even one without text."""
    pieces: list[str] = []
    finished = False
    async for event in _events(content):
        if event == b"[DONE]":
            finished = True
            continue  # reading to the end lets the connection be used again
        elapsed = perf_counter() - outcome.sent
        chunk = from_json(event)
        if chunk.get("error"):
            raise _Failure(f"The stream ended in an error: {_complaint(event)}")
        if choices := chunk.get("choices"):
            if pieces:
                outcome.itl.append(elapsed - outcome.e2el)
            elif outcome.steered and not chunk.get("steering"):
                raise _Failure(NO_RECEIPT)
            else:
                outcome.ttft = elapsed
            outcome.e2el = elapsed
            choice = choices[0]
            pieces.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
            if reason := choice.get("finish_reason"):
                if reason in ("abort", "error"):
                    raise _Failure(f"The server ended the reply with finish_reason '{reason}'.")
                finished = True
        if usage := chunk.get("usage"):
            outcome.input_tokens = int(usage["prompt_tokens"])
            outcome.output_tokens = int(usage["completion_tokens"])
    if not pieces:
        raise _Failure("The response held no streamed token.")
    if not finished:
        raise _Failure("The stream stopped before the reply was finished.")
    if outcome.input_tokens is None:
        outcome.output_tokens = sum(map(bool, pieces))
    return "".join(pieces)


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event. aiohttp's own `readline` refuses long lines."""
    rest = b""
    async for received in content.iter_any():
        *lines, rest = (rest + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()):
                yield event


def _asks_for_steering(body: Mapping[str, Any]) -> bool:
    """In the `steering` field, or in the model's name as `model:vector@alpha`."""
    return bool(body.get("steering") or re.search(r":.+@[-+.\de]+$", str(body.get("model"))))


def _complaint(body: bytes) -> str:
    try:
        return str(from_json(body)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return body[:300].decode(errors="replace")
