"""Recognize the relatives of the plain Stable Diffusion models, as ComfyUI and diffusers do.

A relative either runs correctly or is refused by its name.
"""

import math
import re
from collections.abc import Sequence

from engine_builder.core.errors import InputError, UnsupportedModelError, explaining_missing_packages
from engine_builder.models.families.settings import Settings
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.vae import Vae
from engine_builder.weights.weight import Weights

_VARIANT_BY_INPUT_CHANNELS = {
    5: "a depth-to-image model",
    7: "the x4 upscaler",
    8: "an InstructPix2Pix or other editing model",
}
_VARIANT_BY_TENSOR_PATTERN = {
    r"task_embedding|control_add_embedding|transformer_layes": "a Union ControlNet",
    r"lora_controlnet": "a Control-LoRA",
    r"time_stack|motion_modules|temporal_transformer": "a video model",
    r"cond_proj": "a latent consistency model (LCM). Its LoRA form works, with --lora and --scheduler lcm",
    r"\.fuser\.|position_net": "a GLIGEN model",
    r"encoder_hid_proj": "a model with another text encoder, such as Kolors",
    r"cond_stage_model\.roberta": "AltDiffusion",
}
_BLOCK = re.compile(r".*transformer_blocks\.\d+|.*(resnets|attentions|samplers)\.\d+|controlnet_down_blocks\.\d+")


def describe_variant(unet: Weights) -> str | None:
    """Say what kind of model an unsupported UNet is from, or return None if the tensors are no UNet.

    The tensors must have their original names.
    """
    conv_in = unet.get("input_blocks.0.0.weight")
    key_projections = [weight for name, weight in unet.items() if name.endswith("attn2.to_k.weight")]
    if conv_in is None or not key_projections or len(conv_in.stored.shape) != 4:
        return None
    channels = conv_in.stored.shape[1]
    width = key_projections[0].stored.shape[-1]
    if any("time_stack" in name for name in unet):
        return "a video model"
    if channels not in (4, 9):
        return _describe_by_channels(channels)
    if width == 1024 and "label_emb.0.0.weight" in unet:
        return "an unCLIP model"
    return f"a model whose UNet takes prompts {width} wide"


def _describe_by_channels(channels: int) -> str:
    return f"{_VARIANT_BY_INPUT_CHANNELS.get(channels, 'a model')} with {channels} input channels"


def refuse_extra_tensors(names: Sequence[str], source: object) -> None:
    """Refuse a model whose unused tensors mark it as a relative.

    Without them it would run, and draw the wrong thing.
    """
    for pattern, variant in _VARIANT_BY_TENSOR_PATTERN.items():
        if any(re.search(pattern, name) for name in names):
            subject, _, advice = variant.partition(". ")
            raise UnsupportedModelError(f"{source} is {subject}, which is not supported. {advice}".strip())


def refuse_reduced(weights: Weights, network: Network, title: str, source: object) -> None:
    """Refuse a file that lacks a whole part, or whole blocks of a ControlNet, with an error that says so.

    Such a file is not broken. It is a smaller model, or it leaves a part to another file.
    """
    if not weights:
        if isinstance(network, Vae):
            raise InputError(f"{source} has no VAE. Give one with --vae.")
        missing_network = "text encoder" if isinstance(network, Clip) else type(network).__name__
        raise InputError(f"{source} has no {missing_network} that {title} needs. Name a whole checkpoint.")
    incomplete_blocks = {_block_of(name) for name in network.weights() if name not in weights}
    present_blocks = {_block_of(name) for name in weights}
    lacks_only_whole_blocks = None not in incomplete_blocks and incomplete_blocks.isdisjoint(present_blocks)
    if lacks_only_whole_blocks and isinstance(network, ControlNet):
        raise UnsupportedModelError(
            f"{source} is a reduced ControlNet, such as a small or mid one, which is not supported."
        )


def _block_of(name: str) -> str | None:
    """Return the name of the block that a weight is in, or None if it is in no block."""
    match = _BLOCK.match(name)
    return match[0] if match else None


def edm_settings(tensors: Weights) -> Settings:
    """Return the settings of a model that has EDM's noise schedule in place of the original one.

    Playground 2.5 is marked by ``edm_mean``, and CosXL by ``edm_vpred``.
    """
    with explaining_missing_packages():
        from engine_builder.weights.arrays import WeightReader

    def read_values(name: str, count: int) -> tuple[float, ...]:
        if name not in tensors or math.prod(tensors[name].stored.shape) != count:
            first_tensor = next(iter(tensors.values()))
            raise InputError(f"{first_tensor.source} is an EDM model, and needs {count} values in {name}.")
        return tuple(WeightReader("fp32")(name, tensors[name]).ravel().tolist())

    schedule = {"_class_name": "EDMDPMSolverMultistepScheduler", "sigma_min": 0.002}
    if "edm_vpred.sigma_max" not in tensors:
        return Settings(
            scheduler=schedule | {"sigma_max": 80.0, "sigma_data": 0.5, "prediction_type": "epsilon"},
            latent_scale=0.5,
            latents_mean=read_values("edm_mean", 4),
            latents_std=read_values("edm_std", 4),
        )
    for name in ("sigma_min", "sigma_max"):
        if f"edm_vpred.{name}" in tensors:
            schedule[name] = read_values(f"edm_vpred.{name}", 1)[0]
    schedule |= {"_class_name": "EDMEulerScheduler", "sigma_data": 1.0, "sigma_schedule": "exponential"}
    return Settings(scheduler=schedule | {"prediction_type": "v_prediction"}, latent_scale=0.13025)
