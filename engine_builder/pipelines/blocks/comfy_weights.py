"""Take the weights that diffusers itself has read from a quantized ComfyUI file, with no copy."""

from typing import Any

import torch

from engine_builder.core.diffusers_internals import comfy_values
from engine_builder.pipelines.blocks.quantized_weight import Matrix, QuantizedWeight
from engine_builder.weights.layer_format import OWN_TYPE, LayerFormat
from engine_builder.weights.stored_layers import QUANTIZATIONS, fits_kernels


def is_comfy_weight(weight: Any) -> bool:
    """Say whether diffusers has read this weight from a ComfyUI file, in a format that a plan can be given."""
    return type(weight).__name__ == "ComfyQuantizedTensor" and weight.comfy_quant.get("format") in QUANTIZATIONS


def from_comfy_weight(weight: Any) -> torch.Tensor:
    """Return the same memory as a ``QuantizedWeight``, or else the weight's floats if a plan cannot take it so."""
    params, quantization = weight.params, QUANTIZATIONS[weight.comfy_quant["format"]]
    is_expanded = bool(weight.comfy_quant.get("full_precision_matrix_mult"))
    if (
        weight.pre_quant_scale is not None
        or not fits_kernels(quantization, weight.shape)
        or (is_expanded and quantization != "fp8")
    ):
        floats: torch.Tensor = weight.dequantize().to(weight.dtype)
        return floats if weight.pre_quant_scale is None else floats * weight.pre_quant_scale.to(weight.dtype)
    input_scale = (
        None if quantization == "int8" or is_expanded or weight.input_scale is None else weight.input_scale.float()
    )
    rotation_size = params.convrot_groupsize if getattr(params, "convrot", False) else 0
    layer_format = LayerFormat(
        quantization,
        params.scale.numel() == 1,
        input_scale is not None,
        rotation_size,
        OWN_TYPE if is_expanded else None,
    )
    scales, blocks = params.scale.float().reshape(-1, 1), getattr(params, "block_scale", None)
    return QuantizedWeight.from_matrix(
        Matrix(comfy_values(weight), scales, layer_format, input_scale, blocks, True), weight.dtype
    )
