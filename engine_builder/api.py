"""The library's functions, and the way to a cache's engines that they share with the command and the service."""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from engine_builder.builder.memory import check_baked_build_fits
from engine_builder.builder.resolution import ResolvedSpec, resolve
from engine_builder.cache.block_bundle import with_bundle
from engine_builder.cache.explanation import Explanation, explain_jobs
from engine_builder.cache.jobs import Job
from engine_builder.cache.lookup import lookup_any
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, DamagedEngineError, InputError
from engine_builder.core.events import DISCARD, CancelFlag, Listener, Reporter
from engine_builder.core.files import Folder, sha256_of
from engine_builder.models.any_transformer import gets_block_plans, is_known_to_get_block_plans
from engine_builder.models.checkpoints.hub import Repository
from engine_builder.models.locate import locate
from engine_builder.models.opener import ModelOpener
from engine_builder.models.spec import Spec, command_for, prefers_fp16_files
from engine_builder.pipelines.blocks.jobs import cached_blocks, ensure_blocks
from engine_builder.pipelines.blocks.prebuild import Prebuild, find_prebuild, prebuild
from engine_builder.pipelines.engines import Engines, EngineSource
from engine_builder.plans.plan import Engine
from engine_builder.plans.target import Target, portable_spec
from engine_builder.runtime.memory_estimate import estimate_memory
from engine_builder.runtime.memory_verdict import MemoryEstimate, MemoryVerdict, judge_for_spec, parse_vram
from engine_builder.weights.in_memory import InMemory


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
            from engine_builder.builder.ensure import pull_or_build

            found |= pull_or_build(self.store, spec, missing, found.values(), build, report)
        return self._hand_over(resolved, found, build)

    def prebuild(self, spec: Spec, report: Reporter, target: Target | None = None, dry_run: bool = False) -> Prebuild:
        """Work out a model's block plans. A dry run leaves the cache as it is."""
        spec, store = with_bundle(spec, self.store)
        if not dry_run:
            return prebuild(spec, store, report, target)
        with tempfile.TemporaryDirectory() as folder:
            return prebuild(spec, Store(folder, beneath=[store]), report, target)

    def find_plans(self, spec: Spec, report: Reporter, accept_earlier: bool = True) -> Mapping[str, Engine] | None:
        """Do what ``find`` does, for whichever kind of plan the model gets."""
        if not is_known_to_get_block_plans(spec, self.store.memo):
            return self.find(spec, report, accept_earlier)
        spec, store = with_bundle(spec, self.store)
        found = find_prebuild(spec, store, report)
        engines = cached_blocks(store, found.jobs) if found else {}
        return engines if found and len(engines) == len(found.jobs) else None

    def ensure_plans(
        self, spec: Spec, report: Reporter, build: bool = True, blocks: bool = False
    ) -> Mapping[str, Engine]:
        """Do what ``ensure`` does, for whichever kind of plan the model gets."""
        if not gets_block_plans(spec, blocks, self.store.memo, report):
            return self.ensure(spec, report, build)
        spec, store = with_bundle(spec, self.store)
        jobs = self.prebuild(spec, report).jobs
        self.store.memo.save()
        return ensure_blocks(store, spec, jobs, build, report)

    def explain_plans(
        self, spec: Spec, report: Reporter, vram_bytes: int | None = None, blocks: bool = False
    ) -> "Explanations":
        """Do what ``explain`` does, for whichever kind of plan the model gets."""
        if not gets_block_plans(spec, blocks, self.store.memo, report):
            return explain(spec, self.store.folder, vram=vram_bytes, on_event=report.listener)
        jobs, memory, _ = self.prebuild(spec, report, dry_run=True)
        return _explain_jobs(*with_bundle(spec, self.store), jobs, memory, vram_bytes, report)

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


class Explanations(dict[str, Explanation]):
    """The explanation of each part by its name, and in ``memory`` the verdict on the whole model."""

    def __init__(self, parts: Mapping[str, Explanation], estimate: MemoryEstimate, memory: MemoryVerdict) -> None:
        super().__init__(parts)
        for part in parts.keys() & estimate.parts.keys():
            needed = estimate.parts[part]
            self[part] = replace(self[part], weight_bytes=needed.weight_bytes, working_bytes=needed.working_bytes)
        self.memory = memory


