"""Recognize a model of one Stable Diffusion family, and find its architecture."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import parse_config
from engine_builder.models.families.description import Component, ModelDescription, SingleFile
from engine_builder.models.families.family import Checkpoint, Family, FolderConfigs
from engine_builder.models.families.file_kinds import identify_tensors, is_transformer
from engine_builder.models.families.stable_diffusion import infer_config, variants
from engine_builder.models.families.stable_diffusion.assembler import add_controlnet, check_prompt_width
from engine_builder.models.families.stable_diffusion.folder_configs import folder_configs
from engine_builder.models.families.stable_diffusion.key_names import prefixes_of, unet_tensors, with_published_names
from engine_builder.models.families.stable_diffusion.parts import PARSERS, unet_of
from engine_builder.models.families.stable_diffusion.sampling import with_sampling_settings
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.unet import INPAINTING_CHANNELS, LATENT_CHANNELS, UNet
from engine_builder.weights.weight import Weights, strip_prefix

_FAMILY_MARKS = ("use_linear_projection", "addition_embed_type", "aesthetic")
"""These settings of the UNet tell SD 1, SD 2, SDXL and its refiner apart, whatever the UNet's size."""


class StableDiffusionDetector:
    def __init__(self, family: Family) -> None:
        self._family = family

    def detect(self, model: ModelDescription) -> Checkpoint | None:
        networks = self._file_networks(model.file) if model.file else self._component_networks(model)
        if not networks:
            return None
        may_overflow = self._family.vae_overflows or "unet" not in networks  # A VAE on its own may be SDXL's.
        checkpoint = Checkpoint(
            name=model.name,
            family=self._family,
            networks=networks,
            settings=self._family.settings,
            folder=model.folder,
            vae_overflows=may_overflow and model.vae_config.get("force_upcast") is not False,
        )
        if model.file is not None:
            checkpoint = self._with_missing_parts(checkpoint, model.file.weights)
        checkpoint = with_sampling_settings(checkpoint, model)
        for name in sorted(name for name in model.components if name.startswith("controlnet")):
            config = model.components[name].config
            checkpoint = add_controlnet(checkpoint, ControlNet.from_config(config) if config else None, name)
        return checkpoint

    def _file_networks(self, file: SingleFile) -> dict[str, Network] | None:
        """With no config, a single file must have the published architecture or a distilled form of it."""
        published = unet_of(self._family.networks)
        if file.config_path is not None:
            if file.config.get("_class_name") != self._family.denoiser_class:
                return None
            unet = parse_config(file.config, UNet.from_config, file.config_path)
            # A refiner's config does not say what it is, but the width of its added conditions does.
            refines = unet.projection_class_embeddings_input_dim == infer_config.REFINER_CONDITION_WIDTH
            unet = replace(unet, aesthetic=refines)
            return {**self._family.networks, "unet": unet} if self._has_family_marks(unet) else None
        tensors = unet_tensors(file.weights)
        conv_in = tensors.get("input_blocks.0.0.weight") or tensors.get("conv_in.weight")
        to_k = next((weight for name, weight in tensors.items() if name.endswith("attn2.to_k.weight")), None)
        if conv_in is None or to_k is None:
            return None
        if conv_in.stored.shape[1:2] not in ((LATENT_CHANNELS,), (INPAINTING_CHANNELS,)):
            return None
        unet = replace(published, in_channels=conv_in.stored.shape[1])
        has_added_conditions = any(
            name.startswith(("label_emb", "add_embedding", "class_embedding")) for name in tensors
        )
        if to_k.stored.shape[1:] != (unet.cross_attention_dim,):
            return None
        if has_added_conditions != bool(unet.addition_embed_type):
            return None
        return {**self._family.networks, "unet": infer_config.distilled_unet(unet, tensors)}

    def _with_missing_parts(self, checkpoint: Checkpoint, tensors: Weights) -> Checkpoint:
        """Record the parts that the file leaves to other files."""
        missing_parts = []
        for part in checkpoint.networks:
            prefixes = prefixes_of(part)
            if self._family.refines and part == "text_encoder_2":  # It is the refiner's first, in its single file.
                prefixes += prefixes_of("text_encoder")
            if part != "unet" and not any(name.startswith(prefixes) for name in tensors):
                missing_parts.append(part)
        unknown_parts = {}
        width = unet_of(checkpoint.networks).cross_attention_dim
        if width != unet_of(self._family.networks).cross_attention_dim:
            for part in self._family.TOKENIZERS:
                unknown_parts[part] = (
                    f"{checkpoint.name} takes prompts {width} wide, which the published {part} of "
                    f"{self._family.title} does not give. Give its file with --text-encoder."
                )
        return replace(checkpoint, missing_parts=tuple(missing_parts), unknown_parts=unknown_parts)

    def _has_family_marks(self, unet: UNet) -> bool:
        published = unet_of(self._family.networks)
        return all(getattr(unet, mark) == getattr(published, mark) for mark in _FAMILY_MARKS)

    def _component_networks(self, model: ModelDescription) -> dict[str, Network] | None:
        """Read each component's networks."""
        networks: dict[str, Network] = {}
        for name, component in model.components.items():
            parts = [part for part in self._family.parts_in(name) if part in PARSERS]
            for part in parts:
                if component.config_path is not None:
                    networks[part] = parse_config(component.config, PARSERS[part], component.config_path)
                elif inferred := self._inferred_config(part, component, model):
                    if inferred.get("latent_channels", LATENT_CHANNELS) != LATENT_CHANNELS:
                        return None
                    networks[part] = infer_config.parse_network(PARSERS[part], inferred, component.config, name)
                    infer_config.check_nothing_is_assumed(name, inferred, component.config)
            if parts and networks.keys().isdisjoint(parts):
                kind = identify_tensors(component.weights)
                raise InputError(f"The {name} in memory lacks its first layers: it is {kind}.")
        if model.folder is not None:  # A refiner's folder is known by its components, and its UNet's config is SDXL's.
            networks["unet"] = replace(unet_of(networks), aesthetic=self._family.refines)
        if not self._is_this_family(networks, model.name):
            return None
        return {part: networks[part] for part in self._family.PARTS if part in networks}

    def _inferred_config(self, part: str, component: Component, model: ModelDescription) -> dict[str, object] | None:
        tensors = strip_prefix(component.weights, *prefixes_of(part), "")
        config = infer_config.infer_part_config(part, with_published_names(tensors, part))
        if config and part == "unet" and model.pipeline_config.get("requires_aesthetics_score"):
            config["aesthetic"] = True
        return config

    def _is_this_family(self, networks: Mapping[str, Network], model_name: str) -> bool:
        published = self._family.networks
        if "unet" not in networks:
            return networks.keys() <= published.keys()
        unet = unet_of(networks)
        if not self._has_family_marks(unet):
            return False
        if all(part in networks for part in published if part in self._family.TOKENIZERS):
            check_prompt_width(networks, model_name)
        return True

    def split(self, tensors: Weights) -> dict[str, Weights]:
        if is_transformer(tensors):
            return {}
        family = self._family
        components = {}
        for part in family.PARTS:
            if weights := strip_prefix(tensors, *prefixes_of(part)):
                components[family.component_of(part)] = weights
        if components:
            # Tensors with no prefix go along with one component. They are markers to read, or strays to warn of.
            prefixes = tuple(prefix for part in family.PARTS for prefix in prefixes_of(part))
            carrier = "unet" if "unet" in components else next(iter(components))
            components[carrier] |= {name: weight for name, weight in tensors.items() if not name.startswith(prefixes)}
            return components
        for part in family.networks:
            if infer_config.infer_part_config(part, with_published_names(tensors, part)):
                return {family.component_of(part): tensors}
        return {}

    def unsupported_variant(self, tensors: Weights) -> str | None:
        return variants.describe_variant(unet_tensors(tensors))

    def claims_lora(self, input_widths: Mapping[str, int]) -> bool:
        prompt_width = unet_of(self._family.networks).cross_attention_dim
        return any(layer.endswith("attn2_to_k") for layer, width in input_widths.items() if width == prompt_width)

    def takes_tokenizer(self, name: str, folder: Path) -> bool:
        """Every tokenizer here is loaded as CLIP's, whatever class its config names."""
        return True

    def folder_configs(self, checkpoint: Checkpoint) -> FolderConfigs:
        return folder_configs(checkpoint)
