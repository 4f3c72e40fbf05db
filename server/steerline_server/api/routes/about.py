"""Routes that describe the server."""

from typing import Any

from fastapi import APIRouter

from steerline.wire import ServerInfo
from steerline_server.api.service import Served
from steerline_server.api.vllm.errors import RefusingRoute

router = APIRouter(route_class=RefusingRoute)


@router.get("/v1/info")
async def info(service: Served) -> ServerInfo:
    return service.info


@router.get("/v1/slots")
async def slots(service: Served) -> dict[str, int]:
    """The first worker's use of its steering tables."""
    return await service.engine.slots()


@router.get("/v1/models")
async def models(service: Served) -> dict[str, Any]:
    """vLLM's list, and each preset as a model of its own for chat front ends to offer."""
    cards = await service.engine.model_cards()
    base = cards[0]
    presets = [
        {**base, "id": f"{base['id']}:{name}", "parent": base["id"]}
        for name in service.policy.offered()
    ]
    return {"object": "list", "data": cards + presets}
