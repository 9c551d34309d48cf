"""This module defines FLUX.2 klein."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from engine_builder.core.errors import explaining_missing_packages
from engine_builder.models.families.common.infer_config import LayerShapes
from engine_builder.models.families.description import ModelDescription
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.transformer import flux
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.definition import TransformerFamily, flow_settings
from engine_builder.models.families.transformer.key_names import TransformerKeyNames
from engine_builder.models.networks.flux2 import Flux2
from engine_builder.models.networks.language import Qwen3
from engine_builder.models.networks.shapes import Range
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import PipelineSupport

_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
_DOUBLE_BLOCK_NAMES = flux.ATTENTION_NAMES | {
    "img_mlp.0": "ff.linear_in",
    "img_mlp.2": "ff.linear_out",
    "txt_mlp.0": "ff_context.linear_in",
    "txt_mlp.2": "ff_context.linear_out",
}
_SINGLE_BLOCK_NAMES = flux.QK_NORM_NAMES | {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}
_QWEN_4B = Qwen3(hidden_size=2560, intermediate_size=9728, num_key_value_heads=8, rope_theta=1e6)
_QWEN_8B = Qwen3(hidden_size=4096, intermediate_size=12288, num_key_value_heads=8, rope_theta=1e6)
_DEV_PROMPT_WIDTH = 15360
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
"""A word in a file's name ends at anything but a letter, or where a capital starts the next."""


class KleinArchitecture(Architecture):
    """How to recognize FLUX.2 klein's transformer, and what its layers are called."""

    ENCODER_FILES = {"text_encoder": "qwen3_4b"}
    PIPELINE_CLASS = "Flux2KleinPipeline"
    KEY_NAMES = TransformerKeyNames(
        flux.OUTER_LAYER_NAMES
        | flux.embedder_names("time_guidance_embed")
        | {f"{name}.lin": f"{name}.linear" for name in _MODULATIONS},
        {
            "transformer_blocks": ("double_blocks", _DOUBLE_BLOCK_NAMES),
            "single_transformer_blocks": ("single_blocks", _SINGLE_BLOCK_NAMES),
        },
    )

    def infer_config(self, shapes: LayerShapes) -> dict[str, Any]:
        width = shapes["single_stream_modulation.linear"][1]
        mlp_width = shapes["transformer_blocks.0.ff.linear_out"][1]
        return flux.shared_config(shapes, "time_guidance_embed") | {"mlp_ratio": mlp_width / width}

    def prefixes(self, part: str) -> tuple[str, ...]:
        if part == "text_encoder":
            return (*super().prefixes(part), "text_encoders.qwen3_8b.transformer.")
        return super().prefixes(part)

    def with_variant(self, checkpoint: Checkpoint, model: ModelDescription) -> Checkpoint:
        if "text_encoder" in checkpoint.missing_parts:
            checkpoint = _with_published_encoder(checkpoint)
        return _with_base_settings(checkpoint, model)

    def pipeline_config(self, settings: Settings) -> dict[str, Any]:
        return {"is_distilled": settings.distilled}

    def encoder_mismatch(self, networks: Mapping[str, Any]) -> str | None:
        expected = networks["transformer"].joint_attention_dim // len(Qwen3.OUTPUT_LAYERS)
        actual = networks["text_encoder"].hidden_size
        return None if expected == actual else f"its Qwen3 should be {expected} wide, and is {actual}"


def _with_published_encoder(checkpoint: Checkpoint) -> Checkpoint:
    """Choose the text encoder that a lone transformer was published with, by the width of the prompts that it takes."""
    width = checkpoint.networks["transformer"].config()["joint_attention_dim"]
    for qwen in (_QWEN_4B, _QWEN_8B):
        if qwen.hidden_size * len(Qwen3.OUTPUT_LAYERS) == width:
            return replace(checkpoint, networks=checkpoint.networks | {"text_encoder": qwen})
    if width == _DEV_PROMPT_WIDTH:
        reason = (
            f"{checkpoint.name} is FLUX.2 dev, whose text encoder, Mistral Small, is not supported. To build the rest, "
            "give --parts transformer,vae_decoder,vae_encoder."
        )
    else:
        reason = (
            f"{checkpoint.name} takes prompts {width} wide, which no published text_encoder of FLUX.2 klein gives. "
            "Give its file with --text-encoder."
        )
    return replace(checkpoint, unknown_parts={"text_encoder": reason})


def _with_base_settings(checkpoint: Checkpoint, model: ModelDescription) -> Checkpoint:
    """Give an undistilled base model its own settings.

    It has the same tensors as a distilled one, so only its pipeline's config tells them apart. Without that, its name
    decides the defaults of the library's pipelines, and ``generate`` asks.
    """
    base = replace(checkpoint, settings=replace(checkpoint.settings, distilled=False, steps=50, guidance=4.0))
    if model.pipeline_config:
        return checkpoint if model.pipeline_config.get("is_distilled") else base
    if "base" in map(str.lower, _WORD.findall(_own_name(model))):
        return replace(base, other_settings=checkpoint.settings)
    return replace(checkpoint, other_settings=base.settings)


def _own_name(model: ModelDescription) -> str:
    """Return the name of the model's file or folder, passing over the names that diffusers gives to every model."""
    config_path = model.file.config_path if model.file else None
    if config_path is None:
        return PurePath(model.name).name
    folder = config_path.parent
    return folder.parent.name if folder.name == "transformer" else folder.name


class Klein(TransformerFamily, frozen=True):
    """The family of FLUX.2 klein, which has a Qwen3 as its text encoder."""

    PARTS = {"text_encoder": Qwen3, "transformer": Flux2, "vae_decoder": VaeDecoder, "vae_encoder": VaeEncoder}
    DATA_FLOW = ("text_encoder", "vae_encoder", "transformer", "vae_decoder")
    TOKENIZERS = {"text_encoder": "tokenizer"}
    ARCHITECTURE = KleinArchitecture()

    def pipeline(self) -> "PipelineSupport":
        with explaining_missing_packages():
            from engine_builder.models.families.transformer.pipeline import KleinPipelines
        return KleinPipelines(self.ARCHITECTURE)


_KLEIN = Flux2(
    num_layers=5, num_single_layers=20, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False
)
MEMBERS = (
    Klein(
        alias="flux2-klein",
        title="FLUX.2 klein",
        repository="black-forest-labs/FLUX.2-klein-4B",
        networks={
            "text_encoder": _QWEN_4B,
            "transformer": _KLEIN,
            **{part: replace(vae, latent_channels=32) for part, vae in flux.VAE_NETWORKS.items()},
        },
        sides=Range(256, 1024, 1536),
        settings=flow_settings(3.0, True, latent_scale=1.0, steps=4, guidance=1.0, distilled=True),
    ),
)
