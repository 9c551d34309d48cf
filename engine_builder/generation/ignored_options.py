"""Warn of the options and the prompt syntax that will not do what they seem to."""

import dataclasses
import re
from collections.abc import Iterator

from engine_builder.generation.model import OpenedModel
from engine_builder.generation.parameters import Parameters

_UI_SYNTAX = re.compile(
    r"<(?i:lora|lyco|hypernet):[^<>]*>"  # <lora:name:0.8>
    r"|\[[^\[\]]*: ?[\d.]+\]"  # [from:to:0.5]
    r"|\[[^\[\]|]*\|[^\[\]]*\]"  # [one|other]
    r"|\{[^{}|]*\|[^{}]*\}"  # {one|other}, of which ComfyUI's editor picks one at random
    r"|\bembedding:\S+"
    r"|\bAND\b"
)
"""Prompt syntax that has a meaning in UIs. Whatever is still in a prompt at this point is read as plain text."""


def ignored_option_warnings(model: OpenedModel, params: Parameters) -> Iterator[str]:
    """Yield a warning for everything in the parameters that this model ignores, or reads as plain text."""
    for text in () if params.literal else (*params.prompts, params.negative_prompt):
        if match := _UI_SYNTAX.search(text):
            yield f"{match[0][:80]!r} in a prompt is read as plain text. If you mean that, add --literal."
        yield from model.prompt_syntax.warnings(text)
    if params.mask is not None and "note" in params.mask.info:
        yield params.mask.info["note"]
    if params.negative_prompt and not model.reads_negative_prompt(params):
        if model.takes_true_cfg:
            yield f"--negative-prompt does nothing for {model.title} without a --true-cfg-scale above 1."
        elif model.applies_guidance(dataclasses.replace(params, guidance=2.0)):
            yield f"--negative-prompt does nothing with a --guidance of {params.guidance:g}."
        else:
            yield f"--negative-prompt does nothing, as this {model.title} is distilled to run without one."
    has_effect = model.embeds_guidance or model.applies_guidance(params)
    if "guidance" in params.given and params.uses_guidance and not has_effect:
        if model.takes_true_cfg:
            yield (
                f"--guidance does nothing, as this {model.title} has no input for it. "
                f"For classifier-free guidance, give --true-cfg-scale {params.guidance:g}."
            )
        else:
            yield f"--guidance does nothing, as this {model.title} is distilled to run without it."
    if params.upscale == 1 and params.upscale_strength != Parameters.upscale_strength:
        yield "--upscale-strength does nothing without --upscale."
