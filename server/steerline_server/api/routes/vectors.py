"""The vector routes. They are plain functions, so their file work runs off the event loop."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from steerline.errors import InvalidRequestError, explain
from steerline.wire import ModelInfo, VectorInfo
from steerline_directions.vector import Vector, VectorError
from steerline_server.api.service import Served
from steerline_server.api.vllm.errors import RefusingRoute

router = APIRouter(prefix="/v1/vectors", route_class=RefusingRoute)


class VectorBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    layers: dict[
        Annotated[str, Field(pattern=r"^(0|-?[1-9][0-9]{0,5})$")],
        list[Annotated[float, Field(strict=True)]],
    ]
    default_layers: list[StrictInt] | None = Field(default=None, min_length=1)
    model: Annotated[str, Field(max_length=1024)] | ModelInfo | None = None

    def vector(self) -> Vector:
        model = ModelInfo(name=self.model) if isinstance(self.model, str) else self.model
        layers: dict[int, Any] = {int(layer): row for layer, row in self.layers.items()}
        return Vector(layers, tuple(self.default_layers or ()), model)


async def _body(request: Request) -> bytes:
    return await request.body()


_UPLOAD = {
    "application/json": {"schema": {"type": "object", "required": ["layers"]}},
    "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
}


@router.put("/{vector_id}", openapi_extra={"requestBody": {"content": _UPLOAD, "required": True}})
def put_vector(
    vector_id: str,
    request: Request,
    body: Annotated[bytes, Depends(_body)],
    service: Served,
    replace: bool = False,
    any_model: bool = False,
) -> VectorInfo:
    try:
        if request.headers.get("content-type", "").lower().startswith("application/json"):
            vector = VectorBody.model_validate_json(body).vector()
        else:
            vector = Vector.from_bytes(body)
    except ValidationError as error:
        raise InvalidRequestError(explain(error)) from None
    except VectorError as error:
        raise InvalidRequestError(str(error)) from None
    return service.store.put(vector_id, vector, replace, any_model)


@router.get("")
def list_vectors(service: Served) -> dict[str, Any]:
    vectors, damaged = service.store.scan()
    return {"object": "list", "data": vectors, "damaged": damaged}


@router.get("/{vector_id}")
def get_vector(vector_id: str, service: Served) -> VectorInfo:
    return service.store.get(vector_id).info


@router.get("/{vector_id}/file")
def download_vector(vector_id: str, service: Served) -> Response:
    data = service.store.get(vector_id).vector.to_bytes()
    return Response(data, media_type="application/octet-stream")


@router.delete("/{vector_id}")
def delete_vector(vector_id: str, service: Served) -> dict[str, Any]:
    service.store.delete(vector_id)
    return {"id": vector_id, "deleted": True}
