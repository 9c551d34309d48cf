"""Put weights, text encoders and a VAE into the checkpoint of a transformer family."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.files import read_config, read_json
from engine_builder.models.families.common.key_names import clip_or_vae_weights
from engine_builder.models.families.common.replacing import (
    likeliest_encoder,
    read_encoder_config,
    with_network,
    with_unused_tensors,
)
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.families.lora_target import LoraTarget
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.infer_config import with_other_names
from engine_builder.models.families.transformer.parts import PartReader
from engine_builder.models.networks.language import T5, LanguageModel
from engine_builder.models.networks.network import Network
from engine_builder.weights.weight import Weights, select_weights, strip_prefix, unused_tensor_names

_HARMLESS = re.compile(
    r"position_ids$|logit_scale$|text_projection(\.weight)?$|num_batches_tracked$|encoder\.embed_tokens\.weight$"
    r"|(^|\.)(lm_head\.|decoder\.(block|final_layer_norm|embed_tokens)\.|model\.norm\.|model\.layers\.(2[7-9]|[3-9]\d)\.)"
)
"""No layer reads these tensors. They are counters, second names, and layers of a language model that no image needs."""


class TransformerAssembler:
    def __init__(self, family: Family, architecture: Architecture) -> None:
        self._family = family
        self._architecture = architecture
        self._reader = PartReader(family, architecture)

    def with_weights(
        self, checkpoint: Checkpoint, tensors: Weights, parts: Sequence[str], wanted: Collection[str], source: object
    ) -> Checkpoint:
        if self._family.DENOISER in parts and len(parts) > 1:
            parts = [part for part in parts if part not in checkpoint.missing_parts]
        else:  # If a whole model is lending one part, its other parts are left out by choice.
            tensors = strip_prefix(tensors, *self._architecture.prefixes(parts[0]), "")
        weights_by_part = {part: self._part_weights(part, checkpoint.networks[part], tensors) for part in parts}

        used = [weight for weights in weights_by_part.values() for weight in weights.values()]
        if unused := unused_tensor_names(tensors, used, _HARMLESS):
            if not used:
                kind = identify_tensors(tensors)
                raise kind.error(f"{source} was given as the {parts[0]}, but it is {kind}.")
            kind = identify_tensors(unused)
            if not kind.supported:
                raise UnsupportedModelError(f"{source} is {kind}.")
            checkpoint = with_unused_tensors(checkpoint, tensors.keys(), unused, source)

        weights = {
            part: select_weights(weights_by_part[part], checkpoint.networks[part].weights(), source)
            for part in parts
            if part in wanted
        }
        still_missing = tuple(part for part in checkpoint.missing_parts if part not in parts)
        return replace(checkpoint, weights=checkpoint.weights | weights, missing_parts=still_missing)

    def _part_weights(self, part: str, network: Network, tensors: Weights) -> Weights:
        """Find a part's weights under any of the names in use. One that is absent is left out."""
        tensors = strip_prefix(tensors, *self._architecture.prefixes(part), "")
        if part == self._family.DENOISER:
            return self._architecture.KEY_NAMES.weights(tensors, network)
        tensors = with_other_names(tensors, part, type(network))
        shapes = network.weights()
        by_own_name = {name: tensors[name] for name in shapes if name in tensors}
        if isinstance(network, LanguageModel):
            return by_own_name
        well_shaped = {name: weight for name, weight in by_own_name.items() if weight.stored.shape == shapes[name]}
        return clip_or_vae_weights(tensors, network) | well_shaped

    def with_vae(self, checkpoint: Checkpoint, config_path: Path | None, tensors: Weights) -> Checkpoint:
        for part in self._family.AUTOENCODER:
            network: Network | None
            if config_path is None:
                network = self._reader.from_tensors(part, tensors, {}, "--vae")
            else:
                network = read_config(config_path, functools.partial(self._reader.from_config, part))
            if network is not None:
                checkpoint = with_network(checkpoint, part, network, has_config=config_path is not None)
        config = read_json(config_path) if config_path else {}
        scale = checkpoint.settings.latent_scale
        if config.get("scaling_factor", scale) != scale:
            raise InputError(
                f"{config_path} has scaling_factor {config['scaling_factor']}, so it is not for {self._family.title}."
            )
        return replace(checkpoint, vae_overflows=config.get("force_upcast") is not False)

    def with_encoder(
        self, checkpoint: Checkpoint, tensors: Weights, config_path: Path | None, source: object
    ) -> tuple[Checkpoint, str]:
        config = read_encoder_config(config_path)
        encoder_files = self._architecture.ENCODER_FILES
        candidates = {}
        for part in encoder_files:
            if network := self._reader.from_tensors(part, tensors, config, source):
                candidates[part] = network
        if not candidates:
            raise InputError(
                f"--text-encoder {source} is not one of those that {self._family.title} takes: "
                f"{', '.join(encoder_files.values())}. It is {identify_tensors(tensors).summary}."
            )
        part = likeliest_encoder(candidates, self._family.networks)
        return with_network(checkpoint, part, candidates[part], has_config=bool(config)), part

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config_path: Path | None) -> Checkpoint:
        raise UnsupportedModelError(f"--controlnet is not supported for {self._family.title}.")

    def with_ip_adapter(self, checkpoint: Checkpoint, tensors: Weights, source: object) -> Checkpoint:
        raise UnsupportedModelError(f"--ip-adapter is not supported for {self._family.title}.")

    def lora_targets(self, networks: Mapping[str, Network]) -> dict[str, LoraTarget]:
        targets = {}
        if self._family.DENOISER in networks:
            targets = self._architecture.KEY_NAMES.lora_targets(networks[self._family.DENOISER])
        for part in self._architecture.ENCODER_FILES:
            if part not in networks:
                continue
            prefixes = self._encoder_lora_prefixes(part)
            for name in networks[part].weights():
                if not name.endswith(".weight"):
                    continue
                for spelling in {name, name.removeprefix("text_model."), name.removeprefix("model.")}:
                    layer = spelling.removesuffix(".weight").replace(".", "_")
                    targets |= {prefix + layer: LoraTarget(part, (name,)) for prefix in prefixes}
        return targets

    def _encoder_lora_prefixes(self, part: str) -> list[str]:
        """Return what diffusers, ComfyUI and kohya put before the layers of a text encoder."""
        encoder_files = self._architecture.ENCODER_FILES
        number = list(encoder_files).index(part) + 1
        comfy_prefixes = [prefix.replace(".", "_") for prefix in self._architecture.prefixes(part)]
        prefixes = [f"{part}_", *comfy_prefixes, f"lora_te{number}_"]
        if number == 1:
            prefixes.append("lora_te_")
        elif self._family.PARTS[part] is T5:  # kohya gives T5 the number that it has in SD 3, whatever the model.
            prefixes.append("lora_te3_")
        return prefixes

    def check_parts_fit(self, checkpoint: Checkpoint) -> None:
        for part in (self._family.DENOISER, *self._architecture.ENCODER_FILES):
            is_absent = part not in checkpoint.networks and part not in self._family.OPTIONAL_PARTS
            if is_absent or part in checkpoint.missing_parts:
                return
        if mismatch := self._architecture.encoder_mismatch(checkpoint.networks):
            raise InputError(f"The text encoders do not fit {checkpoint.name}: {mismatch}.")
