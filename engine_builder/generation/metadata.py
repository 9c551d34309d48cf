"""Write a PNG that records how its image was made.

It has two text chunks: ``parameters``, which Stable Diffusion UIs read, and ``trt-build``, which is JSON.
"""

import inspect
import io
import json
import re
from typing import Any

import msgspec
from PIL import PngImagePlugin

from engine_builder.families.family import Checkpoint
from engine_builder.families.identity import Lora, Model
from engine_builder.generation.generator import Picture
from engine_builder.generation.ignored_options import embeds_guidance
from engine_builder.generation.offloaded_denoiser import block_plans_of
from engine_builder.generation.origin import Origin
from engine_builder.generation.parameters import Parameters
from engine_builder.pipelines.flow_scheduler import FlowScheduler
from engine_builder.pipelines.loaded import Loaded

_A1111_SAMPLER_NAMES = {
    "DDIMScheduler": "DDIM",
    "DPMSolverMultistepScheduler": "DPM++ 2M",
    "DPMSolverSinglestepScheduler": "DPM++ SDE",
    "EulerAncestralDiscreteScheduler": "Euler a",
    "EulerDiscreteScheduler": "Euler",
    "EDMDPMSolverMultistepScheduler": "DPM++ 2M",
    "EDMEulerScheduler": "Euler",
    "FlowMatchEulerDiscreteScheduler": "Euler",
    "FlowMatchHeunDiscreteScheduler": "Heun",
    "FlowScheduler": "Euler",
    "HeunDiscreteScheduler": "Heun",
    "KDPM2AncestralDiscreteScheduler": "DPM2 a",
    "KDPM2DiscreteScheduler": "DPM2",
    "LMSDiscreteScheduler": "LMS",
    "PNDMScheduler": "PLMS",
    "UniPCMultistepScheduler": "UniPC",
}
_RECORDED_AS_IS = ("negative_prompt", "steps", "guidance", "clip_skip", "upscale", "upscale_strength")
"""These fields of ``Parameters`` go unchanged into both the JSON and the command."""


def png_bytes(picture: Picture, params: Parameters, origin: Origin, loaded: Loaded) -> bytes:
    """Encode the picture as a PNG with both text chunks."""
    command = ["trt-build", "generate", *origin.arguments(), "--runtime", loaded.runtime]
    command += _command_options(picture, params, origin)
    block_plans = block_plans_of(loaded)
    block_keys = block_plans.keys() if block_plans else {}
    settings = {
        "prompt": picture.prompt,
        "seed": picture.seed,
        "size": f"{params.size.width}x{params.size.height}",
        "scheduler": params.scheduler or type(_solver_of(picture.scheduler)).__name__,
        "task": params.task,
        "strength": params.denoising_strength,
        **{name: getattr(params, name) for name in _RECORDED_AS_IS},
        "true_cfg_scale": params.true_cfg_scale,
        "control_scales": list(params.control_scales),
        **msgspec.structs.asdict(origin.model),
        "loras": [str(lora) for lora in origin.model.loras],
        "runtime": loaded.runtime,
        "engines": {name: part.engine.key for name, part in loaded.items()} | block_keys,
        "command": command,
    }
    prompts = [_a1111_prompt(text, params, loaded.checkpoint) for text in (picture.prompt, params.negative_prompt)]
    fields = _a1111_fields(picture, params, origin.model, loaded.checkpoint)
    return png_with_settings(picture.image, a1111_text(prompts[0], prompts[1], origin.model, fields), settings)


def png_with_settings(image: Any, text_for_uis: str, settings: dict[str, Any]) -> bytes:
    """Encode a PIL image as a PNG, with these two as its text chunks."""
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", text_for_uis)
    info.add_text("trt-build", json.dumps(settings))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def _command_options(picture: Picture, params: Parameters, origin: Origin) -> list[str]:
    """Return the options with which ``trt-build generate`` makes this one image again."""
    options = [("prompt", picture.prompt), ("seed", picture.seed), ("size", params.size)]
    options += [(name, getattr(params, name)) for name in (*_RECORDED_AS_IS, "scheduler", "strength", "ip_scale")]
    if params.true_cfg_scale > 1:
        options.append(("true_cfg_scale", params.true_cfg_scale))
    options += [("control_scale", scale) for scale in params.control_scales]
    images = [("image", params.image), ("mask", params.mask), ("ip_image", params.ip_image)]
    images += [("control_image", image) for image in params.control_images]
    for name, image in images:
        if image is not None:
            options.append((name, origin.recorded_path(image.info.get("path", f"{name}.png"))))
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options if value is not None]
    if params.literal:
        arguments.append("--literal")
    return arguments


