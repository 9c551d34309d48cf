"""Nodes for the tests, loaded by ComfyUI. They make narrow models of its own classes, in any format of its files."""

import json
import os
import sys
import zlib
from unittest import mock

import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.model_detection
import comfy.model_management
import comfy.nested_tensor
import comfy.ops
import comfy.sd
import comfy.supported_models as known
import comfy.utils
import comfy_kitchen
import folder_paths
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

FLUX = {"in_channels": 16, "out_channels": 16, "context_in_dim": 64, "hidden_size": 256, "num_heads": 2}
FLUX |= {"mlp_ratio": 2.0, "depth": 2, "depth_single_blocks": 2, "axes_dim": [16, 56, 56], "theta": 10000}
FLUX |= {"patch_size": 2, "qkv_bias": True, "guidance_embed": True, "vec_in_dim": 64, "txt_ids_dims": []}
Z_IMAGE = {"dim": 256, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 4, "n_kv_heads": 4, "cap_feat_dim": 64}
Z_IMAGE |= {"in_channels": 16, "qk_norm": True, "axes_dims": [16, 24, 24], "axes_lens": [1536, 512, 512]}
Z_IMAGE |= {"ffn_dim_multiplier": 2.0, "z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32}
LTX_2 = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "cross_attention_dim": 64}
LTX_2 |= {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32}
LTX_2 |= {"caption_channels": 32, "connector_num_attention_heads": 1, "connector_attention_head_dim": 32}
LTX_2 |= {"rope_type": "split"}
H3 = {"hidden_size": 128, "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 1, "text_dim": 64}
H3 |= {"ffn_hidden_size": 256, "time_embed_hidden_size": 64, "time_embed_dim": 64}
SD3 = {"input_size": None, "in_channels": 16, "patch_size": 2, "depth": 2, "pos_embed_max_size": 16, "num_patches": 256}
SD3 |= {"adm_in_channels": 1280, "qk_norm": "rms", "x_block_self_attn_layers": [0], "pos_embed_scaling_factor": None}
SD3 |= {"context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}}
KREA_2 = {"features": 128, "txtdim": 32, "heads": 2, "kvheads": 1, "layers": 2, "txtlayers": 2, "txtheads": 2}
QWEN = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": 64}
WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2, "text_dim": 64}
IMAGE, VIDEO = [(16, 8, 10)], [(16, 2, 8, 10)]
MODELS = {
    "FLUX": (known.Flux, FLUX, IMAGE),
    "SD 3.5": (known.SD3, SD3, IMAGE),
    "Z-Image": (known.Lumina2, Z_IMAGE, IMAGE),
    "Qwen-Image": (known.QwenImage, QWEN, [(16, 1, 8, 10)]),
    "Krea 2": (known.Krea2, KREA_2 | {"txtkvheads": 2}, [(16, 1, 8, 10)]),
    "Wan": (known.WAN21_T2V, WAN, VIDEO),
    "LTX-2": (known.LTXAV, LTX_2, [(128, 3, 3, 4), (8, 6, 16)]),
    "H3": (known.MiniMaxH3, H3, [(24, 2, 4, 6), (32, 2, 5)]),
}
"""Each has its class, the settings that make it small, and the shapes of its latents. All take prompts 64 wide."""
FORMATS = {
    "int8": ({"format": "int8_tensorwise"}, {"is_weight": True, "per_channel": False}),
    "convrot": ({"format": "int8_tensorwise", "convrot": True}, {"per_channel": True, "convrot": True}),
    "scaled fp8": ({"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
    "nvfp4": ({"format": "nvfp4"}, {}),
    "mxfp8": ({"format": "mxfp8"}, {}),
}

detect = comfy.model_detection.detect_unet_config


def detect_narrow(tensors, prefix, metadata=None):
    """ComfyUI knows several of these models only at their published widths."""
    return json.loads(metadata["narrow"]) if "narrow" in (metadata or {}) else detect(tensors, prefix, metadata)


comfy.model_detection.detect_unet_config = detect_narrow
# ComfyUI then multiplies in these types as it would on an RTX 50, with comfy-kitchen's eager kernels.
comfy.model_management.supports_fp8_compute = comfy.model_management.supports_nvfp4_compute = lambda device=None: True


def no_fp4_product(*args, **kwargs):
    """torch has none on a CPU. On this error, comfy-kitchen expands both quantized factors, and multiplies those."""
    raise RuntimeError("this is a CPU")


comfy_kitchen.scaled_mm_nvfp4 = no_fp4_product


def noise(label, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(label.encode())))


def random_weight(name, shape):
    values = noise(name, shape)
    return values * 0.8 / values[0].numel() ** 0.5 if len(shape) > 1 else values / 10 + ("norm" in name)


def quantized(layer, weight, file_format, index):
    """Return a layer's tensors as ComfyUI's quantized files have them."""
    description, options = FORMATS[file_format]
    layout = QUANT_ALGOS[description["format"]]["comfy_tensor_layout"]
    tensors = QuantizedTensor.from_float(weight, layout, **options).state_dict(f"{layer}.weight")
    if file_format in ("scaled fp8", "nvfp4") and index % 2:
        tensors[f"{layer}.input_scale"] = torch.tensor(0.05 if file_format == "scaled fp8" else 0.005)
    if file_format == "nvfp4" and index % 3 == 0:
        tensors[f"{layer}.pre_quant_scale"] = 1 + noise(layer, weight.shape[1:]) / 4
    return tensors | {f"{layer}.comfy_quant": torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)}


def small_model(name, formats="", copy="", dtype=torch.float32):
    """The linear layers of each block take the formats in turn. They are separated by commas.

    ComfyUI keeps a loaded model for later workflows. Naming a ``copy`` gives one that no other test shares.
    """
    config_class, settings, _ = MODELS[name]
    settings = {key: value for key, value in config_class.unet_config.items() if key != "dim"} | settings
    config = config_class(settings)
    config.set_inference_dtype(torch.float32, None)
    denoiser = config.get_model({}).diffusion_model
    tensors = {key: random_weight(key, value.shape) for key, value in denoiser.state_dict().items()}
    if formats == "plain fp8":
        dtype = torch.float8_e4m3fn
    elif formats:
        for block in denoiser.blocks:
            prefix = next(path for path, module in denoiser.named_modules() if module is block)
            paths = [path for path, layer in block.named_modules(prefix=prefix) if isinstance(layer, torch.nn.Linear)]
            for index, path in enumerate(paths):
                choices = formats.split(",")
                tensors |= quantized(path, tensors[f"{path}.weight"], choices[index % len(choices)], index)
    path = os.path.join(folder_paths.get_output_directory(), f"{name} {formats} {copy}.safetensors")
    comfy.utils.save_torch_file(tensors, path, {"narrow": json.dumps(settings)})
    return comfy.sd.load_diffusion_model(path, {"dtype": dtype})


def with_lora(model):
    tensors = {}
    for path, layer in model.model.named_modules():
        if hasattr(layer, "in_features") and ("blocks" in path or "layers" in path):
            tensors[f"{path}.lora_down.weight"] = random_weight(f"{path} down", (4, layer.in_features))
            tensors[f"{path}.lora_up.weight"] = random_weight(f"{path} up", (layer.out_features, 4))
    return comfy.sd.load_lora_for_models(model, None, tensors, 1.0, 0)[0]


def empty_latent(name, extra_width=0):
    first, *others = MODELS[name][2]
    parts = [torch.zeros(1, *shape) for shape in ((*first[:-1], first[-1] + extra_width), *others)]
    return {"samples": comfy.nested_tensor.NestedTensor(parts) if others else parts[0]}


def keeping_the_first_frame(latent):
    video, audio = latent["samples"].unbind()
    mask = (torch.arange(video.shape[2]) > 0).float()[:, None, None].expand(1, 1, *video.shape[2:])
    return latent | {"noise_mask": comfy.nested_tensor.NestedTensor([mask, torch.ones_like(audio)])}


def flat(latent):
    samples = latent["samples"]
    return torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])


