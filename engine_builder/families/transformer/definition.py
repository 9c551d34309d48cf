"""What the transformer families have in common: how their parts are recognized, in one file or in several."""

import functools
import importlib
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError, needing_packages
from engine_builder.core.files import read_config, read_json
from engine_builder.families.family import SCHEDULER, Checkpoint, Family, Layer, Settings
from engine_builder.families.signs import kind_of
from engine_builder.families.stable_diffusion.key_names import from_original_names
from engine_builder.families.transformer.inference import Shapes, config_of, renamed
from engine_builder.families.transformer.key_names import Names
from engine_builder.networks.clip import Clip
from engine_builder.networks.joint import Joint
from engine_builder.networks.language import T5, Language, Qwen3
from engine_builder.networks.network import Network
from engine_builder.networks.tiny_vae import any_vae
from engine_builder.networks.vae import Vae
from engine_builder.weights.named import Index, Weights, left_over, select, under

_LATENTS = {"scaling_factor": "latent_scale", "shift_factor": "latent_shift"}
_TOKENIZERS: dict[type[Network], str] = {Clip: "CLIPTokenizer", T5: "T5Tokenizer", Qwen3: "Qwen2Tokenizer"}
_HARMLESS = re.compile(
    r"position_ids$|logit_scale$|text_projection(\.weight)?$|num_batches_tracked$|encoder\.embed_tokens\.weight$"
    r"|(^|\.)(lm_head\.|decoder\.(block|final_layer_norm|embed_tokens)\.|model\.norm\.|model\.layers\.(2[7-9]|[3-9]\d)\.)"
)
"""Counters, second names, and the layers of a language model that no image depends on."""


