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
from engine_builder.remote.signing import Signer
from engine_builder.server.bodies import Refusal
from engine_builder.server.builds import Builds
from engine_builder.server.configuration import Configuration
from engine_builder.server.generations import Generations
from engine_builder.server.guard import Guard
from engine_builder.server.metrics import Metrics
from engine_builder.server.refusals import handle_errors
from engine_builder.server.remote_routes import remote_routes
from engine_builder.server.routes import build_routes, other_routes


class Service(uvicorn.Server):
    def __init__(self, settings: Configuration) -> None:
        store = Store(settings.cache_dir)
        signer = Signer(settings.sign_key) if settings.sign_key else None
        self._settings = settings
        metrics = Metrics(store)
        self._builds = Builds(settings, metrics)
        self._generations = Generations(settings, self._builds, metrics)
        app = FastAPI(
            title="trt-build",
            version=importlib.metadata.version("trt-build"),
            redoc_url=None,
            responses={"4XX": {"model": Refusal}},
            # The guard checks the token. This only lets /docs ask for it.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.token else [],
        )
        app.include_router(build_routes(settings, self._builds))
        app.include_router(other_routes(store, self._generations, metrics))
        app.include_router(remote_routes(store, signer))
        app.add_middleware(Guard, settings=settings)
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

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The work is cancelled first, so that those who wait for it are told."""
        await asyncio.gather(run_in_threadpool(self._builds.close), run_in_threadpool(self._generations.close))
        await super().shutdown(sockets)