class ShiftBetweenBlocks:
    def __call__(self, arguments):
        return {"img": arguments["img"].abs()}


class SharpenAttention:
    def __call__(self, q, k, v, **others):
        return {"q": q * 4}


class ScaleAttention:
    def __call__(self, attend, query, *args, **kwargs):
        print("OVERRIDE")
        return attend(query * 3, *args, **kwargs) * 3


def patched(model, patch):
    model = model.clone()

    def around(arguments, extra):
        return {"img": extra["original_block"](arguments)["img"].abs()}

    def with_other_attention(arguments, extra):
        options = arguments["transformer_options"] | {"optimized_attention_override": ScaleAttention()}
        return extra["original_block"](arguments | {"transformer_options": options})

    def with_an_extra_pass(arguments, extra):
        """Spatiotemporal guidance swaps a module's function for one pass, as this does."""
        module = sys.modules["comfy.ldm.wan.model"]
        name, swapped = {
            "attention": ("optimized_attention", lambda q, k, v, *_, **__: q),
            "rope": ("apply_rope1", lambda x, _: x),
        }[patch.split()[-1]]
        with mock.patch.object(module, name, swapped):
            perturbed = extra["original_block"](arguments)["img"]
        return {"img": 2 * extra["original_block"](arguments)["img"] - perturbed}

    def unloading_after_a_step(apply_model, call):
        result = apply_model(call["input"], call["timestep"], **call["c"])
        patcher = apply_model.__self__.current_patcher
        patcher.partially_unload(patcher.offload_device, 1e32)
        return result

    if patch == "unloaded after a step":
        model.set_model_unet_function_wrapper(unloading_after_a_step)
    elif patch == "attention":
        model.model_options["transformer_options"]["optimized_attention_override"] = ScaleAttention()
    elif patch == "between blocks":
        model.set_model_double_block_patch(ShiftBetweenBlocks())
    elif patch == "inside every block":
        model.set_model_attn1_patch(SharpenAttention())
    elif patch == "one layer":
        model.add_object_patch("diffusion_model.blocks.1.ffn.1.forward", torch.nn.functional.relu6)
    else:
        function = {"around one block": around, "attention of one block": with_other_attention}.get(
            patch, with_an_extra_pass
        )
        model.set_model_patch_replace(function, "dit", "double_block", 1)
    return model