class Transformer(Family, frozen=True):
    DENOISER = "transformer"
    AUTOENCODER = ("vae_decoder", "vae_encoder")
    NAMES: ClassVar[Names]
    FILES: ClassVar[dict[str, str]]
    """What UIs call each text encoder, by part."""
    PIPELINE_CLASS: ClassVar[str]
    HOST_CLASS: ClassVar[str]
    """What ComfyUI calls the transformer's module."""

    def infer(self, shapes: Shapes) -> dict[str, Any]:
        """The transformer's config. Raises ``KeyError`` for another kind."""
        raise NotImplementedError

    def is_ours(self, network: Any) -> bool:
        """Of the families that share a kind of transformer, whether this one has it."""
        return True

    def check_prompts(self, networks: Mapping[str, Any]) -> str | None:
        """How the text encoders do not fit the transformer, if they do not."""
        raise NotImplementedError

    def settings_of(self, name: str, index: Mapping[str, Any]) -> Settings:
        """``index`` is a pipeline's own config, if there is one."""
        return self.settings

    def published(self, name: str) -> Checkpoint:
        return self._described(dict(self.networks), {}, {}, {}, name)

    def _parse(self, part: str, config: Mapping[str, Any]) -> Network:
        published = self.networks[part]
        if isinstance(published, Vae):
            return any_vae(type(published), config, published.latent_channels)
        if isinstance(published, Clip):
            return Clip.from_config(config, projection=bool(published.projection_dim))
        network: Network = cast(Any, published).from_config(config)
        return network

    def _described(
        self,
        networks: dict[str, Network],
        scheduler: Mapping[str, Any],
        vae: Mapping[str, Any],
        index: Mapping[str, Any],
        name: str,
    ) -> Checkpoint:
        own = self.settings_of(name, index)
        stated = msgspec.structs.asdict(own) | {
            "scheduler": own.scheduler | dict(scheduler) if "_class_name" not in scheduler else scheduler
        }
        stated |= {ours: vae[key] for key, ours in _LATENTS.items() if vae.get(key) is not None}
        try:
            settings = msgspec.convert(stated, Settings)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} has a config with a value of the wrong type: {error}.") from error
        overflows = vae.get("force_upcast") is not False
        return Checkpoint(name=name, family=self, networks=networks, settings=settings, vae_overflows=overflows)

    def from_folder(self, folder: Path, name: str) -> Checkpoint | None:
        kind = self.PARTS[self.DENOISER].CLASS
        if read_json(folder / self.DENOISER / "config.json").get("_class_name") != kind:
            return None
        networks = {
            part: read_config(folder / (each.COMPONENT or part) / "config.json", functools.partial(self._parse, part))
            for part, each in self.networks.items()
        }
        if not self.is_ours(networks[self.DENOISER]):
            return None
        scheduler = read_json(folder / SCHEDULER) if os.path.isfile(folder / SCHEDULER) else {}
        vae, index = (read_json(folder / file) for file in ("vae/config.json", "model_index.json"))
        return replace(self._described(networks, scheduler, vae, index, name), folder=folder)

    def _prefixes(self, part: str) -> tuple[str, ...]:
        """Of a part's tensors in a file that holds several."""
        if part in self.FILES:
            return (f"text_encoders.{self.FILES[part]}.transformer.",)
        return (
            ("model.diffusion_model.", "diffusion_model.") if part == self.DENOISER else ("vae.", "first_stage_model.")
        )

    def _config_of(self, part: str, stored: Weights) -> Mapping[str, Any] | None:
        inner = under(stored, *self._prefixes(part), "")
        if part != self.DENOISER:
            return config_of(part, self.PARTS[part], inner)
        try:
            return self.infer(Shapes(functools.partial(self.NAMES.find, inner)))
        except (LookupError, ArithmeticError, ValueError):
            return None

    def _network_of(self, part: str, stored: Weights, given: Mapping[str, Any], where: object) -> Network | None:
        """None if the tensors are not of this part's kind. ``given`` is its config, if it came with one."""
        if (found := self._config_of(part, stored)) is None:
            return None
        config = {**found, **given}
        if "projection_dim" in found:
            # UIs and diffusers both leave out the projection of a single file's first CLIP.
            is_used = given or part != next(iter(self.FILES))
            config["projection_dim"] = (is_used and found["projection_dim"]) or 0
        try:
            return self._parse(part, config)
        except (InputError, msgspec.ValidationError, TypeError) as error:
            raise InputError(f"The {part} in {where} cannot be built: {error}.") from error

    def from_tensors(self, index: Index, params: Mapping[str, Any], name: str) -> Checkpoint | None:
        stored = index.weights
        if not (denoiser := self._network_of(self.DENOISER, stored, {}, name)) or not self.is_ours(denoiser):
            return None
        inside = {part: under(stored, *self._prefixes(part)) for part in self.networks if part != self.DENOISER}
        found = {part: self._network_of(part, each, {}, name) for part, each in inside.items()} | {
            self.DENOISER: denoiser
        }
        networks = {part: found[part] or published for part, published in self.networks.items()}
        lacks = tuple(part for part in networks if not found[part])
        return replace(self._described(networks, {}, {}, {}, name), lacks=lacks)

    def split(self, stored: Weights) -> dict[str, Weights]:
        found = {each.COMPONENT or part: under(stored, *self._prefixes(part)) for part, each in self.networks.items()}
        if found := {component: weights for component, weights in found.items() if weights}:
            return found
        alone = [part for part in (self.DENOISER, *self.networks) if self._config_of(part, stored)]
        return {self.PARTS[part].COMPONENT or part: stored for part in alone[:1]}

    def from_memory(
        self, components: Mapping[str, Weights], configs: Mapping[str, Mapping[str, Any]], name: str
    ) -> Checkpoint | None:
        networks = {}
        for part in (self.DENOISER, *self.networks):
            if (component := self.PARTS[part].COMPONENT or part) in components:
                found = self._config_of(part, components[component]) or {}
                if found.get("latent_channels") != getattr(self.networks[part], "latent_channels", None):
                    return None
                network = self._network_of(part, components[component], configs.get(component, {}), "memory")
                if network is None or (part == self.DENOISER and not self.is_ours(network)):
                    return None
                networks[part] = network
        ordered = {part: networks[part] for part in self.networks if part in networks}
        scheduler, vae, index = (configs.get(each, {}) for each in ("scheduler", "vae", ""))
        return self._described(ordered, scheduler, vae, index, name)

    def variant_in(self, stored: Weights) -> str | None:
        return None

    def with_weights(
        self, checkpoint: Checkpoint, stored: Weights, holds: Sequence[str], wanted: Collection[str], where: object
    ) -> Checkpoint:
        if self.DENOISER in holds and len(holds) > 1:
            holds = [part for part in holds if part not in checkpoint.lacks]
        else:  # a whole model may lend one part, and the others are then left out by choice
            stored = under(stored, *self._prefixes(holds[0]), "")
        found = {part: self._weights_of(part, checkpoint.networks[part], stored) for part in holds}
        if extras := left_over(stored, (each for weights in found.values() for each in weights.values()), _HARMLESS):
            if not any(found.values()):
                raise InputError(f"{where} was given as the {holds[0]}, but it is {kind_of(stored)}.")
            if "not supported" in (kind := kind_of(extras)):
                raise InputError(f"{where} is {kind}.")
            warning = f"{where}: {len(extras)} of its tensors match no layer and are not used, such as {extras[0]}."
            checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
        chosen = {part: select(found[part], checkpoint.networks[part], where) for part in holds if part in wanted}
        lacks = tuple(part for part in checkpoint.lacks if part not in holds)
        return replace(checkpoint, weights=checkpoint.weights | chosen, lacks=lacks)

    def _weights_of(self, part: str, network: Network, stored: Weights) -> Weights:
        inner = under(stored, *self._prefixes(part), "")
        if part == self.DENOISER:
            return self.NAMES.weights(inner, network)
        inner = renamed(inner, part, type(network))
        own = {
            name: inner[name]
            for name, shape in network.weights().items()
            if name in inner and inner[name].stored.shape == shape
        }
        return (
            {name: inner[name] for name in network.weights() if name in inner}
            if network.SKETCHED
            else from_original_names(inner, network) | own
        )

    def _with_network(self, checkpoint: Checkpoint, part: str, network: Network, has_config: bool) -> Checkpoint:
        """Without a config, the one that it replaces may know more than shapes can tell."""
        before = checkpoint.networks.get(part)
        kept = before if before and before.weights() == network.weights() and not has_config else network
        return replace(checkpoint, networks=checkpoint.networks | {part: kept})

    def with_encoder(
        self, checkpoint: Checkpoint, stored: Weights, config: Path | None, where: object
    ) -> tuple[Checkpoint, str]:
        given = read_json(config) if config else {}
        found = {part: each for part in self.FILES if (each := self._network_of(part, stored, given, where))}
        if not found:
            raise InputError(
                f"--text-encoder {where} is not one of those that {self.title} takes: {', '.join(self.FILES.values())}."
            )
        activations = {
            part: getattr(self.networks[part], "hidden_act", None) for part in found
        }  # these tell CLIPs apart
        part = min(found, key=lambda part: getattr(found[part], "hidden_act", None) != activations[part])
        return self._with_network(checkpoint, part, found[part], bool(given)), part

    def with_vae(self, checkpoint: Checkpoint, config: Path | None, stored: Weights) -> Checkpoint:
        for part in self.AUTOENCODER:
            parse = functools.partial(self._parse, part)
            if network := read_config(config, parse) if config else self._network_of(part, stored, {}, "--vae"):
                checkpoint = self._with_network(checkpoint, part, network, bool(config))
        stated = read_json(config) if config else {}
        if stated.get("scaling_factor", scale := checkpoint.settings.latent_scale) != scale:
            raise InputError(f"{config} has scaling_factor {stated['scaling_factor']}, so it is not for {self.title}.")
        return replace(checkpoint, vae_overflows=stated.get("force_upcast") is not False)

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config: Path | None) -> Checkpoint:
        raise InputError(f"--controlnet is not supported for {self.title}.")

    def check_whole(self, checkpoint: Checkpoint) -> None:
        is_known = {self.DENOISER, *self.FILES} <= checkpoint.networks.keys() - set(checkpoint.lacks)
        if is_known and (problem := self.check_prompts(checkpoint.networks)):
            raise InputError(f"The text encoders do not fit {checkpoint.name}: {problem}.")

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """CLIP is safe in fp16, and more exact there. The transformer is the only other that may be asked to be."""
        if wanted == "fp32" or self.PARTS[part] is Clip:
            return wanted if wanted == "fp32" else "fp16"
        overflows = checkpoint.vae_overflows if part in self.AUTOENCODER else issubclass(self.PARTS[part], Language)
        return "fp16" if wanted == "fp16" and not overflows else "bf16"

    def lora_layers(self, networks: Mapping[str, Network]) -> dict[str, Layer]:
        table = self.NAMES.lora_layers(networks[self.DENOISER]) if self.DENOISER in networks else {}
        for number, (part, file) in enumerate(self.FILES.items(), 1):
            # kohya numbers the text encoders as SD3 has them, whatever the model.
            numbers = {"", "1"} if number == 1 else {str(number), "3"} if self.PARTS[part] is T5 else {str(number)}
            prefixes = (f"{part}_", f"text_encoders_{file}_transformer_", *(f"lora_te{each}_" for each in numbers))
            weights = networks[part].weights() if part in networks else {}
            for name in (name for name in weights if name.endswith(".weight")):
                for spelling in {name, name.removeprefix("text_model."), name.removeprefix("model.")}:
                    flat = spelling.removesuffix(".weight").replace(".", "_")
                    table |= {prefix + flat: Layer(part, (name,)) for prefix in prefixes}
        return table

    def claims_lora(self, inputs: Mapping[str, int]) -> bool:
        network = self.networks[self.DENOISER]
        table = self.NAMES.lora_layers(network)
        shapes = network.weights()
        ours = {layer: width for layer, width in inputs.items() if "blocks_" in layer}
        return bool(ours) and all(
            layer in table and math.prod(shapes[table[layer].names[0]][1:]) == width for layer, width in ours.items()
        )

    def padding(self, network: Network) -> dict[str, str]:
        return (
            {"pad_token": "!" if network.hidden_act == "gelu" else "<|endoftext|>"} if isinstance(network, Clip) else {}
        )

    def takes_tokenizer(self, name: str, folder: Path) -> bool:
        part = next(part for part, each in self.TOKENIZERS.items() if each == name)
        return str(read_json(folder / "tokenizer_config.json").get("tokenizer_class")).startswith(
            _TOKENIZERS[self.PARTS[part]]
        )

    def configs(self, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
        settings = checkpoint.settings
        index = {"_class_name": self.PIPELINE_CLASS, "_diffusers_version": "0.43.0"} | self.pipeline_config(settings)
        index["scheduler"] = ["diffusers", settings.scheduler["_class_name"]]
        files = {"model_index.json": index, SCHEDULER: settings.scheduler}
        for part, network in checkpoint.networks.items():
            config = network.config() | ({"_class_name": network.class_name} if isinstance(network, Joint) else {})
            if isinstance(network, Vae):
                config |= {key: getattr(settings, ours) for key, ours in _LATENTS.items() if not network.patched}
                config["force_upcast"] = checkpoint.vae_overflows
            if part in self.TOKENIZERS:
                index[self.TOKENIZERS[part]] = ["transformers", _TOKENIZERS[type(network)]]
            index[network.COMPONENT or part] = [network.LIBRARY, network.class_name]
            files[f"{network.COMPONENT or part}/config.json"] = config
        return files

    def pipeline_config(self, settings: Settings) -> dict[str, Any]:
        """What its diffusers pipeline takes beside components."""
        return {}

    def pipeline(self) -> Any:
        with needing_packages():
            return importlib.import_module(self.PIPELINE).PIPELINE

    def hosting(self) -> Any:
        from engine_builder.families.transformer.hosting import Hosting

        return Hosting(cast(Joint, self.networks[self.DENOISER]), self.HOST_CLASS)


def flow_settings(shift: float, dynamic: bool, **settings: Any) -> Settings:
    """With ``dynamic``, the schedule's shift grows with the image."""
    scheduler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "num_train_timesteps": 1000, "shift": shift}
    growth = {"base_image_seq_len": 256, "base_shift": 0.5, "max_image_seq_len": 4096, "max_shift": 1.15}
    return Settings(scheduler=scheduler | growth | {"use_dynamic_shifting": dynamic}, flow=True, **settings)
