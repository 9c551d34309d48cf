"""The one way to an engine: the cache, then the remote, then a build."""

import contextlib
import functools
import json
import lzma
import shutil
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.cache.collect import collect
from engine_builder.cache.scratch import claim, scratch_folder
from engine_builder.cache.store import DamageError, Store
from engine_builder.core.child import run_child
from engine_builder.core.errors import (
    BuildError,
    BuildMemoryError,
    CacheMissError,
    InputError,
    UnsupportedSystemError,
    needing_packages,
)
from engine_builder.core.events import Reporter
from engine_builder.core.files import sha256_of
from engine_builder.core.units import format_bytes
from engine_builder.plans.plan import Engine
from engine_builder.resolve.children import GRAPH, LIBRARY_SUFFIX, PLAN, can_try, compile_graph, export_graph, try_plan
from engine_builder.resolve.explanation import explain_jobs
from engine_builder.resolve.jobs import SHIPPED, Job, engine_from, lookup, shipped_path
from engine_builder.resolve.pool import RESOURCES, side_by_side
from engine_builder.resolve.remotes import Puller
from engine_builder.resolve.room import check_room
from engine_builder.spec import Spec
from engine_builder.weights.held import spill
from engine_builder.weights.named import check_unchanged, sources_of

EXPORT_MEMORY = 1_000_000_000


@needing_packages()
def ensure_jobs(store: Store, spec: Spec, jobs: Collection[Job], build: bool, report: Reporter) -> dict[str, Engine]:
    def missing() -> list[Job]:
        return [job for job in jobs if job.part not in found]

    found = {job.part: engine for job in jobs if (engine := lookup(store, job))}
    puller = Puller(spec, store, report) if spec.remote else None
    with contextlib.ExitStack() as stack:
        if build or puller:
            # Parts that are ready are claimed too, so that no collector takes one while another is being built.
            try:
                scratch = stack.enter_context(scratch_folder(store.scratch))
                for key in (*(job.key.id for job in missing()), *(engine.key for engine in found.values())):
                    claim(scratch, key)
            except OSError as error:
                raise BuildError(
                    f"Cannot write to the cache at {store.folder}: {error.strerror}. Name another with --cache-dir."
                ) from error
        for job in missing():
            if engine := _without_building(store, job.accepted(build), puller):
                found[job.part] = engine
                if build or puller:
                    claim(scratch, engine.key)
        if missing():
            reasons = explain_jobs(store, missing()).values()
            if not build:
                heading = f"{spec.model} is not in the cache at {store.folder}:"
                lines = (f"{each}. {puller.why_not(each.part)}" if puller else str(each) for each in reasons)
                raise CacheMissError("\n  ".join([heading, *lines]))
            for job in (job for job in missing() if not job.swappable):
                check_room(job.part, job.network, job.precision, job.quantization)
            _check_disk(store, missing())
            for job, explanation in zip(missing(), reasons, strict=True):
                report("note", job.part, message=f"building: {explanation.reason}")
                if puller and not job.network.SKETCHED and not shipped_path(job.graph_key).exists():
                    puller.pull_graph(job)
            store.memo.save()
            largest_first = sorted(missing(), key=lambda job: -len(job.network.weights()))
            tasks = [functools.partial(_build_part, store, job) for job in largest_first]
            found |= {engine.part: engine for _, engine in side_by_side(tasks, report)}
        if (limit := store.standing_limit()) is not None and (kept := collect(store, limit).kept_bytes) > limit:
            report.warn(
                f"The cache holds {format_bytes(kept)}, and cannot keep to its limit of {format_bytes(limit)}: "
                "these engines, and any that are pinned or in use, take more."
            )
    return found


def _without_building(store: Store, jobs: Sequence[Job], puller: Puller | None) -> Engine | None:
    for job in jobs:
        if engine := lookup(store, job) or (puller.pull_plan(job) if puller else None):
            return engine
    return None


def _check_disk(store: Store, jobs: Sequence[Job]) -> None:
    needed = sum(job.disk_bytes for job in jobs)
    free = shutil.disk_usage(store.existing_ancestor()).free
    if needed > free:
        raise UnsupportedSystemError(
            f"The plans need about {format_bytes(needed)}, "
            f"and the disk of {store.folder} has {format_bytes(free)} free. "
            "Free some (trt-build gc --max-size SIZE), or use another --cache-dir."
        )


def _build_part(store: Store, job: Job, report: Reporter) -> Engine:
    try:
        with store.lock(job.key, _waiting(job, report)):
            return lookup(store, job) or _build(store, job, report)
    except OSError as error:
        raise BuildError(
            f"{job.part}: cannot write to the cache at {store.folder}: {error.strerror or error}. "
            "Nothing was published."
        ) from error


