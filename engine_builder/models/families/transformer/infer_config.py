"""Work out the config of a text encoder or a VAE from the shapes of its tensors."""

from collections.abc import Mapping
from typing import Any

from engine_builder.models.families.common.infer_config import LayerShapes, clip_or_vae_config
from engine_builder.models.families.common.key_names import published_name
from engine_builder.models.networks.language import T5, LanguageModel
from engine_builder.models.networks.network import Network
from engine_builder.weights.weight import Weights

_OTHER_NAMES = {
    "encoder.embed_tokens.weight": "shared.weight",
    "encoder.quant_conv.weight": "quant_conv.weight",
    "encoder.quant_conv.bias": "quant_conv.bias",
    "decoder.post_quant_conv.weight": "post_quant_conv.weight",
    "decoder.post_quant_conv.bias": "post_quant_conv.bias",
}


def with_other_names(tensors: Weights, part: str, network_class: type[Network]) -> Weights:
    """Add the other names that the same tensors go by."""
    tensors = {new: tensors[old] for old, new in _OTHER_NAMES.items() if old in tensors} | tensors
    if issubclass(network_class, LanguageModel):
        return tensors
    return {published_name(name, part): weight for name, weight in tensors.items()} | tensors


def encoder_or_vae_config(part: str, network_class: type[Network], tensors: Weights) -> Mapping[str, Any] | None:
    """Return the config of a text encoder or a VAE, or None if the tensors are not of this class of network."""
    tensors = with_other_names(tensors, part, network_class)
    if not issubclass(network_class, LanguageModel):
        return clip_or_vae_config(part, tensors)
    infer = _t5_config if network_class is T5 else _qwen_config
    try:
        return infer(LayerShapes(tensors.get))
    except (LookupError, ArithmeticError, ValueError):
        return None


def _t5_config(shapes: LayerShapes) -> dict[str, Any]:
    vocab_size, width = shapes["shared"]
    attention = "encoder.block.{}.layer.0.SelfAttention"
    buckets, heads = shapes[f"{attention.format(0)}.relative_attention_bias"]
    return {
        "model_type": "umt5" if f"{attention.format(1)}.relative_attention_bias" in shapes else "t5",
        "feed_forward_proj": "gated-gelu",
        "relative_attention_num_buckets": buckets,
        "vocab_size": vocab_size,
        "d_model": width,
        "d_ff": shapes["encoder.block.0.layer.1.DenseReluDense.wi_0"][0],
        "d_kv": shapes[f"{attention.format(0)}.q"][0] // heads,
        "num_heads": heads,
        "num_layers": shapes.count(f"{attention}.q"),
    }


def _qwen_config(shapes: LayerShapes) -> dict[str, Any]:
    vocab_size, width = shapes["model.embed_tokens"]
    (head_dim,) = shapes["model.layers.0.self_attn.q_norm"]
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": shapes["model.layers.0.mlp.up_proj"][0],
        "num_attention_heads": shapes["model.layers.0.self_attn.q_proj"][0] // head_dim,
        "num_key_value_heads": shapes["model.layers.0.self_attn.k_proj"][0] // head_dim,
        "head_dim": head_dim,
        "num_hidden_layers": shapes.count("model.layers.{}.mlp.up_proj") + 1,
        "rope_theta": 1e6,
    }
