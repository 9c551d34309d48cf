"""Apply the settings that were pasted with a prompt, once the model is known."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.generation.model import OpenedModel
from engine_builder.generation.parameters import Parameters, resolve_seed
from engine_builder.models.options.sizes import parse_size

_ALWAYS_TRUE = {("rng", "cpu"), ("hires upscaler", "lanczos"), ("schedule type", "automatic")}
"""These settings ask for what is done anyway."""
_MAX_LISTED_NAMES = 20


def apply_pasted_settings(model: OpenedModel, params: Parameters, report: Reporter) -> Parameters:
    """Return the parameters with every pasted setting that the user did not override and that the model can use.

    There is a warning for a setting that is unknown or cannot be used.
    """
    settings = {name.lower(): value for name, value in params.pasted_settings.items()}
    set_by_user = params.given
    model.check(params)  # A fault in the user's own options must not be blamed on a setting.
    fields = _fields_by_setting(model, params, settings.keys())
    for name, field in fields.items():
        if name not in settings or field in set_by_user or (name, settings[name].lower()) in _ALWAYS_TRUE:
            continue
        try:
            value = _read_value(model, params, name, settings[name])
            changed = dataclasses.replace(params, given=params.given | {field}, **{field: value})
            model.check(changed)
            params = changed
        except InputError as error:
            pasted_name = next(typed for typed in params.pasted_settings if typed.lower() == name)
            report.warn(f'The pasted setting "{pasted_name}: {settings[name][:80]}" is not used. {error}')
    unknown = [
        name[:40]
        for name, value in params.pasted_settings.items()
        if name != NEGATIVE_PROMPT and name.lower() not in fields and (name.lower(), value.lower()) not in _ALWAYS_TRUE
    ]
    if unknown:
        more = f" and {len(unknown) - _MAX_LISTED_NAMES} more" if len(unknown) > _MAX_LISTED_NAMES else ""
        report.warn(f"These pasted settings are not used: {', '.join(unknown[:_MAX_LISTED_NAMES])}{more}.")
    return params


def _fields_by_setting(model: OpenedModel, params: Parameters, names: Collection[str]) -> dict[str, str]:
    """Return the field of ``Parameters`` for every setting that has one, in the order in which they are applied."""
    fields = {
        "steps": "steps",
        "sampler": "scheduler",
        "schedule type": "scheduler",
        "cfg scale": "guidance",
        "seed": "seed",
        "size": "size",
        "clip skip": "clip_skip",
        "hires upscale": "upscale",
    }
    if model.takes_true_cfg:
        # Forge lists both of FLUX.1's scales. Sites that list only one mean the scale that the model takes as an input.
        if "distilled cfg scale" in names or not model.embeds_guidance:
            fields["cfg scale"] = "true_cfg_scale"
        if model.embeds_guidance:
            fields["distilled cfg scale"] = "guidance"
    if params.image is not None:
        fields["denoising strength"] = "strength"
    elif "hires upscale" in names or params.upscale > 1:
        fields["denoising strength"] = "upscale_strength"
    return fields


def _read_value(model: OpenedModel, params: Parameters, name: str, text: str) -> Any:
    """Convert a setting's text to the value of its field."""
    if name == "sampler":
        return text
    if name == "schedule type":
        if params.scheduler is None:
            raise InputError("It needs a sampler.")
        return params.scheduler if params.scheduler.lower().endswith(text.lower()) else f"{params.scheduler} {text}"
    if name == "size":
        return parse_size(text, "The size")
    if name == "steps":
        return _number(text, int)
    if name == "seed":
        return resolve_seed(_number(text, int))
    if name == "clip skip":
        default_in_uis = model.clip_skip_in_uis(0)
        if _number(text, int) < default_in_uis:
            raise InputError(f"For {model.title} it is at least {default_in_uis}.")
        return _number(text, int) - default_in_uis
    return _number(text, float)


def _number(text: str, kind: type[int] | type[float]) -> Any:
    try:
        return kind(text)
    except ValueError:
        raise InputError("It must be a whole number." if kind is int else "It must be a number.") from None


NEGATIVE_PROMPT = "Negative prompt"
_NEGATIVE_START = re.compile(rf"(?<!\S){NEGATIVE_PROMPT}:")
_USUAL_NAME = r"(?:Steps|Sampler|Schedule type|CFG [Ss]cale|Seed|Size|Clip skip|Model hash)"
_SETTINGS_START = re.compile(
    r"^[ \t]*(?:Steps|Seed): *-?\d+[ \t\r]*(?:,|$)"  # A line starts with the steps or the seed.
    rf"|^[ \t]*{_USUAL_NAME}:[^,\n]*,\s*{_USUAL_NAME}:"  # A line starts with two other settings.
    r"|(?<!\S)Steps: *\d+, *[A-Z][\w ]{0,40}:",  # The line breaks were lost.
    re.MULTILINE,
)
_FIELD = re.compile(r"""(?:"(?:\\.|[^\\"\n])*"?|\[[^]\n]*\]?|\{[^}\n]*\}?|[^,\n])+""")
"""Matches up to the next comma or line break. A comma between quotes or brackets does not count."""


def split_pasted_text(params: Parameters) -> Parameters:
    """Move any negative prompt and settings out of the prompts, and into ``pasted_settings``.

    The negative prompt is also put to use at once, as it may name files. It is dropped if there is one already.
    """
    prompts, all_settings = zip(*(_split(prompt) for prompt in params.prompts), strict=True)
    pasted = [settings for settings in all_settings if settings]
    if not pasted:
        return params
    if any(settings != pasted[0] for settings in pasted):
        raise InputError(
            "The prompts of one call share their negative prompt and settings, and these were pasted with different "
            "ones. Make one call for each."
        )
    settings = pasted[0]
    if params.negative_prompt or "negative_prompt" in params.given:
        settings.pop(NEGATIVE_PROMPT, None)
    negative_prompt = settings.get(NEGATIVE_PROMPT, params.negative_prompt)
    given = params.given | ({"negative_prompt"} if NEGATIVE_PROMPT in settings else set())
    return dataclasses.replace(
        params, prompts=prompts, negative_prompt=negative_prompt, pasted_settings=settings, given=given
    )


def _split(text: str) -> tuple[str, dict[str, str]]:
    """Return the prompt, and the values that follow it by their names."""
    settings = {}
    if match := _SETTINGS_START.search(text):
        settings_text = text[match.start() :]
        text = text[: match.start()]
        if negative := re.search(rf"(?m)^{NEGATIVE_PROMPT}:", settings_text):  # Some sites put it last.
            text += "\n" + settings_text[negative.start() :]
            settings_text = settings_text[: negative.start()]
        for field in _FIELD.findall(settings_text):
            name, _, value = field.partition(":")
            if name.strip():
                settings[name.strip()] = value.strip().strip('"')
    prompt, *negative_prompts = _NEGATIVE_START.split(text)
    if negative_prompts:
        settings[NEGATIVE_PROMPT] = "\n".join(part.strip() for part in negative_prompts)
    return (prompt.strip() if settings else prompt), settings