def ensure_graph(store: Store, job: Job, report: Reporter) -> None:
    with scratch_folder(store.scratch) as scratch:
        _export(store, job, scratch, store.logs / f"{job.graph_key.id}.log", report)


def _build(store: Store, job: Job, report: Reporter) -> Engine:
    log = store.logs / f"{job.key.id}.log"
    weights = job.weights
    with scratch_folder(store.scratch) as scratch:
        if weights and not all(source.state for source in sources_of(weights)):
            job = replace(
                job, weights=spill(weights, "fp32" if job.quantization else job.precision, scratch / "weights")
            )
        versions, libraries = fill_scratch(store, job, scratch, log, report)
        try:
            with RESOURCES.hold(job.memory_bytes, report, gpu=job.target.backend == "tensorrt"):
                plan = run_child(
                    f"{job.part}: compiling", log, report, compile_graph, job, scratch, store.folder, versions
                )
            if can_try(job):
                with RESOURCES.hold(EXPORT_MEMORY, report, gpu=True):
                    run_child(f"{job.part}: its trial", log, report, try_plan, job, plan, scratch / PLAN)
        except BuildError as error:
            check_unchanged(weights)  # a changed file is the likelier cause
            if isinstance(error, BuildMemoryError) and not job.swappable:
                raise BuildError(f"{error}\nA --swappable plan needs far less.") from error
            raise
        check_unchanged(weights)
        report("started", job.part, "publish")
        manifest = store.publish(
            job.key, {"plan": scratch / PLAN, "graph": scratch / GRAPH, **libraries}, msgspec.to_builtins(plan), scratch
        )
    with contextlib.suppress(OSError):
        log.unlink()
    report("finished", job.part, "publish")
    return engine_from(store, job, manifest, "built")


def _copy_libraries(job: Job, scratch: Path) -> dict[str, Path]:
    copies = {}
    for role, library in job.libraries.items():
        copies[role] = shutil.copyfile(library.path, scratch / f"{role}{LIBRARY_SUFFIX}")
        if sha256_of(copies[role]) != library.sha256:
            raise InputError(f"{library.path} changed while it was in use. Run again once it is complete.")
    return copies


def _cached_graph(store: Store, job: Job, scratch: Path) -> dict[str, str] | None:
    """Copy the graph into ``scratch``, where no collector can take it away, and return the versions that made it."""
    with contextlib.suppress(DamageError, OSError, KeyError):
        if manifest := store.get(job.graph_key):
            blob = manifest.blobs["graph"]
            if sha256_of(shutil.copyfile(store.blobs / blob.name, scratch / GRAPH)) == blob.sha256:
                store.record_use(manifest.key.id)
                return dict(manifest.details["versions"])
    return None


def _shipped_graph(job: Job, scratch: Path) -> dict[str, str] | None:
    """xz has a checksum, so a damaged one is exported like any other."""
    try:
        graph = lzma.decompress(shipped_path(job.graph_key).read_bytes())
        versions: dict[str, str] = json.loads((SHIPPED / "versions.json").read_bytes())
    except (OSError, ValueError, lzma.LZMAError):
        return None
    (scratch / GRAPH).write_bytes(graph)
    return versions


def fill_scratch(
    store: Store, job: Job, scratch: Path, log: Path, report: Reporter
) -> tuple[dict[str, str], dict[str, Path]]:
    """With the graph and any plugin libraries. Returns the versions that made the one, and the paths of the others."""
    versions = _cached_graph(store, job, scratch) or _export(store, job, scratch, log, report)
    return versions, _copy_libraries(job, scratch)


def _export(store: Store, job: Job, scratch: Path, log: Path, report: Reporter) -> dict[str, str]:
    with store.lock(job.graph_key, _waiting(job, report)):
        if versions := _cached_graph(store, job, scratch):
            return versions
        if not (versions := _shipped_graph(job, scratch)):
            with RESOURCES.hold(EXPORT_MEMORY, report):
                versions = run_child(f"{job.part}: exporting", log, report, export_graph, job, scratch)
        copy = shutil.copyfile(scratch / GRAPH, scratch / "published.onnx")
        store.publish(job.graph_key, {"graph": copy}, {"part": job.part, "versions": versions}, scratch)
        return versions


def _waiting(job: Job, report: Reporter) -> Callable[[], None]:
    notes = ["waiting for another build of the same thing"]

    def waiting() -> None:
        report.check()
        if notes:
            report("note", job.part, message=notes.pop())

    return waiting
