"""Make the jobs for the pieces of a captured block, and get their engines from the cache, a remote or a build."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from engine_builder.cache.jobs import USUAL_WORKSPACE_BYTES, Job
from engine_builder.cache.lookup import lookup
from engine_builder.cache.store import Store
from engine_builder.core.events import Reporter
from engine_builder.models.networks.shapes import Range
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine
from engine_builder.plans.target import Target, detect_gpus
from engine_builder.weights.layer_format import most_demanding

if TYPE_CHECKING:
    from engine_builder.pipelines.blocks.forms import Form

_SCRATCH_SHARE = 6e9 / USUAL_WORKSPACE_BYTES
"""A plan's ranges stop where its working memory would take this much of the builder's limit."""
_ROOM_ABOVE_THE_CALL = 1.25
"""If the call itself needs more than that, the ranges still leave room for a longer prompt."""


def block_jobs(name: str, form: "Form", axes: Mapping[str, int], spec: Spec, target: Target) -> list[Job]:
    """Return a job for a wide plan of each piece, tuned for these lengths. Any cached plan that takes them serves."""
    shape_rules = form.capture.shape_rules
    call_bytes = int(_ROOM_ABOVE_THE_CALL * shape_rules.scratch_bytes(axes) / _SCRATCH_SHARE)
    workspace_bytes = max(USUAL_WORKSPACE_BYTES, call_bytes, own_gpu_memory(target, spec.device))
    profile = shape_rules.wide_profile(axes, int(_SCRATCH_SHARE * workspace_bytes), form.capture.is_convolutional)
    return [
        block_job(
            spec,
            target,
            part=numbered(name, index),
            network=network,
            precision=piece.precision,
            quantization=most_demanding(layer_format for _, layer_format in network.formats),
            profiles=({axis: profile[axis] for axis in piece.axes},),
            needed=({axis: Range(axes[axis], axes[axis], axes[axis]) for axis in piece.axes},),
            captured_graph=piece.graph,
            workspace_bytes=workspace_bytes,
        )
        for index, (piece, network) in enumerate(zip(form.capture.pieces, form.networks, strict=True))
    ]


def numbered(name: str, index: int) -> str:
    """Return the name of one of the plans of a kind of block, such as ``WanBlock#2``."""
    return f"{name}#{index + 1}" if index else name


def own_gpu_memory(target: Target, device: int) -> int:
    """Return the memory of this machine's GPU, if the plans are for it alone."""
    gpus = detect_gpus().devices if target.gpu else ()
    return gpus[device].memory if device < len(gpus) and gpus[device].name == target.gpu else 0


def block_job(spec: Spec, target: Target, **fields: Any) -> Job:
    return Job(
        model=str(spec.model),
        target=target,
        optimization_level=spec.optimization_level,
        swappable=True,
        device=spec.device,
        any_driver=spec.any_driver,
        **fields,
    )


def cached_blocks(store: Store, jobs: Iterable[Job]) -> dict[str, Engine]:
    return {job.part: engine for job in jobs if (engine := lookup(store, job))}


def ensure_blocks(store: Store, spec: Spec, jobs: Sequence[Job], build: bool, report: Reporter) -> dict[str, Engine]:
    """Return each job's engine by its part. Without ``build``, a miss in the cache and the remote is an error."""
    engines = cached_blocks(store, jobs)
    if missing := [job for job in jobs if job.part not in engines]:
        from engine_builder.builder.ensure import pull_or_build

        engines |= pull_or_build(store, spec, missing, list(engines.values()), build, report)
    for engine in engines.values():
        store.record_use(engine.key, str(spec.model))
    return {job.part: engines[job.part] for job in jobs}
