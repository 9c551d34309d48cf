"""Stable Diffusion in stock diffusers pipelines. Every family's pipeline module has these functions."""

import dataclasses
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import diffusers
import torch
from diffusers.configuration_utils import FrozenDict
from transformers import CLIPTokenizer

from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Parts
from engine_builder.families.added_tokens import VECTORS, expanded, names_in, text_inputs, with_names_escaped
from engine_builder.families.family import Checkpoint, Settings
from engine_builder.families.prompts import BREAK, weighted
from engine_builder.families.stable_diffusion.definition import published_name, unet_of
from engine_builder.families.stable_diffusion.image_prompt import encoder_of
from engine_builder.families.stable_diffusion.modules import VaeAdapter, adapter
from engine_builder.networks.clip import Clip
from engine_builder.networks.network import CHUNK

TASKS = {"text2img": "", "img2img": "Img2Img", "inpaint": "Inpaint"}
WEIGHS = True
"""Whether ``conditions`` reads the weights of ``families/prompts.py``."""
WORDS = CHUNK - 2
"""Tokens in a chunk, between its start and end marks."""


def load_tokenizer(folder: Path, **settings: str) -> Any:
    return CLIPTokenizer.from_pretrained(folder, **settings)


def needs_mask(checkpoint: Checkpoint) -> bool:
    return unet_of(checkpoint.networks).in_channels == 9


def make_pipeline(parts: Parts, task: str, tokenizers: Mapping[str, Any], scheduler: Any, controlled: bool) -> Any:
    checkpoint = parts.checkpoint
    prefix = "StableDiffusionXL" if "text_encoder_2" in checkpoint.networks else "StableDiffusion"
    kind = getattr(diffusers, f"{prefix}{'ControlNet' if controlled else ''}{TASKS[task]}Pipeline")
    optional = {
        "text_encoder": None,
        "tokenizer": None,
        "requires_aesthetics_score": checkpoint.family.refines,
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
        "add_watermarker": False,
        "force_zeros_for_empty_prompt": checkpoint.settings.zero_empty_prompt,
    }
    names = {network.COMPONENT or network.KIND or part for part, network in checkpoint.networks.items()}
    given = optional | {name: adapter(name, parts) for name in names} | encoder_of(parts) | dict(tokenizers)
    accepted = {name: value for name, value in given.items() if name in inspect.signature(kind).parameters}
    return kind(**accepted, scheduler=scheduler)


def follow_settings(pipe: Any, settings: Settings) -> None:
    """After a swap: all but the scheduler."""
    if isinstance(pipe.vae, VaeAdapter):
        pipe.vae.follow(settings)
    if "force_zeros_for_empty_prompt" in pipe.config:
        pipe.register_to_config(force_zeros_for_empty_prompt=settings.zero_empty_prompt)


def patches_in(module: Any) -> list[str]:
    """What has been done to a torch module, beyond its weights, that an engine in its place will not do."""
    layers = list(module.modules())
    plain = r"(Fused|XFormers|Sliced)?(Flux2?|Joint)?(ParallelSelf)?AttnProcessor(2_0)?"
    processors = {type(layer.processor).__name__ for layer in layers if hasattr(layer, "processor")}
    signs = {
        "a LoRA": any(hasattr(layer, "lora_A") and not layer.disable_adapters and not layer.merged for layer in layers),
        "FreeU": any(getattr(layer, "b1", None) for layer in layers),
        "circular padding": any(getattr(layer, "padding_mode", "zeros") != "zeros" for layer in layers),
        "hooks": any(
            layer._forward_hooks or layer._forward_pre_hooks
            for layer in layers
            if "transformers" not in type(layer).__module__
        ),
        "a replaced forward": any("forward" in vars(layer) and not hasattr(layer, "_hf_hook") for layer in layers),
        **{name: not re.fullmatch(plain, name) for name in processors},
    }
    return [name for name, present in signs.items() if present]


def own_weights(part: str, module: Any) -> dict[str, torch.Tensor]:
    return {published_name(name.replace(".base_layer", ""), part): value for name, value in module.state_dict().items()}


def clip_skip_in_uis(checkpoint: Checkpoint, clip_skip: int) -> int:
    """UIs count layers from the last, which is 1. SDXL reads the one before it to begin with."""
    return clip_skip + (2 if "text_encoder_2" in checkpoint.networks else 1)


def stand_ins(pipe: Any, originals: Mapping[str, Any], parts: Parts, engines: Collection[str]) -> dict[str, Any]:
    """What to put in the place of these components of someone else's pipeline."""
    if not hasattr(pipe, "unet"):
        raise InputError(f"A {type(pipe).__name__} has no UNet, so these engines are not for it.")
    for name in ("cross_attention_dim", "in_channels") if "unet" in parts.checkpoint.networks else ():
        ours = getattr(unet_of(parts.checkpoint.networks), name)
        if pipe.unet and (theirs := getattr(pipe.unet.config, name)) != ours:
            raise InputError(f"The pipeline's UNet has {name} {theirs}, and {parts.checkpoint.name} has {ours}.")
    vae = originals.get("vae")

    def call(part: str, tensors: Mapping[str, Any]) -> Any:
        if part in engines or vae is None:
            return parts.call(part, tensors)
        if part == "vae_decoder":  # the half of the VAE that has no engine
            return vae.decode(tensors["latent"].to(vae.device, vae.dtype)).sample
        return vae.encode(tensors["image"].to(vae.device, vae.dtype)).latent_dist.parameters

    modules = {}
    for name, original in originals.items():
        modules[name] = adapter(name, dataclasses.replace(parts, call=call, dtype=original.dtype))
        if name in ("unet", "vae"):
            modules[name]._internal_dict = FrozenDict({**original.config, "force_upcast": False})
    if "vae" in modules:
        modules["vae"].follow(parts.checkpoint.settings)
    return modules


