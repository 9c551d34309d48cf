"""A family's stock diffusers pipeline, on any parts."""

from collections.abc import Mapping
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Parts
from engine_builder.families.family import Checkpoint
from engine_builder.pipelines.schedulers import make_scheduler
from engine_builder.spec import check_choice

TASKS = ("text2img", "img2img", "inpaint")


def check_task(checkpoint: Checkpoint, task: str) -> None:
    check_choice(task, "task", TASKS)
    if task != "inpaint" and checkpoint.family.pipeline().needs_mask(checkpoint):
        raise InputError(
            f"{checkpoint.name} is an inpainting model. It needs the inpaint task, with an image and a mask."
        )


def stock_pipeline(
    parts: Parts, task: str, tokenizers: Mapping[str, Any], controlled: bool, scheduler: str | None = None
) -> Any:
    checkpoint = parts.checkpoint
    check_task(checkpoint, task)
    chosen = make_scheduler(checkpoint.settings, scheduler)
    pipe = checkpoint.family.pipeline().make_pipeline(parts, task, tokenizers, chosen, controlled)
    pipe.set_progress_bar_config(disable=True)
    return pipe
