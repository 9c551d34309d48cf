"""Estimate the GPU memory of a stock pipeline on block plans, from its modules. They need not have weights."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from engine_builder.models.checkpoints.pipeline_call import own_size
from engine_builder.models.networks.mmdit import PATCH_PIXELS
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.finding import find_blocks, is_denoiser_name
from engine_builder.pipelines.blocks.quantized_weight import QuantizedWeight, quantizable_layers
from engine_builder.plans.target import Target, choose_target
from engine_builder.runtime import memory_estimate
from engine_builder.runtime.memory_verdict import MemoryEstimate, PartMemory

_PROMPT_TOKENS = 512
_ROWS_PER_IMAGE = 2
"""A pipeline may run its prompt and its negative prompt as one batch."""
_COPIES_OF_WIDEST_LAYER = 3.5
"""At its peak, a block holds about this many tensors as wide as its widest layer."""
_VAE_VALUES_PER_PIXEL = 2048
"""While it decodes, torch holds about 770 values for each pixel in FLUX's VAE, and 1,730 in Qwen-Image's."""
_FRAMES_IN_A_CHUNK = 4
"""A causal VAE, such as Wan's, decodes this many frames at a time."""
_VAE_VALUES_PER_CLIP_PIXEL = 40
"""A VAE that decodes a clip whole, such as LTX-2's, holds about this many values for each pixel of each frame."""


def tuned_size(spec: Spec, defaults: Mapping[str, Any]) -> Size:
    return max((ends.opt or ends.max or ends.min or own_size(defaults) for ends in spec.size_ranges), key=math.prod)


def estimate_pipeline_memory(
    components: Mapping[str, Any],
    spec: Spec,
    size: Size,
    images: int = 1,
    frames: int | None = None,
    target: Target | None = None,
) -> MemoryEstimate:
    """Estimate the memory for drawing ``images`` at once, or a clip of ``frames``, and what it would be in 8 bits."""
    quantization = split_precision(spec.precision).quantization
    estimate = _estimate(components, size, images, frames, quantization)
    suggested = memory_estimate.suggested_quantization(target or choose_target(spec))
    if quantization or not suggested:
        return estimate
    return replace(estimate, in_8_bits=_estimate(components, size, images, frames, suggested))


def _estimate(
    components: Mapping[str, Any], size: Size, images: int, frames: int | None, quantization: str | None
) -> MemoryEstimate:
    modules = {name: module for name, module in components.items() if isinstance(module, torch.nn.Module)}
    parts = {}
    resident_bytes = 0
    peak_bytes = 0
    for name, module in modules.items():
        weight_bytes = _weight_bytes(module)
        item_bytes = _item_bytes(module)
        if hasattr(module, "decode") and not _is_encoder_name(name):
            working_bytes = images * math.prod(size) * _vae_values_per_pixel(name, frames or 1) * item_bytes
            resident_bytes += weight_bytes
            peak_bytes = max(peak_bytes, working_bytes)
        else:
            blocks = find_blocks(module)
            tokens = _PROMPT_TOKENS
            if is_denoiser_name(name):
                tokens += (
                    _clip_tokens(module, modules.get("vae"), size, frames)
                    if frames
                    else math.prod(size) // PATCH_PIXELS**2
                )
            values = _ROWS_PER_IMAGE * images * tokens * _COPIES_OF_WIDEST_LAYER * _widest_layer(blocks)
            working_bytes = int(values * item_bytes)
            block_bytes = [_weight_bytes(block) for block in blocks]
            largest_blocks_bytes = memory_estimate.BLOCKS_ON_GPU * max(block_bytes, default=0)
            offloaded_weight_bytes = weight_bytes - sum(block_bytes) + largest_blocks_bytes
            peak_bytes = max(peak_bytes, min(weight_bytes, offloaded_weight_bytes) + working_bytes)
            if quantization and is_denoiser_name(name):
                weight_bytes -= sum(_bytes_saved_in_8_bits(block) for block in blocks)
        parts[name] = PartMemory(
            weight_bytes=weight_bytes,
            working_bytes=working_bytes,
            largest_weight_bytes=max(map(_tensor_bytes, module.parameters()), default=0),
            is_text_encoder=_is_encoder_name(name),
        )
    return MemoryEstimate(
        width=size.width,
        height=size.height,
        frames=frames,
        parts=parts,
        offloaded_bytes=resident_bytes + peak_bytes,
        quantization=quantization,
    )


def _vae_values_per_pixel(component: str, frames: int) -> int:
    if "audio" in component:
        return 0
    return max(_VAE_VALUES_PER_PIXEL * min(frames, _FRAMES_IN_A_CHUNK), _VAE_VALUES_PER_CLIP_PIXEL * frames)


def _clip_tokens(denoiser: torch.nn.Module, vae: Any, size: Size, frames: int) -> int:
    def setting(module: Any, usual: int, *names: str) -> int:
        stated = (vars(module).get(name) or module.config.get(name) for name in names if hasattr(module, "config"))
        value = next(filter(None, stated), usual)
        return int(value[-1] if isinstance(value, list | tuple) else value)

    side = setting(vae, 8, "spatial_compression_ratio", "scale_factor_spatial") * setting(denoiser, 2, "patch_size")
    latent_frames = 1 + (frames - 1) // setting(vae, 4, "temporal_compression_ratio", "scale_factor_temporal")
    return latent_frames * math.prod(size) // side**2


def _is_encoder_name(component: str) -> bool:
    return component.startswith("text_encoder")


def _weight_bytes(module: torch.nn.Module) -> int:
    return sum(map(_tensor_bytes, itertools.chain(module.parameters(), module.buffers())))


def _tensor_bytes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, QuantizedWeight):
        return tensor.stored_bytes
    return tensor.numel() * tensor.element_size()


def _item_bytes(module: torch.nn.Module) -> int:
    """Return the size of the float type that the module computes in, which is that of its largest weight."""
    largest = max(module.parameters(), key=torch.Tensor.numel, default=None)
    return 2 if largest is None else max(2, largest.element_size())


def _widest_layer(blocks: list[torch.nn.Module]) -> int:
    """Return the most channels that a token has inside these blocks. A modulation runs once, and not for each token."""
    widths = [
        max(layer.in_features, layer.out_features)
        for block in blocks
        for path, layer in block.named_modules()
        if isinstance(layer, torch.nn.Linear) and "norm" not in path and "mod" not in path
    ]
    return max(widths, default=0)


def _bytes_saved_in_8_bits(block: torch.nn.Module) -> int:
    """An 8-bit weight also has a scale in fp32 for each row."""
    weights = [layer.weight for layer in quantizable_layers(block).values()]
    return sum(weight.numel() * (weight.element_size() - 1) - 4 * len(weight) for weight in weights)
