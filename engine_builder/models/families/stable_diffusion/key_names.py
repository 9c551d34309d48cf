"""Convert the names of weights to those of the original Stable Diffusion code, which single files and LoRAs use.

diffusers' converters are not used, because they need torch and the tensors themselves, and a cache hit has neither.
The tests check these names against them.
"""

import re
from collections.abc import Mapping

from engine_builder.models.families.common.key_names import clip_or_vae_weights, find_weights, published_name
from engine_builder.models.families.lora_target import LoraTarget
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.unet import UNet, UNetBase
from engine_builder.weights.weight import Weights, strip_prefix

_UNET_OUTER_LAYERS = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "controlnet_mid_block": "middle_block_out.0",
    "controlnet_cond_embedding.conv_in": "input_hint_block.0",
    "controlnet_cond_embedding.conv_out": "input_hint_block.14",
    **{f"controlnet_cond_embedding.blocks.{index}": f"input_hint_block.{2 * index + 2}" for index in range(6)},
}
_RESNET_LAYERS = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
FILE_PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "vae_decoder": ("first_stage_model.",),
    "vae_encoder": ("first_stage_model.",),
    "controlnet": ("control_model.",),
    "text_encoder": (
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
        "conditioner.embedders.0.model.",
    ),
    "text_encoder_2": ("conditioner.embedders.1.model.",),
}
"""What comes before the names of each part's tensors in a single file."""
_LORA_PREFIXES = {
    "unet": ("lora_unet_", "unet_", "unet_unet_", "unet_base_model_model_", "diffusion_model_", "lycoris_", ""),
    "text_encoder_2": ("lora_te2_", "lora_te_", "text_encoder_2_", "text_encoders_clip_g_transformer_"),
    "text_encoder": (
        "lora_te_",
        "lora_te1_",
        "text_encoder_",
        "text_encoders_clip_l_transformer_",
        "text_encoders_clip_h_transformer_",
    ),
}


def denoiser_name(name: str, network: UNetBase) -> str:
    """Convert diffusers' name for a weight of a UNet or a ControlNet to the original code's."""
    layer, _, parameter = name.rpartition(".")
    if layer in _UNET_OUTER_LAYERS:
        return f"{_UNET_OUTER_LAYERS[layer]}.{parameter}"
    if layer.startswith("controlnet_down_blocks"):
        return f"zero_convs.{layer.split('.')[1]}.0.{parameter}"
    match = re.fullmatch(r"(down|up|mid)_blocks?\.?(\d*)\.(\w+)\.(\d+)\.(.+)", layer)
    assert match, name
    stage = match[1]
    level = int(match[2] or 0)
    module_list = match[3]
    index = int(match[4])
    inner_layer = match[5]

    # The original code numbers its blocks straight through the levels. In a block, the resnet comes first, then any
    # attention, then any upsampler.
    blocks_per_level = network.layers_per_block + 1
    if module_list == "downsamplers":
        return f"input_blocks.{(level + 1) * blocks_per_level}.0.op.{parameter}"
    if module_list == "upsamplers":
        slot = 2 if network.attends(-1 - level) else 1
        return f"output_blocks.{(level + 1) * blocks_per_level - 1}.{slot}.conv.{parameter}"
    if module_list == "resnets":
        slot = 0
        inner_layer = _RESNET_LAYERS[inner_layer]
    else:
        slot = 1
    if stage == "down":
        module = f"input_blocks.{level * blocks_per_level + index + 1}.{slot}"
    elif stage == "mid":
        module = f"middle_block.{2 * index + slot}"
    else:
        module = f"output_blocks.{level * blocks_per_level + index}.{slot}"
    return f"{module}.{inner_layer}.{parameter}"


def prefixes_of(part: str) -> tuple[str, ...]:
    """Return a part's prefixes in a single file, and also the one that a UNet has in ComfyUI's state dicts."""
    return (*FILE_PREFIXES[part], "diffusion_model.") if part == "unet" else FILE_PREFIXES[part]


def unet_tensors(tensors: Weights) -> Weights:
    """Return the UNet's tensors from a single file. In a file that holds nothing else, they may have no prefix."""
    has_last_layer = (
        "out.2.weight" in tensors or "conv_out.weight" in tensors
    )  # A ControlNet has all but the last half.
    return strip_prefix(tensors, *prefixes_of("unet")) or (tensors if has_last_layer else {})


def with_published_names(tensors: Weights, part: str) -> Weights:
    """Return the tensors under their own names, and also under those that our networks list."""
    return tensors | {published_name(name, part): weight for name, weight in tensors.items()}


def part_weights(part: str, network: Network, tensors: Weights, is_whole_model: bool = False) -> Weights:
    """Find a part's weights under any of the names in use. One that is absent is left out.

    Among the tensors of a whole model, the part's own must have its prefix.
    """
    prefixes = prefixes_of(network.KIND or part)
    tensors = strip_prefix(tensors, *prefixes) if is_whole_model else strip_prefix(tensors, *prefixes, "")
    renamed = {published_name(name, part): weight for name, weight in tensors.items()}
    shapes = network.weights()
    if all(name in renamed and renamed[name].stored.shape == shape for name, shape in shapes.items()):
        return {name: renamed[name] for name in shapes}
    tensors = tensors | renamed
    if isinstance(network, UNetBase):
        return find_weights(tensors, network, lambda name: tensors.get(denoiser_name(name, network)))
    return clip_or_vae_weights(tensors, network)


def lora_targets(networks: Mapping[str, Network]) -> dict[str, LoraTarget]:
    """Map every name that a LoRA may have for a layer to that layer.

    ``lora_te`` means the first text encoder that the model has.
    """
    targets: dict[str, LoraTarget] = {}
    for part, prefixes in _LORA_PREFIXES.items():
        network = networks.get(part)
        if network is None:
            continue
        for name in network.weights():
            if not name.endswith(".weight"):
                continue
            other_name = denoiser_name(name, network) if isinstance(network, UNet) else name.removeprefix("text_model.")
            for spelling in (name, other_name):
                flat_name = spelling.removesuffix(".weight").replace(".", "_")
                for prefix in prefixes:
                    targets[prefix + flat_name] = LoraTarget(part, (name,))
    return targets
