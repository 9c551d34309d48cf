"""The other names that the weights of CLIP and of the VAE go by: their original code's, and older libraries'.

diffusers' converters are not used, because they need torch and the tensors themselves, and a cache hit has neither.
The tests check these names against them.
"""

import re
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Shape
from engine_builder.models.networks.vae import Vae
from engine_builder.weights.weight import TensorLayout, Weight, Weights

_OLD_DIFFUSERS_VAE_NAMES = {
    ".query.": ".to_q.",
    ".key.": ".to_k.",
    ".value.": ".to_v.",
    ".proj_attn.": ".to_out.0.",
}
_ORIGINAL_VAE_NAMES = {
    "mid_block.attentions.0": "mid.attn_1",
    "down_blocks": "down",
    "resnets": "block",
    "samplers.0": "sample",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
}
_OPEN_CLIP_NAMES = {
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


def published_name(name: str, part: str) -> str:
    """Convert a name from another version of diffusers or transformers to the one that our networks list."""
    if part.startswith("text_encoder") and not name.startswith("text_"):
        return f"text_model.{name}"  # transformers 5 saves CLIP without this prefix.
    if part.startswith("vae"):
        return _replace_all(name, _OLD_DIFFUSERS_VAE_NAMES)
    return name


def vae_name(name: str, network: Vae) -> str:
    """Convert diffusers' name for a VAE's weight to the original code's, which counts its up blocks from the end."""
    last_level = len(network.block_out_channels) - 1
    name = re.sub(r"up_blocks\.(\d)", lambda match: f"up.{last_level - int(match[1])}", name)
    name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}", name)
    return _replace_all(name, _ORIGINAL_VAE_NAMES)


def open_clip_name(name: str) -> tuple[str, int | None]:
    """Convert transformers' name for a CLIP weight to OpenCLIP's.

    OpenCLIP stores Q, K and V as one tensor. For those, the second result says which third of it is meant.
    """
    name = _replace_all(name, _OPEN_CLIP_NAMES)
    if match := re.fullmatch(r"(.+)\.([qkv])_proj\.(\w+)", name):
        return f"{match[1]}.in_proj_{match[3]}", "qkv".index(match[2])
    return name, None


def _replace_all(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name


def clip_weight(tensors: Mapping[str, Weight], name: str) -> Weight | None:
    """Find a CLIP weight that is stored under OpenCLIP's name, or without the ``text_model.`` prefix."""
    if name == "text_projection.weight":
        projection = tensors.get("text_projection")
        return None if projection is None else _transposed(projection)
    original_name, third = open_clip_name(name)
    weight = tensors.get(name.removeprefix("text_model.")) or tensors.get(original_name)
    if weight is None or third is None or original_name not in tensors or not weight.stored.shape:
        return weight
    rows = weight.stored.shape[0] // 3
    return weight.rows(third * rows, rows)


def _transposed(weight: Weight) -> Weight:
    layout = weight.stored
    return replace(weight, stored=replace(layout, shape=layout.shape[::-1], strides=layout.element_strides[::-1]))


def clip_or_vae_weights(tensors: Mapping[str, Weight], network: Network) -> Weights:
    """Find the weights of a CLIP or a VAE that are stored under their original names."""
    if isinstance(network, Vae):
        return find_weights(tensors, network, lambda name: tensors.get(vae_name(name, network)))
    return find_weights(tensors, network, lambda name: clip_weight(tensors, name))


def find_weights(
    tensors: Mapping[str, Weight], network: Network, find_original: Callable[[str], Weight | None]
) -> Weights:
    """Return views of the network's weights under diffusers' names, looking first under their original names.

    A weight that is absent is left out, for ``select_weights`` to report.
    """
    weights = {}
    for name, shape in network.weights().items():
        if weight := find_original(name) or tensors.get(name):
            weights[name] = replace(weight, stored=_as_matrix(weight.stored, shape))
    return weights


def _as_matrix(layout: TensorLayout, shape: Shape) -> TensorLayout:
    """View a 1x1 convolution as a linear layer. The original VAE has the one where diffusers has the other."""
    if len(shape) == 2 and layout.shape == (*shape, 1, 1):
        return replace(layout, shape=shape, strides=layout.element_strides[:2])
    return layout
