"""Get the plans that the cache lacks, from the remote or else by building them."""

import contextlib
import functools
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from engine_builder.builder.build import build_part
from engine_builder.builder.memory import check_build_ram
from engine_builder.builder.pool import run_in_parallel
from engine_builder.cache.collect import collect
from engine_builder.cache.explanation import explain_misses
from engine_builder.cache.jobs import Job, shipped_graph_path
from engine_builder.cache.lookup import lookup
from engine_builder.cache.remote.sharing import Puller
from engine_builder.cache.scratch import claim, scratch_folder
from engine_builder.cache.store import Store
from engine_builder.core.errors import (
    BuildError,
    CacheMissError,
    UnsupportedSystemError,
    explaining_missing_packages,
)
from engine_builder.core.events import Event, Reporter
from engine_builder.core.units import format_bytes
from engine_builder.models.spec import Spec
from engine_builder.plans.fit import check_can_build, quantization_warning
from engine_builder.plans.plan import Engine


@explaining_missing_packages()
def pull_or_build(
    store: Store, spec: Spec, missing: Collection[Job], cached: Iterable[Engine], build: bool, report: Reporter
) -> dict[str, Engine]:
    """Return an engine for each job that was looked up and missed. Without ``build``, only the remote is tried.

    ``cached`` are the request's other engines. They are kept from garbage collection while these are fetched.
    """
    puller = Puller(spec, store, report) if spec.remote else None
    if not build and puller is None:
        raise _miss_error(store, spec, missing, None)
    engines = {}
    keys = [job.key.id for job in missing] + [engine.key for engine in cached]
    with _claiming(store, keys) as scratch:
        for job in missing:
            engine = _pull(store, job, puller, accept_earlier=not build) if puller else None
            if engine:
                engines[job.part] = engine
                claim(scratch, engine.key)
        still_missing = [job for job in missing if job.part not in engines]
        if still_missing:
            if not build:
                raise _miss_error(store, spec, still_missing, puller)
            engines |= _build_all(store, still_missing, puller, report)
        _keep_to_limit(store, report)
    return engines


@contextlib.contextmanager
def _claiming(store: Store, keys: Iterable[str]) -> Iterator[Path]:
    """Keep garbage collection away from these entries. Yield the scratch folder that holds the claims."""
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_folder(store.scratch))
            for key in keys:
                claim(scratch, key)
        except OSError as error:
            raise BuildError(
                f"Cannot write to the cache at {store.folder}: {error.strerror}.", "Name another with --cache-dir."
            ) from error
        yield scratch


def _pull(store: Store, job: Job, puller: Puller, accept_earlier: bool) -> Engine | None:
    """Pull the job's plan. Failing that, an earlier release's plan may serve, from the cache or from the remote."""
    if engine := puller.pull_plan(job):
        return engine
    if not accept_earlier:
        return None
    for earlier_job in job.earlier_revisions:
        engine = lookup(store, earlier_job) or puller.pull_plan(earlier_job)
        if engine:
            return engine
    return None


def _miss_error(store: Store, spec: Spec, jobs: Collection[Job], puller: Puller | None) -> CacheMissError:
    """Return the error that says, for every part, why neither the cache nor the remote has its plan."""
    lines = [f"{spec.model} is not in the cache at {store.folder}:"]
    for part, explanation in explain_misses(store, jobs).items():
        lines.append(f"{explanation}. {puller.miss_reason(part)}" if puller else str(explanation))
    return CacheMissError("\n  ".join(lines))


def _build_all(store: Store, jobs: Sequence[Job], puller: Puller | None, report: Reporter) -> dict[str, Engine]:
    """Build the jobs in parallel, after checking that this machine has the driver, the RAM and the disk for them."""
    explanations = explain_misses(store, jobs)
    for job in jobs:
        check_can_build(job.target, job.device)
        if not job.swappable:
            check_build_ram(job.part, job.network, job.precision, job.quantization)
    _check_disk_space(store, jobs)
    for job in jobs:
        why = explanations[job.part]
        differences = tuple(difference.field for difference in why.differences)
        report.send(Event("note", job.part, "build", f"building: {why.reason}", differences=differences))
        if warning := quantization_warning(job.target, job.quantization):
            report.warn(warning, job.part)
        needs_export = not job.network.SKETCHED and not shipped_graph_path(job.graph_key).exists()
        if puller and needs_export:
            puller.pull_entry(job.graph_key, job.part)
    store.memo.save()
    largest_first = sorted(jobs, key=lambda job: -len(job.network.weights()))
    tasks = [functools.partial(build_part, store, job) for job in largest_first]
    return {engine.part: engine for _, engine in run_in_parallel(tasks, report)}


def _keep_to_limit(store: Store, report: Reporter) -> None:
    """Collect garbage, if the cache has been given a standing limit on its size."""
    limit = store.standing_limit()
    if limit is None:
        return
    kept_bytes = collect(store, limit).kept_bytes
    if kept_bytes > limit:
        report.warn(
            f"The cache holds {format_bytes(kept_bytes)}, and cannot keep to its limit of {format_bytes(limit)}: "
            "these engines, and any that are pinned or in use, take more."
        )


def _check_disk_space(store: Store, jobs: Sequence[Job]) -> None:
    needed_bytes = sum(job.disk_bytes for job in jobs)
    free_bytes = shutil.disk_usage(store.existing_ancestor()).free
    if needed_bytes > free_bytes:
        raise UnsupportedSystemError(
            f"The plans need about {format_bytes(needed_bytes)}, "
            f"and the disk of {store.folder} has {format_bytes(free_bytes)} free.",
            "Free some (trt-build gc --max-size SIZE), or use another --cache-dir.",
        )
