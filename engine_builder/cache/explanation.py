"""Explain why a job is a cache hit or a miss."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_builder.cache.jobs import EARLIER_PLAN_REVISIONS, UNSAFE_ATTENTION, Job
from engine_builder.cache.lookup import lookup
from engine_builder.cache.store import DamageError, Key, Manifest, Store
from engine_builder.models.networks.shapes import Range

_MAX_DIFFERENCES_SHOWN = 4
_OUTDATED_BLOCK = (
    "an earlier release's plan is cached, but its ranges may need more memory than a GPU has, and it ignores the "
    "host's choice of attention"
)


class Difference(msgspec.Struct, frozen=True):
    """A difference is one field in which a cached plan's key is not the one that was asked for."""

    field: str
    cached: str
    wanted: str

    def __str__(self) -> str:
        return f"{self.field} {self.cached} -> {self.wanted}"


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """An explanation says whether the cache has a plan for one part, and why."""

    part: str
    hit: bool
    key: str | None
    """The key of the entry that serves, or that a build would make. It is None until the weights are downloaded."""
    reason: str
    nearest: str | None = None
    """The key of the cached plan that comes nearest to serving a miss. ``differences`` says how it differs."""
    differences: tuple[Difference, ...] = ()
    disk_bytes: int = 0
    """An estimate of what a build would add to the cache."""
    remote: bool = False
    """This is True if the spec's remote has a plan that serves the part."""
    swappable: bool = False
    """This is True if a baked plan was asked for, and a cached swappable plan would serve instead."""
    weight_bytes: int = 0
    """The GPU memory that the part's weights take."""
    working_bytes: int = 0
    """An estimate, from above, of the GPU memory that a call at the tuned size needs beside the weights."""

    def __str__(self) -> str:
        return f"{self.part}: {self.reason}"


def explain_jobs(store: Store, jobs: Collection[Job]) -> dict[str, Explanation]:
    """Look up each job, and say why it is a hit or a miss."""
    hits = {}
    for job in jobs:
        if engine := lookup(store, job):
            reason = "cached" if engine.key == job.key.id else "covered by a cached plan"
            hits[job.part] = Explanation(part=job.part, hit=True, key=engine.key, reason=reason)
    missed_jobs = [job for job in jobs if job.part not in hits]
    explanations = hits | explain_misses(store, missed_jobs)
    return {job.part: explanations[job.part] for job in jobs}


def explain_misses(store: Store, jobs: Collection[Job]) -> dict[str, Explanation]:
    """Say why each of these jobs, which have been looked up already, is a miss."""
    if not jobs:
        return {}
    cached_plans = [manifest for manifest in store.manifests() if manifest.key.kind == "plan"]
    explanations = {}
    for job in jobs:
        miss = _explain_miss(store, job, cached_plans)
        if not job.swappable and lookup(store, job.as_swappable):
            miss = replace(miss, swappable=True, reason=f"{miss.reason}. With --swappable, a cached plan would serve")
        explanations[job.part] = miss
    return explanations


def _explain_miss(store: Store, job: Job, cached_plans: list[Manifest]) -> Explanation:
    """Give the first reason that applies: no weights, a damaged entry, an earlier release's plan, or another key."""
    key = job.key
    miss = functools.partial(Explanation, part=job.part, hit=False, key=key.id, disk_bytes=job.disk_bytes)
    if job.awaits_download:
        return miss(reason="its weights have not been downloaded", key=None)
    try:
        store.get(key)
    except DamageError as damage:
        return miss(reason=f"the cached entry is unusable: {damage}", nearest=key.id)

    wanted_fields = _flat_fields(key)
    for earlier_job in job.released_jobs:
        if engine := lookup(store, earlier_job):
            reason = UNSAFE_ATTENTION if earlier_job.may_overflow else EARLIER_PLAN_REVISIONS[earlier_job.revision or 0]
            differences = _differences(_flat_fields(earlier_job.key), wanted_fields)
            return miss(reason=reason, nearest=engine.key, differences=differences)

    candidates = [manifest for manifest in cached_plans if _network_kind(manifest.key) == _network_kind(key)]
    if not candidates:
        if outdated := next((manifest for manifest in cached_plans if _is_outdated_block(manifest, job)), None):
            return miss(reason=_OUTDATED_BLOCK, nearest=outdated.key.id)
        return miss(reason="not built yet")
    nearest = _nearest_plan(candidates, wanted_fields)
    differences = _differences(_flat_fields(nearest.key), wanted_fields)
    try:
        store.check(nearest)
    except DamageError as damage:
        return miss(reason=f"the nearest entry is unusable: {damage}", nearest=nearest.key.id, differences=differences)
    return miss(reason=_summarize(differences), nearest=nearest.key.id, differences=differences)


