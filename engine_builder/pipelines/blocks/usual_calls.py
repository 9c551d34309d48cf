"""The calls that users commonly make of a pipeline, for which plans are got ahead of time."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from PIL import Image

from engine_builder.core.errors import Error, is_out_of_memory
from engine_builder.models.checkpoints.pipeline_call import FRAME_ARGUMENTS, call_defaults
from engine_builder.models.options.sizes import Size

_PROMPT = "a lighthouse at dusk"
_LONG_PROMPT = (
    "a tall white lighthouse on a rocky coast at dusk, with gulls above it and a small boat far out at sea, " * 2
)
_STEPS = 2
"""Some models call their blocks in one way in the first step, and in another afterwards."""


def usual_calls(pipeline: Any, sizes: Sequence[Size], batch: int, frames: int | None = None) -> list[dict[str, Any]]:
    """Return the arguments of each call. With no sizes, the pipeline chooses one.

    A block's arguments may differ with an image, a negative prompt, no guidance, or prompts of unequal length.
    """
    names = call_defaults(pipeline)
    prompts: list[dict[str, Any]] = [{"prompt": _PROMPT}, {"prompt": [_PROMPT, _LONG_PROMPT]}]
    if "negative_prompt" in names:
        prompts.append({"prompt": _PROMPT, "negative_prompt": _LONG_PROMPT})
    if "guidance_scale" in names:
        prompts.append({"prompt": _PROMPT, "guidance_scale": 0.0})
    if batch > 2:
        prompts.append({"prompt": [_PROMPT] * batch})
    calls = []
    for size in dict.fromkeys(sizes) or [None]:
        images: list[dict[str, Any]] = [{}]
        if "image" in names:
            picture = Image.new("RGB", size or (1024, 1024), "gray")
            images.append({"image": picture, "mask_image": picture, "strength": 1.0})
        for image, prompt in itertools.product(images, prompts):
            arguments = {"num_inference_steps": _STEPS, "generator": torch.Generator(), "output_type": "latent"}
            is_a_full_batch = isinstance(prompt["prompt"], list) and len(prompt["prompt"]) == batch
            if prompt is prompts[0] or is_a_full_batch:  # Only the batch matters to the VAE.
                arguments["output_type"] = "pt"
            arguments |= (size._asdict() if size else {}) | image | prompt
            arguments |= dict.fromkeys(FRAME_ARGUMENTS, frames) if frames else {}
            calls.append({name: value for name, value in arguments.items() if name in names})
    return calls


def try_each(calls: Iterable[dict[str, Any]], run: Callable[[dict[str, Any]], object]) -> list[Exception]:
    """Return an error for each size at which no call has worked.

    A pipeline may need an image, or take only one prompt, and each says so in its own way.
    """
    errors: dict[Any, Exception | None] = {}
    for arguments in calls:
        size = arguments.get("width"), arguments.get("height")
        try:
            run(arguments)
            errors[size] = None
        except (Error, Warning):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.setdefault(size, error)
    return list(filter(None, errors.values()))
