"""Small models as the single files that ComfyUI keeps. comfy-kitchen quantizes them, and says what they then hold."""

import json
import re

import torch
from safetensors.torch import save_file

WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "norm2": "norm3",
}
Z_IMAGE_NAMES = {"all_(\\w+).2-1": "\\1", "to_out.0": "out", "norm_([qk])": "\\1_norm"}
NAMES = {"wan": WAN_NAMES, "z-image": Z_IMAGE_NAMES, "qwen-image": {"^": "model.diffusion_model."}}
FORMATS = {
    "scaled fp8": ({"format": "float8_e4m3fn"}, "TensorCoreFP8Layout", {"scale": "recalculate"}),
    "int8": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {"per_channel": True}),
    "convrot": (
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16},
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
    ),
    "nvfp4": ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}),
}


def with_publishers_names(kind, module):
    """Return the tensors of the module's single file, each with the module's own weights that it is made of."""
    parts = {}
    for name, weight in module.state_dict().items():
        for pattern, replacement in NAMES[kind].items():
            name = re.sub(pattern, replacement, name)
        parts.setdefault(re.sub(r"to_[qkv]", "qkv", name) if kind == "z-image" else name, []).append(weight)
    return parts


def write_single_file(path, kind, module, file_format=None):
    """Write the module's file, and give the module the very values that the file holds."""
    from comfy_kitchen.tensor import QuantizedTensor

    tensors = {}
    for name, parts in with_publishers_names(kind, module).items():
        weight, layer = torch.cat(parts), name.removesuffix(".weight")
        if not (file_format and weight.ndim == 2 and re.search(r"(blocks|layers|refiner)\.\d", name)):
            tensors[name] = weight
            continue
        marker, layout, options = FORMATS[file_format]
        quantized = QuantizedTensor.from_float(weight.float(), layout, **options)
        tensors |= quantized.state_dict(name)
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
        for part, rows in zip(parts, quantized.dequantize().chunk(len(parts)), strict=True):
            part.copy_(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path
