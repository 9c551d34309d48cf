"""The types that tensors have in a plan, under the short names that options and manifests use."""

FLOAT_TYPES = ("fp16", "bf16", "fp32")
"""A plan's tensors, and most of its weights, are in one of these. The code calls it the plan's ``precision``."""
QUANTIZATIONS = ("fp8", "int8")
"""A plan may hold its linear layers in one of these. The code calls it the plan's ``quantization``."""
QUANT_MAX = {"fp8": 448.0, "int8": 127.0}
"""The largest value of each 8-bit type."""
ITEM_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "int32": 4, "int64": 8, "bool": 1, "fp8": 1, "int8": 1}
DTYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
    "fp8": "float8_e4m3fn",
    "int8": "int8",
}
"""What numpy and torch call each type."""
