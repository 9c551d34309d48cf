"""What the Stable Diffusion families have in common: their parts, and how to recognize them in any form."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import read_config, read_json, read_model_params
from engine_builder.families.family import ASSUMED, SCHEDULER, Checkpoint, Family, Layer, Settings
from engine_builder.families.signs import is_transformer, kind_of
from engine_builder.families.stable_diffusion import inference, variants
from engine_builder.families.stable_diffusion.folder_configs import configs_of
from engine_builder.families.stable_diffusion.ip_adapter import with_ip_adapter
from engine_builder.families.stable_diffusion.key_names import from_original_names, layer_table
from engine_builder.networks.clip import Clip
from engine_builder.networks.controlnet import ControlNet
from engine_builder.networks.network import LARGEST, Network
from engine_builder.networks.tiny_vae import CLASS as TINY
from engine_builder.networks.tiny_vae import any_vae
from engine_builder.networks.unet import UNet
from engine_builder.networks.vae import Vae, VaeDecoder, VaeEncoder
from engine_builder.weights.named import Index, Weights, left_over, select, under


def _vae(kind: type[Vae], config: Mapping[str, Any]) -> Vae:
    return any_vae(kind, config) if config.get("_class_name") == TINY else kind.from_config(config)


PARSERS: dict[str, Callable[[Mapping[str, Any]], Network]] = {
    "text_encoder": functools.partial(Clip.from_config, projection=False),
    "text_encoder_2": functools.partial(Clip.from_config, projection=True),
    "unet": UNet.from_config,
    "vae_decoder": functools.partial(_vae, VaeDecoder),
    "vae_encoder": functools.partial(_vae, VaeEncoder),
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
_PREDICTIONS = {
    "v": "v_prediction",
    "v_prediction": "v_prediction",
    "epsilon": "epsilon",
    "eps": "epsilon",
    "x0": "sample",
}
_HARMLESS = re.compile(
    r"^model_ema\.|position_ids$|logit_scale$|attn_mask$|text_projection(\.weight)?$|^(first_stage_model\.)?loss\."
    r"|^(betas|logvar|lvlb_weights|denoiser\.sigmas|\w*alphas_cumprod\w*|posterior_\w+)$"
    r"|\.model\.transformer\.resblocks\.23\.|^(v_pred|ztsnr|difference|edm_mean|edm_std|edm_vpred\.sigma_m..)$"
)
"""Training state, schedule buffers, the layers that SD 1 and SD 2 never use, and the markers that are read by name."""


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
    HOSTING = "engine_builder.families.stable_diffusion.hosting"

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
        networks["unet"] = replace(unet_of(networks), aesthetic=self.refines)
        if not self._is_ours(networks, name):
            return None
        scheduler = read_json(folder / SCHEDULER) if os.path.isfile(folder / SCHEDULER) else {}
        vae, index = (read_json(folder / file) for file in ("vae/config.json", "model_index.json"))
        return replace(self._described(networks, scheduler, vae, index, name), folder=folder)

    def _is_ours(self, networks: Mapping[str, Network], name: str) -> bool:
        if "unet" not in networks:
            return networks.keys() <= self.networks.keys()
        ours, unet = map(unet_of, (self.networks, networks))
        marks = ("use_linear_projection", "addition_embed_type", "aesthetic")
        if any(getattr(ours, mark) != getattr(unet, mark) for mark in marks):
            return False
        width = sum(network.hidden_size for network in networks.values() if isinstance(network, Clip))
        if unet.cross_attention_dim != width and self.TOKENIZERS.keys() & self.networks.keys() <= networks.keys():
            raise InputError(
                f"{name}: the UNet takes prompts {unet.cross_attention_dim} wide, and the text encoder gives {width}."
            )
        return True

    def _described(
        self,
        networks: dict[str, Network],
        scheduler: Mapping[str, Any],
        vae: Mapping[str, Any],
        index: Mapping[str, Any],
        name: str,
    ) -> Checkpoint:
        """From the configs of a pipeline, any of which may be empty."""
        if scheduler and "text_encoder_2" not in self.networks:  # diffusers makes the same corrections to old configs
            scheduler = {**scheduler, "steps_offset": 1, "clip_sample": False}
        stated = {
            "scheduler": scheduler or self.settings.scheduler,
            "latent_scale": vae.get("scaling_factor", self.settings.latent_scale),
            "zero_empty_prompt": index.get("force_zeros_for_empty_prompt", self.settings.zero_empty_prompt),
        }
        if vae.get("latents_mean") and vae.get("latents_std"):
            stated |= {name: vae[name] for name in ("latents_mean", "latents_std")}
        has_unet = "unet" in networks  # without one, an autoencoder may be SDXL's
        return Checkpoint(
            name=name,
            family=self,
            networks=networks,
            settings=_settings_from(stated, name),
            doubt="" if scheduler or not has_unet else self._doubt(unet_of(networks), name),
            states_prediction="prediction_type" in scheduler,
            vae_overflows=(self.vae_overflows or not has_unet) and vae.get("force_upcast") is not False,
        )

    def split(self, stored: Weights) -> dict[str, Weights]:
        if is_transformer(stored):
            return {}
        places = {part: _prefixes(part) for part in self.PARTS}
        found = {self.PARTS[part].COMPONENT or part: under(stored, *prefixes) for part, prefixes in places.items()}
        if found := {component: weights for component, weights in found.items() if weights}:
            prefixed = tuple(prefix for prefixes in places.values() for prefix in prefixes)
            rest = {name: weight for name, weight in stored.items() if not name.startswith(prefixed)}
            first = "unet" if "unet" in found else next(iter(found))
            return found | {first: found[first] | rest}  # markers to read, and strays to warn of
        alone = (part for part in self.networks if inference.config_of(part, _renamed(stored, part)))
        return {self.PARTS[part].COMPONENT or part: stored for part in itertools.islice(alone, 1)}

    def from_memory(
        self, components: Mapping[str, Weights], configs: Mapping[str, Mapping[str, Any]], name: str
    ) -> Checkpoint | None:
        networks: dict[str, Network] = {}
        warnings = []
        for component, stored in components.items():
            for part in (part for part in self.parts_in(component) if part in PARSERS):
                found = inference.config_of(part, _renamed(under(stored, *_prefixes(part), ""), part))
                if found is not None:
                    if found.get("latent_channels", 4) != 4:
                        return None
                    given = configs.get(component, {})
                    if part == "unet" and configs.get("", {}).get("requires_aesthetics_score"):
                        found["aesthetic"] = True
                    networks[part] = inference.network_of(PARSERS[part], found, given, component)
                    warnings += inference.assumptions(component, found, given)
            if not component.startswith("controlnet") and not networks.keys() & set(self.parts_in(component)):
                raise InputError(f"The {component} in memory lacks its first layers: it is {kind_of(stored)}.")
        if not networks or not self._is_ours(networks, name):
            return None
        networks = {part: networks[part] for part in self.PARTS if part in networks}
        scheduler = dict(configs.get("scheduler", {}))
        if scheduler and "_class_name" not in scheduler:
            scheduler = self.settings.scheduler | scheduler
        checkpoint = self._described(networks, scheduler, configs.get("vae", {}), configs.get("", {}), name)
        if "unet" in networks and not scheduler:
            checkpoint = self._with_markers(checkpoint, Index(components["unet"], {}), {})
        for part in sorted(part for part in components if part.startswith("controlnet")):
            given = configs.get(part, {})
            checkpoint = self._with_control(checkpoint, ControlNet.from_config(given) if given else None, part)
        return replace(checkpoint, warnings=tuple(dict.fromkeys(warnings)))

    def from_tensors(self, index: Index, params: Mapping[str, Any], name: str) -> Checkpoint | None:
        stored = under(index.weights, *_PREFIXES["unet"])
        first = stored.get("input_blocks.0.0.weight")
        context = next((weight for key, weight in stored.items() if key.endswith("attn2.to_k.weight")), None)
        if first is None or context is None or first.stored.shape[1:2] not in ((4,), (9,)):
            return None
        unet = replace(unet_of(self.networks), in_channels=first.stored.shape[1])
        conditioned = any(key.startswith("label_emb") for key in stored)
        if ((unet.cross_attention_dim,), bool(unet.addition_embed_type)) != (context.stored.shape[1:], conditioned):
            return None
        checkpoint = replace(
            self.published(name), networks={**self.networks, "unet": inference.distilled(unet, stored)}
        )
        return self._with_markers(checkpoint, index, params)

    def _with_markers(self, checkpoint: Checkpoint, index: Index, params: Mapping[str, Any]) -> Checkpoint:
        """With the sampling settings that a single file states, in its tensors, metadata or config."""
        unet = unet_of(checkpoint.networks)
        name = checkpoint.name
        if index.weights.keys() & {"edm_mean", "edm_std", "edm_vpred.sigma_max"}:
            return replace(checkpoint, settings=variants.edm_settings(index.weights), states_prediction=True)
        stated = _prediction_of(index, params)
        scheduler = dict(self.settings.scheduler)
        if "ztsnr" in index.weights:
            scheduler |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        if stated or unet.in_channels == 9:  # every published inpainting model predicts epsilon
            scheduler["prediction_type"] = stated or "epsilon"
        for theirs, ours in {"linear_start": "beta_start", "linear_end": "beta_end"}.items():
            scheduler[ours] = _number(params.get(theirs, scheduler[ours]), theirs, name)
        scale = _number(params.get("scale_factor", checkpoint.settings.latent_scale), "scale_factor", name)
        settings = replace(checkpoint.settings, scheduler=scheduler, latent_scale=scale)
        return replace(
            checkpoint,
            settings=settings,
            states_prediction=bool(stated),
            doubt="" if stated else self._doubt(unet, name),
        )

    def _doubt(self, unet: UNet, name: str) -> str:
        if unet.in_channels == 9:
            return ""
        if self.settings.scheduler["prediction_type"] == "v_prediction":
            return "that is right for SD 2 models of 768 px, and wrong for those of 512 px and for SD Turbo"
        return "its name suggests otherwise" if re.search(r"(?i)v[ ._-]?pred", os.path.basename(name)) else ""

    def check_whole(self, checkpoint: Checkpoint) -> None:
        """Each addition is checked against the model as it is made."""

    def variant_in(self, stored: Weights) -> str | None:
        return variants.name_of(under(stored, *_PREFIXES["unet"]))

    def with_weights(
        self, checkpoint: Checkpoint, stored: Weights, holds: Sequence[str], wanted: Collection[str], where: object
    ) -> Checkpoint:
        is_whole = self.DENOISER in holds and len(holds) > 1
        if self.refines:  # its one text encoder is SDXL's second
            stored = {name.replace("embedders.0.model.", "embedders.1.model."): each for name, each in stored.items()}
        if not is_whole:  # a whole model may lend one part, and the others are then left out by choice
            prefixes = _PREFIXES[checkpoint.networks[holds[0]].KIND or holds[0]]
            stored = (any(under(stored, *_PREFIXES["unet"])) and under(stored, *prefixes)) or stored
        found = {part: self.weights_of(part, checkpoint.networks[part], stored, is_whole) for part in holds}
        if extras := left_over(
            stored, (weight for weights in found.values() for weight in weights.values()), _HARMLESS
        ):
            variants.refuse_extras(extras, where)
            if not any(found.values()):
                given = "with --vae" if holds[0] in self.AUTOENCODER else f"as the {holds[0]}"
                raise InputError(f"{where} was given {given}, but it is {kind_of(stored)}.")
            warning = f"{where}: {len(extras)} of its tensors match no layer and are not used, such as {extras[0]}."
            checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
        weights = dict(checkpoint.weights)
        for part in (part for part in holds if part in wanted):
            network = checkpoint.networks[part]
            if len(found[part]) < len(network.weights()) and (is_whole or (network.KIND and found[part])):
                variants.refuse_reduced(found[part], network, self.title, where)
            weights[part] = select(found[part], network, f"The {part} in {where}" if is_whole else where)
            if part == "text_encoder" and "text_encoder_2" in checkpoint.networks:
                weights[part] |= _last_layer_unread(weights[part], cast(Clip, network))
        return replace(checkpoint, weights=weights)

    def weights_of(self, part: str, network: Network, stored: Weights, whole_model: bool = False) -> Weights:
        """Under diffusers' names, from tensors under any names in use. Absent ones are left out."""
        inner = under(stored, *_prefixes(network.KIND or part), *(() if whole_model else ("",)))
        renamed = {published_name(name, part): weight for name, weight in inner.items()}
        shapes = network.weights()
        if all(name in renamed and renamed[name].stored.shape == shape for name, shape in shapes.items()):
            return {name: renamed[name] for name in shapes}
        return from_original_names(inner | renamed, network)

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """fp32 is the default for a VAE that overflows, since unlike bf16 it runs on every GPU."""
        precision = "fp16" if wanted is None or wanted in LARGEST else wanted
        return "fp32" if precision == "fp16" and checkpoint.vae_overflows and part in self.AUTOENCODER else precision

    def with_vae(self, checkpoint: Checkpoint, config: Path | None, stored: Weights) -> Checkpoint:
        if config is None:
            return replace(checkpoint, vae_overflows=self.vae_overflows)
        halves = {part: read_config(config, PARSERS[part]) for part in self.AUTOENCODER}
        stated = read_json(config)
        scale = checkpoint.settings.latent_scale
        if stated.get("scaling_factor", scale) not in (scale, self.settings.latent_scale):
            warning = (
                f"{config} has scaling_factor {stated['scaling_factor']}, so it may be for another family. "
                f"{checkpoint.name} was trained with {scale}, which is used."
            )
            checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
        overflows = self.vae_overflows and stated.get("force_upcast") is not False
        return replace(checkpoint, networks=checkpoint.networks | halves, vae_overflows=overflows)

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config: Path | None) -> Checkpoint:
        if config:
            return self._with_control(checkpoint, read_config(config, ControlNet.from_config), path)
        # The shuffle ControlNet has the usual tensors. Its config says how to use them, and so does its name.
        params = read_model_params(path)
        pooled = params.get("global_average_pooling", not params and "_shuffle" in path.name.lower())
        return self._with_control(checkpoint, None, path, pooled is True)

    def _with_control(
        self, checkpoint: Checkpoint, network: ControlNet | None, path: object, pooled: bool = False
    ) -> Checkpoint:
        if "unet" not in checkpoint.networks:
            raise InputError(f"{path} is a ControlNet, and {checkpoint.name} has no UNet for it.")
        unet = unet_of(checkpoint.networks)
        network = network or replace(ControlNet.like(unet), global_pool_conditions=pooled)
        if len({(tuple(each.skips()), each.cross_attention_dim, each.pooled_width) for each in (network, unet)}) > 1:
            raise InputError(
                f"{path} is a ControlNet for another architecture than {checkpoint.name}, which is {self.title}."
            )
        part = f"controlnet_{len(checkpoint.controlnets) + 1}".removesuffix("_1")
        return replace(
            checkpoint, networks=checkpoint.networks | {"unet": replace(unet, residuals=True), part: network}
        )

    def with_ip_adapter(self, checkpoint: Checkpoint, stored: Weights, where: object) -> Checkpoint:
        return with_ip_adapter(checkpoint, stored, where)

    def lora_layers(self, networks: Mapping[str, Network]) -> dict[str, Layer]:
        return layer_table(networks)

    def claims_lora(self, inputs: Mapping[str, int]) -> bool:
        widths = {width for layer, width in inputs.items() if layer.endswith("attn2_to_k")}
        return unet_of(self.networks).cross_attention_dim in widths

    def padding(self, network: Network) -> dict[str, str]:
        """CLIP and OpenCLIP share a vocabulary and pad differently."""
        return {"pad_token": "!" if cast(Clip, network).hidden_act == "gelu" else "<|endoftext|>"}

    def configs(self, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
        return configs_of(checkpoint)


def _prefixes(part: str) -> tuple[str, ...]:
    return (*_PREFIXES[part], "diffusion_model.") if part == "unet" else _PREFIXES[part]


def _renamed(stored: Weights, part: str) -> Weights:
    return stored | {published_name(name, part): weight for name, weight in stored.items()}


def unet_of(networks: Mapping[str, Network]) -> UNet:
    return cast(UNet, networks["unet"])


def _last_layer_unread(weights: Weights, network: Clip) -> Weights:
    """SDXL stops before the last layer of its first text encoder."""
    last = (f"text_model.encoder.layers.{network.num_hidden_layers - 1}.", "text_model.final_layer_norm.")
    return {name: replace(weight, unread=True) for name, weight in weights.items() if name.startswith(last)}


def _prediction_of(index: Index, params: Mapping[str, Any]) -> str | None:
    """The metadata comes last, since some merging tools write epsilon there whatever the model is."""
    scaling: Any = params
    for key in ("denoiser_config", "params", "scaling_config", "target"):  # SDXL's form of config
        scaling = scaling.get(key) if isinstance(scaling, dict) else None
    said = (
        "v" if "v_pred" in index.weights or (isinstance(scaling, str) and ".VScaling" in scaling) else None,
        params.get("parameterization", "eps" if "linear_start" in params else None),
        "v" if index.metadata.get("ss_v_parameterization") == "True" else None,
        index.metadata.get("modelspec.prediction_type"),
        index.metadata.get("modelspec.predict_key"),
    )
    return next((_PREDICTIONS[word] for word in said if isinstance(word, str) and word in _PREDICTIONS), None)


def _number(value: Any, key: str, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 100:  # YAML 1.1 reads 85e-5 as text
            return float(value)
    raise InputError(f"The config beside {name} must have a positive number for {key}.")


def _settings_from(stated: Mapping[str, Any], name: str) -> Settings:
    try:
        return msgspec.convert(stated, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{name} has a config with a value of the wrong type: {error}.") from error


def published_name(name: str, part: str) -> str:
    if part.startswith("text_encoder") and not name.startswith("text_"):
        return f"text_model.{name}"  # transformers 5 saves without the prefix
    if part.startswith("vae"):
        for old, new in _OLD_VAE_NAMES.items():
            name = name.replace(old, new)
    return name


def published_settings(scheduler: str, latent_scale: float = 0.18215, **changes: Any) -> Settings:
    """The noise schedule that every Stable Diffusion was trained with, as a diffusers config."""
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "num_train_timesteps": 1000}
    sampling = {"steps_offset": 1, "skip_prk_steps": True, "set_alpha_to_one": False, "clip_sample": False}
    config = {"_class_name": scheduler, "prediction_type": "epsilon", **schedule, **sampling, **changes, ASSUMED: True}
    return Settings(scheduler=config, latent_scale=latent_scale)
