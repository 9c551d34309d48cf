"""Make images for many clients on one worker thread. Compatible requests that wait together run as one batch."""

import asyncio
import base64
import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from engine_builder.core.errors import CacheMissError, CancelledError, DamagedEngineError, is_out_of_memory
from engine_builder.core.events import Event, Reporter
from engine_builder.generation.model import LoadedModel
from engine_builder.generation.place import place
from engine_builder.pipelines.bundles.read import BundleSource
from engine_builder.server.bodies import MAX_IMAGES, GenerateBody
from engine_builder.server.build_queue import BuildQueue
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.encoded_images import with_images_decoded
from engine_builder.server.errors import BusyError, StoppingError
from engine_builder.server.generation_request import (
    GenerationRequest,
    NeedsBuildError,
    PreloadBody,
    parse_parameters,
    prepare_request,
)
from engine_builder.server.generation_state import ClipForm, Generation
from engine_builder.server.keyed_lock import KeyedLock
from engine_builder.server.loaded_models import LoadedModels
from engine_builder.server.metrics import Metrics
from engine_builder.server.operation import POLL_SECONDS

if TYPE_CHECKING:
    from engine_builder.generation.previews import Previews
    from engine_builder.runtime.timeline import Timeline

T = TypeVar("T")
_PRELOAD_RETRY_SECONDS = 1
_MAX_BATCH_WAIT_SECONDS = 0.25
"""A batch waits this long at most for requests that have arrived and are still being prepared."""


class _AllCancelled:
    """The cancel flag of a batch. It is set only when every request in the batch has been cancelled."""

    def __init__(self, requests: Sequence[GenerationRequest]) -> None:
        self._flags = [request.report.cancel for request in requests]

    def is_set(self) -> bool:
        return all(flag and flag.is_set() for flag in self._flags)


def _batch_reporter(requests: Sequence[GenerationRequest]) -> Reporter:
    """Return a reporter that gives a batch's progress to each of its requests."""

    def tell_each(event: Event) -> None:
        for request in requests:
            if request.report.listener:
                request.report.listener(event)

    return Reporter(tell_each, _AllCancelled(requests))


def _previews(batch: Sequence[GenerationRequest]) -> "dict[int, Previews]":
    """Return the previews that the requests want, by their index in the batch."""
    from engine_builder.generation.previews import Previews

    return {
        index: Previews(generation.previews_per_image, generation.add_preview, request.report.warn)
        for index, request in enumerate(batch)
        if (generation := request.generation) and generation.previews_per_image
    }


