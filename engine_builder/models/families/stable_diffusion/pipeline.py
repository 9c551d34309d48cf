"""Stable Diffusion in stock diffusers pipelines."""

import dataclasses
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import CLIPTokenizer

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import Adapter, PipelineParts
from engine_builder.models.families.added_tokens import inversions_named_in
from engine_builder.models.families.common.modules import VaeAdapter
from engine_builder.models.families.common.weighted_tokens import CHUNK_CAPACITY, prompt_chunks
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.prompts import CHUNKED_SYNTAX
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.stable_diffusion.clip_prompts import encode_prompts
from engine_builder.models.families.stable_diffusion.image_prompt import image_encoder_components
from engine_builder.models.families.stable_diffusion.modules import make_adapter
from engine_builder.models.families.stable_diffusion.parts import unet_of
from engine_builder.models.networks.clip import CLIP_TOKENS, Clip
from engine_builder.models.networks.unet import INPAINTING_CHANNELS

_TASK_IN_CLASS_NAME = {"text2img": "", "img2img": "Img2Img", "inpaint": "Inpaint"}


class StableDiffusionPipelines:
    tasks = tuple(_TASK_IN_CLASS_NAME)
    prompt_syntax = CHUNKED_SYNTAX
    takes_true_cfg = False

    def load_tokenizer(self, folder: Path, settings: Mapping[str, str]) -> Any:
        return CLIPTokenizer.from_pretrained(folder, **settings)

    def needs_mask(self, checkpoint: Checkpoint) -> bool:
        return unet_of(checkpoint.networks).in_channels == INPAINTING_CHANNELS

    def make_pipeline(
        self, parts: PipelineParts, task: str, tokenizers: Mapping[str, Any], scheduler: Any, with_controlnet: bool
    ) -> Any:
        checkpoint = parts.checkpoint
        prefix = "StableDiffusionXL" if _is_xl(checkpoint) else "StableDiffusion"
        control = "ControlNet" if with_controlnet else ""
        pipeline_class = getattr(diffusers, f"{prefix}{control}{_TASK_IN_CLASS_NAME[task]}Pipeline")
        arguments: dict[str, Any] = {
            "text_encoder": None,
            "tokenizer": None,
            "requires_aesthetics_score": checkpoint.family.refines,
            "safety_checker": None,
            "feature_extractor": None,
            "requires_safety_checker": False,
            "add_watermarker": False,
            "force_zeros_for_empty_prompt": checkpoint.settings.zero_empty_prompt,
        }
        components = {network.COMPONENT or network.KIND or part for part, network in checkpoint.networks.items()}
        arguments |= {name: make_adapter(name, parts) for name in components}
        arguments |= image_encoder_components(parts)
        arguments |= tokenizers
        accepted = inspect.signature(pipeline_class).parameters
        return pipeline_class(**{name: arguments[name] for name in arguments if name in accepted}, scheduler=scheduler)

    def apply_settings(self, pipe: Any, settings: Settings) -> None:
        if isinstance(pipe.vae, VaeAdapter):
            pipe.vae.apply_settings(settings)
        if "force_zeros_for_empty_prompt" in pipe.config:
            pipe.register_to_config(force_zeros_for_empty_prompt=settings.zero_empty_prompt)

    def replacements(
        self, pipe: Any, originals: Mapping[str, Any], parts: PipelineParts, engines: Collection[str]
    ) -> dict[str, Adapter]:
        _check_unet_matches(pipe, parts.checkpoint)
        vae = originals.get("vae")

        def call(part: str, tensors: Mapping[str, Any]) -> Any:
            """Run a part on its engine. A half of the VAE that has none runs on the pipeline's own VAE."""
            if part in engines or vae is None:
                return parts.call(part, tensors)
            if part == "vae_decoder":
                return vae.decode(tensors["latent"].to(vae.device, vae.dtype)).sample
            return vae.encode(tensors["image"].to(vae.device, vae.dtype)).latent_dist.parameters

        modules = {}
        for name, original in originals.items():
            modules[name] = make_adapter(name, dataclasses.replace(parts, call=call, dtype=original.dtype))
            if name in ("unet", "vae"):
                modules[name].replace_config({**original.config, "force_upcast": False})
        if "vae" in modules:
            modules["vae"].apply_settings(parts.checkpoint.settings)
        return modules

    def clip_skip_in_uis(self, checkpoint: Checkpoint, clip_skip: int) -> int:
        """UIs count layers from the last, which is 1. SDXL starts from the one before it."""
        return clip_skip + (2 if _is_xl(checkpoint) else 1)

    def check_clip_skip(self, checkpoint: Checkpoint, clip_skip: int) -> None:
        for part, network in checkpoint.networks.items():
            if isinstance(network, Clip) and self.clip_skip_in_uis(checkpoint, clip_skip) > network.num_hidden_layers:
                layers = network.num_hidden_layers
                raise InputError(f"--clip-skip {clip_skip} leaves none of the {layers} layers of {part}.")

    def tokens_needed(self, checkpoint: Checkpoint, tokenizers: Mapping[str, Any], prompts: Sequence[str]) -> int:
        chunk_counts = [
            len(prompt_chunks(tokenizer, prompt, CHUNKED_SYNTAX))
            for tokenizer in tokenizers.values()
            for prompt in prompts
        ]
        return CLIP_TOKENS * max(chunk_counts)

    def prompt_capacity(self, tokens: int) -> int:
        return tokens // CLIP_TOKENS * CHUNK_CAPACITY

    def prompt_warnings(
        self, checkpoint: Checkpoint, tokenizers: Mapping[str, Any], prompts: Sequence[str]
    ) -> Iterator[str]:
        if not checkpoint.embeddings:
            return
        named: set[str] = set()
        for tokenizer in tokenizers.values():
            chunks = [chunk for prompt in prompts for chunk in prompt_chunks(tokenizer, prompt, CHUNKED_SYNTAX)]
            named |= inversions_named_in(tokenizer, {token for chunk in chunks for token, _ in chunk})
        # One file may go by two names, which then share one dict of vectors.
        used_files = {id(vectors) for name, vectors in checkpoint.embeddings.items() if name in named}
        if unused := [name for name, vectors in checkpoint.embeddings.items() if id(vectors) not in used_files]:
            yield f"An --embedding does nothing unless a prompt names it, and none has: {', '.join(unused)}."

    def prompt_arguments(
        self,
        parts: PipelineParts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative_prompt: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        chunk_count = tokens // CLIP_TOKENS
        positive = encode_prompts(parts, tokenizers, prompts, chunk_count, clip_skip)
        if negative_prompt is None:
            return positive
        if "pooled_prompt_embeds" in positive and not negative_prompt and parts.checkpoint.settings.zero_empty_prompt:
            negative = {name: torch.zeros_like(value) for name, value in positive.items()}
        else:  # diffusers skips no layer for the negative prompt.
            negative = encode_prompts(parts, tokenizers, [negative_prompt], chunk_count, clip_skip=0)
        return positive | {f"negative_{name}": value.expand_as(positive[name]) for name, value in negative.items()}


def _is_xl(checkpoint: Checkpoint) -> bool:
    return "text_encoder_2" in checkpoint.networks


def _check_unet_matches(pipe: Any, checkpoint: Checkpoint) -> None:
    if not hasattr(pipe, "unet"):
        raise InputError(f"A {type(pipe).__name__} has no UNet, so these engines are not for it.")
    if not pipe.unet or "unet" not in checkpoint.networks:
        return
    for setting in ("cross_attention_dim", "in_channels"):
        engine_value = getattr(checkpoint.networks["unet"], setting)
        pipeline_value = getattr(pipe.unet.config, setting)
        if pipeline_value != engine_value:
            raise InputError(
                f"The pipeline's UNet has {setting} {pipeline_value}, and {checkpoint.name} has {engine_value}."
            )
