"""Encode prompts with their weights for FLUX.1 and SD 3.5, at the lengths that diffusers' pipelines use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine_builder.models.families.adapter import PipelineParts
from engine_builder.models.families.common.weighted_tokens import (
    apply_weights,
    ids_and_weights,
    prompt_chunks,
    prompt_tokens,
)
from engine_builder.models.families.prompts import WEIGHTED_SYNTAX
from engine_builder.models.families.transformer.modules import ClipAdapter, T5Adapter
from engine_builder.models.networks.clip import CLIP_TOKENS


def encode_for_flux(
    parts: PipelineParts, tokenizers: Mapping[str, Any], prompts: Sequence[str], t5_length: int
) -> dict[str, torch.Tensor]:
    """Return T5's weighted states and CLIP's pooled prompt, on which weights have no effect."""
    clip_output, _ = _run_clip(parts, "text_encoder", tokenizers["tokenizer"], prompts)
    return {
        "prompt_embeds": _t5_states(parts, "text_encoder_2", tokenizers["tokenizer_2"], prompts, t5_length),
        "pooled_prompt_embeds": clip_output.pooler_output[: len(prompts)].to(parts.device, parts.dtype),
    }


def encode_for_sd3(
    parts: PipelineParts, tokenizers: Mapping[str, Any], prompts: Sequence[str], t5_length: int, clip_skip: int
) -> dict[str, torch.Tensor]:
    """Return the weighted states of both CLIPs followed by T5's, and the pooled prompts.

    Zeros stand in for the states of a T5 that the model lacks.
    """
    clip_states = []
    pooled = []
    for part, tokenizer_name in (("text_encoder", "tokenizer"), ("text_encoder_2", "tokenizer_2")):
        output, weights = _run_clip(parts, part, tokenizers[tokenizer_name], prompts)
        clip_states.append(apply_weights(output.hidden_states[-2 - clip_skip], weights))
        pooled.append(output.text_embeds[: len(prompts)])
    width = parts.checkpoint.networks["transformer"].config()["joint_attention_dim"]
    states = torch.zeros(len(prompts), CLIP_TOKENS + t5_length, width, device=parts.device, dtype=parts.dtype)
    both_clips = torch.cat(clip_states, dim=-1)
    states[:, :CLIP_TOKENS, : both_clips.shape[-1]] = both_clips
    if "text_encoder_3" in parts.checkpoint.networks:
        states[:, CLIP_TOKENS:] = _t5_states(parts, "text_encoder_3", tokenizers["tokenizer_3"], prompts, t5_length)
    return {"prompt_embeds": states, "pooled_prompt_embeds": torch.cat(pooled, dim=-1).to(parts.device, parts.dtype)}


def _run_clip(
    parts: PipelineParts, part: str, tokenizer: Any, prompts: Sequence[str]
) -> tuple[Any, torch.Tensor | None]:
    """Return CLIP's output for the first chunk of every prompt, and the weights that are still to be applied."""
    chunks = [prompt_chunks(tokenizer, prompt, WEIGHTED_SYNTAX)[0] for prompt in prompts]
    ids, weights = ids_and_weights(tokenizer, chunks, CLIP_TOKENS)
    encoder = ClipAdapter(parts, part)
    encoder.tokenizer = tokenizer
    return encoder(ids.to(parts.device), output_hidden_states=True), weights


def _t5_states(parts: PipelineParts, part: str, tokenizer: Any, prompts: Sequence[str], length: int) -> torch.Tensor:
    rows = [prompt_tokens(tokenizer, prompt, WEIGHTED_SYNTAX) for prompt in prompts]
    ids, weights = ids_and_weights(tokenizer, rows, length, has_start_mark=False)
    states = T5Adapter(parts, part)(ids.to(parts.device)).last_hidden_state
    return apply_weights(states, weights).to(parts.device, parts.dtype)
