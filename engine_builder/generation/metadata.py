"""Write a PNG or an MP4 that records how it was made.

A PNG has two text chunks: ``parameters``, which Stable Diffusion UIs read, and ``trt-build``, which is JSON. An MP4 has
that JSON as its comment.
"""

import inspect
import io
import json
import os
import re
from typing import Any

import msgspec
from PIL import PngImagePlugin

from engine_builder.core.files import absolute, as_utf8
from engine_builder.generation.clips import Clip, mp4_bytes
from engine_builder.generation.draw import Picture
from engine_builder.generation.model import LoadedModel, OpenedModel
from engine_builder.generation.parameters import Parameters, flag_of
from engine_builder.models.families.identity import Lora, Model
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec, command_words, map_paths
from engine_builder.pipelines.flow_scheduler import FlowScheduler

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
_IMAGE_FIELDS = ("image", "more_images", "mask", "ip_image", "control_images")
_OPTIONS = ("size", "steps", "guidance", "true_cfg_scale", "strength")
"""The command names each of these that the pipeline was given, since another day's default may differ."""
_NOT_OPTIONS = {"prompts", "count", "seed", "literal", "lossless", "control_scales", *_IMAGE_FIELDS}


def file_bytes(picture: Picture, loaded: LoadedModel) -> bytes:
    """Encode the picture as a PNG, or its clip as an MP4. A setting that the pipeline lacks is recorded as null."""
    model, params, made_from = loaded.model, picture.params, loaded.made_from()

    def if_passed(field: str, value: Any) -> Any:
        return value if model.passes(field, params) else None

    size = params.size if params.upscale > 1 else Size(*picture.image.size)
    settings = {
        "prompt": picture.prompt,
        "seed": picture.seed,
        "size": f"{size.width}x{size.height}",
        "scheduler": params.scheduler or type(_solver_of(picture.scheduler)).__name__,
        "task": params.task,
        "pipeline": picture.pipeline,
        "strength": if_passed("strength", params.denoising_strength),
        **{name: if_passed(name, getattr(params, name)) for name in ("steps", "guidance", "true_cfg_scale")},
        **{name: getattr(params, name) for name in ("negative_prompt", "clip_skip", "upscale", "upscale_strength")},
        "control_scales": list(params.control_scales),
        **msgspec.structs.asdict(made_from),
        "loras": [str(lora) for lora in made_from.loras],
        "runtime": loaded.runtime,
        "engines": loaded.plan_keys(),
        "command": _command(picture, model),
    }
    if isinstance(clip := picture.image, Clip):
        return mp4_bytes(clip, json.dumps(settings | {"frames": len(clip.frames), "fps": clip.fps}), params.lossless)
    prompts = [_a1111_prompt(text, params, model) for text in (picture.prompt, params.negative_prompt)]
    info = PngImagePlugin.PngInfo()
    fields = _a1111_fields(picture, settings, made_from, model)
    info.add_text("parameters", a1111_text(prompts[0], prompts[1], made_from, fields))
    info.add_text("trt-build", json.dumps(settings))
    buffer = io.BytesIO()
    picture.image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def _bare_name(path: str) -> str:
    """A PNG gets shared, so it names no folder. An alias and a Hub id stay as they were typed."""
    if path in FAMILIES or not (os.path.isabs(path) or os.path.lexists(absolute(path))):
        return as_utf8(path)
    name = as_utf8(absolute(path).name)
    return os.path.join(os.curdir, name) if name in FAMILIES or name.startswith("-") else name


def _command(picture: Picture, model: OpenedModel) -> list[str]:
    """Return the command that makes this one image again."""
    params = picture.params
    spec = map_paths(Spec(**model.options), lambda _, path: _bare_name(path))
    words = ["trt-build", "generate", *command_words(spec)]
    if model.weights_from:
        words += ["--weights-from", _bare_name(model.weights_from)]
    fields = sorted({field for field in _OPTIONS if model.passes(field, params)} | params.given - _NOT_OPTIONS)
    options = [("prompts", picture.prompt), ("seed", picture.seed)]
    options += [(field, getattr(params, field)) for field in fields]
    options += [("control_scales", scale) for scale in params.control_scales]
    for field in _IMAGE_FIELDS:
        value = getattr(params, field)
        for image in filter(None, value if isinstance(value, list | tuple) else [value]):
            options.append((field, _bare_name(image.info.get("path", f"{field}.png"))))
    words += ["--runtime", model.context.runtime]
    words += [f"{flag_of(field)}={value}" for field, value in options if value is not None]
    return words + ["--literal"] * params.literal + ["--lossless"] * params.lossless


def a1111_text(prompt: str, negative_prompt: str, model: Model, fields: dict[str, Any]) -> str:
    """Return the text that A1111 reads: the prompt, the negative prompt if there is one, and a line of settings."""
    lora_tags = [_lora_tag(lora) for lora in model.loras]
    lines = [" ".join([prompt, *lora_tags])]
    if negative_prompt:
        lines.append(f"Negative prompt: {negative_prompt}")
    lines.append(", ".join(f"{name}: {_quote_if_needed(value)}" for name, value in fields.items() if value is not None))
    return "\n".join(lines)


def _a1111_prompt(text: str, params: Parameters, model: OpenedModel) -> str:
    escaped = params.escape_if_literal(text, model.prompt_syntax)
    # A1111 would take these words for the start of the negative prompt. CLIP ignores case, so the meaning is the same.
    return escaped.replace("Negative prompt:", "negative prompt:")


def _a1111_fields(picture: Picture, settings: dict[str, Any], made_from: Model, model: OpenedModel) -> dict[str, Any]:
    """Return the settings under A1111's names. A value of None means that the field is left out."""
    params = picture.params
    fields: dict[str, Any] = {
        "Steps": settings["steps"],
        "Sampler": picture.scheduler and a1111_sampler(picture.scheduler),
        "Schedule type": picture.scheduler and _a1111_schedule_type(picture.scheduler),
        **_guidance_fields(settings, model),
        "Seed": picture.seed,
        "Size": settings["size"],
        "Model": _without_weight_suffix(made_from.model),
        "VAE": made_from.vae,
    }
    if params.image is not None:
        fields["Denoising strength"] = settings["strength"]
    elif params.upscale > 1:
        fields["Denoising strength"] = params.upscale_strength
    if params.clip_skip:
        fields["Clip skip"] = model.clip_skip_in_uis(params.clip_skip)
    if params.upscale > 1:
        fields["Hires upscale"] = params.upscale
        fields["Hires steps"] = int(params.steps * params.upscale_strength)
        fields["Hires upscaler"] = "Lanczos"
    scales = params.control_scales or [1.0] * len(params.control_images)
    for index, (name, scale) in enumerate(zip(made_from.controlnets, scales, strict=False)):
        fields[f"ControlNet {index}"] = f"Module: none, Model: {_without_weight_suffix(name)}, Weight: {scale}"
    fields["RNG"] = "CPU"
    return fields


def _guidance_fields(settings: dict[str, Any], model: OpenedModel) -> dict[str, Any]:
    """Return the guidance scales. Those of FLUX.1 have the names that Forge gives them."""
    guidance = settings["guidance"]
    if not model.takes_true_cfg:
        return {"CFG scale": guidance if guidance is None else max(1, guidance)}
    return {"CFG scale": settings["true_cfg_scale"], "Distilled CFG Scale": guidance if model.embeds_guidance else None}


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
