"""Build one part: get its graph, compile it in a child process, try the plan, and publish it."""

import contextlib
import json
import lzma
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.builder.pool import RESOURCES
from engine_builder.builder.steps import GRAPH_FILE, PLAN_FILE, compile_graph, export_graph, library_path
from engine_builder.builder.trial import can_try_on_gpu, try_plan
from engine_builder.cache.jobs import SHIPPED_GRAPHS, Job, shipped_graph_path
from engine_builder.cache.lookup import engine_from_manifest, lookup
from engine_builder.cache.scratch import scratch_folder
from engine_builder.cache.store import DamageError, Store
from engine_builder.core.child import run_child
from engine_builder.core.errors import BuildError, BuildMemoryError, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import sha256_of
from engine_builder.plans.plan import Engine, Plan
from engine_builder.weights.in_memory import spill_to_file
from engine_builder.weights.weight import check_unchanged, sources_of

EXPORT_MEMORY_BYTES = 1_000_000_000
"""The bytes of RAM that are reserved for an export, and for the trial of a plan."""


def build_part(store: Store, job: Job, report: Reporter) -> Engine:
    """Build the job's plan, unless another process has published it by the time that its lock is ours."""
    try:
        with store.lock(job.key, _waiting_callback(job, report)):
            return lookup(store, job) or _build(store, job, report)
    except OSError as error:
        raise BuildError(
            f"{job.part}: cannot write to the cache at {store.folder}: {error.strerror or error}. "
            "Nothing was published."
        ) from error


def ensure_graph(store: Store, job: Job, report: Reporter) -> None:
    """Put the job's graph in the cache, if it is not there yet, without building a plan."""
    log = store.logs / f"{job.graph_key.id}.log"
    with scratch_folder(store.scratch) as scratch:
        _make_and_publish_graph(store, job, scratch, log, report)


def _build(store: Store, job: Job, report: Reporter) -> Engine:
    log = store.logs / f"{job.key.id}.log"
    original_weights = job.weights
    with scratch_folder(store.scratch) as scratch:
        job = _with_weights_on_disk(job, scratch)
        versions, libraries = stage_graph(store, job, scratch, log, report)
        try:
            plan = _compile_and_try(store, job, scratch, versions, log, report)
        except BuildError as error:
            check_unchanged(original_weights)  # If a file has changed, that is the likelier cause.
            if isinstance(error, BuildMemoryError) and not job.swappable:
                raise BuildError(error.problem, "A --swappable plan needs far less.") from error
            raise
        check_unchanged(original_weights)
        report("started", job.part, "publish")
        files = {"plan": scratch / PLAN_FILE, "graph": scratch / GRAPH_FILE, **libraries}
        manifest = store.publish(job.key, files, msgspec.to_builtins(plan), scratch)
    with contextlib.suppress(OSError):
        log.unlink()  # Only a failed build keeps its log.
    report("finished", job.part, "publish")
    return engine_from_manifest(store, job, manifest, "built")


def _with_weights_on_disk(job: Job, scratch: Path) -> Job:
    """Write the job's weights into ``scratch`` if any of them is in memory, where a child process cannot read it."""
    if not job.weights or all(source.state for source in sources_of(job.weights)):
        return job
    precision = "fp32" if job.quantization else job.precision
    return replace(job, weights=spill_to_file(job.weights, precision, scratch / "weights"))


def _compile_and_try(
    store: Store, job: Job, scratch: Path, versions: dict[str, str], log: Path, report: Reporter
) -> Plan:
    """Compile the graph in one child process, and try the plan in another if this machine has a GPU for it."""
    with RESOURCES.reserve(job.memory_bytes, report, gpu=job.target.backend == "tensorrt"):
        plan = run_child(f"{job.part}: compiling", log, report, compile_graph, job, scratch, store.folder, versions)
    if can_try_on_gpu(job):
        with RESOURCES.reserve(EXPORT_MEMORY_BYTES, report, gpu=True):
            run_child(f"{job.part}: its trial", log, report, try_plan, job, plan, scratch / PLAN_FILE, store.folder)
    return plan


