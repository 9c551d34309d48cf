"""Put weights, another VAE, ControlNets and an IP-Adapter into a Stable Diffusion checkpoint."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError, with_context
from engine_builder.core.files import read_config, read_json, read_model_params
from engine_builder.models.families.common.replacing import (
    likeliest_encoder,
    read_encoder_config,
    with_network,
    with_unused_tensors,
)
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.families.lora_target import LoraTarget
from engine_builder.models.families.stable_diffusion import variants
from engine_builder.models.families.stable_diffusion.infer_config import infer_part_config
from engine_builder.models.families.stable_diffusion.ip_adapter import with_ip_adapter
from engine_builder.models.families.stable_diffusion.key_names import (
    FILE_PREFIXES,
    lora_targets,
    part_weights,
    with_published_names,
)
from engine_builder.models.families.stable_diffusion.parts import PARSERS, unet_of
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.unet import LATENT_CHANNELS, UNetBase
from engine_builder.weights.weight import Weights, select_weights, strip_prefix, unused_tensor_names

_HARMLESS = re.compile(
    r"^model_ema\.|position_ids$|logit_scale$|attn_mask$|text_projection(\.weight)?$|^(first_stage_model\.)?loss\."
    r"|^(betas|logvar|lvlb_weights|denoiser\.sigmas|\w*alphas_cumprod\w*|posterior_\w+)$"
    r"|\.model\.transformer\.resblocks\.23\.|^(v_pred|ztsnr|difference|edm_mean|edm_std|edm_vpred\.sigma_m..)$"
)
"""No layer reads these tensors, and no image is wrong for that.

