"""The library's functions. docs/library.md is their reference."""

import dataclasses
from collections.abc import Sequence

from engine_builder.cache.store import Store
from engine_builder.checkpoints.hub import Repository
from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import DISCARD, CancelFlag, Listener, Reporter
from engine_builder.engine_cache import EngineCache, Folder
from engine_builder.engines import Engines
from engine_builder.model.locate import locate
from engine_builder.resolve.explanation import Explanations, explain_jobs
from engine_builder.resolve.jobs import Job
from engine_builder.resolve.memory_estimate import estimate_memory
from engine_builder.resolve.memory_verdict import MemoryEstimate, judge_for_spec, parse_vram
from engine_builder.resolve.resolution import resolve
from engine_builder.spec import Spec, prefers_fp16_files
from engine_builder.target.machine import portable_spec
from engine_builder.weights.in_memory import InMemory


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
    return explain_with_remote(spec, cache.store, list(resolved.jobs.values()), estimate, vram_bytes, report)


def explain_with_remote(
    spec: Spec, store: Store, jobs: Sequence[Job], estimate: MemoryEstimate, vram_bytes: int | None, report: Reporter
) -> Explanations:
    explanations = explain_jobs(store, jobs)
    if spec.remote:
        from engine_builder.resolve.remotes import Puller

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
    from engine_builder.resolve.remotes import Pusher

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