def tokens_needed(tokenizers: Mapping[str, Any], texts: Sequence[str]) -> int:
    """CLIP reads a long prompt in chunks, and the results are joined."""
    return CHUNK * max(len(_chunks(tokenizer, text)) for tokenizer in tokenizers.values() for text in texts)


def unheeded(
    checkpoint: Checkpoint, tokenizers: Mapping[str, Any], texts: Sequence[str], negative: str, guidance: float
) -> list[str]:
    """What the model will not take notice of."""
    if not checkpoint.embeddings:
        return []
    used: set[str] = set()
    for each in tokenizers.values():
        ids = {token for text in (*texts, negative) for chunk in _chunks(each, text) for token, _ in chunk}
        used |= names_in(each, ids)
    vectors = [by_part for name, by_part in checkpoint.embeddings.items() if name in used]
    unused = [name for name, by_part in checkpoint.embeddings.items() if not any(by_part is v for v in vectors)]
    return [f"An --embedding does nothing unless a prompt names it, and none has: {', '.join(unused)}."] * bool(unused)


def words_in(tokens: int) -> int:
    """How many of a prompt's own tokens fit in so many."""
    return tokens // CHUNK * WORDS


def conditions(
    parts: Parts,
    tokenizers: Mapping[str, Any],
    prompts: Sequence[str],
    negative: str | None,
    tokens: int,
    clip_skip: int,
) -> dict[str, Any]:
    """The pipeline's arguments for these prompts. ``negative`` is None without guidance."""
    wanted = _encode(parts, tokenizers, prompts, tokens // CHUNK, clip_skip)
    if negative is None:
        return wanted
    if "pooled_prompt_embeds" in wanted and not negative and parts.checkpoint.settings.zero_empty_prompt:
        return wanted | {f"negative_{name}": torch.zeros_like(value) for name, value in wanted.items()}
    unwanted = _encode(parts, tokenizers, [negative], tokens // CHUNK, 0)  # diffusers skips no layer here
    return wanted | {f"negative_{name}": value.expand_as(wanted[name]) for name, value in unwanted.items()}


def _encode(
    parts: Parts, tokenizers: Mapping[str, Any], texts: Sequence[str], chunks: int, clip_skip: int
) -> dict[str, torch.Tensor]:
    """The UNet's context, and SDXL's pooled prompt. ``clip_skip`` picks the layer as diffusers does."""
    contexts = []
    pooled = {}
    output, skip = (
        ("hidden_states", clip_skip + 1) if "tokenizer_2" in tokenizers else ("normed_hidden_states", clip_skip)
    )
    for name, tokenizer in tokenizers.items():
        part = name.replace("tokenizer", "text_encoder")
        network = cast(Clip, parts.checkpoint.networks[part])
        if skip >= network.num_hidden_layers:
            raise InputError(
                f"--clip-skip {clip_skip} leaves none of the {network.num_hidden_layers} layers of {part}."
            )
        rows = [row for text in texts for row in [*_chunks(tokenizer, text), *[[]] * chunks][:chunks]]
        is_weighted = any(weight != 1 for row in rows for _, weight in row)
        ids, weights = _padded(tokenizer, [*rows, *[[]] * is_weighted], parts.device)
        given = text_inputs(tokenizer, ids)
        if any(each >= network.vocab_size for each in set(ids.flatten().tolist()).difference(given.get(VECTORS, ()))):
            raise InputError(f"The {name} has more words than the {network.vocab_size} of {part}.")
        results = parts.call(part, given)
        states = results[output][:, -1 - skip]
        if is_weighted:  # a weight moves a token's state away from that of an empty prompt, as in ComfyUI and compel
            states = torch.lerp(states[-1].float(), states[:-1].float(), weights[:-1, :, None].to(states.device))
        contexts.append(states.reshape(len(texts), chunks * CHUNK, -1).to(parts.dtype))
        if "text_embeds" in results:
            pooled["pooled_prompt_embeds"] = results["text_embeds"][: len(rows) : chunks].to(parts.dtype)
    return {"prompt_embeds": torch.cat(contexts, dim=-1), **pooled}


def _chunks(tokenizer: Any, prompt: str) -> list[list[tuple[int, float]]]:
    """Each token with its weight."""
    chunks: list[list[tuple[int, float]]] = [[]]
    for text, weight in weighted(with_names_escaped(prompt, tokenizer)):
        if text == BREAK:
            chunks.append([])
            continue
        for token in expanded(tokenizer, tokenizer(text, add_special_tokens=False, verbose=False).input_ids):
            if len(chunks[-1]) == WORDS:
                chunks.append([])
            chunks[-1].append((token, weight))
    return chunks


def _padded(
    tokenizer: Any, rows: Sequence[Sequence[tuple[int, float]]], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    ends = [(tokenizer.eos_token_id, 1), *[(tokenizer.pad_token_id, 1)] * WORDS]
    table = torch.tensor([[(tokenizer.bos_token_id, 1), *row, *ends][:CHUNK] for row in rows], dtype=torch.float32)
    return table[..., 0].to(device, torch.int32), table[..., 1]