def a1111_text(prompt: str, negative_prompt: str, model: Model, fields: dict[str, Any]) -> str:
    """Return the text that A1111 reads: the prompt, the negative prompt if there is one, and a line of settings."""
    lora_tags = [_lora_tag(lora) for lora in model.loras]
    lines = [" ".join([prompt, *lora_tags])]
    if negative_prompt:
        lines.append(f"Negative prompt: {negative_prompt}")
    lines.append(", ".join(f"{name}: {_quote_if_needed(value)}" for name, value in fields.items() if value is not None))
    return "\n".join(lines)


def _a1111_prompt(text: str, params: Parameters, checkpoint: Checkpoint) -> str:
    escaped = params.escape_if_literal(text, checkpoint.family.pipeline().prompt_syntax)
    # A1111 would take these words for the start of the negative prompt. CLIP ignores case, so the meaning is the same.
    return escaped.replace("Negative prompt:", "negative prompt:")


def _a1111_fields(picture: Picture, params: Parameters, model: Model, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings under A1111's names. A value of None means that the field is left out."""
    fields: dict[str, Any] = {
        "Steps": params.steps,
        "Sampler": a1111_sampler(picture.scheduler),
        "Schedule type": _a1111_schedule_type(picture.scheduler),
        **_guidance_fields(params, checkpoint),
        "Seed": picture.seed,
        "Size": f"{params.size.width}x{params.size.height}",
        "Model": _without_weight_suffix(model.model),
        "VAE": model.vae,
    }
    if params.image is not None:
        fields["Denoising strength"] = params.denoising_strength
    elif params.upscale > 1:
        fields["Denoising strength"] = params.upscale_strength
    if params.clip_skip:
        fields["Clip skip"] = checkpoint.family.pipeline().clip_skip_in_uis(checkpoint, params.clip_skip)
    if params.upscale > 1:
        fields["Hires upscale"] = params.upscale
        fields["Hires steps"] = int(params.steps * params.upscale_strength)
        fields["Hires upscaler"] = "Lanczos"
    scales = params.control_scales or [1.0] * len(params.control_images)
    for index, (name, scale) in enumerate(zip(model.controlnets, scales, strict=False)):
        fields[f"ControlNet {index}"] = f"Module: none, Model: {_without_weight_suffix(name)}, Weight: {scale}"
    fields["RNG"] = "CPU"
    return fields


def _guidance_fields(params: Parameters, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the guidance scales. Those of FLUX.1 have the names that Forge gives them."""
    if not checkpoint.family.pipeline().takes_true_cfg:
        return {"CFG scale": max(1, params.guidance)}
    return {
        "CFG scale": params.true_cfg_scale,
        "Distilled CFG Scale": params.guidance if embeds_guidance(checkpoint) else None,
    }


def _solver_of(scheduler: Any) -> Any:
    """Return the scheduler that makes the steps."""
    has_solver = isinstance(scheduler, FlowScheduler) and scheduler.solver is not None
    return scheduler.solver if has_solver else scheduler


def a1111_sampler(scheduler: Any) -> str:
    scheduler = _solver_of(scheduler)
    config = scheduler.config
    if config.get("stochastic_sampling"):
        return "LCM"
    class_name = type(scheduler).__name__
    sampler = _A1111_SAMPLER_NAMES.get(class_name, class_name.removesuffix("Scheduler"))
    if sampler == "DPM++ 2M" and str(config.get("algorithm_type")).startswith("sde"):
        sampler = f"DPM++ {config['solver_order']}M SDE"
        if config["solver_type"] == "heun":
            sampler += " Heun"
    return sampler


def _a1111_schedule_type(scheduler: Any) -> str | None:
    """Name the scheduler's sigma schedule. A flag in its config counts only if its class takes that argument."""
    init_parameters = inspect.signature(type(scheduler).__init__).parameters
    schedule_type = None
    if isinstance(scheduler, FlowScheduler) and scheduler.even_spacing:
        schedule_type = "Simple"
    elif "timestep_spacing" in init_parameters and scheduler.config["timestep_spacing"] == "trailing":
        schedule_type = "SGM Uniform"
    for schedule in ("karras", "exponential", "beta"):
        flag = f"use_{schedule}_sigmas"
        if flag in init_parameters and scheduler.config[flag]:
            schedule_type = schedule.capitalize()
    return schedule_type


def _lora_tag(lora: Lora) -> str:
    """Write a LoRA as A1111 does: with the text strength first, and with only one strength if the two are equal."""
    text_strength = f"{lora.text_strength:g}"
    denoiser_strength = f"{lora.strength:g}"
    strengths = text_strength if text_strength == denoiser_strength else f"{text_strength}:{denoiser_strength}"
    return f"<lora:{_without_weight_suffix(lora.path)}:{strengths}>"


def _without_weight_suffix(name: str) -> str:
    return re.sub(r"\.(safetensors|ckpt|pth?|bin)$", "", name)


def _quote_if_needed(value: object) -> str:
    """Quote a value if it has a character that would break up the line of settings."""
    text = str(value)
    if any(character in text for character in ',:\n"'):
        return json.dumps(value, ensure_ascii=False)
    return text
