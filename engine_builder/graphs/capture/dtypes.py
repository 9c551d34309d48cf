"""The types that torch's tensors have in a block's plan."""

import torch

_PLAN_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp32",  # TensorRT has no fp64. Blocks use it only for rotary embeddings.
    torch.complex64: "fp32",
    torch.complex128: "fp32",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.bool: "bool",
}


def can_cross_a_cut(value: object) -> bool:
    """Say whether a traced value can be an input or an output of a plan."""
    return isinstance(value, torch.Tensor) and value.dtype in _PLAN_TYPES and not value.is_complex()


def plan_type(dtype: torch.dtype) -> str:
    """Return the type of such a tensor in a plan. A complex tensor has a last axis of 2 there."""
    if dtype not in _PLAN_TYPES:
        raise NotImplementedError(f"with a tensor of {dtype}")
    return _PLAN_TYPES[dtype]
