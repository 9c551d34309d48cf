"""Put the service together, and run it until a signal stops it."""

import asyncio
import contextlib
import importlib.metadata
import socket

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer

from engine_builder.cache.store import Store
from engine_builder.core.errors import Error
from engine_builder.core.units import parse_bytes
from engine_builder.remote.signing import Signer
from engine_builder.resolve.pool import RESOURCES
from engine_builder.server.bodies import Refusal
from engine_builder.server.builds import Builds
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.generations import Generations
from engine_builder.server.guard import Guard
from engine_builder.server.metrics import Metrics
from engine_builder.server.policy import admit
from engine_builder.server.refusals import StoppingError, handle_errors
from engine_builder.server.remote_routes import remote_routes
from engine_builder.server.routes import build_routes, other_routes


class Service(uvicorn.Server):
    def __init__(self, settings: Configuration) -> None:
        store = Store(settings.cache_dir)
        signer = Signer(settings.sign_key) if settings.sign_key else None
        self._settings = settings
        metrics = Metrics(store)
        self._builds = Builds(settings, metrics)
        catalogue = Catalogue(settings)
        self._generations = Generations(settings, self._builds, catalogue, metrics)
        self._unready = "Models are being loaded." if settings.preload else None
        for model in settings.preload:
            admit({"model": model}, settings)
        if settings.build_memory:
            RESOURCES.limit_to(parse_bytes(settings.build_memory, "--build-memory"))
        app = FastAPI(
            title="trt-build",
            version=importlib.metadata.version("trt-build"),
            redoc_url=None,
            responses={"4XX": {"model": Refusal}},
            # The guard checks the token. This only lets /docs ask for it.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.token else [],
        )
        app.include_router(build_routes(settings, self._builds))
        app.include_router(other_routes(store, self._generations, catalogue, metrics, self._why_unready))
        app.include_router(remote_routes(store, signer))
        app.add_middleware(Guard, settings=settings, metrics=metrics, stopping=lambda: self.should_exit)
        handle_errors(app)
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=5))

    def listen(self) -> None:
        host = self._settings.host
        port = self._settings.port
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise Error(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from error
        with listener, contextlib.suppress(KeyboardInterrupt):
            name = f"[{host}]" if ":" in host else host
            self._settings.log({"listening": f"http://{name}:{listener.getsockname()[1]}"})
            self.run([listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._preloading = asyncio.ensure_future(self._preload())

    async def _preload(self) -> None:
        for model in self._settings.preload:
            try:
                await self._generations.preload(model)
            except Exception as error:
                self._unready = "A model could not be loaded. The log has the cause."
                return self._settings.log({"preload": model, "error": {"message": str(error)}})
            self._settings.log({"preload": model, "status": "loaded"})
        self._unready = None
        return None

    def _why_unready(self) -> str | None:
        return str(StoppingError()) if self.should_exit else self._unready

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It goes on listening until the work has ended, so that newcomers are told and not cut off."""
        await run_in_threadpool(self._generations.close, self._settings.grace)
        await super().shutdown(sockets)
