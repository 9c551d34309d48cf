"""The queue of builds. Equal requests get the same id and share one build."""

import json
import os
import threading
import time
import traceback
import weakref
from collections.abc import Mapping
from typing import Any

import msgspec

from engine_builder.api import EngineCache
from engine_builder.cache.hints import HintFile
from engine_builder.cache.store import Key, Store, digest_of
from engine_builder.core.errors import BuildError, CacheMissError, CancelledError, Error, UnsupportedSystemError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine
from engine_builder.server.build_state import Build
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import BusyError, StoppingError
from engine_builder.server.keyed_lock import KeyedLock
from engine_builder.server.metrics import Metrics
from engine_builder.server.policy import admit_request, has_room

_MAX_ENDED_BUILDS = 1000
"""The state of this many ended builds is kept in memory."""
_LOST_BUILD_MESSAGE = (
    "The build did not finish, or its engines have left the cache. Post it again: parts that were built are kept."
)


class BuildQueue:
    """Gives each build a thread, and lets ``--max-builds`` of them run at once."""

    def __init__(self, config: Configuration, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._closed = False
        self._builds: dict[str, Build] = {}
        self._slots = threading.Semaphore(config.max_builds)
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._state_lock = threading.Lock()
        self._submit_lock = KeyedLock()
        metrics.queue.labels("builds").set_function(self._count_active)

    async def submit(self, spec: Spec, requested: dict[str, Any] | None = None) -> Build:
        """Queue a build of the spec, or return the equal one that is under way.

        Bad input is raised here, and a cache hit is done at once. Weights may be read, so this can take seconds.
        ``requested`` has the options as a client wrote them, which may name a recipe.
        """
        build = Build(digest_of(repr(spec))[:32])
        return await self._submit_lock.run(build.id, lambda: self._submit(build, spec, requested))

    def _submit(self, build: Build, spec: Spec, requested: dict[str, Any] | None) -> Build:
        existing = self._builds.get(build.id)
        if existing and existing.active and not existing.cancel.is_set():
            self._metrics.misses.inc()
            return existing
        engines = EngineCache(self._config.cache_dir).find_plans(spec, SILENT, accept_earlier=self._config.no_build)
        if engines:
            self._metrics.hits.inc()
        else:
            self._metrics.misses.inc()
        with self._state_lock:
            if engines:
                build.end(engines)
            else:
                self._check_can_queue(spec)
                thread = threading.Thread(target=self._run_when_a_slot_is_free, args=(build, spec))
                self._threads.add(thread)
                thread.start()
            self._remember(build)
        request_file = self._request_file(build.id)
        if requested:
            request_file.merge(lambda stored: json.dumps(requested).encode())
        elif not spec.remote:  # A recipe may name a remote, whose URL may hold a password.
            request_file.merge(lambda stored: stored or json.dumps(msgspec.to_builtins(spec)).encode())
        return build

    def get(self, build_id: str) -> Build | None:
        """Return the build with this id, or None if the id is unknown.

        After a restart, or if the build's plans have been removed, its stored request is looked up in the cache.
        """
        build = self._builds.get(build_id)
        if build and all(os.path.exists(engine["path"]) for engine in build.engines.values()):
            return build
        stored_request = self._request_file(build_id).read()
        if not stored_request:
            return None
        build = Build(build_id)
        try:
            spec = admit_request(json.loads(stored_request), self._config)
            engines = EngineCache(self._config.cache_dir).find_plans(spec, SILENT)
        except Error as error:
            build.end(error)
        else:
            build.end(engines or CacheMissError(_LOST_BUILD_MESSAGE))
        return build

    def cancel(self, build: Build) -> None:
        """Cancel a build. A queued one ends at once, and a running one ends when it sees the flag."""
        with self._state_lock:
            build.cancel.set()
            if build.status == "queued":
                self._end(build, CancelledError("Cancelled."))

    def close(self) -> None:
        """Refuse new builds, cancel the others, and wait for their threads."""
        with self._state_lock:
            self._closed = True
        for build in list(self._builds.values()):
            self.cancel(build)
        for thread in list(self._threads):
            thread.join()

    def _count_active(self) -> int:
        return sum(build.active for build in list(self._builds.values()))

    def _check_can_queue(self, spec: Spec) -> None:
        if self._config.no_build:
            raise CacheMissError(f"{spec.model} is not in the cache, and this server runs with --no-build.")
        if not has_room(Store(self._config.cache_dir), self._config):
            raise UnsupportedSystemError(
                f"{spec.model} is not in the cache, which has reached this server's --max-cache.",
                "Its operator can free some with trt-build gc.",
            )
        if self._closed:
            raise StoppingError
        if self._count_active() >= self._config.max_builds + self._config.max_queue:
            raise BusyError(f"{self._config.max_queue} builds are waiting already. Try again later.")

    def _remember(self, build: Build) -> None:
        """Keep the build as the newest, and forget the oldest ended builds if there are too many."""
        self._builds.pop(build.id, None)
        self._builds[build.id] = build
        ended_ids = [build_id for build_id, known in self._builds.items() if not known.active]
        for build_id in ended_ids[:-_MAX_ENDED_BUILDS]:
            del self._builds[build_id]

    def _request_file(self, build_id: str) -> HintFile:
        """Return the file in the cache that stores a build's request, so that its id outlives the server."""
        return HintFile(Store(self._config.cache_dir), Key("request", {"id": build_id}))

    def _run_when_a_slot_is_free(self, build: Build, spec: Spec) -> None:
        """Wait for a slot under ``--max-builds``. All builds then use the one pool, which shares out the memory."""
        with self._slots:
            self._run(build, spec)

    def _run(self, build: Build, spec: Spec) -> None:
        with self._state_lock:
            if not build.active:  # It was cancelled while it waited.
                return
            build.status = "running"
        started = time.monotonic()
        outcome = self._try_to_build(build, spec)
        total_seconds = time.monotonic() - started
        for (part, stage), seconds in build.stage_seconds.items():
            self._metrics.stage_seconds.labels(part, stage).observe(seconds)
        if not isinstance(outcome, Error):
            self._metrics.build_seconds.observe(total_seconds)
        self._end(build, outcome)
        self._log_outcome(build, spec, total_seconds)

    def _try_to_build(self, build: Build, spec: Spec) -> Mapping[str, Engine] | Error:
        """Return the engines or the error. Nothing is raised, as a build that never ended would hold its clients."""
        try:
            return EngineCache(self._config.cache_dir).ensure_plans(spec, Reporter(build.record, build.cancel))
        except Error as error:
            return error
        except Exception as error:
            self._config.log({"build": build.id, "traceback": traceback.format_exc()})
            return BuildError(f"{type(error).__name__}: {error}")

    def _end(self, build: Build, outcome: Mapping[str, Engine] | Error) -> None:
        build.end(outcome)
        self._metrics.builds.labels(build.status).inc()

    def _log_outcome(self, build: Build, spec: Spec, total_seconds: float) -> None:
        times = {f"{part} {stage}".strip(): round(seconds, 3) for (part, stage), seconds in build.stage_seconds.items()}
        times["total"] = round(total_seconds, 3)
        self._config.log(
            {
                "build": build.id,
                "model": spec.model,
                "status": build.status,
                "error": build.state()["error"],
                "seconds": times,
            }
        )
