"""The routes under ``/v1/videos``, as vLLM-Omni and SGLang have them.

A handler's name and docstring appear in the OpenAPI schema.
"""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse

from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import AsciiJsonResponse
from engine_builder.server.generations import ID_HEADER, cancelled_by_disconnect
from engine_builder.server.openai_api.bodies import CreateVideoRequest, DeletedVideo, OpenAIRefusal, Video, VideoList
from engine_builder.server.openai_api.forms import read_video_request
from engine_builder.server.openai_api.translation import as_generate_body
from engine_builder.server.openai_api.videos import VideoJob, Videos


def video_routes(config: Configuration, videos: Videos) -> APIRouter:
    router = APIRouter(prefix="/v1/videos", tags=["OpenAI"], responses={"4XX": {"model": OpenAIRefusal}})

    async def find_video(video_id: str) -> VideoJob:
        if job := videos.jobs.get(video_id):
            return job
        raise HTTPException(404, "There is no video with this id. It may have made room for newer ones.")

    @router.post("", response_model=Video, openapi_extra={"requestBody": _body_schema()})
    async def create_video(
        body: Annotated[CreateVideoRequest, Depends(read_video_request)], request: Request
    ) -> Response:
        """Start making a clip, and answer as soon as the request has been checked."""
        job = videos.start(as_generate_body(body, config))
        generation, user = job.generation, body.safety_identifier or body.user
        request.scope["log"] |= {"generation": generation.id} | ({"user": user} if user else {})
        with cancelled_by_disconnect(generation, request):
            await generation.wait_until_checked()
        headers = {ID_HEADER: generation.id}
        if generation.failure:
            videos.delete(job)
            return generation.failure.response(request.scope, headers)
        return AsciiJsonResponse(job.describe().model_dump(), headers=headers)

    @router.get("", response_model=VideoList)
    async def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        """List the clips that are being made or are kept."""
        jobs = list(videos.jobs.values())[:: 1 if order == "asc" else -1]
        jobs = jobs[jobs.index(await find_video(after)) + 1 :] if after else jobs
        data = [job.describe() for job in jobs[:limit]]
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return AsciiJsonResponse(
            VideoList(data=data, first_id=first, last_id=last, has_more=len(jobs) > limit).model_dump()
        )

    @router.get("/{video_id}", response_model=Video)
    async def retrieve_video(job: Annotated[VideoJob, Depends(find_video)]) -> Response:
        """Return the clip's status and progress."""
        return AsciiJsonResponse(job.describe().model_dump())

    @router.get("/{video_id}/content", response_class=FileResponse)
    async def download_video(
        job: Annotated[VideoJob, Depends(find_video)], variant: Literal["video"] = "video"
    ) -> Response:
        """Return the MP4 of a clip that is completed."""
        if job.path is None:
            raise HTTPException(404, f"This video is {job.describe().status}, so it has no content.")
        job.is_fetched = True
        return FileResponse(job.path, media_type="video/mp4", filename=f"{job.generation.id}.mp4")

    @router.delete("/{video_id}", response_model=DeletedVideo)
    async def delete_video(job: Annotated[VideoJob, Depends(find_video)]) -> DeletedVideo:
        """Delete a clip. One that is still being made is cancelled."""
        videos.delete(job)
        return DeletedVideo(id=job.generation.id)

    return router


def _body_schema() -> dict[str, Any]:
    """Describe both forms of the body, as FastAPI can describe only a body that it reads itself."""
    schema = CreateVideoRequest.model_json_schema()
    references = {
        "multipart/form-data": {"type": "string", "format": "binary"},
        "application/json": schema.pop("$defs")["ImageReference"],
    }
    content = {
        media_type: {"schema": schema | {"properties": schema["properties"] | {"input_reference": reference}}}
        for media_type, reference in references.items()
    }
    return {"required": True, "content": content}
