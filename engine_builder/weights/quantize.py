"""Quantize a matrix to 8 bits, with a scale for each row."""

import functools

import torch
from msgspec.structs import replace

from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.dtypes import DTYPE_NAMES, QUANT_MAX
from engine_builder.weights.in_memory import caller_tensor
from engine_builder.weights.layer_format import LayerFormat
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.rotation import hadamard
from engine_builder.weights.weight import Weight

_BLOCK_ELEMENTS = 2_000_000
"""How many elements are quantized at a time, so that no whole copy is made in fp32."""


def quantize_rows(
    name: str, weight: Weight, layer_format: LayerFormat, device: torch.device | None = None
) -> tuple[torch.Tensor, ...]:
    """Return the weight's 8-bit values, and a scale for each row.

    Any LoRA is merged first, so the result depends on no earlier swap. An fp8 scale is a power of two, which costs a
    float no accuracy. Values that are already in FP8 thus stay as they are.
    """
    stored_scale: torch.Tensor | float = 1.0
    if weight.scale and not (weight.deltas or weight.base or weight.halves_swapped):
        # The file's own factors go into the scales, and not into the values.
        stored_scale = _read_tensor(name, weight.scale).to(device).float().reshape(-1, 1)
        weight = replace(weight, scale=None)
    values, scales = quantize_matrix(_read_tensor(name, weight).to(device), layer_format)
    return values, (scales * stored_scale).flatten()


def quantize_matrix(matrix: torch.Tensor, layer_format: LayerFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a matrix's 8-bit values, and its scales as a column."""
    quantization = str(layer_format.quantization)
    dtype = getattr(torch, DTYPE_NAMES[quantization])
    values = torch.empty_like(matrix, dtype=dtype, memory_format=torch.contiguous_format)
    limit = QUANT_MAX[quantization]
    scales = []
    rows_per_block = max(1, _BLOCK_ELEMENTS // matrix.shape[1])
    for block, out in zip(matrix.split(rows_per_block), values.split(rows_per_block), strict=True):
        block_fp32 = rotate(block.float(), layer_format.rotation_size)
        scale = block_fp32.abs().amax(1, keepdim=True).clamp_min(1e-20) / limit
        if quantization == "fp8":
            scale = scale.log2().ceil().exp2()
            out.copy_((block_fp32 / scale).clamp(-limit, limit))
        else:
            out.copy_((block_fp32 / scale).round())
        scales.append(scale)
    return values, torch.cat(scales)


def rotate(matrix: torch.Tensor, size: int) -> torch.Tensor:
    """Rotate each group of this many columns of a float matrix. Rotating twice gives the matrix back."""
    if not size:
        return matrix
    return (matrix.reshape(-1, size) @ _rotation(size, matrix.dtype, matrix.device)).view(matrix.shape)


@functools.cache
def _rotation(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Its entries are powers of two, and so are exact in any float type."""
    with torch.inference_mode(False):
        return torch.from_numpy(hadamard(size)).to(device, dtype)


def _read_tensor(name: str, weight: Weight) -> torch.Tensor:
    """Read a weight as a tensor with at least one axis, or return the caller's own tensor if it is in memory."""
    in_memory: torch.Tensor | None = caller_tensor(weight)
    if in_memory is not None:
        return in_memory.detach()
    precision = _precision_to_read_in(weight)
    array = WeightReader(precision)(name, weight)
    return as_tensor(array.reshape(array.shape or 1), precision)


def _precision_to_read_in(weight: Weight) -> str:
    """Return the weight's stored type if nothing is applied to it, which saves a conversion, and otherwise fp32."""
    is_plain = len(weight.tensors()) == 1 and bool(weight.stored.shape)
    if is_plain:
        for precision, dtype in DTYPE_NAMES.items():
            if dtype == weight.stored.dtype:
                return precision
    return "fp32"
