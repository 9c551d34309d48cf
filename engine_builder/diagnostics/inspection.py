"""Count the kernels, bytes and FLOPs of each part's plan, which is built with stand-in weights and thrown away."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_builder.builder.build import stage_graph
from engine_builder.builder.kernels import Kernel, count_by_kind, read_kernels
from engine_builder.builder.memory import check_build_ram
from engine_builder.builder.pool import RESOURCES, run_in_parallel
from engine_builder.builder.resolution import resolve
from engine_builder.builder.steps import GRAPH_FILE, PLAN_FILE, prepare_graph
from engine_builder.cache.jobs import Job
from engine_builder.cache.scratch import scratch_folder
from engine_builder.cache.store import Store
from engine_builder.core.child import run_child
from engine_builder.core.errors import BuildError
from engine_builder.core.events import Reporter
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import Profile, Range, shape_at
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.plans.cards import Card
from engine_builder.plans.roofline import PredictedTime, predict
from engine_builder.plans.shapes import choose_profile
from engine_builder.plans.weight_inputs import baked_weight_inputs
from engine_builder.weights.dtypes import DTYPE_NAMES, QUANT_MAX
from engine_builder.weights.layer_format import FP16_SUMS

_WINDOW_OFFSET = 16
"""Each stand-in weight starts this many values after the one before it, in the same array of noise."""


class Inspection(msgspec.Struct, frozen=True, kw_only=True):
    """The counts for one part.

    The fields from ``kernels`` to ``weight_copies`` describe the plan for the spec's ranges. Those after ``shape``
    describe a plan for that one shape, since the builder lists tensor sizes only when shapes are static.
    """

    part: str
    target: str
    kernels: int
    kinds: dict[str, int]
    """The number of kernels of each kind."""
    fused_attention: int
    unfused_attention: int
    copies: int
    attention_copies: int
    """The number of copies that only move Q, K, V or attention's result."""
    weight_copies: int
    """The number of kernels that copy a weight, or read only weights, as one that expands them from 8 bits would."""
    shape: dict[str, int]
    bytes_moved: int | None
    flops: int | None
    activation_bytes: int | None
    linear_flops: int | None = None
    flops_in_8_bits: int = 0
    weight_bytes: int = 0
    fp32_bytes: int = 0
    """The size of the large fp32 tensors that its kernels write."""
    predicted: PredictedTime = PredictedTime()
    predicted_with_fp32_sums: PredictedTime = PredictedTime()
    layers: int = 1
    """The number of layers that run on a block's plan. Every count here is for one of them."""


def whole_jobs(spec: Spec, store: Store, size: Size | None, report: Reporter) -> list[tuple[Job, dict[str, int]]]:
    """Return each part's job, with its lengths at this image size or else at the size that its plan is tuned for.

    No count depends on the values of weights, so none are read or downloaded.
    """
    weightless_spec = dataclasses.replace(spec, swappable=True, split_weights=spec.swappable and spec.split_weights)
    resolved = resolve(weightless_spec, ModelOpener(store.memo), download=True, report=report)
    sides = size._asdict() if size else {}
    jobs = []
    for job in resolved.jobs.values():
        part_sides = {axis: side for axis, side in sides.items() if axis in job.profiles[0]}
        profile = job.profiles[choose_profile(job.part, job.network, job.profiles, part_sides, spec)]
        if not spec.swappable:
            check_build_ram(job.part, job.network, job.precision, job.quantization)
        jobs.append(
            (replace(job, swappable=spec.swappable, profiles=(profile,)), shape_at(profile, "opt") | part_sides)
        )
    return jobs


def inspect_jobs(
    jobs: Sequence[tuple[Job, dict[str, int]]], store: Store, card: Card, report: Reporter
) -> list[Inspection]:
    """Inspect each job at its lengths."""
    largest_first = sorted(jobs, key=lambda each: -len(each[0].network.weights()))
    tasks = [functools.partial(_inspect_part, store, job, shape, card) for job, shape in largest_first]
    inspections = {inspection.part: inspection for _, inspection in run_in_parallel(tasks, report)}
    return [inspections[job.part] for job, _ in jobs]


def _inspect_part(store: Store, job: Job, shape: dict[str, int], card: Card, report: Reporter) -> Inspection:
    log = store.logs / f"inspect-{job.graph_key.id}.log"
    with scratch_folder(store.scratch) as scratch:
        stage_graph(store, job, scratch, log, report)
        with RESOURCES.reserve(job.memory_bytes, report, gpu=job.target.backend == "tensorrt"):
            return run_child(f"{job.part}: inspecting", log, report, _compile_and_count, job, shape, card, scratch)


