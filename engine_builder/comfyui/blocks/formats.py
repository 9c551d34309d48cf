"""Work out the form in which a plan takes each of ComfyUI's weights: as it is stored, or dense."""

from typing import Any

import comfy.ops
import torch
from comfy import model_management
from comfy.quant_ops import QuantizedTensor

from engine_builder.comfyui.internals import multiplies_in_full_precision
from engine_builder.core.errors import CaptureError
from engine_builder.plans.target import WITH_NVFP4, WITHOUT_FP8, Target
from engine_builder.weights.layer_format import OWN_TYPE, LayerFormat
from engine_builder.weights.stored_layers import QUANTIZATIONS, fits_kernels

_EXPANDED_FORMATS = ("float8_e5m2", "mxfp8")
"""ComfyUI expands these for each call. Any other may round or transform a layer's input in a way of its own."""


def usable_quantizations(target: Target, device: torch.device) -> frozenset[str]:
    """Return the products that both ComfyUI and TensorRT have on this device."""
    capabilities = set(target.capabilities)
    is_usable = {
        "int8": not (target.backend == "rtx" and "sm75" in capabilities),
        "fp8": model_management.supports_fp8_compute(device) and bool(capabilities.difference(WITHOUT_FP8)),
        "nvfp4": model_management.supports_nvfp4_compute(device) and bool(capabilities.intersection(WITH_NVFP4)),
    }
    return frozenset(quantization for quantization, usable in is_usable.items() if usable)


def is_loaded_dynamically(module: Any) -> bool:
    return "_v" in vars(module)


def is_patched_at_each_call(layer: Any) -> bool:
    """Say whether ComfyUI makes a new, dense weight whenever the layer runs, as it does when memory is short."""
    return bool(layer.weight_function or layer.bias_function)


def loaded_type(module: Any, name: str, tensor: torch.Tensor) -> torch.dtype:
    """Return the type of a weight on the GPU. Under dynamic loading, the tensor itself has the file's type."""
    dtype: torch.dtype = getattr(module, f"{name}_comfy_model_dtype", None) or tensor.dtype
    return tensor.dtype if isinstance(tensor, QuantizedTensor) else dtype


def dense_type(module: Any, name: str, tensor: torch.Tensor, compute_type: torch.dtype) -> torch.dtype:
    """Return the type in which the block's code sees a weight. Some models keep a few layers in fp32."""
    dtype = loaded_type(module, name, tensor)
    return compute_type if dtype.is_floating_point and dtype != torch.float32 else dtype


def stored_format(layer: Any, usable: frozenset[str]) -> LayerFormat | None:
    """Return the format in which a plan takes this layer's weight as it is stored, or None if it takes it dense."""
    weight = layer.weight
    name = getattr(layer, "quant_format", None)
    if isinstance(weight, QuantizedTensor) and name not in (*QUANTIZATIONS, *_EXPANDED_FORMATS):
        raise CaptureError(f"its weights are in the format {name}, which TensorRT does not have")
    if not hasattr(layer, "in_features") or not fits_kernels(None, weight.shape):
        return None
    if is_patched_at_each_call(layer):  # Asked for in 8 bits, the weight would come back without its LoRA.
        return None
    if not isinstance(weight, QuantizedTensor):
        dtype = loaded_type(layer, "weight", weight)
        is_plain_fp8 = dtype == torch.float8_e4m3fn and (weight.dtype == dtype or is_loaded_dynamically(layer))
        # ComfyUI multiplies such a file in 16 bits, unless it has been asked for its fast FP8 layers.
        converted_to = None if isinstance(layer, comfy.ops.fp8_ops.Linear) else OWN_TYPE
        plain_fp8 = LayerFormat("fp8", has_one_scale=True, converted_to=converted_to)
        return plain_fp8 if is_plain_fp8 and "fp8" in usable else None
    quantization = QUANTIZATIONS.get(str(name))
    if quantization is None or quantization not in usable or multiplies_in_full_precision(layer):
        return None
    if not fits_kernels(quantization, weight.shape):
        return None
    params = weight.params
    return LayerFormat(
        quantization,
        has_one_scale=params.scale.numel() == 1,
        # ComfyUI scales the input of an FP8 layer by 1 if the file has no scale for it.
        has_input_scale=quantization == "fp8" or (quantization == "nvfp4" and hasattr(layer, "input_scale")),
        rotation_size=params.convrot_groupsize if getattr(params, "convrot", False) else 0,
    )
