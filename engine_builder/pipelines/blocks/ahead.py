"""Work out a model's block plans ahead of time, from its configs alone, with no GPU and no weights."""

import contextlib
import functools
from typing import Any

import torch

from engine_builder.builder.resolution import profiles_for
from engine_builder.cache.store import Store
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.models.any_transformer import stock_pipeline_index
from engine_builder.models.checkpoints.pipeline_call import call_defaults, clip_length
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex
from engine_builder.models.networks.flat_module import FlatModule
from engine_builder.models.networks.shapes import BATCH, shape_at
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.finding import find_denoisers, find_vaes
from engine_builder.pipelines.blocks.memory import estimate_pipeline_memory, tuned_size
from engine_builder.pipelines.blocks.rehearsal import Rehearsal
from engine_builder.pipelines.blocks.usual_calls import try_each, usual_calls
from engine_builder.pipelines.blocks.weightless import fill_with_zeros, run_one_layer_of_each_kind, weightless_pipeline
from engine_builder.plans.target import Target, stock_float_type
from engine_builder.runtime.memory_estimate import estimate_memory
from engine_builder.runtime.memory_verdict import MemoryEstimate
from engine_builder.runtime.reference import example_inputs
from engine_builder.runtime.runner import torch_type


def rehearse(
    spec: Spec, store: Store, target: Target, report: Reporter, with_vae: bool = True
) -> tuple[Rehearsal, MemoryEstimate]:
    """Find the plans that ``accelerate`` would need for the model, at the spec's sizes and batch."""
    if index := stock_pipeline_index(spec, store.memo, report):
        return _rehearse_pipeline(spec, index, store, target, report, with_vae)
    return _rehearse_network(spec, store, target, report, with_vae)


def _rehearse_network(
    spec: Spec, store: Store, target: Target, report: Reporter, with_vae: bool
) -> tuple[Rehearsal, MemoryEstimate]:
    """Call the denoiser and the VAE of a family that is described here. An alias then needs no download at all."""
    checkpoint = ModelOpener(store.memo).open(spec, with_weights=False, download=True, report=report)
    family = checkpoint.family
    precision = family.precision(checkpoint, family.DENOISER, split_precision(spec.precision).float_type)
    halves = [part for part in family.AUTOENCODER if with_vae and part in checkpoint.networks]
    modules = {part: FlatModule(checkpoint.networks[part]) for part in (family.DENOISER, *halves)}
    for module in modules.values():
        fill_with_zeros(module.inner, torch_type(precision))
    denoisers = {family.DENOISER: modules[family.DENOISER].inner}
    rehearsal = Rehearsal(denoisers, {part: modules[part].inner for part in halves}, spec, target, store, report)
    for module in modules.values():
        for profile in profiles_for(module.network, spec, family.sides):
            batches = (1, profile[BATCH].max) if module.inner in denoisers.values() else (1, spec.batch)
            shapes = [shape_at(profile, "opt") | {BATCH: rows} for rows in batches]
            if spec.max_size or spec.ranges:
                shapes.append(shape_at(profile, "max"))
            for axes in shapes:
                inputs = example_inputs(module.network, precision, axes, torch.device("cpu"))
                rehearsal.run(functools.partial(module, *inputs.values()))
    return rehearsal, estimate_memory(spec, checkpoint, target)


class _DecodedError(Exception):
    """The pipeline is done with its VAE, so it will call no more blocks."""


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _DecodedError


def _decode_and_encode(vae: Any, *args: Any, **kwargs: Any) -> None:
    """A relative of the pipeline may start from an image, so the encoder is given what the decoder makes."""
    decoded = type(vae).decode(vae, *args, **kwargs)
    with contextlib.suppress(AttributeError, RuntimeError, TypeError, ValueError):
        vae.encode(decoded if isinstance(decoded, torch.Tensor) else decoded[0])
    raise _DecodedError


def _rehearse_pipeline(
    spec: Spec, index: PipelineIndex, store: Store, target: Target, report: Reporter, with_vae: bool
) -> tuple[Rehearsal, MemoryEstimate]:
    try:
        pipeline = weightless_pipeline(index, torch_type(stock_float_type(spec, target)))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{spec.model}: diffusers cannot make its pipeline from its configs: {error}") from error
    defaults = call_defaults(pipeline)
    frames = clip_length(defaults, spec.frames, spec.model)
    memory = estimate_pipeline_memory(pipeline.components, spec, tuned_size(spec, defaults), 1, frames, target)
    pipeline.set_progress_bar_config(disable=True)
    vaes = find_vaes(pipeline) if with_vae else {}
    for name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module) and hasattr(component, "decode"):
            vars(component)["decode"] = functools.partial(_decode_and_encode, component) if name in vaes else _stop
        elif isinstance(component, torch.nn.Module) and name.startswith("text_encoder"):
            run_one_layer_of_each_kind(component)
    rehearsal = Rehearsal(find_denoisers(pipeline), vaes, spec, target, store, report)
    rehearsal.modules_read.add(type(pipeline).__module__)
    sizes = [size for ends in spec.size_ranges for size in (ends.opt, ends.min, ends.max) if size]

    def run(arguments: dict[str, Any]) -> None:
        with contextlib.suppress(_DecodedError):
            rehearsal.run(functools.partial(pipeline, **arguments))

    errors = try_each(usual_calls(pipeline, sizes, spec.batch, spec.frames), run)
    if rehearsal.jobs:
        for failure in errors:
            rehearsal.warn(f"One of the sizes may have no plans, because the pipeline fails at it: {failure}")
        return rehearsal, memory
    if errors:
        raise InputError(
            f"{spec.model}: its pipeline failed on a plain prompt ({type(errors[0]).__name__}: {errors[0]}). "
            "accelerate() can build the plans during the first real call instead."
        )
    raise InputError(f"{spec.model} has no blocks that can be captured, so there is nothing to build.")
