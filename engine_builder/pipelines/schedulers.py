"""Make diffusers' schedulers from a short name or a class name, on a model's noise schedule."""

import inspect
import re
from typing import Any

import diffusers
import torch

from engine_builder.core.diffusers_internals import packages_needed_by
from engine_builder.core.errors import InputError
from engine_builder.models.families.settings import Settings
from engine_builder.pipelines.flow_scheduler import FlowScheduler

_MULTISTEP = "DPMSolverMultistepScheduler"
_SDE = {"algorithm_type": "sde-dpmsolver++"}
_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "ddpm": ("DDPMScheduler", {}),
    "deis": ("DEISMultistepScheduler", {}),
    "dpm++2m": (_MULTISTEP, {}),
    "dpm++2m-sde": (_MULTISTEP, _SDE),
    "dpm++2m-sde-heun": (_MULTISTEP, _SDE | {"solver_type": "heun"}),
    "dpm++3m-sde": (_MULTISTEP, _SDE | {"solver_order": 3}),
    "dpm++sde": ("DPMSolverSinglestepScheduler", _SDE | {"lower_order_final": True}),
    "dpm2": ("KDPM2DiscreteScheduler", {}),
    "dpm2-a": ("KDPM2AncestralDiscreteScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "lms": ("LMSDiscreteScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
"""The scheduler class and its settings, by the sampler's short name."""
_SPACINGS: dict[str, dict[str, Any]] = {
    "karras": {"use_karras_sigmas": True},
    "exponential": {"use_exponential_sigmas": True},
    "beta": {"use_beta_sigmas": True},
    "trailing": {"timestep_spacing": "trailing"},
    "sgmuniform": {"timestep_spacing": "trailing"},
    "simple": {"timestep_spacing": "trailing"},
    "ddimuniform": {"timestep_spacing": "leading"},
    "normal": {},
    "automatic": {},
    "": {},
}
"""The settings for each word that may follow a sampler's name."""
_SYNONYMS = {"dpmpp": "dpm++", "ancestral": "a", "plms": "pndm", "gpu": ""}
_FLOW_CLASS = "FlowMatchEulerDiscreteScheduler"
_FLOW_HEUN_CLASS = "FlowMatchHeunDiscreteScheduler"
_FLOW_PREDICTION = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
_FLOW_SOLVERS: dict[str, tuple[str, dict[str, Any]]] = {
    "HeunDiscreteScheduler": (_FLOW_HEUN_CLASS, {}),
    _FLOW_HEUN_CLASS: (_FLOW_HEUN_CLASS, {}),
    "LCMScheduler": (_FLOW_CLASS, {"stochastic_sampling": True}),
    _MULTISTEP: (_MULTISTEP, _FLOW_PREDICTION),
    "DPMSolverSinglestepScheduler": ("DPMSolverSinglestepScheduler", _FLOW_PREDICTION | {"lower_order_final": True}),
    "DEISMultistepScheduler": ("DEISMultistepScheduler", _FLOW_PREDICTION),
    "UniPCMultistepScheduler": ("UniPCMultistepScheduler", _FLOW_PREDICTION),
}
"""The class and the settings with which diffusers runs a sampler on a flow-matching model, by its usual class."""
_SIGMA_FLAGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas")
_EDM_CLASSES = {
    "EulerDiscreteScheduler": "EDMEulerScheduler",
    "DPMSolverMultistepScheduler": "EDMDPMSolverMultistepScheduler",
}
_ESSENTIAL_SETTINGS = ("prediction_type", "rescale_betas_zero_snr", "trained_betas", "sigma_data")
"""A scheduler that lacks one of these settings would ignore it, and draw the wrong image."""
_TRAINED_SETTINGS = (
    *_ESSENTIAL_SETTINGS,
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "timestep_spacing",
    "steps_offset",
    "set_alpha_to_one",
    "original_inference_steps",
    "timestep_scaling",
)
"""These settings belong to the model. The rest of its scheduler's config belongs to that one sampler."""
_TRAINED_EDM_SETTINGS = ("sigma_min", "sigma_max", "sigma_schedule", "rho")
"""These too belong to the model, if it has an EDM schedule."""


def make_scheduler(settings: Settings, name: str | None = None, **changes: Any) -> Any:
    """Return the named scheduler on the model's noise schedule. With no name, return the model's own scheduler."""
    if settings.flow:
        return _flow_scheduler(settings, name)
    if name is None:
        name = str(settings.scheduler.get("_class_name", "PNDMScheduler"))
        scheduler_class = _scheduler_class(name, name)
        if _schedule_mismatch(scheduler_class, settings):
            return make_scheduler(settings, "euler", **changes)
        config = dict(settings.scheduler)
    else:
        class_name, sampler_settings = _parse_sampler_name(name)
        if _is_edm(settings):
            class_name = _EDM_CLASSES.get(class_name, class_name)
        scheduler_class = _scheduler_class(class_name, name)
        _check_sampler(name, scheduler_class, sampler_settings, settings)
        config = _trained_settings(settings) | {"clip_sample": False, "skip_prk_steps": True} | sampler_settings
    return _from_config(scheduler_class, config | changes, name)


def _from_config(scheduler_class: Any, config: dict[str, Any], name: str) -> Any:
    try:
        return scheduler_class.from_config(config)
    except ImportError as error:
        raise InputError(f"{name} needs more packages: {error}") from error
    except (ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"{name} cannot take this model's noise schedule: {error}") from error


def _trained_settings(settings: Settings) -> dict[str, Any]:
    """Return the part of the scheduler's config that belongs to the model, whatever the sampler."""
    names = (*_TRAINED_SETTINGS, *_TRAINED_EDM_SETTINGS) if _is_edm(settings) else _TRAINED_SETTINGS
    return {name: settings.scheduler[name] for name in names if name in settings.scheduler}


def _is_edm(settings: Settings) -> bool:
    return str(settings.scheduler.get("_class_name")).startswith("EDM")


def _schedule_mismatch(scheduler_class: Any, settings: Settings) -> str | None:
    """Return the reason why this class of scheduler cannot follow the model's noise schedule, or None if it can."""
    if scheduler_class.__name__.startswith("EDM") != _is_edm(settings):
        return "it is an EDM schedule, for euler or dpm++2m" if _is_edm(settings) else "it is not an EDM schedule"
    parameters = inspect.signature(scheduler_class.__init__).parameters
    for name in _ESSENTIAL_SETTINGS:
        is_default = settings.scheduler.get(name) in (None, False, "epsilon")
        if not is_default and name not in parameters:
            return f"it has no setting for {name}"
    return None


def _check_sampler(name: str, scheduler_class: Any, sampler_settings: dict[str, Any], settings: Settings) -> None:
    """Check that the class can follow the model's noise schedule, and has the settings that the name asks for."""
    if problem := _schedule_mismatch(scheduler_class, settings):
        raise InputError(f"--scheduler {name} cannot take this model's noise schedule: {problem}.")
    supported = set(inspect.signature(scheduler_class.__init__).parameters)
    if _is_edm(settings) and settings.scheduler.get("sigma_schedule", "karras") == "karras":
        supported.add("use_karras_sigmas")  # The schedule has those sigmas already.
    for setting in sampler_settings:
        if setting not in supported:
            raise InputError(
                f"--scheduler {name} is not in diffusers: its {scheduler_class.__name__} has no {setting}."
            )


def _parse_sampler_name(name: str) -> tuple[str, dict[str, Any]]:
    """Return the class name and settings for a sampler as A1111 or ComfyUI shows it.

    Case and separators do not count. An unknown name is taken to be a class name.
    """
    normalized = re.sub(r"[\s_,/()-]", "", name.lower())
    for synonym, replacement in _SYNONYMS.items():
        normalized = normalized.replace(synonym, replacement)
    for sampler, (class_name, sampler_settings) in _SAMPLERS.items():
        for suffix, spacing_settings in _SPACINGS.items():
            if normalized == sampler.replace("-", "") + suffix:
                return class_name, sampler_settings | spacing_settings
    return name, {}


def _flow_scheduler(settings: Settings, name: str | None) -> Any:
    """Return the named sampler on the noise schedule of a flow-matching model, or else the model's own."""
    if name is None:
        name = str(settings.scheduler.get("_class_name"))
        if name not in (_FLOW_CLASS, _FLOW_HEUN_CLASS):
            raise InputError(f"The noise schedule of this model's {name} cannot be read. Give --scheduler euler.")
    class_name, sampler_settings = _parse_sampler_name(name)
    config = dict(settings.scheduler)
    if sampler_settings.keys() & _SIGMA_FLAGS:
        config |= {flag: sampler_settings.pop(flag, False) for flag in _SIGMA_FLAGS}
        config.pop("_use_default_values", None)
    spacing = sampler_settings.pop("timestep_spacing", None)
    is_euler = class_name.lower() in ("eulerdiscretescheduler", _FLOW_CLASS.lower())
    if spacing == "leading" or not (is_euler or class_name in _FLOW_SOLVERS):
        samplers = [sampler for sampler, (usual_class, _) in _SAMPLERS.items() if usual_class in _FLOW_SOLVERS]
        raise InputError(
            f"diffusers has no {name} for a flow-matching model. Use one of: euler, {', '.join(samplers)}. "
            "Any may be followed by simple, karras, exponential or beta."
        )
    if is_euler and spacing is None:
        return _from_config(getattr(diffusers, _FLOW_CLASS), config, name)
    scheduler = _from_config(FlowScheduler, config, name)
    scheduler.even_spacing = spacing == "trailing"
    if not is_euler:
        solver_name, solver_settings = _FLOW_SOLVERS[class_name]
        solver_class = getattr(diffusers, solver_name)
        if solver_settings.keys() - inspect.signature(solver_class.__init__).parameters.keys():
            raise InputError(f"--scheduler {name} needs a newer diffusers: pip install --upgrade diffusers")
        scheduler.solver = solver_class(**solver_settings | sampler_settings)
    return scheduler


def _scheduler_class(class_name: str, name: str) -> Any:
    """Find a scheduler class in diffusers, and check that it is usable. Errors call it ``name``."""
    scheduler_class = getattr(diffusers, class_name, None) if class_name.endswith("Scheduler") else None
    if scheduler_class is not None and (needed := packages_needed_by(scheduler_class)):
        packages = [package for package in needed if package != "torch"]
        raise InputError(f"{name} needs more packages: pip install {' '.join(packages)}")
    if not (hasattr(scheduler_class, "scale_model_input") and hasattr(scheduler_class, "add_noise")):
        raise InputError(
            f"{name!r} is not a scheduler for Stable Diffusion. "
            f"Use a diffusers class name, or: {', '.join(_SAMPLERS)}. "
            "Any may be followed by karras, exponential, beta, simple or trailing."
        )
    return scheduler_class


def refit_scheduler(scheduler: Any, settings: Settings) -> Any:
    """Return the same sampler, with its own choices, on another model's noise schedule.

    If the sampler cannot follow that schedule, return that model's own scheduler.
    """
    if settings.flow or _schedule_mismatch(type(scheduler), settings):
        return make_scheduler(settings)
    model_settings = set(_TRAINED_SETTINGS)
    if not settings.scheduler.get("rescale_betas_zero_snr"):  # Only such a model dictates the spacing.
        model_settings.remove("timestep_spacing")
    config = {name: value for name, value in scheduler.config.items() if name not in model_settings}
    config.pop("_use_default_values", None)
    for name, value in _trained_settings(settings).items():
        config.setdefault(name, value)
    return type(scheduler).from_config(config)


def check_steps(scheduler: Any, steps: int) -> None:
    """Check that a scheduler can run so many steps, by trying the first few. This uses the scheduler up.

    Many of diffusers' schedulers are for other models, or limit the number of steps.
    """
    if isinstance(scheduler, getattr(diffusers, _FLOW_CLASS)):
        return
    try:
        scheduler.set_timesteps(steps, device="cpu")
        latents = torch.zeros(1, 4, 1, 1, device="cpu") * scheduler.init_noise_sigma * scheduler.order
        for timestep in scheduler.timesteps[:3]:
            noise = scheduler.scale_model_input(latents, timestep)
            options = {}
            if "generator" in inspect.signature(scheduler.step).parameters:
                options["generator"] = torch.Generator()  # This leaves the global generator as it is.
            scheduler.step(noise, timestep, latents, return_dict=False, **options)
    except Exception as error:
        raise InputError(f"{type(scheduler).__name__} cannot take this model through {steps} steps: {error}") from error