def _compile_and_count(report: Reporter, job: Job, shape: dict[str, int], card: Card, scratch: Path) -> Inspection:
    """Compile the part for its ranges and for the one shape, and count their kernels. This runs in a child process."""
    from engine_builder.builder.compile import Compilation, compile_plan

    report("started", job.part, "compile")
    plan = prepare_graph(job, scratch, {})
    baked_weights = {} if job.swappable else _stand_in_weights(job)

    def compile_for(profiles: tuple[Profile, ...]) -> Any:
        profiled_plan = replace(plan, profiles=profiles)
        compilation = Compilation(
            profiled_plan, scratch / GRAPH_FILE, baked_weights, job.optimization_level, job.workspace_limit, True
        )
        return compile_plan(compilation, scratch / PLAN_FILE, report)

    static_profiles = ({axis: Range(length, length, length) for axis, length in shape.items()},)
    dynamic_build = compile_for(job.profiles)
    static_build = dynamic_build if job.profiles == static_profiles else compile_for(static_profiles)
    if not dynamic_build.listings or not static_build.listings:
        raise BuildError("this TensorRT did not list its kernels. Its plans are not affected.")
    kernels = read_kernels(dynamic_build.listings[-1])
    static_kernels = read_kernels(static_build.listings[-1])
    sized_kernels = [kernel for kernel in static_kernels if kernel.bytes is not None]
    kinds = count_by_kind(kernels)
    fused_attention = kinds.get("attention", 0)
    weight_names = {weight.name for weight in plan.weight_inputs}
    report("finished", job.part, "compile")
    return Inspection(
        part=job.part,
        target=str(job.target),
        kernels=len(kernels),
        kinds=kinds,
        fused_attention=fused_attention,
        unfused_attention=max(0, dynamic_build.attention_layers - fused_attention),
        copies=sum(kernel.kind == "copy" for kernel in kernels),
        attention_copies=len(copies_for_attention(kernels)),
        weight_copies=sum(_copies_a_weight(kernel, weight_names) for kernel in kernels),
        shape=shape,
        bytes_moved=_bytes_moved(static_kernels),
        flops=static_build.flops,
        activation_bytes=static_build.activation_bytes,
        linear_flops=static_build.linear_flops,
        flops_in_8_bits=sum(kernel.flops_in_8_bits for kernel in static_kernels),
        weight_bytes=job.weight_bytes,
        fp32_bytes=sum(kernel.fp32_bytes for kernel in static_kernels),
        predicted=predict((kernel.work(_kinds_that_sum_in_fp16(job)) for kernel in sized_kernels), card),
        predicted_with_fp32_sums=predict((kernel.work(()) for kernel in sized_kernels), card),
    )


def _kinds_that_sum_in_fp16(job: Job) -> tuple[str, ...]:
    """Return the kinds of fp16 kernel that the job's graph does not ask to sum in fp32."""
    if isinstance(job.network, Block):
        return ("matmul",) if FP16_SUMS in job.network.arithmetics else ()
    return ("matmul", "convolution", *(() if job.network.needs_fp32_attention else ("attention",)))


def _copies_a_weight(kernel: Kernel, weight_names: set[str]) -> bool:
    """Say whether the kernel is a copy that reads a weight, or another kernel that reads nothing but weights."""
    if kernel.kind == "copy":
        return not weight_names.isdisjoint(kernel.reads)
    return bool(kernel.reads) and weight_names.issuperset(kernel.reads)


def _bytes_moved(kernels: list[Kernel]) -> int | None:
    """Add up the bytes that the kernels move. Return None if that is unknown for any of them."""
    total = 0
    for kernel in kernels:
        if kernel.bytes is None:
            return None
        total += kernel.bytes
    return total


def copies_for_attention(kernels: list[Kernel]) -> list[Kernel]:
    """Return the copies that only move Q, K, V or attention's result.

    A kernel's tensors are often views under other names, so names cannot identify these copies. Their position can:
    each lies between an attention kernel and one of the matrix products before or after it.
    """
    main_kernels = [kernel for kernel in kernels if kernel.kind not in ("scalar", "fill")]
    kinds = [kernel.kind for kernel in main_kernels]
    copies = []
    previous_kind = None  # This is the kind of the last kernel that was not a copy.
    for index, kernel in enumerate(main_kernels):
        if kernel.kind != "copy":
            previous_kind = kernel.kind
            continue
        next_kind = next((kind for kind in kinds[index:] if kind not in ("copy", "matmul")), None)
        moves_result = previous_kind == "attention"
        moves_qkv = previous_kind == "matmul" and next_kind == "attention" and not _reads_plan_input(kernel)
        if moves_result or moves_qkv:
            copies.append(kernel)
    return copies


def _reads_plan_input(kernel: Kernel) -> bool:
    """Say whether the kernel reads an input of the plan. The builder puts ``_myl`` in the names of its own tensors."""
    return any("_myl" not in name for name in kernel.reads)


def _stand_in_weights(job: Job) -> dict[str, Any]:
    """Make weights that are overlapping windows on one array of noise, and so take little memory.

    No two are equal, or the builder would merge their layers.
    """
    import numpy as np

    from engine_builder.weights.arrays import numpy_type

    weights = baked_weight_inputs(job.network, job.quantization)
    sizes = [math.prod(weight.shape) for weight in weights]
    noise = np.random.default_rng(0).standard_normal(max(sizes) + _WINDOW_OFFSET * len(sizes), np.float32)
    noise_by_dtype = {}
    for dtype in {weight.dtype(job.precision) for weight in weights}:
        scale = 20 if dtype in QUANT_MAX else 0.02
        noise_by_dtype[dtype] = (noise * scale).astype(numpy_type(DTYPE_NAMES[dtype]))
    stand_ins = {}
    for index, weight in enumerate(weights):
        start = _WINDOW_OFFSET * index
        stand_ins[weight.name] = noise_by_dtype[weight.dtype(job.precision)][start : start + sizes[index]]
    return stand_ins
