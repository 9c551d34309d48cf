"""Estimate a plan's activation memory from its architecture, before anything is built.

Each rule counts how many copies of a network's hidden states are alive at its widest point. The counts were fitted to
what TensorRT-RTX reports. ``python -m tests.benchmarks.fit`` compares the two.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from engine_builder.models.networks.clip import CLIP_TOKENS, Clip
from engine_builder.models.networks.flux import Flux
from engine_builder.models.networks.flux2 import Flux2
from engine_builder.models.networks.language import T5, Qwen3
from engine_builder.models.networks.mmdit import PATCH_PIXELS, MMDiT
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import BATCH
from engine_builder.models.networks.tiny_vae import TinyVae
from engine_builder.models.networks.unet import UNetBase
from engine_builder.models.networks.vae import Vae, VaeDecoder
from engine_builder.weights.dtypes import ITEM_BYTES

_MARGIN = 1.05
_PIXELS_PER_LATENT = 8 * 8
_TINY_VAE_WIDTH = 64


class PlanKind(NamedTuple):
    """The things about a plan, apart from its network and shapes, that change how much memory it needs."""

    precision: str
    swappable: bool
    portable: bool
    """Whether it is for several types of GPU."""
    static: bool = False

    @property
    def is_general(self) -> bool:
        """Whether it is for several shapes or types of GPU. The builder then reuses memory less tightly."""
        return self.portable or not self.static


def activation_bytes(network: Network, lengths: Mapping[str, int], kind: PlanKind) -> int:
    """Estimate from above the activation memory of one call whose axes have these lengths."""
    values: float
    if isinstance(network, Vae):
        values = _vae_values(network, lengths["width"] * lengths["height"], kind)
    elif isinstance(network, UNetBase):
        values = _unet_values(network, lengths["width"] * lengths["height"], kind)
    elif isinstance(network, MMDiT):
        values = _transformer_values(network, lengths, kind)
    elif isinstance(network, T5):
        values = _language_model_values(lengths["tokens"], network.d_ff, network.num_heads)
    elif isinstance(network, Qwen3):
        values = _language_model_values(lengths["tokens"], network.intermediate_size, network.num_attention_heads)
    elif isinstance(network, Clip):
        values = _clip_values(network)
    else:
        raise NotImplementedError(f"There is no rule for the memory of {type(network).__name__}.")
    return int(_MARGIN * lengths[BATCH] * values * ITEM_BYTES[kind.precision])


def buffer_bytes(network: Network, lengths: Mapping[str, int], precision: str) -> int:
    """Return the size of a call's inputs and outputs. Each output counts twice, as it is copied out of its buffer."""
    tensors = (*network.inputs(precision), *network.outputs(precision), *network.outputs(precision))
    return sum(math.prod(tensor.shape(lengths)) * ITEM_BYTES[tensor.dtype] for tensor in tensors)


def _attention_scores(tokens: int, heads: int) -> int:
    """Attention that is not fused holds the score of every pair of tokens, both before and after the softmax."""
    return 2 * heads * tokens**2


def _vae_values(vae: Vae, pixels: int, kind: PlanKind) -> float:
    """The peak is in the convolutions at full size, or for a large image in the attention, which is never fused."""
    if isinstance(vae, TinyVae):
        return (4 + kind.is_general) * pixels * _TINY_VAE_WIDTH
    copies = 3.2
    if isinstance(vae, VaeDecoder):
        copies = 6.25 if kind.swappable else 5.25  # A norm fuses with its SiLU only if its weights are baked.
    if kind.is_general:
        copies += 1
    at_full_size = pixels * vae.block_out_channels[0]
    latents = pixels // _PIXELS_PER_LATENT
    if kind.is_general:
        beside_scores = (3.1 if isinstance(vae, VaeDecoder) and kind.swappable else 2.1) * at_full_size
    else:
        beside_scores = 5.1 * latents * vae.block_out_channels[-1]
    return max(copies * at_full_size, _attention_scores(latents, heads=1) + beside_scores)


def _unet_values(unet: UNetBase, pixels: int, kind: PlanKind) -> float:
    peak = 0.0
    for level, width in enumerate(unet.block_out_channels):
        tokens = pixels // (_PIXELS_PER_LATENT * 4**level)
        has_attention = unet.down_block_types[level].startswith("CrossAttn")
        values = (19.1 if has_attention else 13.6) * tokens * width
        if has_attention and kind.precision == "fp32":
            values += _attention_scores(tokens, unet.attention_head_dim[level])
        peak = max(peak, values)
    # The builder repacks some weights in each call, which takes the most memory of all for a small image.
    widest_matrix = unet.block_out_channels[-1] ** 2
    if kind.is_general:
        peak = 1.2 * peak + 4 * widest_matrix
    return max(peak, 12 * widest_matrix if kind.is_general else 6 * widest_matrix)


def _transformer_values(transformer: MMDiT, lengths: Mapping[str, int], kind: PlanKind) -> float:
    """The peak is in a single-stream block, if the model has them, since its attention and MLP are alive together."""
    tokens = lengths["width"] * lengths["height"] // PATCH_PIXELS**2 + lengths["tokens"]
    if isinstance(transformer, Flux2):
        copies = 7.6 + 6 * transformer.mlp_ratio
    elif isinstance(transformer, Flux):
        copies = 17.1
    else:
        copies = 13.9
    values = copies * tokens * transformer.width
    if kind.precision == "fp32":
        values += _attention_scores(tokens, transformer.num_attention_heads)
    return values


def _language_model_values(tokens: int, feed_forward_width: int, heads: int) -> float:
    return 4 * tokens * feed_forward_width + _attention_scores(tokens, heads)


def _clip_values(clip: Clip) -> float:
    """A prompt is so short that the copies of weights which the builder makes count for more than the states."""
    return 6 * clip.hidden_size**2 + 4 * CLIP_TOKENS * clip.intermediate_size