class GenerationQueue:
    """Prepares generation requests, has their engines built if need be, and runs them on the worker thread."""

    def __init__(self, config: Configuration, builds: BuildQueue, catalogue: Catalogue, metrics: Metrics) -> None:
        self._config = config
        self._builds = builds
        self._catalogue = catalogue
        self._metrics = metrics
        self._model_lock = KeyedLock()
        self._loaded_models = LoadedModels(config.max_loaded)
        self._worker = concurrent.futures.ThreadPoolExecutor(1)
        self._image_checker = concurrent.futures.ThreadPoolExecutor(1)
        """Images are checked on one thread, because each thread keeps the memory of the largest that it decoded."""
        self._cancel_flags: set[threading.Event] = set()
        """There is one flag for each request that has been accepted and not yet answered."""
        self._waiting: list[GenerationRequest] = []
        self._waiting_lock = threading.Lock()
        self._preparing_count = 0
        self._stopping = False
        metrics.queue.labels("generations").set_function(lambda: len(self._cancel_flags))
        metrics.loaded.set_function(lambda: len(self._loaded_models))

    async def generate(self, body: GenerateBody, generation: Generation) -> dict[str, Any]:
        """Make a request's images, and return the JSON that ``Images`` describes.

        Other requests go ahead while this one waits for its weights or for a build.
        """

        def enqueue(request: GenerationRequest) -> Awaitable[dict[str, Any]]:
            if (params := request.params).fps:
                generation.clip = ClipForm(str(params.size), params.frames, params.fps, params.seed)
            generation.checked.set()
            return self._enqueue(dataclasses.replace(request, generation=generation))

        result = await self._serve(body, Reporter(generation.record, generation.cancel), generation.cancel, enqueue)
        return result | {"warnings": generation.messages("warning"), "notes": generation.messages("note")}

    async def preload(self, model: str) -> None:
        """Load the engines that a request with only this model's name would use, building them if need be."""

        def load(request: GenerationRequest) -> Awaitable[object]:
            return asyncio.wrap_future(self._worker.submit(self._warm_up, request))

        def log_message(event: Event) -> None:
            if event.kind in ("warning", "note"):
                self._config.log({"preload": model, event.kind: event.message})

        if recipe := self._config.recipes.get(model):
            for event in recipe.messages:
                log_message(event)
        body = PreloadBody.model_validate({"model": model, "prompts": [""]})
        cancel = threading.Event()
        while True:
            try:
                await self._serve(body, Reporter(log_message, cancel), cancel, load)
                return
            except BusyError:  # Clients have filled a queue, which must not stop the server.
                await asyncio.sleep(_PRELOAD_RETRY_SECONDS)

    def close(self, grace_seconds: float) -> None:
        """Cancel all builds at once, give accepted requests ``grace_seconds`` to finish, and unload the models."""
        self._stopping = True
        deadline = time.monotonic() + grace_seconds
        self._builds.close()
        while self._cancel_flags and time.monotonic() < deadline:
            time.sleep(0.02)
        for cancel in list(self._cancel_flags):
            cancel.set()
        self._worker.submit(self._loaded_models.close).result()

    async def _serve(
        self,
        body: GenerateBody,
        report: Reporter,
        cancel: threading.Event,
        run: Callable[[GenerationRequest], Awaitable[T]],
    ) -> T:
        """Prepare a request and pass it to ``run``. If its engines are missing, build them and run it again."""
        if len(self._cancel_flags) > self._config.max_queue:
            raise BusyError(f"{self._config.max_queue} generations are waiting already. Try again later.")
        self._cancel_flags.add(cancel)
        try:
            request = await self._prepare(body, report)
            try:
                result = await run(request)
                self._metrics.hits.inc()
                return result
            except NeedsBuildError as miss:
                build = await self._builds.submit(miss.spec)
            except CacheMissError:  # A block's plan is missing, and may not be built.
                self._metrics.misses.inc()
                raise
            async for _, event in build.follow(report=report):
                if event.kind not in ("warning", "note"):
                    report.send(event)
            if build.error:
                raise build.error.without_traceback() from None
            return await run(dataclasses.replace(request, result=concurrent.futures.Future()))
        except CancelledError:
            if self._stopping:
                raise StoppingError from None
            raise
        finally:
            self._cancel_flags.remove(cancel)

    async def _prepare(self, body: GenerateBody, report: Reporter) -> GenerationRequest:
        """Check a request and open its model, away from the event loop. Requests for one model take turns."""
        self._preparing_count += 1
        try:
            has_images = any((body.image, body.mask, body.ip_image, body.control_images))
            executor = self._image_checker if has_images else None
            params = await asyncio.get_running_loop().run_in_executor(executor, parse_parameters, body)
            return await self._model_lock.run(
                body.model,
                lambda: prepare_request(body, params, self._config, self._loaded_models, self._catalogue, report),
            )
        finally:
            self._preparing_count -= 1

    async def _enqueue(self, request: GenerationRequest) -> dict[str, Any]:
        """Wait for the request's images. If it is cancelled, it leaves at once, even if the rest of its batch runs."""
        request.result.set_running_or_notify_cancel()
        with self._waiting_lock:
            self._waiting.append(request)
        self._worker.submit(self._run_next_batch)
        result = asyncio.wrap_future(request.result)
        try:
            while not result.done():
                request.report.check()
                await asyncio.wait([result], timeout=POLL_SECONDS)
            return result.result()
        finally:
            result.cancel()
            with self._waiting_lock:
                if request in self._waiting:
                    self._waiting.remove(request)

    # The methods below run on the worker thread.

    def _run_next_batch(self) -> None:
        deadline = time.monotonic() + _MAX_BATCH_WAIT_SECONDS
        while self._waiting and self._preparing_count and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._waiting_lock:
            batch = self._take_batch()
        for request in batch:
            if request.generation:
                request.generation.start()
        if batch:
            self._run_batch(batch)

    def _take_batch(self) -> list[GenerationRequest]:
        """Remove and return the oldest waiting request, along with those that can run in one batch with it."""
        batch = self._waiting[:1]
        for candidate in self._waiting[1:]:
            image_count = sum(request.params.image_count for request in (*batch, candidate))
            if image_count <= MAX_IMAGES and candidate.can_batch_with(batch[0]):
                batch.append(candidate)
        for request in batch:
            self._waiting.remove(request)
        return batch

    def _run_batch(self, batch: Sequence[GenerationRequest]) -> None:
        """Give each request its result or its error.

        If a batch fails, each of its requests is tried alone, so that one request's fault does not fail the others.
        """
        try:
            results = self._generate_images(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
            else:
                for request in batch:
                    self._run_batch([request])
        else:
            for request, result in zip(batch, results, strict=True):
                request.result.set_result(result)

    def _warm_up(self, request: GenerationRequest) -> None:
        """Load a model. Block plans are loaded only as they are called, so such a model also draws once."""
        request.model.ensure_usual_plans()
        if self._load([request]).block_plans:
            self._draw([request])

    def _load(self, batch: Sequence[GenerationRequest]) -> LoadedModel:
        model = batch[0].model
        placement = place(model, [request.params for request in batch], self._loaded_models)
        for request in batch[1:]:
            placement.explain(request.report)
        try:
            return self._loaded_models.load(model, placement)
        except DamagedEngineError:
            if placement.engines is None or isinstance(placement.engines.source, BundleSource):
                raise
            # A plan has been garbage-collected since it was found, or it was damaged and has been removed.
            raise NeedsBuildError(placement.engines.spec) from None

    def _draw(self, batch: Sequence[GenerationRequest]) -> "tuple[list[dict[str, Any]], Timeline]":
        """Return each request's ``images`` or its ``clip``, and their times."""
        from engine_builder.generation.draw import draw
        from engine_builder.generation.metadata import file_bytes
        from engine_builder.runtime.timeline import Timeline

        for request in batch:
            request.report.check()
        loaded = self._load(batch)
        timeline = Timeline(loaded.gpu)
        requests = [(with_images_decoded(request.params), request.report) for request in batch]
        results: list[dict[str, Any]] = [{"images": []} for _ in batch]
        for picture in draw(loaded, requests, timeline, _batch_reporter(batch), _previews(batch)):
            result, made, data = results[picture.request_index], picture.image, file_bytes(picture, loaded)
            if picture.params.frames:
                result["clip"] = ClipForm(str(made.size), len(made.frames), made.fps, picture.seed), data
            else:
                result["images"].append(
                    {"png": base64.b64encode(data).decode(), "prompt": picture.prompt, "seed": picture.seed}
                )
        for result in results:
            result["images"].sort(key=lambda image: image["seed"])
        return results, timeline

    def _draw_with_enough_memory(self, batch: Sequence[GenerationRequest]) -> "tuple[list[dict[str, Any]], Timeline]":
        """Draw the batch. If memory runs out while other models hold some, close those and draw it again."""
        try:
            return self._draw(batch)
        except Exception as error:
            if not (is_out_of_memory(error) and self._loaded_models.close_all_but_latest()):
                raise
        return self._draw(batch)  # By now the traceback has let go of the first try's tensors.

    def _generate_images(self, batch: Sequence[GenerationRequest]) -> list[dict[str, Any]]:
        """Make the batch's images, and return one result for each request."""
        from engine_builder.generation.draw import timing_summary

        results, timeline = self._draw_with_enough_memory(batch)
        image_count = sum(request.params.image_count for request in batch)
        statistics = timing_summary(timeline, image_count, self._config.runtime)
        statistics["batched"] = len(batch)
        self._metrics.images.inc(image_count)
        for part, seconds in statistics["seconds"].items():
            self._metrics.stage_seconds.labels(part, "generate").observe(seconds)
        for part, times in timeline.samples().items():
            self._metrics.calls.labels(part).inc(len(times))
        return [result | statistics for result in results]
