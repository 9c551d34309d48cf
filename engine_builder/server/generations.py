"""Give each generation an id, by which clients follow it and cancel it."""

import asyncio
import contextlib
import secrets
import traceback
from collections.abc import Iterator
from typing import Any

from fastapi import Request

from engine_builder.core.errors import Error, InputError
from engine_builder.server.bodies import GenerateBody
from engine_builder.server.configuration import Configuration
from engine_builder.server.generation_queue import GenerationQueue
from engine_builder.server.generation_state import Generation
from engine_builder.server.metrics import Metrics

ID_HEADER = "X-Request-Id"
"""A response gives its generation's id in this header, which is the one that OpenAI's clients read."""
MAX_ENDED_GENERATIONS = 1000
MAX_KEPT_IMAGE_BYTES = 500_000_000
"""The oldest ended generations are forgotten when there are more of them, or of their images, than these allow."""


class Generations:
    """The generations that are under way or have lately ended. Only the event loop calls its methods."""

    def __init__(self, config: Configuration, queue: GenerationQueue, metrics: Metrics) -> None:
        self._config = config
        self._queue = queue
        self._metrics = metrics
        self._generations: dict[str, Generation] = {}
        self._kept_bytes: dict[Generation, int] = {}
        """This has the size of the images that each background generation holds, in the order that they ended."""
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, body: GenerateBody, in_background: bool = False, previews_per_image: int = 0) -> Generation:
        """Start a generation. One that runs in the background has no client waiting, so its images are kept."""
        generation = Generation(body.id or secrets.token_hex(16), previews_per_image)
        earlier = self._generations.get(generation.id)
        if earlier and earlier.active and not earlier.cancel.is_set():
            raise InputError(f"A generation with the id {generation.id} is under way. Choose another id.")
        self._generations[generation.id] = generation
        task = asyncio.create_task(self._run(body, generation, in_background, earlier))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return generation

    def get(self, generation_id: str) -> Generation | None:
        return self._generations.get(generation_id)

    async def _run(
        self, body: GenerateBody, generation: Generation, in_background: bool, earlier: Generation | None
    ) -> None:
        """Run a generation to its end. Nothing is raised, as one that never ended would hold its clients.

        ``earlier`` had the same id. It keeps that id, and its images, if this one fails.
        """
        try:
            generation.end(await self._queue.generate(body, generation))
        except Exception as error:
            if not isinstance(error, Error):
                self._config.log({"generation": generation.id, "traceback": traceback.format_exc()})
            generation.end(error)
        if earlier and (generation.status != "failed" or not earlier.result):
            self._forget(earlier)
        elif earlier and self._generations.get(generation.id) is generation:
            self._generations[generation.id] = earlier
        self._metrics.generations.labels(generation.status).inc()
        if in_background:
            self._config.log(log_fields(generation) | {"status": generation.status})
            if generation.result:
                self._kept_bytes[generation] = sum(len(image["png"]) for image in generation.result["images"])
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        ended = [generation for generation in self._generations.values() if not generation.active]
        for generation in ended[:-MAX_ENDED_GENERATIONS]:
            self._forget(generation)
        while len(self._kept_bytes) > 1 and sum(self._kept_bytes.values()) > MAX_KEPT_IMAGE_BYTES:
            self._forget(next(iter(self._kept_bytes)))

    def _forget(self, generation: Generation) -> None:
        self._kept_bytes.pop(generation, None)
        if self._generations.get(generation.id) is generation:  # A later one may have taken over its id.
            del self._generations[generation.id]


def log_fields(generation: Generation) -> dict[str, Any]:
    """Return what the log says about a generation that has ended."""
    fields: dict[str, Any] = {"generation": generation.id}
    if generation.result:
        fields |= {name: generation.result[name] for name in ("runtime", "seconds", "images_per_second")}
    if generation.failure:
        fields["error"] = {"message": generation.failure.message}
    return fields


@contextlib.contextmanager
def cancelled_by_disconnect(generation: Generation, request: Request) -> Iterator[None]:
    """Cancel the generation if its client disconnects while the block runs."""

    async def watch() -> None:
        await request.receive()  # The body has been read, so the only message that can still come is a disconnect.
        generation.cancel.set()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
