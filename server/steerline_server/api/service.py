"""What the routes share."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from steerline.wire import ServerInfo
from steerline_server.api.metrics import Metrics
from steerline_server.api.policy import Policy
from steerline_server.api.steering.entries import Steerer
from steerline_server.api.store import VectorStore
from steerline_server.api.vllm.engine import Engine
from steerline_server.api.window import Seat, Window


@dataclass(frozen=True)
class Service:
    info: ServerInfo
    engine: Engine
    store: VectorStore
    steerer: Steerer
    policy: Policy
    window: Window
    metrics: Metrics
    norms: dict[int, float]  # the stream's usual one, by layer


async def service_of(request: Request) -> Service:
    return request.app.state.steerline


Served = Annotated[Service, Depends(service_of)]


async def _seat(service: Served) -> AsyncIterator[Seat]:
    with service.window.seat() as seat:
        yield seat


Seated = Annotated[Seat, Depends(_seat, scope="request")]  # until the response has been sent
