"""OpenAI's routes for making images, editing them and listing models.

A handler's name and docstring appear in the OpenAPI schema.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.background import BackgroundTask

from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import AsciiJsonResponse, UnknownModelError, as_ascii_json
from engine_builder.server.generation_state import Generation
from engine_builder.server.generations import ID_HEADER, Generations, cancelled_by_disconnect, log_fields
from engine_builder.server.openai_api.answers import Answer
from engine_builder.server.openai_api.bodies import (
    CreateImageRequest,
    EditImageRequest,
    ImagesResponse,
    OpenAIModel,
    OpenAIModels,
    OpenAIRefusal,
)
from engine_builder.server.openai_api.forms import read_edit_request
from engine_builder.server.openai_api.translation import as_generate_body
from engine_builder.server.operation import POLL_SECONDS
from engine_builder.server.policy import admit_request

_KEEPALIVE_SECONDS = 10
"""A stream that has nothing to say sends a comment this often, so that no proxy or client gives up on it."""
_MODEL_KINDS = ("recipe", "model", "bundle")


def openai_routes(config: Configuration, generations: Generations, catalogue: Catalogue) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], responses={"4XX": {"model": OpenAIRefusal}})
    started_at = int(time.time())

    async def make_images(body: CreateImageRequest, request: Request) -> Response:
        own_body = as_generate_body(body, config)
        answer = Answer.to(body, own_body.model)
        generation = generations.start(own_body, previews_per_image=body.partial_images if body.stream else 0)
        log_line = request.scope["log"]
        if user := body.safety_identifier or body.user:
            log_line["user"] = user
        with cancelled_by_disconnect(generation, request):
            await (generation.wait_until_checked() if body.stream else generation.wait_until_ended())
        log_line |= log_fields(generation)
        headers = {ID_HEADER: generation.id}
        if generation.failure:
            return generation.failure.response(request.scope, headers)
        if body.stream:
            return StreamingResponse(
                _stream(generation, answer, log_line),
                media_type="text/event-stream",
                headers=headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
                background=BackgroundTask(_abandon, generation),
            )
        response = await asyncio.to_thread(answer.response, generation.id, generation.take_result())
        _log_warnings(log_line, response)
        return AsciiJsonResponse(response, headers=headers)

    @router.post("/images/generations", response_model=ImagesResponse)
    async def create_image(body: CreateImageRequest, request: Request) -> Response:
        """Make images from a prompt. With `stream`, the answer is server-sent events."""
        return await make_images(body, request)

    @router.post("/images/edits", response_model=ImagesResponse, openapi_extra={"requestBody": _edit_body_schema()})
    async def create_image_edit(
        body: Annotated[EditImageRequest, Depends(read_edit_request)], request: Request
    ) -> Response:
        """Make images from a prompt and an image. With a `mask`, only its transparent area is repainted."""
        return await make_images(body, request)

    def describe(name: str, family: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started_at, "owned_by": "trt-build", "family": family}

    @router.get("/models", response_model=OpenAIModels)
    def list_models() -> Response:
        """List the models that can draw, without the add-ons that `/models` also lists."""
        entries = [entry for entry in catalogue.models() if entry["kind"] in _MODEL_KINDS]
        return AsciiJsonResponse({"object": "list", "data": [describe(e["name"], e["family"]) for e in entries]})

    @router.get("/models/{model:path}", response_model=OpenAIModel)
    def retrieve_model(model: str) -> Response:
        """Describe one model. It may be a Hub id that only a wildcard allows, which no list can show."""
        listed = next((entry for entry in catalogue.models() if entry["name"] == model), None)
        if listed is None:
            admit_request({"model": model}, config)
        elif listed["kind"] not in _MODEL_KINDS:
            raise UnknownModelError(f"{model} is not a model. /models lists it as: {listed['kind']}.")
        return AsciiJsonResponse(describe(model, listed["family"] if listed else ""))

    return router


async def _stream(generation: Generation, answer: Answer, log_line: dict[str, Any]) -> AsyncIterator[bytes]:
    """Yield a generation's events. The status has been sent by now, so an error is an event too."""
    last_sent_at = time.monotonic()
    while generation.active or generation.previews:
        if generation.previews:
            yield _encode(await asyncio.to_thread(answer.partial_event, generation.previews.popleft()))
            last_sent_at = time.monotonic()
        elif time.monotonic() - last_sent_at > _KEEPALIVE_SECONDS:
            yield format_sse_event(comment="ping")
            last_sent_at = time.monotonic()
        else:
            await asyncio.sleep(POLL_SECONDS)
    log_line |= log_fields(generation)
    if generation.failure:
        yield _encode({"type": "error", **generation.failure.openai_body()})
        return
    for event in await asyncio.to_thread(answer.completed_events, generation.id, generation.take_result()):
        _log_warnings(log_line, event)
        yield _encode(event)


def _encode(event: dict[str, Any]) -> bytes:
    return format_sse_event(event=event["type"], data_str=as_ascii_json(event))


async def _abandon(generation: Generation) -> None:
    """Stop a generation whose stream has closed, and drop any images that were not sent."""
    generation.cancel.set()
    await generation.wait_until_ended()
    generation.result = None
    generation.previews.clear()


def _log_warnings(log_line: dict[str, Any], response: dict[str, Any]) -> None:
    """Put the warnings in the log too, since a program that was written for OpenAI will not show them."""
    if response["warnings"]:
        log_line["warnings"] = response["warnings"]


def _edit_body_schema() -> dict[str, Any]:
    """Describe both forms of an edit's body, as FastAPI can describe only a body that it reads itself."""
    schema = EditImageRequest.model_json_schema()
    reference = schema.pop("$defs")["ImageReference"]
    others = {name: field for name, field in schema["properties"].items() if name not in ("images", "mask")}
    file = {"type": "string", "format": "binary"}
    as_form = schema | {"properties": {"image": file, "mask": file, **others}, "required": ["image", "prompt"]}
    as_json = schema | {"properties": {"images": {"type": "array", "items": reference}, "mask": reference, **others}}
    content = {"multipart/form-data": {"schema": as_form}, "application/json": {"schema": as_json}}
    return {"required": True, "content": content}
