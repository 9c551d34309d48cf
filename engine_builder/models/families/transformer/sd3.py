"""This module defines Stable Diffusion 3.5 medium and large.

SD 3 medium is SD 3.5 medium with fewer layers, and runs as that family.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from engine_builder.core.errors import explaining_missing_packages
from engine_builder.models.families.common.infer_config import LayerShapes
from engine_builder.models.families.common.published import CLIP_G, CLIP_L
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.definition import TransformerFamily, flow_settings
from engine_builder.models.families.transformer.flux import T5_XXL, VAE_NETWORKS
from engine_builder.models.families.transformer.key_names import TransformerKeyNames
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.language import T5
from engine_builder.models.networks.sd3 import Sd3
from engine_builder.models.networks.shapes import Range
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import PipelineSupport

_OUTER_LAYER_NAMES = {
    "x_embedder.proj": "pos_embed.proj",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "y_embedder.mlp.0": "time_text_embed.text_embedder.linear_1",
    "y_embedder.mlp.2": "time_text_embed.text_embedder.linear_2",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
_BLOCK_NAMES = {
    "x_block.attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "x_block.attn.proj": "attn.to_out.0",
    "x_block.attn.ln_q": "attn.norm_q",
    "x_block.attn.ln_k": "attn.norm_k",
    "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
    "x_block.attn2.proj": "attn2.to_out.0",
    "x_block.attn2.ln_q": "attn2.norm_q",
    "x_block.attn2.ln_k": "attn2.norm_k",
    "x_block.adaLN_modulation.1": "norm1.linear",
    "x_block.mlp.fc1": "ff.net.0.proj",
    "x_block.mlp.fc2": "ff.net.2",
    "context_block.attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "context_block.attn.proj": "attn.to_add_out",
    "context_block.attn.ln_q": "attn.norm_added_q",
    "context_block.attn.ln_k": "attn.norm_added_k",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    "context_block.mlp.fc1": "ff_context.net.0.proj",
    "context_block.mlp.fc2": "ff_context.net.2",
}


def _is_large(network: Sd3) -> bool:
    """Tell whether this is SD 3.5 large, the only one that norms Q and K and has no second attention in any block."""
    return network.qk_norm is not None and not network.dual_attention_layers


class Sd3Architecture(Architecture):
    """How to recognize SD3's transformer, and what its layers are called."""

    ENCODER_FILES = {"text_encoder": "clip_l", "text_encoder_2": "clip_g", "text_encoder_3": "t5xxl"}
    PIPELINE_CLASS = "StableDiffusion3Pipeline"
    KEY_NAMES = TransformerKeyNames(_OUTER_LAYER_NAMES, {"transformer_blocks": ("joint_blocks", _BLOCK_NAMES)})

    def infer_config(self, shapes: LayerShapes) -> dict[str, Any]:
        width, channels, patch_size, _ = shapes["pos_embed.proj"]
        has_qk_norm = "transformer_blocks.0.attn.norm_q" in shapes
        head_dim = shapes["transformer_blocks.0.attn.norm_q"][0] if has_qk_norm else 64
        layers = shapes.count("transformer_blocks.{}.ff.net.2")
        dual_layers = [index for index in range(layers) if f"transformer_blocks.{index}.attn2.to_out.0" in shapes]
        return {
            "in_channels": channels,
            "patch_size": patch_size,
            "attention_head_dim": head_dim,
            "num_attention_heads": width // head_dim,
            "num_layers": layers,
            "qk_norm": "rms_norm" if has_qk_norm else None,
            "dual_attention_layers": dual_layers,
            "joint_attention_dim": shapes["context_embedder"][1],
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1"][1],
            "pos_embed_max_size": math.isqrt(shapes.of_tensor("pos_embed.pos_embed")[1]),
        }

    def is_same_family(self, network: Any, published: Any) -> bool:
        return _is_large(network) == _is_large(published)

    def encoder_mismatch(self, networks: Mapping[str, Any]) -> str | None:
        clips = [networks[part] for part in ("text_encoder", "text_encoder_2")]
        expected = (networks["transformer"].pooled_projection_dim, networks["transformer"].joint_attention_dim)
        pooled_width = sum(clip.projection_dim or clip.hidden_size for clip in clips)
        t5 = networks.get("text_encoder_3")
        actual = (pooled_width, t5.d_model if t5 else expected[1])
        if expected == actual:
            return None
        return f"its two CLIPs together and its T5 should be {expected} wide, and are {actual}"


class StableDiffusion3(TransformerFamily, frozen=True):
    """The family of SD 3.5 medium or large, which have two CLIPs and a T5 as text encoders."""

    PARTS = {
        "text_encoder": Clip,
        "text_encoder_2": Clip,
        "text_encoder_3": T5,
        "transformer": Sd3,
        "vae_decoder": VaeDecoder,
        "vae_encoder": VaeEncoder,
    }
    DATA_FLOW = ("text_encoder", "text_encoder_2", "text_encoder_3", "vae_encoder", "transformer", "vae_decoder")
    TOKENIZERS = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2", "text_encoder_3": "tokenizer_3"}
    OPTIONAL_PARTS = ("text_encoder_3",)
    ARCHITECTURE = Sd3Architecture()

    def pipeline(self) -> "PipelineSupport":
        with explaining_missing_packages():
            from engine_builder.models.families.transformer.pipeline import Sd3Pipelines
        return Sd3Pipelines(self.ARCHITECTURE)


def _published_model(name: str, transformer: Sd3, steps: int, guidance: float) -> StableDiffusion3:
    encoders = {
        "text_encoder": replace(CLIP_L, projection_dim=768),
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
    }
    return StableDiffusion3(
        alias=f"sd35-{name}",
        title="SD 3.5",
        repository=f"stabilityai/stable-diffusion-3.5-{name}",
        networks={**encoders, "transformer": replace(transformer, qk_norm="rms_norm"), **VAE_NETWORKS},
        sides=Range(256, 1024, 1536),
        settings=flow_settings(3.0, False, latent_scale=1.5305, latent_shift=0.0609, steps=steps, guidance=guidance),
    )


_MEDIUM = Sd3(num_layers=24, num_attention_heads=24, pos_embed_max_size=384, dual_attention_layers=tuple(range(13)))
_LARGE = Sd3(num_layers=38, num_attention_heads=38, pos_embed_max_size=192)
MEMBERS = (_published_model("medium", _MEDIUM, 40, 4.5), _published_model("large", _LARGE, 28, 3.5))
