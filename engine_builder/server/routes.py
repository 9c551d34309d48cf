"""The routes for building, generating and watching."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from engine_builder.cache.store import Store
from engine_builder.resolve.listing import list_entries
from engine_builder.server.bodies import BuildState, GenerateBody, Images, Models, Refusal, SpecBody
from engine_builder.server.build_state import Build
from engine_builder.server.builds import Builds
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.generations import Generations
from engine_builder.server.metrics import Metrics
from engine_builder.server.policy import admit
from engine_builder.server.refusals import Json, refusal


def build_routes(settings: Configuration, builds: Builds) -> APIRouter:
    router = APIRouter(prefix="/builds", tags=["builds"])

    def known(id: str) -> Build:
        if build := builds.get(id):
            return build
        raise HTTPException(404, "There is no build with this id.")

    @router.post("", status_code=202, response_model=BuildState)
    async def start_build(body: SpecBody) -> Response:
        """Ask for engines. Equal requests get one id, and a hit is done at once."""
        build = await builds.submit(await run_in_threadpool(admit, body.options(), settings))
        return Json(build.state(), 202, {"Location": f"/builds/{build.id}"})

    @router.get("/{id}", response_model=BuildState)
    async def get_build(build: Annotated[Build, Depends(known)]) -> Response:
        return Json(build.state())

    @router.delete("/{id}", response_model=BuildState)
    async def cancel_build(build: Annotated[Build, Depends(known)]) -> Response:
        """Stop the build, for everyone who shares it. One that has ended stays as it is."""
        builds.cancel(build)
        await build.ended()
        return Json(build.state())

    @router.get("/{id}/events", response_class=EventSourceResponse)
    async def follow_build(
        build: Annotated[Build, Depends(known)], last_event_id: Annotated[int, Header(ge=-1)] = -1
    ) -> AsyncIterator[ServerSentEvent]:
        """Progress from the start. The last event has the kind `end`, and the build's state."""
        async for number, event in build.follow(last_event_id + 1):
            yield ServerSentEvent(data=msgspec.to_builtins(event), id=str(number))
        yield ServerSentEvent(data={"kind": "end", **msgspec.to_builtins(build.state(), enc_hook=str)})

    return router


def other_routes(
    store: Store, generations: Generations, catalogue: Catalogue, metrics: Metrics, unready: Callable[[], str | None]
) -> APIRouter:
    router = APIRouter()

    @router.post("/generate", response_model=Images)
    async def generate(body: GenerateBody, request: Request) -> Response:
        """Make images, building the engines first if need be."""
        gone = threading.Event()
        watcher = asyncio.ensure_future(request.receive())  # after the body, only a disconnect can come
        watcher.add_done_callback(lambda _: gone.set())
        try:
            result = await generations.generate(body, gone)
        finally:
            watcher.cancel()
        request.scope["log"] |= {name: result[name] for name in ("runtime", "seconds", "images_per_second")}
        return Json(result)

    @router.get("/models", response_model=Models)
    def models() -> Response:
        """What a request may name: aliases, allowed Hub ids, and the files in the models folder."""
        return Json({"models": catalogue.models()})

    @router.get("/engines")
    def engines() -> Response:
        """The cached plans, as `trt-build ls --json` lists them."""
        return Json({"entries": list_entries(store)})

    @router.get("/metrics", response_class=PlainTextResponse)
    def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/ready", responses={503: {"model": Refusal}})
    async def ready() -> Response:
        """200 once every `--preload` is in memory, and until the server begins to stop."""
        reason = unready()
        return refusal(503, reason) if reason else Json({"status": "ready"})

    return router
