"""Put the service together, and run it until a signal stops it."""

import asyncio
import contextlib
import importlib.metadata
import socket
import time

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer

from engine_builder.builder.pool import RESOURCES
from engine_builder.cache.remote.signing import Signer
from engine_builder.cache.store import Store
from engine_builder.core.errors import Error
from engine_builder.core.units import parse_bytes
from engine_builder.server.bodies import Refusal
from engine_builder.server.build_queue import BuildQueue
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import StoppingError, add_error_handlers
from engine_builder.server.folders import unserved_folder_warnings
from engine_builder.server.generation_queue import GenerationQueue
from engine_builder.server.generation_routes import generation_routes
from engine_builder.server.generations import Generations
from engine_builder.server.guard import Guard
from engine_builder.server.metrics import Metrics
from engine_builder.server.openai_api.routes import openai_routes
from engine_builder.server.openai_api.video_routes import video_routes
from engine_builder.server.openai_api.videos import Videos
from engine_builder.server.policy import admit_request
from engine_builder.server.remote_routes import remote_routes
from engine_builder.server.routes import build_routes, service_routes


class Service(uvicorn.Server):
    """The server that ``trt-build serve`` runs: the FastAPI app, with its queues of builds and generations."""

    def __init__(self, config: Configuration) -> None:
        store = Store(config.cache_dir)
        signer = Signer(config.sign_key) if config.sign_key else None
        self._config = config
        metrics = Metrics(store)
        self._builds = BuildQueue(config, metrics)
        catalogue = Catalogue(config)
        self._generations = GenerationQueue(config, self._builds, catalogue, metrics)
        self._not_ready_reason = "Models are being loaded." if config.preload else None
        self._preload_error: Exception | None = None
        self._warnings = list(unserved_folder_warnings(config))
        for model in config.preload:
            # A model that is not allowed stops the server before it listens.
            admit_request({"model": model}, config)
        if config.build_memory:
            RESOURCES.set_memory_limit(parse_bytes(config.build_memory, "--build-memory"))
        app = FastAPI(
            title="trt-build",
            version=importlib.metadata.version("trt-build"),
            redoc_url=None,
            responses={"4XX": {"model": Refusal}},
            # The guard checks the token. This dependency only makes the /docs page ask for it.
            dependencies=[Depends(HTTPBearer(auto_error=False))] if config.token else [],
        )
        app.include_router(build_routes(config, self._builds))
        generations = Generations(config, self._generations, metrics)
        app.include_router(generation_routes(generations))
        app.include_router(openai_routes(config, generations, catalogue))
        self._videos = Videos(config, generations)
        app.include_router(video_routes(config, self._videos))
        app.include_router(service_routes(store, catalogue, metrics, self._why_not_ready))
        app.include_router(remote_routes(store, signer))
        app.add_middleware(Guard, config=config, metrics=metrics, is_stopping=lambda: self.should_exit)
        add_error_handlers(app)
        super().__init__(uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=5))

    def listen(self) -> None:
        """Open the port, log the address, and serve until a signal stops the server or a preload fails."""
        host = self._config.host
        port = self._config.port
        is_ipv6 = ":" in host
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
        except OSError as error:
            raise Error(f"Cannot listen on {host}, port {port}: {error.strerror}. See --host and --port.") from error
        with listener, contextlib.suppress(KeyboardInterrupt):
            url_host = f"[{host}]" if is_ipv6 else host
            bound_port = listener.getsockname()[1]
            self._config.log({"listening": f"http://{url_host}:{bound_port}"})
            for warning in self._warnings:
                self._config.log({"warning": warning})
            self.run([listener])
        if self._preload_error:
            raise self._preload_error

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._preload_task = asyncio.ensure_future(self._preload())

    async def _preload(self) -> None:
        """Load the ``--preload`` models in turn. If one fails, the server stops, as it could never become ready."""
        for model in self._config.preload:
            try:
                await self._generations.preload(model)
            except Exception as error:
                if not self.should_exit:  # Stopping the server cancels a preload, which is no failure.
                    self._config.log({"preload": model, "error": {"message": str(error)}})
                    self._preload_error = error
                    self.should_exit = True
                return
            self._config.log({"preload": model, "status": "loaded"})
        self._not_ready_reason = None

    def _why_not_ready(self) -> str | None:
        return str(StoppingError()) if self.should_exit else self._not_ready_reason

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the running work before closing the port, so that new clients get an answer and are not cut off."""
        deadline = time.monotonic() + self._config.grace
        await run_in_threadpool(self._generations.close, self._config.grace)
        await self._videos.wait_until_fetched(deadline)
        await super().shutdown(sockets)
        self._videos.close()
