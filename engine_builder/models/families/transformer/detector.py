"""Recognize a model of one transformer family, and find its architecture."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.core.files import parse_config, read_json
from engine_builder.models.families.common.vae_config import with_decoder_widths
from engine_builder.models.families.description import Component, ModelDescription, SingleFile
from engine_builder.models.families.family import Checkpoint, Family, FolderConfigs
from engine_builder.models.families.settings import SCHEDULER, Settings, checked_settings
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.parts import PartReader
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.language import T5, Qwen3
from engine_builder.models.networks.mmdit import MMDiT
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.vae import Vae
from engine_builder.weights.weight import Weights, strip_prefix

_LATENT_SETTINGS = {"scaling_factor": "latent_scale", "shift_factor": "latent_shift"}
"""The field of ``Settings`` for each of these keys in a VAE's config."""
_TOKENIZER_CLASSES: dict[type[Network], str] = {Clip: "CLIPTokenizer", T5: "T5Tokenizer", Qwen3: "Qwen2Tokenizer"}


class TransformerDetector:
    def __init__(self, family: Family, architecture: Architecture) -> None:
        self._family = family
        self._architecture = architecture
        self._reader = PartReader(family, architecture)

    def detect(self, model: ModelDescription) -> Checkpoint | None:
        family = self._family
        networks: dict[str, Network] = {}
        missing_parts = []
        for part in dict.fromkeys((family.DENOISER, *family.networks)):  # The transformer decides, so it comes first.
            if model.file is not None:
                network = self._file_network(part, model.file, model.name)
                if network is None and part != family.DENOISER:  # UIs keep the other parts in files of their own.
                    network = family.networks[part]
                    missing_parts.append(part)
            elif component := model.components.get(family.component_of(part)):
                network = self._component_network(part, component)
            else:
                continue
            if network is None:
                return None
            if part == family.DENOISER and not self._architecture.is_same_family(network, family.networks[part]):
                return None
            networks[part] = network
        checkpoint = Checkpoint(
            name=model.name,
            family=family,
            networks={part: networks[part] for part in family.networks if part in networks},
            settings=self._settings(model),
            folder=model.folder,
            vae_overflows=model.vae_config.get("force_upcast") is not False,
            missing_parts=tuple(missing_parts),
        )
        return self._architecture.with_variant(checkpoint, model)

    def _file_network(self, part: str, file: SingleFile, model_name: str) -> Network | None:
        """Only the transformer's tensors may lack a prefix, and only the transformer may have a config."""
        if part != self._family.DENOISER:
            tensors = strip_prefix(file.weights, *self._architecture.prefixes(part))
            return self._reader.from_tensors(part, tensors, {}, model_name)
        if file.config_path is not None:
            return self._component_network(part, Component(config=file.config, config_path=file.config_path))
        return self._reader.from_tensors(part, file.weights, {}, model_name)

    def _component_network(self, part: str, component: Component) -> Network | None:
        published = self._family.networks[part]
        if component.config_path is not None:
            if isinstance(published, MMDiT) and component.config.get("_class_name") != published.class_name:
                return None
            parse = functools.partial(self._reader.from_config, part)
            return parse_config(component.config, parse, component.config_path)
        if isinstance(published, Vae):
            inferred = self._reader.infer_config(part, component.weights) or {}
            if inferred.get("latent_channels") != published.latent_channels:
                return None
        return self._reader.from_tensors(part, component.weights, component.config, "memory")

    def _settings(self, model: ModelDescription) -> Settings:
        defaults = self._family.settings
        values = msgspec.structs.asdict(defaults)
        if "_class_name" in model.scheduler_config:
            values["scheduler"] = model.scheduler_config
        else:
            values["scheduler"] = defaults.scheduler | model.scheduler_config
        for key, field in _LATENT_SETTINGS.items():
            if model.vae_config.get(key) is not None:
                values[field] = model.vae_config[key]
        return checked_settings(values, model.name)

    def split(self, tensors: Weights) -> dict[str, Weights]:
        family = self._family
        components = {}
        for part in family.networks:
            if weights := strip_prefix(tensors, *self._architecture.prefixes(part)):
                components[family.component_of(part)] = weights
        if components:
            return components
        for part in (family.DENOISER, *family.networks):
            if self._reader.infer_config(part, tensors):
                return {family.component_of(part): tensors}
        return {}

    def unsupported_variant(self, tensors: Weights) -> str | None:
        """A transformer's variants, such as FLUX Fill, are refused by name as their configs are read."""
        return None

    def claims_lora(self, input_widths: Mapping[str, int]) -> bool:
        published_widths = _input_widths(self._architecture, self._family.networks[self._family.DENOISER])
        block_layers = {layer: width for layer, width in input_widths.items() if "blocks_" in layer}
        return bool(block_layers) and block_layers.items() <= published_widths.items()

    def takes_tokenizer(self, name: str, folder: Path) -> bool:
        part = next(part for part, tokenizer in self._family.TOKENIZERS.items() if tokenizer == name)
        tokenizer_class = str(read_json(folder / "tokenizer_config.json").get("tokenizer_class"))
        return tokenizer_class.startswith(_TOKENIZER_CLASSES[self._family.PARTS[part]])

    def folder_configs(self, checkpoint: Checkpoint) -> FolderConfigs:
        settings = checkpoint.settings
        index: dict[str, Any] = {
            "_class_name": self._architecture.PIPELINE_CLASS,
            "_diffusers_version": "0.43.0",
            **self._architecture.pipeline_config(settings),
            "scheduler": ["diffusers", settings.scheduler["_class_name"]],
        }
        files = {"model_index.json": index, SCHEDULER: settings.scheduler}
        for part, network in checkpoint.networks.items():
            config = network.config()
            if isinstance(network, MMDiT):
                config["_class_name"] = network.class_name
            elif isinstance(network, Vae):
                if not network.patched:
                    config |= {key: getattr(settings, field) for key, field in _LATENT_SETTINGS.items()}
                config["force_upcast"] = checkpoint.vae_overflows
            else:
                index[self._family.TOKENIZERS[part]] = ["transformers", _TOKENIZER_CLASSES[type(network)]]
            component = self._family.component_of(part)
            index[component] = [network.LIBRARY, network.class_name]
            files[f"{component}/config.json"] = config
        for part in self._family.OPTIONAL_PARTS:
            if part not in checkpoint.networks:
                index[part] = index[self._family.TOKENIZERS[part]] = [None, None]
        return with_decoder_widths(files, checkpoint.networks)


@functools.cache
def _input_widths(architecture: Architecture, transformer: Network) -> dict[str, int]:
    """Return the width of each layer's input, under every name that a LoRA may have for the layer."""
    shapes = transformer.weights()
    targets = architecture.KEY_NAMES.lora_targets(transformer)
    return {layer: math.prod(shapes[target.names[0]][1:]) for layer, target in targets.items()}
