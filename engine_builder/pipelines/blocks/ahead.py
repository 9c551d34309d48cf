"""Work out a model's block plans ahead of time, from its configs alone, with no GPU and no weights."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from engine_builder.builder.resolution import check_target_supports, profiles_for
from engine_builder.cache.store import Store
from engine_builder.core.errors import Error, InputError
from engine_builder.core.events import Reporter
from engine_builder.models.any_transformer import check_block_options, stock_pipeline_index
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex
from engine_builder.models.networks.flat_module import FlatModule
from engine_builder.models.networks.shapes import BATCH, shape_at
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.finding import find_denoisers
from engine_builder.pipelines.blocks.rehearsal import Rehearsal
from engine_builder.pipelines.blocks.weightless import fill_with_zeros, weightless_pipeline
from engine_builder.plans.target import Target, choose_target, stock_float_type
from engine_builder.runtime.reference import example_inputs
from engine_builder.runtime.runner import torch_type

_PROMPT = "a lighthouse at dusk"
_LONG_PROMPT = (
    "a tall white lighthouse on a rocky coast at dusk, with gulls above it and a small boat far out at sea, " * 2
)
_STEPS = 2
"""Some models call their blocks in one way in the first step, and in another afterwards."""


def rehearse(spec: Spec, store: Store, report: Reporter) -> Rehearsal:
    """Find the plans that ``accelerate`` would need for the model, at the spec's sizes and batch."""
    check_block_options(spec)
    target = choose_target(spec)
    check_target_supports(split_precision(spec.precision), target)
    report("note", message=f"Target: {target}")
    if index := stock_pipeline_index(spec, report):
        return _rehearse_pipeline(spec, index, target, stock_float_type(spec), report)
    return _rehearse_network(spec, store, target, report)


def _rehearse_network(spec: Spec, store: Store, target: Target, report: Reporter) -> Rehearsal:
    """Call the denoiser of a family that is described here. An alias then needs no download at all."""
    checkpoint = ModelOpener(store.memo).open(spec, with_weights=False, download=True, report=report)
    family = checkpoint.family
    network = checkpoint.networks[family.DENOISER]
    precision = family.precision(checkpoint, family.DENOISER, split_precision(spec.precision).float_type)
    module = FlatModule(network)
    fill_with_zeros(module.inner, torch_type(precision))
    rehearsal = Rehearsal({family.DENOISER: module.inner}, spec, target, report)
    for profile in profiles_for(network, spec, family.sides):
        shapes = [shape_at(profile, "opt") | {BATCH: rows} for rows in (1, profile[BATCH].max)]
        if spec.max_size or spec.ranges:
            shapes.append(shape_at(profile, "max"))
        for axes in shapes:
            inputs = example_inputs(network, precision, axes, torch.device("cpu"))
            rehearsal.run(functools.partial(module, *inputs.values()))
    return rehearsal


class _DenoisedError(Exception):
    """The pipeline has reached its VAE, so it will call no more blocks."""


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _DenoisedError


def _rehearse_pipeline(spec: Spec, index: PipelineIndex, target: Target, precision: str, report: Reporter) -> Rehearsal:
    try:
        pipeline = weightless_pipeline(index, torch_type(precision))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{spec.model}: diffusers cannot make its pipeline from its configs: {error}") from error
    pipeline.set_progress_bar_config(disable=True)
    for component in pipeline.components.values():
        if isinstance(component, torch.nn.Module) and hasattr(component, "decode"):
            vars(component)["decode"] = _stop
    rehearsal = Rehearsal(find_denoisers(pipeline), spec, target, report)
    first_error = None
    for arguments in _calls(spec, _parameter_names(pipeline, index)):
        try:
            rehearsal.run(functools.partial(pipeline, **arguments))
        except _DenoisedError:
            pass
        except Error:
            raise
        except (
            Exception
        ) as error:  # A pipeline may need an image, or take only one prompt. Each says so in its own way.
            first_error = first_error or f"{type(error).__name__}: {error}"
    if rehearsal.jobs:
        return rehearsal
    if first_error:
        raise InputError(
            f"{spec.model}: its pipeline failed on a plain prompt ({first_error}). "
            "accelerate() can build the plans during the first real call instead."
        )
    raise InputError(f"{spec.model} has no blocks that can be captured, so there is nothing to build.")


def _parameter_names(pipeline: Any, index: PipelineIndex) -> set[str]:
    if index.is_modular:
        return {parameter.name for parameter in pipeline.blocks.inputs}
    return set(inspect.signature(pipeline.__call__).parameters)


def _calls(spec: Spec, parameter_names: set[str]) -> Iterator[dict[str, Any]]:
    """Yield the arguments of the calls that users commonly make.

    A block's arguments may differ with an image, a negative prompt, no guidance, or prompts of unequal length.
    """
    sizes: list[Size | None] = [size for ends in spec.size_ranges for size in (ends.opt, ends.min, ends.max) if size]
    prompts: list[dict[str, Any]] = [{"prompt": _PROMPT}, {"prompt": [_PROMPT, _LONG_PROMPT]}]
    if "negative_prompt" in parameter_names:
        prompts.append({"prompt": _PROMPT, "negative_prompt": _LONG_PROMPT})
    if "guidance_scale" in parameter_names:
        prompts.append({"prompt": _PROMPT, "guidance_scale": 0.0})
    if spec.batch > 2:
        prompts.append({"prompt": [_PROMPT] * spec.batch})
    for size in dict.fromkeys(sizes or [None]):
        images: list[dict[str, Any]] = [{}]
        if "image" in parameter_names:
            images.append({"image": Image.new("RGB", size or (1024, 1024), "gray")})
        for image, prompt in itertools.product(images, prompts):
            arguments = {"num_inference_steps": _STEPS, **(size._asdict() if size else {}), **image, **prompt}
            yield {name: value for name, value in arguments.items() if name in parameter_names}
