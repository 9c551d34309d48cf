"""Predict the time of one denoising step on plans and in the host's eager code, for ``trt-build inspect``."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from engine_builder.cache.jobs import Job
from engine_builder.cache.store import Store
from engine_builder.core.events import Reporter
from engine_builder.diagnostics.inspection import Inspection, inspect_jobs, whole_jobs
from engine_builder.models.networks.mmdit import MMDiT
from engine_builder.models.networks.unet import UNetBase
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.plans.cards import Card
from engine_builder.plans.roofline import PredictedTime, predict
from engine_builder.plans.target import Target

if TYPE_CHECKING:
    from engine_builder.pipelines.blocks.rehearsal import StepCall


class StepPrediction(msgspec.Struct, frozen=True, kw_only=True):
    card: str
    plans: PredictedTime
    host: PredictedTime
    speedup: float
    speedup_with_fp32_sums: float
    """What is left of ``speedup`` if TensorRT does not sum fp16 products in fp16, which only a GPU can show."""
    arithmetic: str


class Inspected(NamedTuple):
    parts: list[Inspection]
    step: StepPrediction | None
    """This is None if no denoiser was inspected."""


def _step(
    card: Card, parts: Sequence[Inspection], between: PredictedTime, host: PredictedTime, arithmetic: str
) -> StepPrediction:
    plans = sum((part.predicted * part.layers for part in parts), between)
    with_fp32_sums = sum((part.predicted_with_fp32_sums * part.layers for part in parts), between)
    return StepPrediction(
        card=card.name,
        plans=plans,
        host=host,
        speedup=host.total_ms / plans.total_ms,
        speedup_with_fp32_sums=host.total_ms / with_fp32_sums.total_ms,
        arithmetic=arithmetic,
    )


def inspect_whole(spec: Spec, store: Store, size: Size | None, card: Card, report: Reporter) -> Inspected:
    """Inspect each part of the spec. A step is one call of its denoiser and of any ControlNets."""
    jobs = whole_jobs(spec, store, size, report)
    parts = inspect_jobs(jobs, store, card, report)
    in_step = [
        (job, part) for (job, _), part in zip(jobs, parts, strict=True) if isinstance(job.network, UNetBase | MMDiT)
    ]
    if not in_step:
        return Inspected(parts, None)
    host = sum((_eager_time(job, part.shape, card) for job, part in in_step), PredictedTime())
    arithmetic = " and ".join(sorted({job.quantization or job.precision for job, _ in in_step}))
    return Inspected(parts, _step(card, [part for _, part in in_step], PredictedTime(), host, arithmetic))


def _eager_time(job: Job, shape: dict[str, int], card: Card) -> PredictedTime:
    import torch

    from engine_builder.graphs.capture.eager_work import count_kernels
    from engine_builder.models.networks.flat_module import FlatModule
    from engine_builder.runtime.runner import torch_type

    module = FlatModule(job.network).to(torch_type(job.precision))
    declared = job.network.inputs(job.precision)
    inputs = [torch.empty(tensor.shape(shape), dtype=torch_type(tensor.dtype), device="meta") for tensor in declared]
    return predict(count_kernels(lambda: module(*inputs)), card)


def inspect_blocks(
    calls: Sequence["StepCall"], spec: Spec, target: Target, store: Store, card: Card, report: Reporter, attention: str
) -> Inspected:
    """Inspect the plans of one step's blocks, each in the form that this card would try first."""
    from engine_builder.graphs.capture.eager_work import with_eager_work
    from engine_builder.pipelines.blocks.forms import forms_of
    from engine_builder.pipelines.blocks.jobs import block_jobs, numbered
    from engine_builder.pipelines.blocks.prediction import BlockWork

    jobs = []
    layer_counts = []
    plan_counts: Counter[str] = Counter()
    between = host = PredictedTime()
    arithmetics: set[str] = set()
    for each in calls:
        counted = with_eager_work(each.call, each.capture, each.axes)
        work = BlockWork(each.call, counted, each.axes, attention)
        form = work.fastest(forms_of(each.capture, each.call, each.axes, card), card)
        for job in block_jobs(each.name, form, each.axes, spec, target):
            shape = {axis: each.axes[axis] for axis in job.profiles[0]}
            jobs.append((replace(job, part=numbered(each.name, plan_counts[each.name])), shape))
            plan_counts[each.name] += 1
            layer_counts.append(each.layers)
        between += work.between_plans(card) * each.layers
        # A host that has not been asked for 8 bits runs in 16.
        stock = BlockWork(each.call._replace(formats={}), counted, each.axes, attention) if spec.precision else work
        host += stock.in_the_host(card) * each.layers
        arithmetics |= form.arithmetics
    inspections = inspect_jobs(jobs, store, card, report)
    parts = [replace(part, layers=layers) for part, layers in zip(inspections, layer_counts, strict=True)]
    return Inspected(parts, _step(card, parts, between, host, " and ".join(sorted(arithmetics))))
