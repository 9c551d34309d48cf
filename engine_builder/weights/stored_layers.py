"""Read how each layer of a ComfyUI file is quantized. This needs no torch, and reads no weight."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.files import no_memo
from engine_builder.weights.files import read_index, read_outlines
from engine_builder.weights.layer_format import KERNEL_ALIGNMENT, NVFP4_TILE, OWN_TYPE, LayerFormat

QUANTIZATIONS = {"float8_e4m3fn": "fp8", "int8_tensorwise": "int8", "nvfp4": "nvfp4"}
"""The formats that bind as they are, by ComfyUI's names for them."""
_FORMAT_OF_TYPE = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_NOT_WEIGHTS = ("comfy_quant", "scaled_fp8", "spiece_model", "tekken_model", "tokenizer_json")
_ROLES = {
    "scale": ("weight_scale", "scale_weight", "weight_scale_inv"),
    "scale_2": ("weight_scale_2",),
    "input_scale": ("input_scale", "scale_input"),
    "column_scale": ("pre_quant_scale",),
}


class StoredLayer(NamedTuple):
    layer_format: LayerFormat
    shape: tuple[int, ...]
    """The shape of its values once they are unpacked."""
    binds: bool
    """Whether a plan can take it as it is stored. Otherwise it is multiplied out when it is loaded."""
    scales: dict[str, str]
    """The name of each tensor that goes with it, by its role."""


class FileContents(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    """The shape of each weight. Scales and markers are left out."""
    layers: dict[str, StoredLayer]
    """The quantized weights, by their names."""


def fits_kernels(quantization: str | None, shape: tuple[int, ...]) -> bool:
    """Say whether a plan can multiply by a matrix of this shape in this type."""
    steps = NVFP4_TILE if quantization == "nvfp4" else (KERNEL_ALIGNMENT, KERNEL_ALIGNMENT)
    return len(shape) == 2 and not any(side % step for side, step in zip(shape, steps, strict=True))


def read_contents(path: Path) -> FileContents:
    """Raise ``InputError`` if any scale in the file would go unused, or any weight would lack its own."""
    from safetensors import SafetensorError, safe_open

    if read_outlines(path) is None:
        read_index(path, no_memo)  # This says what is wrong with a damaged file.
        raise UnsupportedModelError(f"{path} is not a .safetensors file.", "Use the model's file in that format.")
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            markers = json.loads((file.metadata() or {}).get("_quantization_metadata", "{}")).get("layers", {})
            for name in slices:
                if name.endswith(".comfy_quant"):
                    markers[name.removesuffix(".comfy_quant")] = json.loads(file.get_tensor(name).tobytes())
            shapes = {name: tuple(each.get_shape()) for name, each in slices.items() if not name.endswith(_NOT_WEIGHTS)}
            # An older file asks for 16-bit products by the length of this marker.
            is_expanded = any(name.endswith("scaled_fp8") and each.get_shape() == [2] for name, each in slices.items())
            layers = {}
            for name in [name for name in shapes if name.endswith(".weight")]:
                path_of_layer = name.removesuffix(".weight")
                marker = markers.get(path_of_layer) or markers.get(path_of_layer.partition("diffusion_model.")[2]) or {}
                marker = {"full_precision_matrix_mult": is_expanded} | marker
                if layer := _stored_layer(path, path_of_layer, slices[name].get_dtype(), marker, shapes):
                    layers[name], shapes[name] = layer, layer.shape
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has a damaged account of its quantization ({error}). Download it again.") from error
    for name in shapes:
        if name.rpartition(".")[2] in (*_ROLES["scale"], *_ROLES["scale_2"]):
            raise UnsupportedModelError(f"{path} has the scale {name}, and no weight that it is known to belong to.")
    return FileContents(shapes, layers)


def _stored_layer(
    path: Path, layer: str, dtype: str, marker: dict[str, Any], shapes: dict[str, tuple[int, ...]]
) -> StoredLayer | None:
    """Describe a layer, and take its scales out of ``shapes``."""
    scales = {role: f"{layer}.{end}" for role, ends in _ROLES.items() for end in ends if f"{layer}.{end}" in shapes}
    name = marker.get("format") or _FORMAT_OF_TYPE.get(dtype)
    shape = shapes[f"{layer}.weight"]
    if not scales and dtype not in ("I8", "U8") and (name is None or len(shape) != 2):
        return None
    if len(shape) < 2:
        raise UnsupportedModelError(f"{path} has {layer} quantized, and it is no matrix, which is not supported.")
    if name not in (*QUANTIZATIONS, "float8_e5m2") and (name or dtype in ("I8", "U8")):
        raise UnsupportedModelError(
            f"{path} has {layer} in {name or 'integers that it does not explain'}, which is not supported.",
            "Use the model's 16-bit, FP8, INT8 or NVFP4 file.",
        )
    quantization = QUANTIZATIONS.get(str(name))
    counts = {role: math.prod(shapes.pop(each)) for role, each in scales.items()}
    if quantization == "nvfp4":
        shape, is_complete = (shape[0], 2 * shape[1]), {"scale", "scale_2"} <= counts.keys()
    else:
        is_complete = counts["scale"] in (1, shape[0]) if "scale" in counts else quantization != "int8"
    if not is_complete:
        raise UnsupportedModelError(f"{path} lacks a scale of {layer}, or has it in blocks, which is not supported.")
    options = marker | marker.get("params", {})
    is_expanded = "scale" not in scales or bool(options.get("full_precision_matrix_mult"))
    layer_format = LayerFormat(
        quantization,
        has_one_scale=quantization == "nvfp4" or counts.get("scale", 1) == 1,
        has_input_scale="input_scale" in scales and quantization != "int8" and not is_expanded,
        rotation_size=int(options.get("convrot_groupsize", 256)) if options.get("convrot") else 0,
        converted_to=OWN_TYPE if is_expanded else None,
    )
    binds = quantization is not None and "column_scale" not in scales and (quantization == "fp8" or not is_expanded)
    return StoredLayer(layer_format, shape, binds, scales)
