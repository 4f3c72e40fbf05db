"""Our entry into vLLM's API server: add the routes, then build and prove the service."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from steerline.errors import SteerlineError
from steerline.wire import ServerInfo
from steerline_directions.models import default_layer, short_name
from steerline_server.api import selfcheck
from steerline_server.api.guard import SERVED
from steerline_server.api.metrics import Metrics
from steerline_server.api.policy import Policy
from steerline_server.api.routes import (
    about,
    activations,
    batch,
    completions,
    playground,
    protocols,
    vectors,
)
from steerline_server.api.service import Service
from steerline_server.api.steering.entries import Steerer
from steerline_server.api.store import VectorStore
from steerline_server.api.vllm.engine import Engine
from steerline_server.api.vllm.identity import fingerprint_of
from steerline_server.api.window import Window
from steerline_server.settings import ServerSettings


class Plugin:
    name = "steerline"
    required_tasks = ("generate",)

    def attach_router(self, app: FastAPI) -> None:
        app.router.routes[:] = [r for r in app.routes if SERVED.fullmatch(getattr(r, "path", ""))]
        for routes in (completions, protocols, batch, activations, vectors, about, playground):
            app.include_router(routes.router)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """The guard lets nothing through until the last line has run."""
        settings, metrics = ServerSettings(), Metrics()
        engine = Engine(engine_client, state, metrics)
        info = _describe(engine, settings, fingerprint_of(engine_client, state, settings.started))
        home = Path("~/.steerline/vectors", short_name(args.model))
        store = VectorStore((settings.vector_dir or home).expanduser(), engine.model)
        store.scan()
        steerer = Steerer(engine.layout, engine.dtype, engine.model.depth or 0, engine.pipelined)
        policy = Policy.load(settings, steerer, store.get)
        norms = await selfcheck.check(engine, info.shared_trunk)
        # Enough to keep every slot busy, but half of the queue is always left for chats.
        window = Window(min(2 * engine.layout.slots * engine.replicas + 64, engine.queue // 2) or 1)
        state.steerline = Service(info, engine, store, steerer, policy, window, metrics, norms)


def _describe(engine: Engine, settings: ServerSettings, fingerprint: str) -> ServerInfo:
    layers, model = engine.layout.layers, engine.model
    if settings.layer not in (None, *layers):
        raise SteerlineError(
            f"--layer {settings.layer} is not one of the steerable {list(layers)}."
        )
    usual = default_layer(model.architecture or "", model.depth or 0)
    nearest = min(layers, key=lambda layer: abs(layer - usual))
    return ServerInfo(
        version=version("steerline"),
        vllm_version=engine.version,
        served_name=engine.names()[0],
        model=model,
        fingerprint=fingerprint,
        revision=engine.revision,
        dtype=engine.dtype,
        quantization=engine.quantization,
        max_model_len=engine.max_length,
        default_layer=nearest if settings.layer is None else settings.layer,
        steer_layers=list(layers),
        shared_trunk=settings.shared_trunk and engine.can_share,
        sampling_defaults=engine.sampling_defaults,
    )