def ensure(
    spec: Spec,
    cache_dir: Folder = None,
    *,
    on_event: Listener | None = None,
    cancel: CancelFlag | None = None,
    build: bool = True,
) -> Engines:
    """Return engines for the spec, from the cache, its remote or a build.

    With ``build=False`` a miss raises ``CacheMissError``.
    ``on_event`` is called on the calling thread. Setting ``cancel`` stops the work and raises ``CancelledError``.
    """
    return EngineCache(cache_dir).ensure(spec, Reporter(on_event, cancel), build)


def find(spec: Spec, cache_dir: Folder = None, *, on_event: Listener | None = None) -> Engines | None:
    """Return cached engines for the spec, which may be an earlier release's, or None.

    This never builds, and never uses the network.
    """
    return EngineCache(cache_dir).find(spec, Reporter(on_event))


def explain(
    spec: Spec, cache_dir: Folder = None, *, vram: str | int | None = None, on_event: Listener | None = None
) -> Explanations:
    """Say for each part whether it is a hit, or else which entry is nearest and how it differs.

    The cache is left as it is. The configs of a Hub model are fetched if they are not on this machine, but its weights
    are not. A miss is also looked for in the remote, if the spec has one.

    The result's ``memory`` says whether the model fits in the spec's GPU, or in ``vram``, such as ``"12GB"``.
    """
    vram_bytes = parse_vram(vram)
    cache = EngineCache(cache_dir)
    report = Reporter(on_event)
    try:
        resolved = resolve(spec, cache.opener, download=False, report=report)
    except CacheMissError:
        cache.opener.open(spec, with_weights=False, download=True, report=report)
        resolved = resolve(spec, cache.opener, download=False, report=report)
    estimate = estimate_memory(spec, resolved.checkpoint, resolved.target)
    return _explain_jobs(spec, cache.store, list(resolved.jobs.values()), estimate, vram_bytes, report)


def _explain_jobs(
    spec: Spec, store: Store, jobs: Sequence[Job], estimate: MemoryEstimate, vram_bytes: int | None, report: Reporter
) -> Explanations:
    explanations = explain_jobs(store, jobs)
    if spec.remote:
        from engine_builder.cache.remote.sharing import Puller

        puller = Puller(spec, store, report)
        explanations = {job.part: puller.explain(job, explanations[job.part]) for job in jobs}
    return Explanations(explanations, estimate, judge_for_spec(estimate, spec, vram_bytes))


def push(
    spec: Spec,
    cache_dir: Folder = None,
    *,
    sign_key: Folder = None,
    force: bool = False,
    on_event: Listener | None = None,
) -> dict[str, bool]:
    """Send the spec's cached engines to its remote. Return, for each part, whether anything had to be sent.

    If the cached engines are for this machine's GPU alone, portable ones are built and sent in their place.
    """
    from engine_builder.cache.remote.sharing import Pusher

    cache = EngineCache(cache_dir)
    report = Reporter(on_event)
    pusher = Pusher(spec, sign_key, force)
    local_spec = dataclasses.replace(spec, remote=None)
    shared_spec = portable_spec(local_spec)
    if shared_spec is not local_spec and cache.find(local_spec, DISCARD) and not cache.find(shared_spec, DISCARD):
        cache.ensure(shared_spec, report)
    resolved = resolve(spec, cache.opener, download=False, report=report)
    return pusher.push_plans(cache.store, resolved.jobs.values(), report)


def refresh(spec: Spec, *, on_event: Listener | None = None, cancel: CancelFlag | None = None) -> bool:
    """Bring this machine's copy of a Hub model up to the newest commit of its revision. Return whether it changed."""
    source = None if isinstance(spec.model, InMemory) else locate(spec.identity)
    if not isinstance(source, Repository):
        raise InputError(f"--refresh is for Hub models, and {spec.model} is on this machine.")
    return source.refresh(prefers_fp16_files(spec), Reporter(on_event, cancel))
