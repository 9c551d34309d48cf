"""Find the cached plan that serves a job."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.cache.jobs import Job
from engine_builder.cache.store import DamageError, Manifest, Store
from engine_builder.models.networks.shapes import profile_distance
from engine_builder.plans.plan import Engine, Plan, with_migrations


def lookup(store: Store, job: Job) -> Engine | None:
    """Return the cached plan with the job's key, or else the intact one that covers the job and is tuned nearest."""
    if job.awaits_download:
        return None
    found = (_lookup_one(layer, equivalent) for equivalent in job.equivalents for layer in store.layers)
    return next(filter(None, found), None)


def _lookup_one(store: Store, job: Job) -> Engine | None:
    key = job.key
    with contextlib.suppress(DamageError):
        if manifest := store.get(key):
            return engine_from_manifest(store, job, manifest, "cached")
    for manifest in rank_serving_plans(job, store.manifests(key.group)):
        with contextlib.suppress(DamageError):
            store.check(manifest)
            return engine_from_manifest(store, job, manifest, "cached")
    return None


def lookup_any(store: Store, job: Job, accept_earlier: bool = True) -> Engine | None:
    """Look up the job's plan and then, with ``accept_earlier``, the plan that an earlier release built for it."""
    candidates = [job, *job.earlier_revisions] if accept_earlier else [job]
    for candidate in candidates:
        if engine := lookup(store, candidate):
            return engine
    return None


def cached_entry(store: Store, job: Job) -> tuple[Store, Manifest] | None:
    """Return the layer and manifest of the plan that serves the job. It may lie in an earlier release's group."""
    engine = lookup_any(store, job)
    if engine is None:
        return None
    for layer, candidate in itertools.product(store.layers, (*job.equivalents, *job.earlier_revisions)):
        path = layer.entries / candidate.key.group / f"{engine.key}.json"
        if engine.path.parent == layer.blobs and (manifest := layer.read(path)):
            return layer, manifest
    return None


def rank_serving_plans(job: Job, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Return the manifests whose plans serve the job, best first. They must all come from the job's group."""
    ranked = []
    for manifest in manifests:
        with contextlib.suppress(DamageError):
            rank = _rank(job, manifest)
            if rank is not None:
                ranked.append((rank, manifest))
    ranked.sort(key=lambda pair: pair[0])
    return [manifest for _, manifest in ranked]


def _rank(job: Job, manifest: Manifest) -> tuple[tuple[float, float], bool, bool, int] | None:
    """Return a plan's sort key, or None if it cannot serve the job.

    The best plan is the one that is tuned nearest, then the one for this driver, then the one for this very GPU, and
    then the one for the fewest GPUs.
    """
    plan = plan_from_manifest(manifest)
    distance = profile_distance(plan.profiles, job.needed or job.profiles)
    if distance is None or (job.exact and plan.profiles != job.profiles):
        return None
    if not plan.target.serves(job.target):
        return None
    is_for_other_driver = plan.target.driver != job.target.driver
    if is_for_other_driver and not job.any_driver:
        return None
    if any(role not in manifest.blobs for role in _blob_roles(job)):
        return None
    is_portable = plan.target.gpu is None
    return distance, is_for_other_driver, is_portable, len(plan.target.capabilities)


def _blob_roles(job: Job) -> list[str]:
    """List the roles of the files that the job's entry must have, in the order of ``Engine.files``."""
    return ["plan", "graph", *job.libraries]


def plan_from_manifest(manifest: Manifest) -> Plan:
    """Return the plan that a manifest describes, or raise ``DamageError`` if it describes none."""
    try:
        return with_migrations(msgspec.convert(manifest.details, Plan))
    except msgspec.ValidationError as error:
        raise DamageError(f"its manifest does not describe a plan ({error})") from error


def engine_from_manifest(store: Store, job: Job, manifest: Manifest, status: str) -> Engine:
    """Return the engine that a cache entry gives for this job."""
    plan = replace(plan_from_manifest(manifest), part=job.part)  # Two ControlNets may share a plan.
    blobs = [manifest.blobs[role] for role in _blob_roles(job)]
    files = [(store.blobs / blob.name, blob.sha256) for blob in blobs]
    return engine_with_files(plan, manifest.key.id, status, manifest.blobs["plan"].size, files)


def engine_with_files(plan: Plan, key: str, status: str, size: int, files: Sequence[tuple[Path, str]]) -> Engine:
    """Make an engine of a plan and its files, which are paths with their SHA-256 in the order of ``Engine.files``."""
    fields = msgspec.structs.asdict(plan)
    fields["path"], fields["sha256"] = files[0]
    fields["graph_path"], fields["graph_sha256"] = files[1]
    return Engine(**fields, key=key, status=status, size=size, libraries=tuple(files[2:]))
