"""SD 3.5 in diffusers."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Parts
from engine_builder.families.transformer.modules import TransformerAdapter
from engine_builder.families.transformer.pipeline import Pipeline


class Sd3Pipeline(Pipeline):
    TASKS = {
        task: f"StableDiffusion3{kind}Pipeline"
        for task, kind in {"text2img": "", "img2img": "Img2Img", "inpaint": "Inpaint"}.items()
    }
    ADAPTER = TransformerAdapter
    LONGEST = 256

    def conditions(
        self,
        parts: Parts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        if clip_skip + 1 >= (layers := parts.checkpoint.networks["text_encoder"].config()["num_hidden_layers"]):
            raise InputError(f"--clip-skip {clip_skip} leaves none of the {layers} layers of text_encoder.")
        unwanted = None if negative is None else [negative] * len(prompts)
        return {"prompt": list(prompts), "negative_prompt": unwanted, "clip_skip": clip_skip}


PIPELINE = Sd3Pipeline()
