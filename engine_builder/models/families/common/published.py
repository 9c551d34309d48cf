"""The architectures of the two published CLIP text encoders that several families use."""

from engine_builder.models.networks.clip import Clip

CLIP_L = Clip(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
CLIP_G = Clip(
    hidden_size=1280,
    intermediate_size=5120,
    num_attention_heads=20,
    num_hidden_layers=32,
    hidden_act="gelu",
    projection_dim=1280,
)