def stage_graph(
    store: Store, job: Job, scratch: Path, log: Path, report: Reporter
) -> tuple[dict[str, str], dict[str, Path]]:
    """Put the job's graph and plugin libraries in ``scratch``.

    Return the versions of the packages that exported the graph, and the paths of the libraries by their roles.
    """
    versions = _copy_cached_graph(store, job, scratch)
    if versions is None:
        versions = _make_and_publish_graph(store, job, scratch, log, report)
    return versions, _copy_libraries(job, scratch)


def _make_and_publish_graph(store: Store, job: Job, scratch: Path, log: Path, report: Reporter) -> dict[str, str]:
    """Unpack or export the graph into ``scratch``, publish a copy, and return the versions that made it."""
    with store.lock(job.graph_key, _waiting_callback(job, report)):
        versions = _copy_cached_graph(store, job, scratch)
        if versions is not None:  # Another process has published it meanwhile.
            return versions
        if job.captured_graph:
            (scratch / GRAPH_FILE).write_bytes(job.captured_graph)
            versions = {}
        else:
            versions = _unpack_shipped_graph(job, scratch)
        if versions is None:
            with RESOURCES.reserve(EXPORT_MEMORY_BYTES, report):
                versions = run_child(f"{job.part}: exporting", log, report, export_graph, job, scratch)
        copy = shutil.copyfile(scratch / GRAPH_FILE, scratch / "published.onnx")
        store.publish(job.graph_key, {"graph": copy}, {"part": job.part, "versions": versions}, scratch)
        return versions


def _copy_cached_graph(store: Store, job: Job, scratch: Path) -> dict[str, str] | None:
    """Copy the cached graph into ``scratch``, where no collector can take it away.

    Return the versions that made it, or None if the cache has no intact graph.
    """
    with contextlib.suppress(DamageError, OSError, KeyError):
        if manifest := store.get(job.graph_key):
            blob = manifest.blobs["graph"]
            copy = shutil.copyfile(store.blobs / blob.name, scratch / GRAPH_FILE)
            if sha256_of(copy) == blob.sha256:
                store.record_use(manifest.key.id)
                return dict(manifest.details["versions"])
    return None


def _unpack_shipped_graph(job: Job, scratch: Path) -> dict[str, str] | None:
    """Unpack the package's copy of the graph into ``scratch``. Return the versions that made it, or None without one.

    The xz format has a checksum, so a damaged copy counts as missing, and the graph is exported like any other.
    """
    try:
        graph = lzma.decompress(shipped_graph_path(job.graph_key).read_bytes())
        versions: dict[str, str] = json.loads((SHIPPED_GRAPHS / "versions.json").read_bytes())
    except (OSError, ValueError, lzma.LZMAError):
        return None
    (scratch / GRAPH_FILE).write_bytes(graph)
    return versions


def _copy_libraries(job: Job, scratch: Path) -> dict[str, Path]:
    """Copy the job's plugin libraries into ``scratch``, and check that they are still the ones in its key."""
    copies = {}
    for role, library in job.libraries.items():
        copies[role] = shutil.copyfile(library.path, library_path(scratch, role))
        if sha256_of(copies[role]) != library.sha256:
            raise InputError(f"{library.path} changed while it was in use. Run again once it is complete.")
    return copies


def _waiting_callback(job: Job, report: Reporter) -> Callable[[], None]:
    """Return the function to call while waiting for a lock. It checks for cancellation, and reports the wait once."""
    has_reported = False

    def while_waiting() -> None:
        nonlocal has_reported
        report.check()
        if not has_reported:
            has_reported = True
            report("note", job.part, message="waiting for another build of the same thing")

    return while_waiting
