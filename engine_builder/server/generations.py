"""Make images for many callers. They run one at a time on one thread, so each gives what it would give alone."""

import asyncio
import base64
import dataclasses
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine_builder.api import Engines
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, DamagedEngineError, InputError
from engine_builder.core.events import Event, Reporter
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.selection import Selection
from engine_builder.model import open_model
from engine_builder.resolve.jobs import resolve
from engine_builder.server.bodies import MOST_IMAGES, GenerateBody, SpecBody
from engine_builder.server.builds import Builds
from engine_builder.server.configuration import Configuration
from engine_builder.server.keyed_lock import KeyedLock
from engine_builder.server.loaded_sets import LoadedSets
from engine_builder.server.metrics import Metrics
from engine_builder.server.policy import admit
from engine_builder.server.refusals import BusyError
from engine_builder.spec import Size, Spec, parse_size


class _NeedsBuildError(CacheMissError):
    def __init__(self, spec: Spec) -> None:
        super().__init__(f"The engines of {spec.model} left the cache before they were loaded. Try again.")
        self.spec = spec


class _Served(Selection):
    """Leaves building to the queue, and reuses the tokenizers of a model that is loaded."""

    def __init__(self, options: dict[str, Any], settings: Configuration, sets: LoadedSets, report: Reporter) -> None:
        super().__init__(options, settings.runtime, settings.cache_dir, False, report)
        self._sets = sets

    def ensure(self, spec: Spec) -> Engines:
        if engines := self.find(spec):
            return engines
        raise _NeedsBuildError(spec)

    def tokenizers(self) -> dict[str, Any]:
        return self._sets.tokenizers(self.spec) or super().tokenizers()


class Generations:
    def __init__(self, settings: Configuration, builds: Builds, metrics: Metrics) -> None:
        self._settings = settings
        self._builds = builds
        self._metrics = metrics
        self._lock = KeyedLock()
        self._sets = LoadedSets(settings.runtime, settings.max_loaded)
        self._thread = ThreadPoolExecutor(1)
        self._callers: set[threading.Event] = set()
        metrics.queue.labels("generations").set_function(lambda: len(self._callers))
        metrics.loaded.set_function(lambda: len(self._sets))

    async def generate(self, body: GenerateBody, cancel: threading.Event) -> dict[str, Any]:
        """Others go ahead while this one waits for its weights or for a build."""
        params = _parameters(body)
        events = list[Event]()
        report = Reporter(events.append, cancel)
        if len(self._callers) > self._settings.max_queue:
            raise BusyError(f"{self._settings.max_queue} generations are waiting already. Try again later.")
        self._callers.add(cancel)
        try:
            selection = await self._lock.run(body.model, lambda: self._prepare(body, report))
            own = {name: value for name, value in selection.defaults.items() if name not in body.model_fields_set}
            params = dataclasses.replace(
                params, **own, size=selection.default_size if body.size is None else params.size
            )
            try:
                result = await asyncio.wrap_future(self._thread.submit(self._generate, selection, params, report))
                self._metrics.hits.inc()
            except _NeedsBuildError as missing:
                build = await self._builds.submit(missing.spec)
                await build.ended(report)
                if build.error:
                    raise type(build.error)(str(build.error)) from None
                result = await asyncio.wrap_future(self._thread.submit(self._generate, selection, params, report))
        finally:
            self._callers.remove(cancel)
        return result | {"warnings": list(dict.fromkeys(event.message for event in events if event.kind == "warning"))}

    def close(self) -> None:
        for cancel in list(self._callers):
            cancel.set()
        self._thread.submit(self._sets.close).result()

    def _prepare(self, body: GenerateBody, report: Reporter) -> Selection:
        """Download or digest the weights now, so that the one thread never has to."""
        report.check()
        given = body.options()
        store = Store(self._settings.cache_dir)
        spec = admit(given, self._settings)
        if spec.controlnets:
            raise InputError("controlnets need control images, which /generate does not take.")
        selection = _Served({name: getattr(spec, name) for name in given}, self._settings, self._sets, report)
        if not selection.bundle and spec.swappable:
            open_model(spec, store.memo, with_weights=True, download=True, report=report)
        elif not selection.bundle:
            resolve(spec, store.memo, download=False, report=report)
        store.memo.save()
        return selection

    def _generate(self, selection: Selection, params: Parameters, report: Reporter) -> dict[str, Any]:
        report.check()
        from engine_builder.generation.results import Run

        engines = selection.engines_for([params])
        try:
            run = Run(self._sets.load(engines), params)
        except DamagedEngineError:
            if selection.bundle:
                raise
            raise _NeedsBuildError(engines.spec) from None  # collected since it was found, or damaged and now removed
        images = [
            {"png": base64.b64encode(png).decode(), "prompt": picture.prompt, "seed": picture.seed}
            for picture, png in run.pngs(selection.origin(engines), report)
        ]
        figures = run.figures()
        self._metrics.images.inc(len(images))
        for part, seconds in figures["seconds"].items():
            self._metrics.stage_seconds.labels(part, "generate").observe(seconds)
        return {"images": images, **figures}


def _parameters(body: GenerateBody) -> Parameters:
    params = Parameters(
        size=Size(8, 8) if body.size is None else parse_size(body.size, "size"),  # until the model's own is known
        seed=secrets.randbelow(2**32) if body.seed is None else body.seed,
        **body.model_dump(exclude={*SpecBody.model_fields, "size", "seed"}),
    )
    if (wanted := len(params.prompts) * params.count) > MOST_IMAGES:
        raise InputError(f"A request may make {MOST_IMAGES} images at most, not {wanted}.")
    return params
