"""A family's stock diffusers pipeline, on any parts."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Adapter, Parts, refusal
from engine_builder.families.family import Checkpoint
from engine_builder.pipelines.schedulers import make_scheduler
from engine_builder.spec import check_choice

TASKS = ("text2img", "img2img", "inpaint")


def check_task(checkpoint: Checkpoint, task: str) -> None:
    check_choice(task, "task", TASKS)
    if task not in checkpoint.family.pipeline().TASKS:
        raise InputError(f"{checkpoint.family.title} draws from text alone here, so it takes no image to start from.")
    if absent := [part for part in checkpoint.family.networks if part not in checkpoint.networks]:
        raise InputError(f"A pipeline needs a whole model, and {checkpoint.name} has no {absent[0]}. Use attach().")
    if task != "inpaint" and checkpoint.family.pipeline().needs_mask(checkpoint):
        raise InputError(
            f"{checkpoint.name} is an inpainting model. It needs the inpaint task, with an image and a mask."
        )


def stock_pipeline(
    parts: Parts, task: str, tokenizers: Mapping[str, Any], controlled: bool, scheduler: Any = None
) -> Any:
    checkpoint = parts.checkpoint
    check_task(checkpoint, task)
    chosen = make_scheduler(checkpoint.settings) if scheduler is None else scheduler
    pipe = checkpoint.family.pipeline().make_pipeline(parts, task, tokenizers, chosen, controlled)
    pipe.set_progress_bar_config(disable=True)
    guard_methods(pipe, checkpoint, [name for name, part in pipe.components.items() if isinstance(part, Adapter)])
    return pipe


def guard_methods(pipe: Any, checkpoint: Checkpoint, replaced: Collection[str]) -> list[str]:
    """Refuse the pipeline's methods that would reach into these components, or pass over them. Returns their names.

    They must be stopped here: by the time that one calls a component, it may have changed the tokenizer or another.
    """
    family = checkpoint.family
    reach = {
        r"(load|fuse|enable)_lora\w*|set_adapters|set_lora_device": {family.DENOISER, *family.TOKENIZERS},
        r"load_textual_inversion": set(family.TOKENIZERS),
        r"load_ip_adapter|set_ip_adapter_scale|enable_freeu": {family.DENOISER},
        r"save_pretrained|push_to_hub|enable_\w*offload": set(replaced),
    }
    guarded = []
    for pattern, components in reach.items():
        if owners := sorted(components.intersection(replaced)):
            for name in filter(re.compile(pattern).fullmatch, dir(type(pipe))):
                vars(pipe)[name] = refusal(name, f"This pipeline's {owners[-1]}")
                guarded.append(name)
    return guarded
