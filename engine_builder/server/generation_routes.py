"""The routes that make images, and those that follow or cancel a generation.

A handler's name and docstring appear in the OpenAPI schema.
"""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Request, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from engine_builder.server.bodies import GenerateBody, GenerationState, Images
from engine_builder.server.errors import AsciiJsonResponse, as_ascii_json
from engine_builder.server.generation_state import Generation
from engine_builder.server.generations import ID_HEADER, Generations, cancelled_by_disconnect, log_fields


def generation_routes(generations: Generations) -> APIRouter:
    """Create ``/generate``, and the routes under ``/generations``."""
    router = APIRouter(tags=["generations"])

    async def find_generation(id: str) -> Generation:
        if generation := generations.get(id):
            return generation
        raise HTTPException(404, "There is no generation with this id.")

    @router.post("/generate", response_model=Images)
    async def generate(body: GenerateBody, request: Request) -> Response:
        """Make images, building the engines first if need be."""
        generation = generations.start(body)
        with cancelled_by_disconnect(generation, request):
            await generation.wait_until_ended()
        request.scope["log"] |= log_fields(generation)
        headers = {ID_HEADER: generation.id}
        if generation.failure:
            return generation.failure.response(request.scope, headers)
        return AsciiJsonResponse(generation.take_result(), headers=headers)

    @router.post("/generations", status_code=202, response_model=GenerationState)
    async def start_generation(body: GenerateBody, request: Request) -> Response:
        """Start making images, and answer as soon as the request has been checked."""
        generation = generations.start(body, in_background=True)
        request.scope["log"]["generation"] = generation.id
        with cancelled_by_disconnect(generation, request):
            await generation.wait_until_checked()
        headers = {ID_HEADER: generation.id}
        if generation.failure:
            return generation.failure.response(request.scope, headers)
        return AsciiJsonResponse(generation.state(), 202, headers | {"Location": f"/generations/{generation.id}"})

    @router.get("/generations/{id}", response_model=GenerationState)
    async def get_generation(generation: Annotated[Generation, Depends(find_generation)]) -> Response:
        """Return the generation's status and progress, with its images or its error once it has ended."""
        return AsciiJsonResponse(generation.state())

    @router.delete("/generations/{id}", response_model=GenerationState)
    async def cancel_generation(generation: Annotated[Generation, Depends(find_generation)]) -> Response:
        """Cancel the generation. Others in its batch go on, and one that has ended stays as it is."""
        generation.cancel.set()
        await generation.wait_until_ended()
        return AsciiJsonResponse(generation.state())

    @router.get("/generations/{id}/events", response_class=EventSourceResponse)
    async def follow_generation(
        generation: Annotated[Generation, Depends(find_generation)], last_event_id: Annotated[int, Header(ge=-1)] = -1
    ) -> AsyncIterator[ServerSentEvent]:
        """Stream the generation's events from its start. The last one has the kind `end`, and holds its state."""
        async for index, event in generation.follow(last_event_id + 1):
            yield ServerSentEvent(raw_data=as_ascii_json(event), id=str(index))
        yield ServerSentEvent(raw_data=as_ascii_json({"kind": "end", **generation.state()}))

    return router