They are training state, schedule buffers, layers that SD 1 and SD 2 never use, and markers that are read by name.
"""


class StableDiffusionAssembler:
    def with_weights(
        self, checkpoint: Checkpoint, tensors: Weights, parts: Sequence[str], wanted: Collection[str], source: object
    ) -> Checkpoint:
        family = checkpoint.family
        is_whole_model = family.DENOISER in parts and len(parts) > 1
        if is_whole_model:
            parts = [part for part in parts if part not in checkpoint.missing_parts]
        if family.refines:  # The refiner's one text encoder is SDXL's second.
            tensors = {
                name.replace("embedders.0.model.", "embedders.1.model."): weight for name, weight in tensors.items()
            }
        if not is_whole_model and strip_prefix(tensors, *FILE_PREFIXES["unet"]):
            # A whole model is lending one part, so its other parts are left out by choice.
            lent_part = checkpoint.networks[parts[0]].KIND or parts[0]
            tensors = strip_prefix(tensors, *FILE_PREFIXES[lent_part]) or tensors
        weights_by_part = {
            part: part_weights(
                part, checkpoint.networks[part], tensors, is_whole_model=is_whole_model and len(parts) > 1
            )
            for part in parts
        }

        used = [weight for weights in weights_by_part.values() for weight in weights.values()]
        if unused := unused_tensor_names(tensors, used, _HARMLESS):
            variants.refuse_extra_tensors(unused, source)
            if not used:
                role = "with --vae" if parts[0] in family.AUTOENCODER else f"as the {parts[0]}"
                kind = identify_tensors(tensors)
                raise kind.error(f"{source} was given {role}, but it is {kind}.")
            checkpoint = with_unused_tensors(checkpoint, tensors.keys(), unused, source)

        weights = dict(checkpoint.weights)
        for part in parts:
            if part not in wanted:
                continue
            network = checkpoint.networks[part]
            is_incomplete = len(weights_by_part[part]) < len(network.weights())
            if is_incomplete and (is_whole_model or (network.KIND and weights_by_part[part])):
                variants.refuse_reduced(weights_by_part[part], network, family.title, source)
            weights[part] = select_weights(
                weights_by_part[part], network.weights(), f"The {part} in {source}" if is_whole_model else source
            )
            if part == "text_encoder" and "text_encoder_2" in checkpoint.networks:
                weights[part] |= _last_layer_as_unread(weights[part], cast(Clip, network))
        still_missing = tuple(part for part in checkpoint.missing_parts if part not in parts)
        return replace(checkpoint, weights=weights, missing_parts=still_missing)

    def with_vae(self, checkpoint: Checkpoint, config_path: Path | None, tensors: Weights) -> Checkpoint:
        family = checkpoint.family
        if config_path is None:
            for part in family.AUTOENCODER:
                inferred = infer_part_config(
                    part, with_published_names(strip_prefix(tensors, *FILE_PREFIXES[part], ""), part)
                )
                if inferred and inferred["latent_channels"] != LATENT_CHANNELS:
                    raise InputError(
                        f"--vae has {inferred['latent_channels']} latent channels, so it is for FLUX or SD 3.5. "
                        f"{checkpoint.name} is {family.title}, and needs {LATENT_CHANNELS}."
                    )
                # If the shapes give no network, the model's own stays, and its weights are checked against that.
                with contextlib.suppress(InputError, msgspec.ValidationError):
                    if inferred:
                        checkpoint = with_network(checkpoint, part, PARSERS[part](inferred), has_config=False)
            return replace(checkpoint, vae_overflows=family.vae_overflows)
        halves = {part: read_config(config_path, PARSERS[part]) for part in family.AUTOENCODER}
        config = read_json(config_path)
        scale = checkpoint.settings.latent_scale
        if config.get("scaling_factor", scale) not in (scale, family.settings.latent_scale):
            checkpoint = checkpoint.with_warning(
                f"{config_path} has scaling_factor {config['scaling_factor']}, so it may be for another family. "
                f"{checkpoint.name} was trained with {scale}, which is used."
            )
        overflows = family.vae_overflows and config.get("force_upcast") is not False
        return replace(checkpoint, networks=checkpoint.networks | halves, vae_overflows=overflows)

    def with_encoder(
        self, checkpoint: Checkpoint, tensors: Weights, config_path: Path | None, source: object
    ) -> tuple[Checkpoint, str]:
        family = checkpoint.family
        config = read_encoder_config(config_path)
        candidates = {}
        for part in family.TOKENIZERS:
            own_tensors = with_published_names(strip_prefix(tensors, *FILE_PREFIXES[part], ""), part)
            inferred = infer_part_config(part, own_tensors) if part in family.networks else None
            if inferred:
                try:
                    candidates[part] = PARSERS[part](
                        inferred | config | {"projection_dim": inferred["projection_dim"] or 0}
                    )
                except (InputError, msgspec.ValidationError, TypeError) as error:
                    raise with_context(error, f"The {part} in {source} cannot be built: {error}.") from error
        if not candidates:
            raise InputError(
                f"--text-encoder {source} is not a CLIP, which is all that {family.title} takes. "
                f"It is {identify_tensors(tensors).summary}."
            )
        part = likeliest_encoder(candidates, family.networks)
        if part == "text_encoder_2" and not cast(Clip, candidates[part]).projection_dim:
            raise InputError(
                f"--text-encoder {source} lacks text_projection, which the {part} of {family.title} needs."
            )
        return with_network(checkpoint, part, candidates[part], has_config=bool(config)), part

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config_path: Path | None) -> Checkpoint:
        if config_path is not None:
            return add_controlnet(checkpoint, read_config(config_path, ControlNet.from_config), path)
        # The shuffle ControlNet has the usual tensors. Only its YAML config, or else its name, says to pool them.
        params = read_model_params(path)
        pooled = params.get("global_average_pooling", not params and "_shuffle" in path.name.lower())
        return add_controlnet(checkpoint, None, path, pooled=pooled is True)

    def with_ip_adapter(self, checkpoint: Checkpoint, tensors: Weights, source: object) -> Checkpoint:
        return with_ip_adapter(checkpoint, tensors, source)

    def lora_targets(self, networks: Mapping[str, Network]) -> dict[str, LoraTarget]:
        return lora_targets(networks)

    def check_parts_fit(self, checkpoint: Checkpoint) -> None:
        encoders = [part for part in checkpoint.family.networks if part in checkpoint.family.TOKENIZERS]
        if all(part in checkpoint.networks and part not in checkpoint.missing_parts for part in ("unet", *encoders)):
            check_prompt_width(checkpoint.networks, checkpoint.name)


def check_prompt_width(networks: Mapping[str, Network], model_name: str) -> None:
    """Check that the text encoders together give prompts of the width that the UNet takes."""
    expected = unet_of(networks).cross_attention_dim
    actual = sum(network.hidden_size for network in networks.values() if isinstance(network, Clip))
    if actual != expected:
        raise InputError(f"{model_name}: the UNet takes prompts {expected} wide, and the text encoder gives {actual}.")


def add_controlnet(
    checkpoint: Checkpoint, network: ControlNet | None, source: object, pooled: bool = False
) -> Checkpoint:
    """Add this ControlNet, or else the usual one for the UNet, and make the UNet take its residuals."""
    if "unet" not in checkpoint.networks:
        raise InputError(f"{source} is a ControlNet, and {checkpoint.name} has no UNet for it.")
    unet = unet_of(checkpoint.networks)
    network = network or replace(ControlNet.like(unet), global_pool_conditions=pooled)
    if _connections(network) != _connections(unet):
        raise InputError(
            f"{source} is a ControlNet for another architecture than {checkpoint.name}, "
            f"which is {checkpoint.family.title}."
        )
    number = len(checkpoint.controlnets) + 1
    part = "controlnet" if number == 1 else f"controlnet_{number}"
    return replace(checkpoint, networks=checkpoint.networks | {"unet": replace(unet, residuals=True), part: network})


def _connections(network: UNetBase) -> tuple[object, ...]:
    """Return the sizes that a ControlNet and its UNet must have in common."""
    return network.skips(), network.cross_attention_dim, network.pooled_width


def _last_layer_as_unread(weights: Weights, network: Clip) -> Weights:
    """Mark the weights that no image depends on, since SDXL stops before the last layer of its first text encoder."""
    prefixes = (f"text_model.encoder.layers.{network.num_hidden_layers - 1}.", "text_model.final_layer_norm.")
    return {name: replace(weight, is_unused=True) for name, weight in weights.items() if name.startswith(prefixes)}
