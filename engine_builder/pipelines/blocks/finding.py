"""Find a pipeline's denoisers and VAEs, and the blocks that each of them is captured in."""

from collections.abc import Iterator
from typing import Any

import torch

from engine_builder.core.diffusers_internals import repeated_block_names
from engine_builder.core.errors import InputError

_DENOISER_WORDS = ("transformer", "unet")
_ATTENTION_WORDS = ("attn", "attention")
_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def is_denoiser_name(component: str) -> bool:
    """Say whether diffusers gives this name to a denoiser, as with ``transformer_2`` or ``unet``."""
    return any(word in component for word in _DENOISER_WORDS)


def find_denoisers(host: Any) -> dict[str, torch.nn.Module]:
    """Return a pipeline's denoisers by name. A module is taken to be a denoiser itself, unless it is a VAE."""
    if isinstance(host, torch.nn.Module):
        return {} if _is_vae(host) else {type(host).__name__: host}
    components = getattr(host, "components", None)
    if not isinstance(components, dict):
        raise InputError(f"accelerate takes a diffusers pipeline or a torch module, and not a {type(host).__name__}.")
    return {
        name: module
        for name, module in components.items()
        if isinstance(module, torch.nn.Module) and is_denoiser_name(name)
    }


def find_vaes(host: Any) -> dict[str, torch.nn.Module]:
    """Return a pipeline's VAEs for pictures by name, or the module itself if it is a VAE. Sound takes little time."""
    components = {type(host).__name__: host} if isinstance(host, torch.nn.Module) else host.components
    return {name: each for name, each in components.items() if _is_vae(each) and (each is host or "audio" not in name)}


def _is_vae(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and hasattr(module, "decode") and bool(_halves(module))


def _halves(vae: torch.nn.Module, only: str = "") -> list[torch.nn.Module]:
    return [half for name, half in vae.named_children() if ("decoder" in name or "encoder" in name) and only in name]


def find_vae_blocks(vae: torch.nn.Module, only: str = "") -> list[torch.nn.Module]:
    """Return the decoder and the encoder, whole, so that tensors stay channels last between their convolutions.

    A half that is a transformer gives its repeated blocks instead. Tiles and chunks of frames are cut outside either.
    """
    blocks = []
    for half in _halves(vae, only):
        balance = sum(weight.numel() * (1 if weight.ndim >= 3 else -1) for weight in half.parameters())
        blocks += [half] if balance > 0 else find_blocks(half)
    return blocks


def find_blocks(denoiser: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the blocks that a model declares as repeated, or else the members of its lists of layers."""
    declared = repeated_block_names(denoiser)
    lists = [module for module in denoiser.modules() if isinstance(module, _LISTS)]
    # Some models also declare their embeddings, which run only once.
    blocks = [member for members in lists for member in members.children() if type(member).__name__ in declared]
    if not blocks:
        outermost = list(_list_members(denoiser))
        blocks = [block for member in outermost for block in _transformer_blocks_in(member)] or outermost
    return list(dict.fromkeys(blocks))


def _list_members(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield the members of the outermost lists that have layers with weights inside them."""
    is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
    for child in module.children():
        is_block = not isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict) and _has_weighted_layers(child)
        if is_list and is_block:
            yield child
        else:
            yield from _list_members(child)


def _has_weighted_layers(module: torch.nn.Module) -> bool:
    is_lora_layer = hasattr(module, "base_layer")
    return not is_lora_layer and any("weight" in layer._parameters for layer in list(module.modules())[1:])


def _transformer_blocks_in(member: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the blocks with attention. One that does its attention in its own code is known by its linear layers."""
    if blocks := list(_innermost_with_attention(member)):
        return blocks
    layers = list(member.modules())
    has_convolutions = any(hasattr(layer, "kernel_size") for layer in layers)
    is_block = not has_convolutions and sum(hasattr(layer, "in_features") for layer in layers) >= 2
    return [member] if is_block else []


def _innermost_with_attention(member: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """In a UNet, this passes over a stage and yields the transformer blocks inside it."""
    if inner_blocks := [block for inner in _list_members(member) for block in _innermost_with_attention(inner)]:
        yield from inner_blocks
    elif any(word in name for name, _ in member.named_children() for word in _ATTENTION_WORDS):
        yield member
