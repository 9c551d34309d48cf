"""Keep the clips that clients have asked for. A finished one waits in a temporary folder, within a limit."""

import asyncio
import dataclasses
import secrets
import tempfile
import time
from pathlib import Path

from engine_builder.core.errors import InputError
from engine_builder.core.units import parse_bytes
from engine_builder.core.writing import WriteError, discard, write_atomically
from engine_builder.server.bodies import GenerateBody
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import Failure, failure_of
from engine_builder.server.generation_state import Generation
from engine_builder.server.generations import MAX_ENDED_GENERATIONS, Generations
from engine_builder.server.openai_api.bodies import Video, VideoProblem
from engine_builder.server.operation import POLL_SECONDS


@dataclasses.dataclass(eq=False)
class VideoJob:
    generation: Generation
    model: str
    prompt: str
    created_at: int
    completed_at: int | None = None
    failure: Failure | None = None
    path: Path | None = None
    size: int = 0
    is_fetched: bool = False

    def describe(self) -> Video:
        generation, failure = self.generation, self.failure
        status = (
            "failed"
            if failure
            else "completed"
            if self.path
            else "queued"
            if generation.status == "queued"
            else "in_progress"
        )
        video = Video(
            id=generation.id,
            model=self.model,
            prompt=self.prompt,
            status=status,  # type: ignore[arg-type]
            progress=100 if self.path else min(99, int(100 * generation.fraction)),
            created_at=self.created_at,
            completed_at=self.completed_at,
            error=VideoProblem(code=failure.code or "generation_failed", message=failure.message) if failure else None,
            warnings=generation.messages("warning"),
            notes=generation.messages("note"),
        )
        if clip := generation.clip:
            video.size, video.num_frames, video.fps, video.seed = clip
            video.seconds = f"{clip.frames / clip.fps:.3g}"
        return video


class Videos:
    """Only the event loop calls its methods."""

    def __init__(self, config: Configuration, generations: Generations) -> None:
        self._generations = generations
        self._max_bytes = parse_bytes(config.max_clips, "--max-clips")
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.jobs: dict[str, VideoJob] = {}
        """The oldest comes first."""

    def start(self, body: GenerateBody) -> VideoJob:
        if body.id in self.jobs:
            raise InputError(f"There is a video with the id {body.id}. Delete it, or choose another id.")
        generation = self._generations.start(body, in_background=True)
        job = self.jobs[generation.id] = VideoJob(generation, body.model, body.prompts[0], int(time.time()))
        task = asyncio.create_task(self._keep(job))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return job

    async def _keep(self, job: VideoJob) -> None:
        generation = job.generation
        await generation.wait_until_ended()
        mp4, generation.mp4, job.failure = generation.mp4, None, generation.failure
        if mp4:
            try:
                job.path, job.size = await asyncio.to_thread(_write, self._new_path(), mp4), len(mp4)
            except (OSError, WriteError) as error:
                job.failure = failure_of(WriteError(f"The clip cannot be kept on the server's disk. {error}"))
        job.completed_at = int(time.time())
        if self.jobs.get(generation.id) is not job:  # It has been deleted meanwhile.
            self.delete(job)
        ended = [each for each in self.jobs.values() if each.completed_at and each is not job]
        while ended and (
            len(ended) >= MAX_ENDED_GENERATIONS or job.size + sum(each.size for each in ended) > self._max_bytes
        ):
            self.delete(ended.pop(0))

    def _new_path(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix="trt-build-clips-", ignore_cleanup_errors=True
        )
        return Path(self._folder.name, f"{secrets.token_hex(16)}.mp4")

    def delete(self, job: VideoJob) -> None:
        """Forget a clip and remove its file, or stop making it."""
        job.generation.cancel.set()
        if self.jobs.get(job.generation.id) is job:
            del self.jobs[job.generation.id]
        if job.path:
            discard(job.path)

    async def wait_until_fetched(self, deadline: float) -> None:
        """Clips are lost when the service stops, so their clients get until then to come for them."""
        while time.monotonic() < deadline and not all(job.is_fetched or job.failure for job in self.jobs.values()):
            await asyncio.sleep(POLL_SECONDS)

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


def _write(path: Path, data: bytes) -> Path:
    write_atomically(path, data)
    return path
