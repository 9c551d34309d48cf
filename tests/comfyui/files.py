"""Small models with random weights, in the files and under the names that ComfyUI reads."""

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from engine_builder.models.families.common.key_names import vae_name
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.unet import UNet
from tests.models.test_single_files import to_single_file
from tests.support.models import CROSS, PLAIN, noise
from tests.support.transformers import random_like

STOCK = FAMILIES["sd15"].networks
SD1 = UNet(
    block_out_channels=(64, 128),
    down_block_types=(CROSS, PLAIN),
    transformer_layers_per_block=(1, 1),
    layers_per_block=1,
    cross_attention_dim=768,
)
FLAT = replace(SD1, block_out_channels=(64,), down_block_types=(CROSS,))
UNETS = {
    "sd1": SD1,
    "sd1-other": SD1,
    "inpaint": replace(FLAT, in_channels=9),
    "sd2": replace(FLAT, cross_attention_dim=1024, use_linear_projection=True),
    "sdxl": replace(
        FLAT,
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        projection_class_embeddings_input_dim=2816,
    ),
}


def weight(label, name, shape):
    values = noise(shape, f"{label} {name}")
    return (values * 0.8 / values[0].numel() ** 0.5 if len(shape) > 1 else values / 10 + name.endswith("weight")).half()


def single_file(label, networks):
    return to_single_file("sd15", networks, lambda part, name, shape: weight(label, name, shape))


def lora(label, layers):
    tensors = {}
    for name, shape in SD1.weights().items():
        if len(shape) > 1 and layers in name:
            stem = f"lora_unet_{name.removesuffix('.weight').replace('.', '_')}"
            tensors[f"{stem}.lora_down.weight"] = weight(label, f"{name} down", (4, *shape[1:]))
            tensors[f"{stem}.lora_up.weight"] = weight(label, f"{name} up", (shape[0], 4, *[1] * (len(shape) - 2)))
    return tensors


def later_vae(alias):
    """FLUX.2's has statistics of its latents, and the 16-channel one has no quant_conv."""
    halves = [FAMILIES[alias].networks[part] for part in ("vae_decoder", "vae_encoder")]
    tensors = {
        vae_name(name, half): random_like(alias, name, torch.Size(shape)).bfloat16()
        for half in halves
        for name, shape in half.weights().items()
    }
    return {name: value[..., None, None] if value.ndim == 2 else value for name, value in tensors.items()}


def loha():
    stem = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_v"
    shapes = {"w1_a": (64, 4), "w1_b": (4, 64), "w2_a": (64, 4), "w2_b": (4, 64)}
    return {f"{stem}.hada_{name}": 3 * weight("loha", name, shape) for name, shape in shapes.items()}


def t2i_adapter():
    """A light one, which is the smallest that ComfyUI reads."""
    shapes = {}
    for level, (before, width) in enumerate(zip((192, 320, 640, 1280), (320, 640, 1280, 1280), strict=True)):
        inner = width // 4
        shapes |= {f"body.{level}.in_conv": (inner, before, 1, 1), f"body.{level}.out_conv": (width, inner, 1, 1)}
        shapes |= {f"body.{level}.body.{n}.block{k}": (inner, inner, 3, 3) for n in range(4) for k in (1, 2)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | {
        f"{name}.bias": shape[:1] for name, shape in shapes.items()
    }
    return {name: weight("t2i", name, shape) for name, shape in shapes.items()}


def scaled_fp8(tensors):
    """As older files have it: each linear layer in FP8 with one scale, and a marker."""
    scaled = {"model.diffusion_model.scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for name, value in tensors.items():
        if value.ndim == 2 and "transformer_blocks" in name:
            scale = value.float().abs().max() / 448
            scaled |= {
                name: (value / scale).to(torch.float8_e4m3fn),
                f"{name.removesuffix('weight')}scale_weight": scale,
            }
        else:
            scaled[name] = value
    return scaled


def write_models(folder):
    def vae(decoder):
        stored = single_file("vae", {"vae_decoder": decoder, "vae_encoder": STOCK["vae_encoder"]})
        return {name.removeprefix("first_stage_model."): value for name, value in stored.items()}

    control = ControlNet.like(SD1)
    files = {f"diffusion_models/{name}": single_file(name, {"unet": unet}) for name, unet in UNETS.items()} | {
        "diffusion_models/sd1-scaled": scaled_fp8(single_file("scaled", {"unet": SD1})),
        "checkpoints/whole": single_file("whole", {**STOCK, "unet": SD1}),
        "vae/stock": vae(STOCK["vae_decoder"]),
        "vae/quick": vae(replace(STOCK["vae_decoder"], block_out_channels=(32, 64, 128, 128))),
        **{f"vae/{alias}": later_vae(alias) for alias in ("flux-dev", "flux2-klein")},
        "loras/a": lora("a", "attn"),
        "loras/b": lora("b", "resnets"),
        "loras/loha": loha(),
        "controlnet/edges": {
            denoiser_name(name, control): weight("edges", name, shape) for name, shape in control.weights().items()
        },
        "controlnet/t2i": t2i_adapter(),
    }
    for name, tensors in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / f"{name}.safetensors")
