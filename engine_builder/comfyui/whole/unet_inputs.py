"""Translate between ComfyUI's UNet and the inputs of a UNet's plan."""

from collections.abc import Mapping
from typing import Any

import torch

from engine_builder.core.errors import InputError
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.unet import UNet

ARGUMENT_NAMES = ("x", "timesteps", "context", "y", "control", "transformer_options")
"""The positional arguments of ``UNetModel._forward``."""


def unet_config(module: Any, with_controlnet: bool) -> dict[str, Any]:
    """Return the settings that the UNet's tensors do not tell."""
    widths = [module.model_channels * factor for factor in module.channel_mult]
    head_size = module.num_head_channels
    return {
        "attention_head_dim": module.num_heads if head_size == -1 else [width // head_size for width in widths],
        "norm_num_groups": module.out[0].num_groups,
        "residuals": with_controlnet,
        "embedded_conditions": module.num_classes is not None,
    }


def zero_residuals(network: Network, axes: Mapping[str, int], device: torch.device) -> dict[str, torch.Tensor]:
    """Return zeros for a ControlNet's residuals, which it leaves out outside its steps. They take no memory."""
    if not (isinstance(network, UNet) and network.residuals):
        return {}
    zero = torch.zeros((), dtype=torch.half, device=device)
    return {tensor.name: zero.expand(tensor.shape(axes)) for tensor in network.residual_tensors("fp16")}


def plan_inputs(arguments: Mapping[str, Any], zeros: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Convert the arguments of ComfyUI's call. Raise ``InputError`` if a plan cannot serve it."""
    inputs = {
        "sample": arguments["x"],
        "timestep": arguments["timesteps"],
        "encoder_hidden_states": arguments["context"],
        **zeros,
    }
    if arguments.get("y") is not None:
        inputs["conditions"] = arguments["y"]
    if control := arguments.get("control"):
        inputs |= _residuals(control, zeros)
    return inputs


def _residuals(control: Mapping[str, Any], zeros: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Name the residuals that ComfyUI's controls gave. ComfyUI takes each of their lists from its end."""
    if not zeros or any(value is not None for value in control.get("input", ())):
        raise InputError("it has a control that is no ControlNet")
    *down_names, middle_name = zeros
    residuals = dict(zip(reversed(down_names), reversed(control.get("output", ())), strict=False))
    if control.get("middle"):
        residuals[middle_name] = control["middle"][-1]
    return {name: _expanded(value, zeros[name]) for name, value in residuals.items() if value is not None}


def _expanded(residual: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if residual.shape == like.shape:
        return residual
    try:
        return residual.expand_as(like)
    except RuntimeError:
        raise InputError(f"its ControlNet gives {list(residual.shape)} for {list(like.shape)}") from None
