"""The config of a text encoder or a VAE, worked out from the shapes of its tensors."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from engine_builder.families.stable_diffusion import inference
from engine_builder.families.stable_diffusion.definition import published_name
from engine_builder.networks.language import T5, Qwen3
from engine_builder.networks.network import Network, Shape
from engine_builder.weights.named import Weight, Weights

_OTHER_NAMES = {
    "encoder.embed_tokens.weight": "shared.weight",
    **{
        f"{half}.{layer}.{kind}": f"{layer}.{kind}"
        for half, layer in (("encoder", "quant_conv"), ("decoder", "post_quant_conv"))
        for kind in ("weight", "bias")
    },
}


class Shapes:
    """Of the tensors that ``find`` gives for diffusers' names. Asking for one that is absent raises ``KeyError``."""

    def __init__(self, find: Callable[[str], Weight | None]) -> None:
        self._find = find

    def __contains__(self, layer: str) -> bool:
        return self._find(f"{layer}.weight") is not None

    def __getitem__(self, layer: str) -> Shape:
        if (weight := self._find(f"{layer}.weight") or self._find(layer)) is None:
            raise KeyError(layer)
        return weight.stored.shape

    def count(self, layers: str) -> int:
        return next(index for index in itertools.count() if layers.format(index) not in self)


def renamed(stored: Weights, part: str, kind: type[Network]) -> Weights:
    """With the other names that the same tensors go by."""
    others = {new: stored[old] for old, new in _OTHER_NAMES.items() if old in stored} | stored
    return others if kind.SKETCHED else {published_name(name, part): each for name, each in others.items()} | others


def config_of(part: str, kind: type[Network], stored: Weights) -> Mapping[str, Any] | None:
    """None if the tensors are not of this kind."""
    stored = renamed(stored, part, kind)
    try:
        if kind in (T5, Qwen3):
            return (_t5 if kind is T5 else _qwen)(Shapes(stored.get))
    except (LookupError, ArithmeticError, ValueError):
        return None
    return inference.config_of(part, stored)


def _t5(shapes: Shapes) -> dict[str, Any]:
    words, width = shapes["shared"]
    attention = "encoder.block.{}.layer.0.SelfAttention"
    buckets, heads = shapes[f"{attention.format(0)}.relative_attention_bias"]
    return {
        "model_type": "umt5" if f"{attention.format(1)}.relative_attention_bias" in shapes else "t5",
        "feed_forward_proj": "gated-gelu",
        "relative_attention_num_buckets": buckets,
        "vocab_size": words,
        "d_model": width,
        "d_ff": shapes["encoder.block.0.layer.1.DenseReluDense.wi_0"][0],
        "d_kv": shapes[f"{attention.format(0)}.q"][0] // heads,
        "num_heads": heads,
        "num_layers": shapes.count(f"{attention}.q"),
    }


def _qwen(shapes: Shapes) -> dict[str, Any]:
    words, width = shapes["model.embed_tokens"]
    (size,) = shapes["model.layers.0.self_attn.q_norm"]
    return {
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": shapes["model.layers.0.mlp.up_proj"][0],
        "num_attention_heads": shapes["model.layers.0.self_attn.q_proj"][0] // size,
        "num_key_value_heads": shapes["model.layers.0.self_attn.k_proj"][0] // size,
        "head_dim": size,
        "num_hidden_layers": shapes.count("model.layers.{}.mlp.up_proj") + 1,
        "rope_theta": 1e6,
    }