def flux_controlnet():
    config = known.Flux(known.Flux.unet_config | FLUX | {"depth": 1, "depth_single_blocks": 0})
    operations = comfy.ops.disable_weight_init
    module = comfy.ldm.flux.controlnet.ControlNetFlux(operations=operations, dtype=torch.float32, **config.unet_config)
    module.load_state_dict({key: random_weight(key, value.shape) for key, value in module.state_dict().items()})
    return comfy.controlnet.ControlNet(module, load_device=torch.device("cpu"), extra_conds=["y", "guidance"])


def node(function, returns, **inputs):
    members = {
        "INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}}),
        "RETURN_TYPES": (returns,),
        "FUNCTION": "run",
        "run": staticmethod(lambda **values: (function(**values),)),
    }
    return type(function.__name__, (), members)


NODE_CLASS_MAPPINGS = {
    "SmallModel": node(small_model, "MODEL", name="STRING", formats="STRING", copy="STRING"),
    "WithLora": node(with_lora, "MODEL", model="MODEL"),
    "Patched": node(patched, "MODEL", model="MODEL", patch="STRING"),
    "SmallLatent": node(empty_latent, "LATENT", name="STRING", extra_width="INT"),
    "KeepFirstFrame": node(keeping_the_first_frame, "LATENT", latent="LATENT"),
    "Flat": node(flat, "*", latent="LATENT"),
    "FluxControlNet": node(flux_controlnet, "CONTROL_NET"),
}
