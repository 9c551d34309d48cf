"""diffusers' schedulers, by short name or class name."""

import inspect
from typing import Any

import diffusers
import torch

from engine_builder.core.errors import InputError
from engine_builder.families.family import Settings

_SHORT: dict[str, tuple[str, dict[str, Any]]] = {
    "ddim": ("DDIMScheduler", {}),
    "dpm++2m": ("DPMSolverMultistepScheduler", {}),
    "dpm++2m-karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler-a": ("EulerAncestralDiscreteScheduler", {}),
    "euler-a-trailing": ("EulerAncestralDiscreteScheduler", {"timestep_spacing": "trailing"}),
    "heun": ("HeunDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "pndm": ("PNDMScheduler", {"skip_prk_steps": True}),
    "unipc": ("UniPCMultistepScheduler", {}),
}


def make_scheduler(settings: Settings, name: str | None = None) -> Any:
    """The named scheduler, or the model's own, on the model's noise schedule."""
    name = name or str(settings.scheduler.get("_class_name", "pndm"))
    class_name, extra = _SHORT.get(name.lower().replace("_", "-").replace(" ", "-"), (name, {}))
    kind = getattr(diffusers, class_name, None) if class_name.endswith("Scheduler") else None
    if kind is not None and hasattr(kind, "_backends"):
        raise InputError(
            f"{name} needs more packages: pip install {' '.join(b for b in kind._backends if b != 'torch')}"
        )
    if kind is None or not all(hasattr(kind, method) for method in ("scale_model_input", "add_noise")):
        raise InputError(
            f"{name!r} is not a scheduler for Stable Diffusion. Use a diffusers class name, or: {', '.join(_SHORT)}."
        )
    try:
        # Pipelines make the same two corrections to old configs, with a warning.
        return kind.from_config({**settings.scheduler, **extra, "steps_offset": 1, "clip_sample": False})
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"{name} cannot take this model's noise schedule: {error}") from error


def check_steps(scheduler: Any, steps: int) -> None:
    """Take a scheduler that can be thrown away through its steps. Many are for other models, or limit the steps."""
    try:
        scheduler.set_timesteps(steps, device="cpu")
        latents = torch.zeros(1, 4, 1, 1, device="cpu") * scheduler.init_noise_sigma * scheduler.order
        for timestep in scheduler.timesteps[:3]:
            noise = scheduler.scale_model_input(latents, timestep)
            takes_generator = "generator" in inspect.signature(scheduler.step).parameters
            own = {"generator": torch.Generator()} if takes_generator else {}  # the global one is left as it is
            scheduler.step(noise, timestep, latents, return_dict=False, **own)
    except Exception as error:
        raise InputError(f"{type(scheduler).__name__} cannot take this model through {steps} steps: {error}") from error