def _is_outdated_block(manifest: Manifest, job: Job) -> bool:
    """Say whether this is an earlier release's plan for the job's kind of block."""
    network = manifest.key.identity["graph"]["network"]
    names = {str(part).partition("#")[0] for part in (manifest.details.get("part"), job.part)}
    return network["kind"] == "block" and "block revision" not in network and len(names) == 1


def _network_kind(key: Key) -> Any:
    """Return what two plans must share to be worth comparing. For a block, that is its whole graph."""
    network = key.identity["graph"]["network"]
    return network["kind"], network.get("digest")


def _nearest_plan(candidates: list[Manifest], wanted_fields: Mapping[str, str]) -> Manifest:
    """Return the plan whose key differs in the fewest fields. The newest wins a tie."""

    def rank(manifest: Manifest) -> tuple[int, int]:
        differences = _differences(_flat_fields(manifest.key), wanted_fields)
        return len(differences), -manifest.created

    return min(candidates, key=rank)


def _summarize(differences: tuple[Difference, ...]) -> str:
    if not differences:  # The job's own plan has appeared since it was looked up.
        return "it was being published"
    summary = ", ".join(str(difference) for difference in differences[:_MAX_DIFFERENCES_SHOWN])
    if len(differences) > _MAX_DIFFERENCES_SHOWN:
        summary += f" and {len(differences) - _MAX_DIFFERENCES_SHOWN} more"
    return summary


def _flat_fields(key: Key) -> dict[str, str]:
    """Flatten a plan's key into text fields, under the names that users know. Empty fields are left out."""
    graph = dict(key.identity["graph"])
    target = dict(key.identity["target"])
    options = dict(key.identity["options"])
    fields = dict(graph.pop("network"))
    fields["graph revision"] = graph.pop("revision")
    fields["plan revision"] = options.pop("revision")
    fields["TensorRT"] = target.pop("version")
    fields["weights"] = (key.identity["weights"] or "none")[:12]
    fields |= graph | target | options
    fields["plugins"] = [digest[:8] for digest in fields["plugins"]]
    fields["GPUs"] = key.variant["capabilities"]
    fields |= {name: key.variant[name] for name in ("gpu", "multiprocessors") if name in key.variant}
    fields["driver"] = key.variant["driver"]
    profiles = key.variant["profiles"]
    for axis in profiles[0]:
        fields[axis] = " + ".join(_describe_range(Range(*profile[axis])) for profile in profiles)
    return {name: _describe_value(value) for name, value in fields.items() if value not in (None, (), [])}


def _describe_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)


def _describe_range(bounds: Range) -> str:
    return str(bounds) if bounds.min == bounds.max else f"{bounds} (best at {bounds.opt})"


def _differences(cached: Mapping[str, str], wanted: Mapping[str, str]) -> tuple[Difference, ...]:
    """Compare the flat fields of two keys, in the order of the wanted key."""
    names = {**wanted, **cached}
    is_portable_for_one_gpu = wanted["backend"] == "rtx" and "gpu" in wanted and "gpu" not in cached
    if is_portable_for_one_gpu and wanted["GPUs"] in cached["GPUs"].split(","):
        # This portable plan serves the GPU, so the reason for the miss lies elsewhere.
        names = {name: value for name, value in names.items() if name not in ("GPUs", "gpu", "multiprocessors")}
    differences = []
    for name in names:
        if cached.get(name) != wanted.get(name):
            differences.append(Difference(name, cached.get(name, "none"), wanted.get(name, "none")))
    return tuple(differences)
