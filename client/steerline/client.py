"""The SDK's one implementation. `sync.Client` runs the same methods to completion."""

import json
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from steerline.errors import InvalidRequestError, UnreachableError, error_for
from steerline.positions import Positions
from steerline.receipts import Condition, check_receipt, entries_of
from steerline.settings import Settings
from steerline.transport import Transport
from steerline.wire import (
    Activation,
    BatchItem,
    BatchResult,
    Message,
    Pooling,
    Reading,
    Receipt,
    Reply,
    Sampling,
    ServerInfo,
    VectorInfo,
    check_vector_id,
    conversation,
)


class AsyncClient:
    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
        *,
        same_model: bool = True,
    ) -> None:
        """`timeout` is the longest silence in seconds. Sweeps are long, so by default none.

        With `same_model`, an answer from another model than the first is a `ModelChangedError`.
        """
        settings = Settings()
        url = url or settings.url
        key = settings.key_for(url) if api_key is None else api_key
        self._transport = Transport(url, key, timeout, same_model)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def closed(self) -> bool:
        return self._transport.http.is_closed

    async def close(self) -> None:
        await self._transport.http.aclose()

    async def info(self) -> ServerInfo:
        return ServerInfo.model_validate_json(await self._transport.call("GET", "/v1/info"))

    async def list_vectors(self) -> list[VectorInfo]:
        listing = json.loads(await self._transport.call("GET", "/v1/vectors"))
        return [VectorInfo.model_validate(vector) for vector in listing["data"]]

    async def get_vector(self, vector_id: str) -> VectorInfo:
        return VectorInfo.model_validate_json(await self._transport.call("GET", _path(vector_id)))

    async def push_vector(
        self,
        vector_id: str,
        vector: bytes | Mapping[int, ArrayLike],
        *,
        replace: bool = False,
        any_model: bool = False,
    ) -> VectorInfo:
        """Store a vector file's bytes, or `{layer: values}`."""
        body: Any = vector
        if not isinstance(vector, bytes):
            body = {"layers": {str(n): np.asarray(row).tolist() for n, row in vector.items()}}
        params = {"replace": replace, "any_model": any_model}
        stored = await self._transport.call("PUT", _path(vector_id), body, params)
        return VectorInfo.model_validate_json(stored)

    async def pull_vector(self, vector_id: str) -> bytes:
        return await self._transport.call("GET", _path(vector_id) + "/file")

    async def delete_vector(self, vector_id: str) -> None:
        await self._transport.call("DELETE", _path(vector_id))

    async def chat(
        self,
        messages: str | Sequence[Message],
        steering: Condition | None = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """One reply. A string is a single user message."""
        body = {"messages": conversation(messages), "steering": steering, **_known(sampling)}
        response = json.loads(await self._transport.call("POST", "/v1/chat/completions", body))
        text = response["choices"][0]["message"]["content"]
        return _reply(response, text, check_receipt(response, steering))

    async def complete(
        self,
        prompt: str | Sequence[int],
        steering: Condition | None = None,
        **sampling: Unpack[Sampling],
    ) -> Reply:
        """Continue text or token IDs, with no chat template."""
        body = {"prompt": prompt, "steering": steering, **_known(sampling)}
        response = json.loads(await self._transport.call("POST", "/v1/completions", body))
        return _reply(response, response["choices"][0]["text"], check_receipt(response, steering))

    async def chat_stream(
        self,
        messages: str | Sequence[Message],
        steering: Condition | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncGenerator[Reply, None]:
        """A reply piece by piece. Closing the iterator frees the server's work."""
        body = {"messages": conversation(messages), "steering": steering, "stream": True}
        receipt = None
        lines = self._transport.lines("/v1/chat/completions", {**body, **_known(sampling)})
        async with aclosing(lines):
            async for line in lines:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if error := chunk.get("error"):
                        raise error_for(error["code"], error["message"], error.get("param"))
                    receipt = check_receipt(chunk, steering) if receipt is None else receipt
                    if chunk["choices"]:
                        yield _reply(chunk, chunk["choices"][0]["delta"].get("content"), receipt)
        raise UnreachableError("The server stopped before the reply was finished.")

    async def batch(
        self,
        requests: Sequence[BatchItem],
        sweep: Sequence[Condition] | None = None,
        **sampling: Unpack[Sampling],
    ) -> list[BatchResult]:
        """Every request under every condition, in request-major order."""
        results = [result async for result in self.batch_stream(requests, sweep, **sampling)]
        return sorted(results, key=lambda result: (result.index, result.condition))

    async def batch_stream(
        self,
        requests: Sequence[BatchItem],
        sweep: Sequence[Condition] | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncGenerator[BatchResult, None]:
        """The same cells as they finish. Closing the iterator frees the server's work."""
        body = {"requests": requests, "sweep": sweep, "stream": True, **sampling}
        async with aclosing(self._transport.lines("/v1/batch", body)) as lines:
            async for line in lines:
                cell = json.loads(line)
                if cell.get("done"):
                    return
                result = BatchResult.model_validate(cell)
                if not result.error:
                    asked: Condition | None = requests[result.index].get("steering")
                    if sweep:
                        asked = entries_of(asked) + entries_of(sweep[result.condition])
                    check_receipt(cell, asked)
                yield result
        raise UnreachableError("The server stopped before the batch was finished.")

    async def tokenize(
        self,
        messages: str | Sequence[Message],
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The prompt that the model's chat template makes of a conversation, as tokens."""
        body = {
            "messages": conversation(messages),
            "chat_template_kwargs": chat_template_kwargs,
            "return_token_strs": True,
        }
        return json.loads(await self._transport.call("POST", "/tokenize", body))["token_strs"]

    async def activations(
        self,
        inputs: Sequence[str] | Sequence[Sequence[int]] | Sequence[Sequence[Message]],
        *,
        layers: Sequence[int] | None = None,
        pooling: Pooling = "mean",
        positions: Positions | None = None,
        skip_tokens: int | None = None,
        project_onto: Sequence[str] | None = None,
        steering: Condition | None = None,
        **reading: Unpack[Reading],
    ) -> list[Activation]:
        """The residual stream of texts, token IDs or conversations, by default at one layer.

        Without `positions` or `skip_tokens`, it reads every token but the first, and an unsteered
        mean also leaves out any later attention sink.
        """
        chats = any(isinstance(part, dict) for item in inputs for part in item[:1])
        body = {
            "messages" if chats else "input": inputs,
            "layers": layers,
            "pooling": pooling,
            "positions": positions,
            "skip_tokens": skip_tokens,
            "project_onto": project_onto,
            "steering": steering,
            "encoding_format": "base64",
            **reading,
        }
        body = {name: value for name, value in body.items() if value is not None}
        response = json.loads(await self._transport.call("POST", "/v1/activations", body))
        check_receipt(response, steering)
        return [Activation.model_validate(item) for item in response["data"]]


def _path(vector_id: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", vector_id):
        check_vector_id(vector_id)
    return f"/v1/vectors/{vector_id}"


def _known(sampling: Sampling) -> Sampling:
    """vLLM's routes would ignore a misspelt setting."""
    if unknown := set(sampling) - set(Sampling.__annotations__):
        raise InvalidRequestError(f"{min(unknown)!r} is not a setting; see `steerline.Sampling`.")
    return sampling


def _reply(response: dict[str, Any], text: str | None, receipt: list[Receipt]) -> Reply:
    choice = response["choices"][0]
    return Reply(
        text=text or "",
        finish_reason=choice.get("finish_reason"),
        steering=receipt,
        usage=response.get("usage"),
        **{name: choice[name] for name in ("token_ids", "projections", "fired_at") & choice.keys()},
    )
