"""What the Stable Diffusion families have in common: their parts, and how to recognize them in any form."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import read_config, read_json
from engine_builder.families.family import SCHEDULER, Checkpoint, Family, Settings
from engine_builder.families.stable_diffusion.key_names import from_original_names, layer_table
from engine_builder.networks.clip import Clip
from engine_builder.networks.controlnet import ControlNet
from engine_builder.networks.network import CHUNK, Network
from engine_builder.networks.unet import UNet
from engine_builder.networks.vae import BLOCK_TYPES, Vae, VaeDecoder, VaeEncoder
from engine_builder.weights.named import Index, Weights, under

PARSERS: dict[str, Callable[[Mapping[str, Any]], Network]] = {
    "text_encoder": functools.partial(Clip.from_config, projection=False),
    "text_encoder_2": functools.partial(Clip.from_config, projection=True),
    "unet": UNet.from_config,
    "vae_decoder": VaeDecoder.from_config,
    "vae_encoder": VaeEncoder.from_config,
}
_OLD_VAE_NAMES = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}
_PREFIXES = {
    "unet": ("model.diffusion_model.",),
    "vae_decoder": ("first_stage_model.",),
    "vae_encoder": ("first_stage_model.",),
    "controlnet": ("control_model.",),
    "text_encoder": (
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
        "conditioner.embedders.0.model.",
    ),
    "text_encoder_2": ("conditioner.embedders.1.model.",),
}
_PREDICTIONS = {"v": "v_prediction", "v_prediction": "v_prediction", "epsilon": "epsilon"}


class StableDiffusion(Family, frozen=True):
    PARTS = {
        "text_encoder": Clip,
        "text_encoder_2": Clip,
        "unet": UNet,
        "vae_decoder": VaeDecoder,
        "vae_encoder": VaeEncoder,
        "controlnet": ControlNet,
    }
    DATA_FLOW = ("text_encoder", "text_encoder_2", "vae_encoder", "controlnet", "unet", "vae_decoder")
    DENOISER = "unet"
    AUTOENCODER = ("vae_decoder", "vae_encoder")
    TOKENIZERS = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}
    PIPELINE = "engine_builder.families.stable_diffusion.pipeline"

    def published(self, name: str) -> Checkpoint:
        networks = dict(self.networks)
        return Checkpoint(
            name=name, family=self, networks=networks, settings=self.settings, vae_overflows=self.vae_overflows
        )

    def from_folder(self, folder: Path, name: str) -> Checkpoint | None:
        networks = {
            part: read_config(folder / (network.COMPONENT or part) / "config.json", PARSERS[part])
            for part, network in self.networks.items()
        }
        ours, unet = map(unet_of, (self.networks, networks))
        if any(getattr(ours, mark) != getattr(unet, mark) for mark in ("use_linear_projection", "addition_embed_type")):
            return None
        width = sum(network.hidden_size for network in networks.values() if isinstance(network, Clip))
        if unet.cross_attention_dim != width:
            raise InputError(
                f"{name}: the UNet takes prompts {unet.cross_attention_dim} wide, and the text encoder gives {width}."
            )
        scheduler = read_json(folder / SCHEDULER) if os.path.isfile(folder / SCHEDULER) else {}
        vae = read_json(folder / "vae/config.json")
        if vae.get("latents_mean") or vae.get("latents_std"):
            raise InputError(f"{name} has a VAE with latents_mean, which is not supported.")
        settings = Settings(
            scheduler=scheduler or self.settings.scheduler,
            latent_scale=vae.get("scaling_factor", self.settings.latent_scale),
            zero_empty_prompt=read_json(folder / "model_index.json").get("force_zeros_for_empty_prompt", True),
        )
        return Checkpoint(
            name=name,
            family=self,
            networks=networks,
            settings=settings,
            folder=folder,
            states_prediction="prediction_type" in scheduler,
            vae_overflows=self.vae_overflows and vae.get("force_upcast") is not False,
        )

    def from_tensors(self, index: Index, name: str) -> Checkpoint | None:
        stored = under(index.weights, *_PREFIXES["unet"])
        first = stored.get("input_blocks.0.0.weight")
        context = next((weight for key, weight in stored.items() if key.endswith("attn2.to_k.weight")), None)
        if first is None or context is None or len(first.stored.shape) != 4 or len(context.stored.shape) != 2:
            return None
        unet = unet_of(self.networks)
        conditioned = any(key.startswith("label_emb") for key in stored)
        if (unet.cross_attention_dim, bool(unet.addition_embed_type)) != (context.stored.shape[1], conditioned):
            return None
        if (channels := first.stored.shape[1]) not in (4, 9):
            raise InputError(f"{name} has a UNet with {channels} input channels, which is not supported.")
        stated = _PREDICTIONS.get(
            "v" if "v_pred" in index.weights else index.metadata.get("modelspec.prediction_type", "")
        )
        scheduler = dict(self.settings.scheduler)
        if "ztsnr" in index.weights:
            scheduler |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        if stated or channels == 9:  # every published inpainting model predicts epsilon
            scheduler["prediction_type"] = stated or "epsilon"
        return replace(
            self.published(name),
            networks={**self.networks, "unet": replace(unet, in_channels=channels)},
            states_prediction=bool(stated),
            settings=replace(self.settings, scheduler=scheduler),
        )

    def weights_of(self, part: str, network: Network, stored: Weights, whole_model: bool = False) -> Weights:
        inner = under(stored, *_PREFIXES[network.KIND or part], *(() if whole_model else ("",)))
        renamed = {published_name(name, part): weight for name, weight in inner.items()}
        shapes = network.weights()
        if all(name in renamed and renamed[name].stored.shape == shape for name, shape in shapes.items()):
            return {name: renamed[name] for name in shapes}
        return from_original_names(inner | renamed, network)

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """fp32 is the default for a VAE that overflows, since unlike bf16 it runs on every GPU."""
        precision = wanted or "fp16"
        return "fp32" if precision == "fp16" and checkpoint.vae_overflows and part in self.AUTOENCODER else precision

    def with_vae(self, checkpoint: Checkpoint, folder: Path | None) -> Checkpoint:
        if folder is None:
            return replace(checkpoint, vae_overflows=self.vae_overflows)
        halves = {part: read_config(folder / "config.json", PARSERS[part]) for part in self.AUTOENCODER}
        overflows = self.vae_overflows and read_json(folder / "config.json").get("force_upcast") is not False
        return replace(checkpoint, networks=checkpoint.networks | halves, vae_overflows=overflows)

    def with_controlnet(self, checkpoint: Checkpoint, folder: Path | None) -> Checkpoint:
        unet = unet_of(checkpoint.networks)
        network = read_config(folder / "config.json", ControlNet.from_config) if folder else ControlNet.like(unet)
        if len({(tuple(each.skips()), each.cross_attention_dim, each.pooled_width) for each in (network, unet)}) > 1:
            raise InputError(
                f"{folder} is a ControlNet for another architecture than {checkpoint.name}, which is {self.title}."
            )
        part = f"controlnet_{len(checkpoint.controlnets) + 1}".removesuffix("_1")
        return replace(
            checkpoint, networks=checkpoint.networks | {"unet": replace(unet, residuals=True), part: network}
        )

    def lora_layers(self, networks: Mapping[str, Network]) -> dict[str, tuple[str, str]]:
        return layer_table(networks)

    def claims_lora(self, inputs: Mapping[str, int]) -> bool:
        widths = {width for layer, width in inputs.items() if layer.endswith("attn2_to_k")}
        return unet_of(self.networks).cross_attention_dim in widths

    def padding(self, network: Network) -> dict[str, str]:
        """CLIP and OpenCLIP share a vocabulary and pad differently."""
        return {"pad_token": "!" if cast(Clip, network).hidden_act == "gelu" else "<|endoftext|>"}

    def configs(self, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
        settings = checkpoint.settings
        is_xl = "text_encoder_2" in checkpoint.networks
        index: dict[str, Any] = {
            "_class_name": "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline",
            "_diffusers_version": "0.43.0",
            "scheduler": ["diffusers", settings.scheduler.get("_class_name", "PNDMScheduler")],
        }
        if is_xl:
            index["force_zeros_for_empty_prompt"] = settings.zero_empty_prompt
        else:
            index |= {
                "safety_checker": [None, None],
                "feature_extractor": [None, None],
                "requires_safety_checker": False,
            }
        files = {"model_index.json": index, SCHEDULER: settings.scheduler}
        for part, network in checkpoint.networks.items():
            config = msgspec.structs.asdict(network)
            if isinstance(network, Clip):
                config |= {"model_type": "clip_text_model", "max_position_embeddings": CHUNK, "eos_token_id": 2}
                index[part] = [
                    "transformers",
                    "CLIPTextModelWithProjection" if network.projection_dim else "CLIPTextModel",
                ]
                index[self.TOKENIZERS[part]] = ["transformers", "CLIPTokenizer"]
            elif isinstance(network, UNet):
                del config["residuals"]
                config |= {"up_block_types": network.up_block_types, "sample_size": self.sides.opt // 8}
                index[part] = ["diffusers", "UNet2DConditionModel"]
            elif isinstance(network, Vae):
                config |= BLOCK_TYPES | {
                    "scaling_factor": settings.latent_scale,
                    "force_upcast": checkpoint.vae_overflows,
                }
                index["vae"] = ["diffusers", "AutoencoderKL"]
            files[f"{network.COMPONENT or part}/config.json"] = config
        return files


def unet_of(networks: Mapping[str, Network]) -> UNet:
    return cast(UNet, networks["unet"])


def published_name(name: str, part: str) -> str:
    if part.startswith("text_encoder") and not name.startswith("text_"):
        return f"text_model.{name}"  # transformers 5 saves without the prefix
    if part.startswith("vae"):
        for old, new in _OLD_VAE_NAMES.items():
            name = name.replace(old, new)
    return name
