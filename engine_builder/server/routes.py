"""The routes for building engines, listing models and monitoring the service.

A handler's name and docstring appear in the OpenAPI schema.
"""

from collections.abc import AsyncIterator, Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from engine_builder.cache.listing import list_entries
from engine_builder.cache.store import Store
from engine_builder.server.bodies import BuildState, Models, Refusal, SpecBody
from engine_builder.server.build_queue import BuildQueue
from engine_builder.server.build_state import Build
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import AsciiJsonResponse, Failure
from engine_builder.server.metrics import Metrics
from engine_builder.server.policy import admit_request


def build_routes(config: Configuration, builds: BuildQueue) -> APIRouter:
    """Create the routes under ``/builds``."""
    router = APIRouter(prefix="/builds", tags=["builds"])

    def find_build(id: str) -> Build:
        if build := builds.get(id):
            return build
        raise HTTPException(404, "There is no build with this id.")

    @router.post("", status_code=202, response_model=BuildState)
    async def start_build(body: SpecBody) -> Response:
        """Start building a model's engines. Equal requests get the same id, and a cache hit is done at once."""
        spec = await run_in_threadpool(admit_request, body.options(), config)
        build = await builds.submit(spec, body.options())
        return AsciiJsonResponse(build.state(), 202, {"Location": f"/builds/{build.id}"})

    @router.get("/{id}", response_model=BuildState)
    async def get_build(build: Annotated[Build, Depends(find_build)]) -> Response:
        """Return the build's status, with its engines or its error once it has ended."""
        return AsciiJsonResponse(build.state())

    @router.delete("/{id}", response_model=BuildState)
    async def cancel_build(build: Annotated[Build, Depends(find_build)]) -> Response:
        """Cancel the build, for every client that shares it. A build that has ended stays as it is."""
        builds.cancel(build)
        await build.wait_until_ended()
        return AsciiJsonResponse(build.state())

    @router.get("/{id}/events", response_class=EventSourceResponse)
    async def follow_build(
        build: Annotated[Build, Depends(find_build)], last_event_id: Annotated[int, Header(ge=-1)] = -1
    ) -> AsyncIterator[ServerSentEvent]:
        """Stream the build's events from its start. The last one has the kind `end`, and holds the build's state."""
        async for index, event in build.follow(last_event_id + 1):
            yield ServerSentEvent(data=msgspec.to_builtins(event), id=str(index))
        yield ServerSentEvent(data={"kind": "end", **msgspec.to_builtins(build.state(), enc_hook=str)})

    return router


def service_routes(
    store: Store,
    catalogue: Catalogue,
    metrics: Metrics,
    why_not_ready: Callable[[], str | None],
) -> APIRouter:
    """Create the routes for listing models and engines, and for monitoring."""
    router = APIRouter()

    @router.get("/models", response_model=Models)
    def models() -> Response:
        """List what a request may name: recipes, aliases, allowed Hub ids, and the files in the models folder."""
        return AsciiJsonResponse({"models": catalogue.models()})

    @router.get("/engines")
    def engines() -> Response:
        """List the cached plans, as `trt-build ls --json` does."""
        return AsciiJsonResponse({"entries": list_entries(store)})

    @router.get("/metrics", response_class=PlainTextResponse)
    def prometheus() -> Response:
        """Return the server's metrics in Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/health")
    async def health() -> dict[str, str]:
        """Answer 200 for as long as the server is running."""
        return {"status": "ok"}

    @router.get("/ready", responses={503: {"model": Refusal}})
    async def ready(request: Request) -> Response:
        """Answer 200 once every `--preload` model is in memory, and 503 before that or when the server is stopping."""
        reason = why_not_ready()
        return Failure(503, reason).response(request.scope) if reason else AsciiJsonResponse({"status": "ready"})

    return router
