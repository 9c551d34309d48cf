"""Split the text that A1111, Forge and image sites show under an image into its prompts and its settings.

That text is a prompt, then ``Negative prompt: ...``, and then settings such as ``Steps: 20, Sampler: Euler``.
"""

import dataclasses
import re

from engine_builder.core.errors import InputError
from engine_builder.generation.parameters import Parameters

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
