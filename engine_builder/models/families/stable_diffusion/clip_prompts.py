"""Encode prompts of any length, with their weights, for a Stable Diffusion UNet."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import PipelineParts
from engine_builder.models.families.added_tokens import ADDED_VECTORS_INPUT, text_inputs
from engine_builder.models.families.common.weighted_tokens import Tokens, apply_weights, ids_and_weights, prompt_chunks
from engine_builder.models.families.prompts import CHUNKED_SYNTAX
from engine_builder.models.networks.clip import CLIP_TOKENS, Clip


def encode_prompts(
    parts: PipelineParts, tokenizers: Mapping[str, Any], prompts: Sequence[str], chunk_count: int, clip_skip: int
) -> dict[str, torch.Tensor]:
    """Return the UNet's context, and SDXL's pooled prompt, with each prompt cut or padded to so many chunks.

    ``clip_skip`` picks the layer as it does in diffusers, where SDXL starts from the layer before the last.
    """
    is_xl = "tokenizer_2" in tokenizers
    output_name = "hidden_states" if is_xl else "normed_hidden_states"
    skipped_layers = clip_skip + 1 if is_xl else clip_skip
    contexts = []
    pooled = {}
    for tokenizer_name, tokenizer in tokenizers.items():
        part = tokenizer_name.replace("tokenizer", "text_encoder")
        network = cast(Clip, parts.checkpoint.networks[part])
        chunks = []
        for prompt in prompts:
            chunks += _cut_or_padded(prompt_chunks(tokenizer, prompt, CHUNKED_SYNTAX), chunk_count)
        ids, weights = ids_and_weights(tokenizer, chunks, CLIP_TOKENS)
        inputs = text_inputs(tokenizer, ids.to(parts.device))
        ordinary_ids = set(ids.flatten().tolist()).difference(inputs.get(ADDED_VECTORS_INPUT, ()))
        if max(ordinary_ids) >= network.vocab_size:
            raise InputError(f"The {tokenizer_name} has more words than the {network.vocab_size} of {part}.")

        outputs = parts.call(part, inputs)
        states = apply_weights(outputs[output_name][:, -1 - skipped_layers], weights)
        contexts.append(states.reshape(len(prompts), chunk_count * CLIP_TOKENS, -1).to(parts.dtype))
        if "text_embeds" in outputs:  # The pooled prompt is that of each prompt's first chunk.
            pooled["pooled_prompt_embeds"] = outputs["text_embeds"][: len(chunks) : chunk_count].to(parts.dtype)
    return {"prompt_embeds": torch.cat(contexts, dim=-1), **pooled}


def _cut_or_padded(chunks: list[Tokens], count: int) -> list[Tokens]:
    """Return so many chunks. If they divide evenly they are repeated, as in ComfyUI, which changes no image."""
    if count % len(chunks) == 0:
        return chunks * (count // len(chunks))
    return chunks[:count] + [[] for _ in range(count - len(chunks))]
