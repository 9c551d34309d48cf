"""What the original Stable Diffusion code calls each weight. Single files, and many LoRAs, use those names.

diffusers' converters are not used, because they need torch and the tensors themselves, and a cache hit has neither.
The tests check these names against them.
"""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from engine_builder.families.family import Layer
from engine_builder.networks.network import Network, Shape
from engine_builder.networks.unet import Denoiser, UNet
from engine_builder.networks.vae import Vae
from engine_builder.weights.named import Stored, Weight, Weights

_UNET_ENDS = {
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
_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_VAE_LEAVES = {
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
}
_OPEN_CLIP = {
    "text_model.": "",
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positional_embedding",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}
_LORA_PREFIXES = {
    "unet": ("lora_unet_", "unet_", "unet_unet_", "unet_base_model_model_", "diffusion_model_", "lycoris_", ""),
    "text_encoder_2": ("lora_te2_", "lora_te_", "text_encoder_2_", "text_encoders_clip_g_transformer_"),
    "text_encoder": (
        *("lora_te_", "lora_te1_", "text_encoder_"),
        *("text_encoders_clip_l_transformer_", "text_encoders_clip_h_transformer_"),
    ),
}


def denoiser_name(name: str, network: Denoiser) -> str:
    layer, _, kind = name.rpartition(".")
    if layer in _UNET_ENDS:
        return f"{_UNET_ENDS[layer]}.{kind}"
    if layer.startswith("controlnet_down_blocks"):
        return f"zero_convs.{layer.split('.')[1]}.0.{kind}"
    match = re.fullmatch(r"(down|up|mid)_blocks?\.?(\d*)\.(\w+)\.(\d+)\.(.+)", layer)
    assert match, name
    way = match[1]
    block = int(match[2] or 0)
    sort = match[3]
    index = int(match[4])
    rest = match[5]
    per_block = network.layers_per_block + 1
    if sort == "downsamplers":
        return f"input_blocks.{(block + 1) * per_block}.0.op.{kind}"
    if sort == "upsamplers":
        return f"output_blocks.{(block + 1) * per_block - 1}.{1 + network.attends(-1 - block)}.conv.{kind}"
    slot, rest = (0, _RESNET[rest]) if sort == "resnets" else (1, rest)
    place = {
        "down": f"input_blocks.{block * per_block + index + 1}.{slot}",
        "mid": f"middle_block.{2 * index + slot}",
        "up": f"output_blocks.{block * per_block + index}.{slot}",
    }
    return f"{place[way]}.{rest}.{kind}"


def vae_name(name: str, network: Vae) -> str:
    name = re.sub(r"up_blocks\.(\d)", lambda match: f"up.{len(network.block_out_channels) - 1 - int(match[1])}", name)
    name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}", name)
    places = {"mid_block.attentions.0": "mid.attn_1", "down_blocks": "down", "resnets": "block", "samplers.0": "sample"}
    return _replace_all(name, places | _VAE_LEAVES)


def open_clip_name(name: str) -> tuple[str, int | None]:
    """The name, and which third of that tensor is meant where Q, K and V are stored as one."""
    name = _replace_all(name, _OPEN_CLIP)
    if match := re.fullmatch(r"(.+)\.([qkv])_proj\.(\w+)", name):
        return f"{match[1]}.in_proj_{match[3]}", "qkv".index(match[2])
    return name, None


def _replace_all(name: str, changes: dict[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name


def from_original_names(stored: Mapping[str, Weight], network: Network) -> Weights:
    """By diffusers' names, as views of what is stored. One that is absent is left out, for ``select`` to report."""
    found = {}
    for name, shape in network.weights().items():
        if isinstance(network, Denoiser):
            weight = stored.get(denoiser_name(name, network))
        elif isinstance(network, Vae):
            weight = stored.get(vae_name(name, network))
        else:
            weight = clip_weight(stored, name)
        if weight := weight or stored.get(name):
            found[name] = replace(weight, stored=_as_matrix(weight.stored, shape))
    return found


def clip_weight(stored: Mapping[str, Weight], name: str) -> Weight | None:
    if name == "text_projection.weight":
        weight = stored.get("text_projection")
        return weight and replace(
            weight, stored=replace(weight.stored, shape=weight.stored.shape[::-1], strides=weight.stored.steps[::-1])
        )
    other, third = open_clip_name(name)
    weight = stored.get(name.removeprefix("text_model.")) or stored.get(other)
    if weight is None or third is None or other not in stored or not weight.stored.shape:
        return weight
    rows = weight.stored.shape[0] // 3
    return weight.rows(third * rows, rows)


def _as_matrix(stored: Stored, shape: Shape) -> Stored:
    """The original VAE has 1x1 convolutions where diffusers has linear layers."""
    return (
        replace(stored, shape=shape, strides=stored.steps[:2])
        if len(shape) == 2 and stored.shape == (*shape, 1, 1)
        else stored
    )


def layer_table(networks: Mapping[str, Network]) -> dict[str, Layer]:
    """Every spelling of every layer. ``lora_te`` is the first text encoder that the model has."""
    table: dict[str, Layer] = {}
    for part, prefixes in _LORA_PREFIXES.items():
        network = networks.get(part)
        for name in network.weights() if network else ():
            if name.endswith(".weight"):
                other = denoiser_name(name, network) if isinstance(network, UNet) else name.removeprefix("text_model.")
                for spelling in (name, other):
                    flat = spelling.removesuffix(".weight").replace(".", "_")
                    table |= {prefix + flat: Layer(part, (name,)) for prefix in prefixes}
    return table
