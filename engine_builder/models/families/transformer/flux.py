"""This module defines FLUX.1 dev and schnell, and the names and sizes that FLUX.2 shares with them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine_builder.core.errors import explaining_missing_packages
from engine_builder.models.families.common.infer_config import LayerShapes
from engine_builder.models.families.common.published import CLIP_L
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.definition import TransformerFamily, flow_settings
from engine_builder.models.families.transformer.key_names import TransformerKeyNames
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.flux import Flux
from engine_builder.models.networks.language import T5
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Range
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import PipelineSupport

T5_XXL = T5(d_model=4096, d_ff=10240, num_heads=64, num_layers=24)
VAE_NETWORKS: dict[str, Network] = {
    "vae_decoder": VaeDecoder(layers_per_block=2, latent_channels=16),
    "vae_encoder": VaeEncoder(layers_per_block=2, latent_channels=16),
}
OUTER_LAYER_NAMES = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
QK_NORM_NAMES = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}
ATTENTION_NAMES = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}


def embedder_names(module: str) -> dict[str, str]:
    """Return the table of names for the timestep, guidance and text embedders, which diffusers keeps in ``module``."""
    names = {}
    for original, embedder in {"time_in": "timestep", "guidance_in": "guidance", "vector_in": "text"}.items():
        names[f"{original}.in_layer"] = f"{module}.{embedder}_embedder.linear_1"
        names[f"{original}.out_layer"] = f"{module}.{embedder}_embedder.linear_2"
    return names


def shared_config(shapes: LayerShapes, embedder: str) -> dict[str, Any]:
    """Work out the settings that FLUX.1 and FLUX.2 both have. ``embedder`` is the module that embeds the timestep."""
    width, channels = shapes["x_embedder"]
    (head_dim,) = shapes["transformer_blocks.0.attn.norm_q"]
    return {
        "in_channels": channels,
        "attention_head_dim": head_dim,
        "num_attention_heads": width // head_dim,
        "num_layers": shapes.count("transformer_blocks.{}.attn.norm_q"),
        "num_single_layers": shapes.count("single_transformer_blocks.{}.attn.norm_q"),
        "joint_attention_dim": shapes["context_embedder"][1],
        "guidance_embeds": f"{embedder}.guidance_embedder.linear_1" in shapes,
    }


_DOUBLE_BLOCK_NAMES = ATTENTION_NAMES | {
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
}
_SINGLE_BLOCK_NAMES = QK_NORM_NAMES | {
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "modulation.lin": "norm.linear",
}


class FluxArchitecture(Architecture):
    """How to recognize FLUX.1's transformer, and what its layers are called."""

    ENCODER_FILES = {"text_encoder": "clip_l", "text_encoder_2": "t5xxl"}
    PIPELINE_CLASS = "FluxPipeline"
    KEY_NAMES = TransformerKeyNames(
        OUTER_LAYER_NAMES | embedder_names("time_text_embed"),
        {
            "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK_NAMES),
            "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK_NAMES),
        },
    )

    def infer_config(self, shapes: LayerShapes) -> dict[str, Any]:
        if "single_transformer_blocks.0.norm.linear" not in shapes:  # FLUX.2 has no such layer.
            raise KeyError("single_transformer_blocks.0.norm.linear")
        pooled = shapes["time_text_embed.text_embedder.linear_1"][1]
        return shared_config(shapes, "time_text_embed") | {"pooled_projection_dim": pooled}

    def is_same_family(self, network: Any, published: Any) -> bool:
        return bool(network.guidance_embeds == published.guidance_embeds)

    def encoder_mismatch(self, networks: Mapping[str, Any]) -> str | None:
        expected = (networks["transformer"].pooled_projection_dim, networks["transformer"].joint_attention_dim)
        actual = (networks["text_encoder"].hidden_size, networks["text_encoder_2"].d_model)
        return None if expected == actual else f"its CLIP and T5 should be {expected} wide, and are {actual}"


class Flux1(TransformerFamily, frozen=True):
    """The family of FLUX.1 dev or schnell, which have a CLIP and a T5 as text encoders."""

    PARTS = {
        "text_encoder": Clip,
        "text_encoder_2": T5,
        "transformer": Flux,
        "vae_decoder": VaeDecoder,
        "vae_encoder": VaeEncoder,
    }
    DATA_FLOW = ("text_encoder", "text_encoder_2", "vae_encoder", "transformer", "vae_decoder")
    TOKENIZERS = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}
    ARCHITECTURE = FluxArchitecture()

    def pipeline(self) -> "PipelineSupport":
        with explaining_missing_packages():
            from engine_builder.models.families.transformer.pipeline import FluxPipelines
        return FluxPipelines(self.ARCHITECTURE)


def _published_model(name: str, shift: float, steps: int, guidance: float) -> Flux1:
    transformer = Flux(guidance_embeds=bool(guidance))
    return Flux1(
        alias=f"flux-{name}",
        title="FLUX.1",
        repository=f"black-forest-labs/FLUX.1-{name}",
        networks={
            "text_encoder": CLIP_L,
            "text_encoder_2": T5_XXL,
            "transformer": transformer,
            **VAE_NETWORKS,
        },
        sides=Range(256, 1024, 1536),
        settings=flow_settings(
            shift,
            bool(guidance),
            latent_scale=0.3611,
            latent_shift=0.1159,
            steps=steps,
            guidance=guidance,
            distilled=True,
        ),
    )


MEMBERS = (_published_model("dev", 3.0, 28, 3.5), _published_model("schnell", 1.0, 4, 0.0))
