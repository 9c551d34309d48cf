"""Put the linear layers of a host's block into 8 bits, in place, and take them out again."""

import math

import torch

from engine_builder.blocks.hooks import hooks_of, keeps_own_copy
from engine_builder.blocks.quantized_weight import QuantizedWeight


def quantizable_layers(block: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the linear layers whose sides are both multiples of 16, by path. A LoRA's own layers stay as they are."""
    layers = {}
    for path, layer in block.named_modules():
        is_plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
        if is_plain and "lora_" not in path and math.gcd(*layer.weight.shape) % 16 == 0:
            layers[path] = layer
    return layers


def find_obstacle_to_quantizing(denoiser: torch.nn.Module) -> str | None:
    """Name a hook that was set up on the weights as they are now, if the denoiser has one."""
    hooks = (hook for module in denoiser.modules() for hook in hooks_of(module))
    return next((type(hook).__name__ for hook in hooks if keeps_own_copy(hook)), None)


def quantize_block(block: torch.nn.Module, quantization: str) -> None:
    """Replace one weight at a time, so that memory never holds the block twice."""
    for layer in quantizable_layers(block).values():
        layer._parameters["weight"] = QuantizedWeight.from_float(layer.weight, quantization)  # type: ignore[assignment]


def replace_weight(weight: torch.Tensor, value: torch.Tensor) -> None:
    """Give a weight another value, which is rounded if the weight is in 8 bits."""
    value = value.to(weight.device)
    is_in_8_bits = isinstance(weight, QuantizedWeight) and weight.is_in_8_bits
    weight.data = QuantizedWeight.from_float(value, weight.quantization) if is_in_8_bits else value  # type: ignore[attr-defined]


def dequantize_block(block: torch.nn.Module) -> None:
    """Give the block float weights again, which keep their rounding. Those that a hook has offloaded stay in 8 bits."""
    is_held_by_a_hook = any(keeps_own_copy(hook) for layer in block.modules() for hook in hooks_of(layer))
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if isinstance(weight, QuantizedWeight) and not is_held_by_a_hook:
            layer._parameters["weight"] = torch.nn.Parameter(weight.to_float(), weight.requires_grad)
