"""Find engines in a cache, or get them there. The library's functions, ``generate`` and the service all go this way."""

import contextlib
import functools
import os

from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, DamagedEngineError
from engine_builder.core.events import Listener, Reporter
from engine_builder.core.files import sha256_of
from engine_builder.engines import Engines, EngineSource
from engine_builder.model.opener import ModelOpener
from engine_builder.plans.plan import Engine
from engine_builder.resolve.build_memory import check_baked_build_fits
from engine_builder.resolve.lookup import lookup_any
from engine_builder.resolve.resolution import ResolvedSpec, resolve
from engine_builder.spec import Spec, command_for
from engine_builder.target.machine import portable_spec

Folder = str | os.PathLike[str] | None


class EngineCache:
    """One request's use of a cache. It opens the model once, however many specs of that model it is asked about."""

    def __init__(self, folder: Folder) -> None:
        self.store = Store(folder)
        self.opener = ModelOpener(self.store.memo)

    def find(self, spec: Spec, report: Reporter, accept_earlier: bool = True) -> Engines | None:
        """Return cached engines, or None. With ``accept_earlier``, the plans of an earlier release will do."""
        try:
            resolved = resolve(spec, self.opener, download=False, report=report)
        except CacheMissError:
            return None
        found = self._look_up(resolved, accept_earlier)
        if self.store.root.is_dir():
            self.store.memo.save()  # A build often follows a miss, and should not have to read the weights again.
        if len(found) < len(resolved.jobs):
            return None
        return self._hand_over(resolved, found, build=None)

    def ensure(self, spec: Spec, report: Reporter, build: bool = True) -> Engines:
        """Return engines from the cache, the spec's remote or a build. Without ``build``, a miss is an error."""
        can_get_new_plans = build or bool(spec.remote)
        will_bake = build and not spec.swappable and not spec.remote
        check = functools.partial(check_baked_build_fits, self.store, spec) if will_bake else None
        resolved = resolve(spec, self.opener, download=can_get_new_plans, report=report, check=check)
        found = self._look_up(resolved, accept_earlier=not can_get_new_plans)
        if missing := [job for part, job in resolved.jobs.items() if part not in found]:
            from engine_builder.resolve.ensure import pull_or_build

            found |= pull_or_build(self.store, spec, missing, found.values(), build, report)
        return self._hand_over(resolved, found, build)

    def _look_up(self, resolved: ResolvedSpec, accept_earlier: bool) -> dict[str, Engine]:
        engines = {part: lookup_any(self.store, job, accept_earlier) for part, job in resolved.jobs.items()}
        return {part: engine for part, engine in engines.items() if engine is not None}

    def _hand_over(self, resolved: ResolvedSpec, found: dict[str, Engine], build: bool | None) -> Engines:
        self.store.memo.save()
        for engine in found.values():
            self.store.record_use(engine.key, str(resolved.spec.model))
        return Engines(_CachedSource(self, resolved, {part: found[part] for part in resolved.jobs}, build))


class _CachedSource(EngineSource):
    def __init__(
        self, cache: EngineCache, resolved: ResolvedSpec, engines: dict[str, Engine], build: bool | None
    ) -> None:
        super().__init__(engines, resolved.spec, resolved.checkpoint, cache.store, cache.opener)
        self._cache = cache
        self._build = build
        """What ``ensure`` was told, so that it can be asked again. It is None for engines that ``find`` gave."""

    def restore_missing_files(self, on_event: Listener | None) -> None:
        """A garbage collection may have taken a plan since it was looked up."""
        for part, engine in self.engines.items():
            if all(os.path.exists(path) for path, _ in engine.files()):
                continue
            if self._build is None:
                advice = self.discard_damaged_files()
                raise DamagedEngineError(f"The plan of {part} has been removed since it was found. {advice}")
            again = self._cache.ensure(self.spec, Reporter(on_event), self._build).source
            self.engines = again.engines
            self.checkpoint = again.checkpoint
            return

    def portable_engines(self, on_event: Listener | None) -> Engines | None:
        spec = portable_spec(self.spec)
        if spec is self.spec:
            return None
        return self._cache.ensure(spec, Reporter(on_event), build=self._build is not False)

    def discard_damaged_files(self) -> str:
        """Take damaged files out of the cache, so that the next lookup is a miss and the next build mends them."""
        for engine in self.engines.values():
            for path, sha256 in engine.files():
                with contextlib.suppress(OSError):
                    if sha256_of(path) != sha256:
                        path.unlink()
        return f"Build it again: {command_for(self.spec)}"
