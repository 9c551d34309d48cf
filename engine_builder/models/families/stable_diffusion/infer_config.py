"""Work out a part's diffusers config from the shapes of its tensors, under any of the names in use.

No shape tells the number of heads or groups, or an activation. Those are taken to be as in the published models.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.models.families.common.infer_config import USUAL_HEAD_SIZE, LayerShapes, clip_or_vae_config
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.unet import UNet
from engine_builder.weights.weight import Weights

_SDXL_CONDITION_WIDTH = 2816
REFINER_CONDITION_WIDTH = 2560
_PUBLISHED_WIDTHS = {128, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536}
_USUAL_NORM_GROUPS = 32
_MID_ATTENTION = "mid_block.attentions.0"


class _Assumptions(NamedTuple):
    """The settings of a component that no shape tells. They are known only for the published widths."""

    width_setting: str
    assumed_settings: tuple[str, ...]


_ASSUMPTIONS = {
    "text_encoder": _Assumptions("hidden_size", ("num_attention_heads", "hidden_act")),
    "unet": _Assumptions("block_out_channels", ("attention_head_dim", "norm_num_groups")),
    "vae": _Assumptions("block_out_channels", ("norm_num_groups",)),
}


def infer_part_config(part: str, tensors: Weights) -> dict[str, Any] | None:
    """Return the config of the named part, or None if its first layers are not among the tensors."""
    if part != "unet":
        return clip_or_vae_config(part, tensors)
    try:
        return _unet_config(tensors)
    except (LookupError, ValueError):
        return None


def parse_network(
    parse: Callable[[Mapping[str, Any]], Network],
    inferred: Mapping[str, Any],
    stated: Mapping[str, Any],
    component: str,
) -> Network:
    """Return the network of a component in memory. The config that the caller stated overrides the inferred one."""
    conditions = inferred.get("projection_class_embeddings_input_dim")
    is_published_width = conditions in (None, _SDXL_CONDITION_WIDTH, REFINER_CONDITION_WIDTH)
    states_conditions = "addition_time_embed_dim" in stated or "embedded_conditions" in stated
    if not is_published_width and not states_conditions:
        raise InputError(
            f"The {component} in memory takes {conditions} added conditions, where SDXL takes 2816. "
            "unCLIP is not supported. For a resized SDXL, give addition_time_embed_dim in config."
        )
    config = dict(inferred)
    if "transformer_layers_per_block" in stated:  # The inferred depths of the up blocks may not match those stated.
        config["reverse_transformer_layers_per_block"] = None
    try:
        return parse({**config, **stated})
    except (InputError, msgspec.ValidationError, TypeError) as error:
        advice = "" if stated else " If that is not so, give its config: InMemory(weights, config)."
        raise InputError(f"The {component} in memory cannot be built: {error}.{advice}") from error


def distilled_unet(published: UNet, tensors: Weights) -> UNet:
    """Return the published UNet without the blocks that these tensors lack.

    If they lack only some of a block, the file is broken and not distilled, so the published UNet is returned whole.
    """
    if len(tensors) >= len(published.weights()):
        return published
    config = infer_part_config("unet", tensors)
    if not config:
        return published
    with contextlib.suppress(InputError, msgspec.ValidationError):
        levels = len(config["block_out_channels"])
        assumed = {
            "norm_num_groups": published.norm_num_groups,
            "addition_time_embed_dim": published.addition_time_embed_dim,
            "attention_head_dim": published.attention_head_dim[:levels],
        }
        distilled = UNet.from_config(config | assumed)
        has_same_widths = distilled.block_out_channels == published.block_out_channels[:levels]
        original_names = {denoiser_name(name, distilled) for name in distilled.weights()}
        if has_same_widths and tensors.keys() in (original_names, distilled.weights().keys()):
            return distilled
    return published


def check_nothing_is_assumed(component: str, inferred: Mapping[str, Any], stated: Mapping[str, Any]) -> None:
    """Refuse a component that has an unpublished width, and settings that its shapes do not tell."""
    prefix = next(prefix for prefix in _ASSUMPTIONS if component.startswith(prefix))
    width_setting, assumed_settings = _ASSUMPTIONS[prefix]
    width = inferred[width_setting]
    widths = width if isinstance(width, list) else [width]
    unknown = [name for name in assumed_settings if name not in stated]
    if unknown and not set(widths) <= _PUBLISHED_WIDTHS:
        raise InputError(
            f"The {component} in memory has a size of its own, and its shapes do not tell its {' or '.join(unknown)}.",
            "Give its config: InMemory(weights, config).",
        )


def _unet_config(tensors: Weights) -> dict[str, Any]:
    # The original names depend on the layers per block, but those of the first block do not.
    layers_per_block = _unet_shapes(tensors, 1).count("down_blocks.0.resnets.{}.conv1")
    shapes = _unet_shapes(tensors, max(layers_per_block, 1))
    levels = range(shapes.count("down_blocks.{}.resnets.0.conv1"))
    widths = [shapes[f"down_blocks.{level}.resnets.0.conv1"][0] for level in levels]
    down_depths = [_transformer_depths(shapes, f"down_blocks.{level}", layers_per_block) for level in levels]
    up_depths = [_transformer_depths(shapes, f"up_blocks.{level}", layers_per_block + 1) for level in levels]
    level_attends = [depths[0] > 0 for depths in down_depths]

    mid_depth = shapes.count(f"{_MID_ATTENTION}.transformer_blocks.{{}}.norm1")
    mid_block_type: str | None
    if mid_depth:
        mid_block_type = "UNetMidBlock2DCrossAttn"
        any_attention = _MID_ATTENTION
    else:
        mid_block_type = "UNetMidBlock2D" if "mid_block.resnets.0.conv1" in shapes else None
        any_attention = f"down_blocks.{level_attends.index(True)}.attentions.0"
    is_linear = len(shapes[f"{any_attention}.proj_in"]) == 2
    if not level_attends[-1]:  # diffusers takes the middle block's depth from the last level's entry.
        down_depths[-1] = [mid_depth]

    config = {
        "block_out_channels": widths,
        "down_block_types": ["CrossAttnDownBlock2D" if attends else "DownBlock2D" for attends in level_attends],
        "transformer_layers_per_block": [[depth or 1 for depth in depths] for depths in down_depths],
        "reverse_transformer_layers_per_block": [[depth or 1 for depth in depths] for depths in up_depths],
        "mid_block_type": mid_block_type,
        "attention_head_dim": [max(1, width // USUAL_HEAD_SIZE) for width in widths] if is_linear else 8,
        "layers_per_block": layers_per_block,
        "cross_attention_dim": shapes[f"{any_attention}.transformer_blocks.0.attn2.to_k"][1],
        "in_channels": shapes["conv_in"][1],
        "out_channels": shapes["conv_out"][0],
        "use_linear_projection": is_linear,
    }
    if "add_embedding.linear_1" in shapes:
        condition_width = shapes["add_embedding.linear_1"][1]
        config |= {
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": condition_width,
            "aesthetic": condition_width == REFINER_CONDITION_WIDTH,
        }
    return config


def _unet_shapes(tensors: Weights, layers_per_block: int) -> LayerShapes:
    """Return the shapes of a UNet's layers, whether its tensors have diffusers' names or the original ones."""
    unet = UNet(layers_per_block=layers_per_block)
    return LayerShapes(lambda name: tensors.get(name) or tensors.get(denoiser_name(name, unet)))


def _transformer_depths(shapes: LayerShapes, block: str, layers: int) -> list[int]:
    """Count the transformer blocks in each layer of a down or up block. A layer without attention has none."""
    return [shapes.count(f"{block}.attentions.{layer}.transformer_blocks.{{}}.norm1") for layer in range(layers)]
