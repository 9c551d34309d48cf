"""The sampling settings of a Stable Diffusion model, from its configs or from the markers in its single file."""

import contextlib
import os
import re
from typing import Any

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.models.families.description import ModelDescription, SingleFile
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.settings import ASSUMED, Settings, checked_settings
from engine_builder.models.families.stable_diffusion import variants
from engine_builder.models.families.stable_diffusion.parts import unet_of
from engine_builder.models.networks.unet import INPAINTING_CHANNELS

_PREDICTION_TYPES = {
    "v": "v_prediction",
    "v_prediction": "v_prediction",
    "epsilon": "epsilon",
    "eps": "epsilon",
    "x0": "sample",
}
"""diffusers' name for each prediction type, by the names that files use."""


def published_settings(scheduler: str, latent_scale: float = 0.18215, **changes: Any) -> Settings:
    """Return the noise schedule that every Stable Diffusion was trained with, as a config for this scheduler."""
    schedule = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "num_train_timesteps": 1000}
    sampling = {"steps_offset": 1, "skip_prk_steps": True, "set_alpha_to_one": False, "clip_sample": False}
    config = {"_class_name": scheduler, "prediction_type": "epsilon", **schedule, **sampling, **changes, ASSUMED: True}
    return Settings(scheduler=config, latent_scale=latent_scale)


def with_sampling_settings(checkpoint: Checkpoint, model: ModelDescription) -> Checkpoint:
    """Set what the model's configs state. If it has no scheduler config, read the markers among its tensors too."""
    scheduler = _scheduler_config(checkpoint.family, model)
    checkpoint = replace(
        checkpoint,
        settings=_from_configs(checkpoint.family.settings, scheduler, model),
        states_prediction="prediction_type" in scheduler,
    )
    if scheduler or "unet" not in checkpoint.networks:
        return checkpoint
    if model.folder is None:
        checkpoint = _with_markers(checkpoint, model.file or SingleFile(weights=model.components["unet"].weights))
    if checkpoint.states_prediction:
        return checkpoint
    return replace(checkpoint, doubts_prediction=_doubts_prediction(checkpoint))


def _scheduler_config(family: Family, model: ModelDescription) -> dict[str, Any]:
    config = model.scheduler_config
    if not config:
        return {}
    if model.folder is None and "_class_name" not in config:  # A caller may give only the settings that differ.
        config = family.settings.scheduler | config
    if "text_encoder_2" not in family.networks:  # diffusers makes the same corrections to old configs.
        config = config | {"steps_offset": 1, "clip_sample": False}
    return config


def _from_configs(defaults: Settings, scheduler: dict[str, Any], model: ModelDescription) -> Settings:
    vae = model.vae_config
    values = {
        "scheduler": scheduler or defaults.scheduler,
        "latent_scale": vae.get("scaling_factor", defaults.latent_scale),
        "zero_empty_prompt": model.pipeline_config.get("force_zeros_for_empty_prompt", defaults.zero_empty_prompt),
    }
    if vae.get("latents_mean") and vae.get("latents_std"):
        values |= {"latents_mean": vae["latents_mean"], "latents_std": vae["latents_std"]}
    return checked_settings(values, model.name)


def _with_markers(checkpoint: Checkpoint, file: SingleFile) -> Checkpoint:
    """Apply the settings that a single file states in its tensors, its metadata or the YAML config beside it."""
    if file.weights.keys() & {"edm_mean", "edm_std", "edm_vpred.sigma_max"}:
        return replace(checkpoint, settings=variants.edm_settings(file.weights), states_prediction=True)

    def number(key: str, default: float) -> float:
        return _positive_number(file.yaml_params.get(key, default), key, checkpoint.name)

    scheduler = dict(checkpoint.family.settings.scheduler)
    if "ztsnr" in file.weights:
        scheduler |= {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    stated_prediction = _stated_prediction(file)
    if stated_prediction:
        scheduler["prediction_type"] = stated_prediction
    elif unet_of(checkpoint.networks).in_channels == INPAINTING_CHANNELS:
        scheduler["prediction_type"] = "epsilon"  # Every published inpainting model predicts it.
    scheduler["beta_start"] = number("linear_start", scheduler["beta_start"])
    scheduler["beta_end"] = number("linear_end", scheduler["beta_end"])
    latent_scale = number("scale_factor", checkpoint.settings.latent_scale)
    settings = replace(checkpoint.settings, scheduler=scheduler, latent_scale=latent_scale)
    return replace(checkpoint, settings=settings, states_prediction=stated_prediction is not None)


def _stated_prediction(file: SingleFile) -> str | None:
    """Return the prediction type that a single file states, if it states one.

    The metadata comes last, since some merging tools write epsilon there whatever the model is.
    """
    params = file.yaml_params
    scaling: Any = params
    for key in ("denoiser_config", "params", "scaling_config", "target"):  # This is SDXL's form of config.
        scaling = scaling.get(key) if isinstance(scaling, dict) else None
    statements = (
        "v" if "v_pred" in file.weights else None,
        "v" if isinstance(scaling, str) and ".VScaling" in scaling else None,
        params.get("parameterization", "eps" if "linear_start" in params else None),
        "v" if file.metadata.get("ss_v_parameterization") == "True" else None,
        file.metadata.get("modelspec.prediction_type"),
        file.metadata.get("modelspec.predict_key"),
    )
    for statement in statements:
        if isinstance(statement, str) and statement in _PREDICTION_TYPES:
            return _PREDICTION_TYPES[statement]
    return None


def _doubts_prediction(checkpoint: Checkpoint) -> bool:
    """SD 2 has models of both types. In the other families, those that predict v say so, at least in their names."""
    if unet_of(checkpoint.networks).in_channels == INPAINTING_CHANNELS:
        return False
    is_sd2 = checkpoint.family.settings.scheduler["prediction_type"] == "v_prediction"
    return is_sd2 or bool(re.search(r"(?i)v[ ._-]?pred", os.path.basename(checkpoint.name)))


def _positive_number(value: Any, key: str, model_name: str) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < 100:  # YAML 1.1 reads 85e-5 as text.
            return float(value)
    raise InputError(f"The config beside {model_name} must have a positive number for {key}.")
