"""Work out the config of a CLIP or a VAE from the shapes of its tensors, under any of the names in use.

No shape tells the number of heads or groups, or an activation. Those are taken to be as in the published models.
"""

import itertools
from collections.abc import Callable
from typing import Any

from engine_builder.models.families.common.key_names import clip_weight, vae_name
from engine_builder.models.networks.shapes import Shape
from engine_builder.models.networks.vae import VaeDecoder
from engine_builder.weights.weight import Weight, Weights

USUAL_HEAD_SIZE = 64


class LayerShapes:
    """The shapes of a model's layers, by diffusers' names for them. A layer that is absent raises ``KeyError``."""

    def __init__(self, find: Callable[[str], Weight | None]) -> None:
        self._find = find

    def __contains__(self, layer: str) -> bool:
        return self._find(f"{layer}.weight") is not None

    def __getitem__(self, layer: str) -> Shape:
        weight = self._find(f"{layer}.weight")
        if weight is None:
            raise KeyError(layer)
        return weight.stored.shape

    def of_tensor(self, name: str) -> Shape:
        """Return the shape of a tensor that is no layer's weight, such as a table of positions."""
        weight = self._find(name)
        if weight is None:
            raise KeyError(name)
        return weight.stored.shape

    def count(self, pattern: str) -> int:
        """Count the layers whose names are the pattern with 0, 1, 2 and so on in place of its ``{}``."""
        return next(index for index in itertools.count() if pattern.format(index) not in self)


def clip_or_vae_config(part: str, tensors: Weights) -> dict[str, Any] | None:
    """Return the config of the named part, or None if its first layers are not among the tensors."""
    try:
        if part.startswith("vae"):
            return _vae_config(tensors, is_decoder=part == "vae_decoder")
        return _clip_config(tensors)
    except (LookupError, ValueError):
        return None


def _vae_config(tensors: Weights, is_decoder: bool) -> dict[str, Any]:
    shapes = LayerShapes(lambda name: tensors.get(name) or tensors.get(vae_name(name, VaeDecoder())))
    blocks = "decoder.up_blocks" if is_decoder else "encoder.down_blocks"
    widths = [shapes[f"{blocks}.{level}.resnets.0.conv1"][0] for level in range(4)]
    resnets = shapes.count(f"{blocks}.0.resnets.{{}}.conv1")
    if is_decoder:
        channels = shapes["decoder.conv_in"][1]
        return {"block_out_channels": widths[::-1], "layers_per_block": resnets - 1, "latent_channels": channels}
    channels = shapes["encoder.conv_out"][0] // 2  # The encoder gives a mean and a log variance for each.
    return {"block_out_channels": widths, "layers_per_block": resnets, "latent_channels": channels}


def _clip_config(tensors: Weights) -> dict[str, Any]:
    shapes = LayerShapes(lambda name: tensors.get(name) or clip_weight(tensors, name))
    vocab_size, width = shapes["text_model.embeddings.token_embedding"][:2]
    layers = shapes.count("text_model.encoder.layers.{}.mlp.fc1")
    if (width, layers) == (1024, 24):  # SD 2 never reads the last layer of its text encoder.
        layers = 23
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": shapes["text_model.encoder.layers.0.mlp.fc1"][0],
        "num_hidden_layers": layers,
        "num_attention_heads": max(1, width // USUAL_HEAD_SIZE),
        "hidden_act": "gelu" if width > 768 else "quick_gelu",
        "projection_dim": shapes["text_projection"][0] if "text_projection" in shapes else None,
    }
