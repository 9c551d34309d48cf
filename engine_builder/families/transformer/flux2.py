"""FLUX.2 klein."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from engine_builder.families.family import Settings
from engine_builder.families.transformer import flux
from engine_builder.families.transformer.definition import Transformer, flow_settings
from engine_builder.families.transformer.inference import Shapes
from engine_builder.families.transformer.key_names import Names
from engine_builder.networks.flux2 import Flux2
from engine_builder.networks.language import Qwen3
from engine_builder.networks.network import Range
from engine_builder.networks.vae import VaeDecoder, VaeEncoder

_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_DOUBLE = flux.ATTENTION | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE = flux.HEAD_NORMS | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}


class Klein(Transformer, frozen=True):
    PARTS = {"text_encoder": Qwen3, "transformer": Flux2, "vae_decoder": VaeDecoder, "vae_encoder": VaeEncoder}
    DATA_FLOW = ("text_encoder", "vae_encoder", "transformer", "vae_decoder")
    TOKENIZERS = {"text_encoder": "tokenizer"}
    FILES = {"text_encoder": "qwen3_4b"}
    PIPELINE = "engine_builder.families.transformer.flux2_pipeline"
    PIPELINE_CLASS = "Flux2KleinPipeline"
    HOST_CLASS = "Flux"
    NAMES = Names(
        flux.ENDS | flux.embedders("time_guidance_embed") | {f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
        {"transformer_blocks": ("double_blocks", _DOUBLE), "single_transformer_blocks": ("single_blocks", _SINGLE)},
    )

    def infer(self, shapes: Shapes) -> dict[str, Any]:
        width = shapes["single_stream_modulation.linear"][1]
        hidden = shapes["transformer_blocks.0.ff.linear_out"][1]
        return flux.sizes(shapes, "time_guidance_embed") | {"mlp_ratio": hidden / width}

    def settings_of(self, name: str, index: Mapping[str, Any]) -> Settings:
        """A base model has the tensors of a distilled one, so only its config or its name tells."""
        is_distilled = index.get("is_distilled") if index else "base" not in os.path.basename(name).lower()
        return self.settings if is_distilled else replace(self.settings, distilled=False, steps=50, guidance=4.0)

    def pipeline_config(self, settings: Settings) -> dict[str, Any]:
        return {"is_distilled": settings.distilled}

    def check_prompts(self, networks: Mapping[str, Any]) -> str | None:
        taken = networks["transformer"].joint_attention_dim // len(Qwen3.TAPS)
        given = networks["text_encoder"].hidden_size
        return None if taken == given else f"its Qwen3 should be {taken} wide, and is {given}"


_QWEN = Qwen3(hidden_size=2560, intermediate_size=9728, num_key_value_heads=8, rope_theta=1e6)
_KLEIN = Flux2(
    num_layers=5, num_single_layers=20, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False
)
MEMBERS = (
    Klein(
        alias="flux2-klein",
        title="FLUX.2 klein",
        repository="black-forest-labs/FLUX.2-klein-4B",
        networks={
            "text_encoder": _QWEN,
            "transformer": _KLEIN,
            **{part: replace(vae, latent_channels=32) for part, vae in flux.VAE.items()},
        },
        sides=Range(256, 1024, 1536),
        settings=flow_settings(3.0, True, latent_scale=1.0, steps=4, guidance=1.0, distilled=True),
    ),
)
