"""Stable Diffusion's networks as ComfyUI has them. Every family's hosting module has these functions."""

from collections.abc import Mapping
from typing import Any

import torch

from engine_builder.core.errors import InputError
from engine_builder.networks.network import Network
from engine_builder.networks.unet import UNet

PRECISION = "fp16"
"""What the denoiser is built in, unless the user says."""
CELL = 8
"""Pixels along the side of one latent."""
METHOD = "_forward"
"""That of the denoiser's module which a plan takes the place of."""
ARGUMENTS = ("x", "timesteps", "context", "y", "control", "transformer_options")


def denoiser_config(module: Any, controlled: bool) -> dict[str, Any] | None:
    """What the tensors do not tell. None for a denoiser of another family."""
    if type(module).__name__ != "UNetModel":
        return None
    widths = [module.model_channels * factor for factor in module.channel_mult]
    size = module.num_head_channels
    return {
        "attention_head_dim": module.num_heads if size == -1 else [width // size for width in widths],
        "norm_num_groups": module.out[0].num_groups,
        "residuals": controlled,
        "embedded_conditions": module.num_classes is not None,
    }


def autoencoder_config(module: Any) -> dict[str, Any] | None:
    if type(module).__name__ != "AutoencoderKL" or getattr(module, "bn", None) is not None:
        return None
    return {"norm_num_groups": module.decoder.norm_out.num_groups}


def refusals(control: Any) -> list[str]:
    """Why one link of a chain of ComfyUI's controls cannot feed a plan."""
    signs = {"t2i_model": "a T2I-Adapter", "control_weights": "a Control-LoRA, which borrows the model's torch weights"}
    return [name for sign, name in signs.items() if hasattr(control, sign)]


def denoiser_inputs(given: Mapping[str, Any], residuals: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """``residuals`` are zeros for each input that a ControlNet may leave out, as it does outside its steps."""
    inputs = {"sample": given["x"], "timestep": given["timesteps"], "encoder_hidden_states": given["context"]}
    inputs |= residuals
    if given.get("y") is not None:
        inputs["conditions"] = given["y"]
    if control := given.get("control"):
        if not residuals or any(each is not None for each in control.get("input", ())):
            raise InputError("it has a control that is no ControlNet")
        *down, middle = residuals
        # ComfyUI takes each list from its end.
        pairs = [*zip(down[::-1], control.get("output", ())[::-1], strict=False)]
        for name, value in (*pairs, *((middle, each) for each in control.get("middle", ())[-1:])):
            if value is not None:
                inputs[name] = _fitted(value, residuals[name])
    return inputs


def _fitted(value: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    if value.shape == zeros.shape:
        return value
    try:
        return value.expand_as(zeros)
    except RuntimeError:
        raise InputError(f"its ControlNet gives {list(value.shape)} for {list(zeros.shape)}") from None


def idle_inputs(network: Network, axes: Mapping[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    """The ``residuals`` of ``denoiser_inputs``. They take no memory."""
    tensors = network.residual_tensors(PRECISION) if isinstance(network, UNet) and network.residuals else ()
    zero = torch.zeros((), dtype=torch.half, device=device)
    return {tensor.name: zero.expand(tensor.shape(axes)) for tensor in tensors}


def encoded(moments: torch.Tensor) -> torch.Tensor:
    """ComfyUI takes the mean, and draws no sample."""
    return moments.chunk(2, dim=1)[0]
