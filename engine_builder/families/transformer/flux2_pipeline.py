"""FLUX.2 klein in diffusers. Its pipelines take an image as a reference, which plans have no input for."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine_builder.families.adapter import Parts
from engine_builder.families.transformer.pipeline import Pipeline


class KleinPipeline(Pipeline):
    TASKS = {"text2img": "Flux2KleinPipeline"}

    def _length(self, tokenizer: Any, text: str) -> int:
        chat = [{"role": "user", "content": text}]
        whole = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        return super()._length(tokenizer, whole)

    def conditions(
        self,
        parts: Parts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        given = super().conditions(parts, tokenizers, prompts, negative, tokens, clip_skip)
        if (
            negative is not None and not parts.checkpoint.settings.distilled
        ):  # the pipeline takes one only as embeddings
            pipe = self.make_pipeline(parts, "text2img", tokenizers, None, False)
            given["negative_prompt_embeds"] = pipe.encode_prompt([negative] * len(prompts))[0]
        return given


PIPELINE = KleinPipeline()
