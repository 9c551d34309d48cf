"""Make a family's stock diffusers pipeline, whether engines or torch run its parts."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import PipelineParts
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.options.values import check_choice
from engine_builder.pipelines.overrides import watch_pipelines
from engine_builder.pipelines.schedulers import make_scheduler
from engine_builder.pipelines.textual_inversion import link_tokenizers

TASKS = ("text2img", "img2img", "inpaint")


def check_task(checkpoint: Checkpoint, task: str) -> None:
    """Check that the model can do this task in a pipeline."""
    check_choice(task, "task", TASKS)
    if task not in checkpoint.family.pipeline().tasks:
        raise InputError(f"{checkpoint.family.title} draws from text alone here, so it takes no image to start from.")
    needed_parts = [part for part in checkpoint.family.networks if part not in checkpoint.family.OPTIONAL_PARTS]
    if missing_parts := [part for part in needed_parts if part not in checkpoint.networks]:
        raise InputError(
            f"A pipeline needs a whole model, and {checkpoint.name} has no {missing_parts[0]}. Use attach()."
        )
    if task == "text2img" and checkpoint.family.refines:
        raise InputError(f"{checkpoint.name} is a refiner. It needs the img2img task, with an image to finish.")
    if task != "inpaint" and checkpoint.family.pipeline().needs_mask(checkpoint):
        raise InputError(
            f"{checkpoint.name} is an inpainting model. It needs the inpaint task, with an image and a mask."
        )


def stock_pipeline(
    parts: PipelineParts, task: str, tokenizers: Mapping[str, Any], controlled: bool, scheduler: Any = None
) -> Any:
    """Return diffusers' pipeline for the task, running on these parts. ``controlled`` asks for its ControlNet form."""
    checkpoint = parts.checkpoint
    check_task(checkpoint, task)
    if scheduler is None:
        scheduler = make_scheduler(checkpoint.settings)
    watch_pipelines()
    pipe = checkpoint.family.pipeline().make_pipeline(parts, task, tokenizers, scheduler, controlled)
    pipe.set_progress_bar_config(disable=True)
    link_tokenizers(pipe, checkpoint)
    if not controlled:  # A ControlNet pipeline takes the size of its control image.
        _default_to_tuned_size(pipe, parts)
    return pipe


def _default_to_tuned_size(pipe: Any, parts: PipelineParts) -> None:
    """Make the size that the denoiser's plan was tuned for the pipeline's default.

    diffusers has a setting only for a square, so any other shape takes a subclass.
    """
    denoiser = parts.checkpoint.family.DENOISER
    pipeline_class = type(pipe)
    parameter_names = list(inspect.signature(pipe.__call__).parameters)
    if denoiser not in parts.profiles or "width" not in parameter_names:
        return
    size = {axis: parts.profiles[denoiser][0][axis].opt for axis in ("width", "height")}
    if size["width"] == size["height"]:
        pipe.default_sample_size = size["width"] // pipe.vae_scale_factor
        module = getattr(pipe, denoiser)
        module.replace_config({**module.config, "sample_size": pipe.default_sample_size})
        return

    @functools.wraps(pipeline_class.__call__)
    def call(self: Any, *args: Any, **options: Any) -> Any:
        arguments = dict(zip(parameter_names, args, strict=False)) | options
        for axis, tuned_length in size.items():
            arguments[axis] = arguments.get(axis) or tuned_length
        return pipeline_class.__call__(self, **arguments)

    pipe.__class__ = type(pipeline_class.__name__, (pipeline_class,), {"__call__": call})
