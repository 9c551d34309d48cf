"""The text under an image, pasted as a prompt. Its format is A1111's."""

import dataclasses

import pytest

import engine_builder as eb
from engine_builder.core.events import Reporter
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.pasted_settings import apply_pasted_settings
from engine_builder.generation.tags import resolve_prompt_tags
from engine_builder.models.options.sizes import Size
from tests.support.generating import opened
from tests.support.stock import picture

PASTED = "a barn,\nat dusk\nNegative prompt: blurry\nSteps: 20, Sampler: Euler, Seed: 42, Size: 896x1152"
READ = {"negative_prompt": "blurry", "steps": 20, "scheduler": "Euler", "seed": 42, "size": Size(896, 1152)}


def paste(text, alias="sdxl", **given):
    """Return the fields that pasting changed, other than the prompt, along with the prompt and the warnings."""
    before = Parameters(**{"prompts": [text], "size": Size(64, 64)} | given, given=frozenset(given))
    events = []
    _, params = resolve_prompt_tags({}, before, [])
    params = apply_pasted_settings(opened(alias), params, Reporter(events.append))
    names = {field.name for field in dataclasses.fields(params)} - {"prompts", "pasted_settings", "given"}
    changes = {name: getattr(params, name) for name in names if getattr(params, name) != getattr(before, name)}
    return changes, params.prompts[0], [event.message for event in events]


@pytest.mark.parametrize("line_break", ["\n", "\r\n", " ", "\n\n"])
def test_pasted_lines_are_settings(line_break):
    assert paste(PASTED.replace("\n", line_break) + line_break) == (READ, f"a barn,{line_break}at dusk", [])


@pytest.mark.parametrize("negative_prompt", ["fog", ""])
def test_options_win(negative_prompt):
    changes, _, warnings = paste(PASTED, steps=25, seed=0, scheduler="heun", negative_prompt=negative_prompt)
    assert changes == {"size": READ["size"]} and not warnings


@pytest.mark.parametrize("text", ["Steps: stone, worn\nSize: huge, Style: photo", "a sign: 12 Steps: 3 of them\n"])
def test_prose_and_literal_prompts_are_left_alone(text):
    assert paste(text) == ({}, text, [])
    assert paste(PASTED, literal=True) == ({}, PASTED, [])


@pytest.mark.parametrize(
    ("alias", "settings", "expected"),
    [
        ("sd15", "Clip skip: 2", {"clip_skip": 1}),
        ("sdxl", "Clip skip: 2", {}),
        ("sd35-large", "Clip skip: 3, CFG Scale: 4", {"clip_skip": 1, "guidance": 4}),
        ("sdxl", "Schedule type: Karras, Sampler: DPM++ 2M", {"scheduler": "DPM++ 2M Karras"}),
        ("sdxl", "Sampler: DPM++ 2M Karras, Schedule type: Karras", {"scheduler": "DPM++ 2M Karras"}),
        ("sd15", "Denoising strength: 0.4, Hires upscale: 2", {"upscale": 2, "upscale_strength": 0.4}),
        ("flux-dev", "CFG scale: 3", {"guidance": 3}),
        ("flux-dev", "CFG scale: 2, Distilled CFG Scale: 3", {"true_cfg_scale": 2, "guidance": 3}),
        ("flux-schnell", "CFG scale: 2", {"true_cfg_scale": 2}),
    ],
)
def test_a_setting_has_the_meaning_that_it_has_for_the_family(alias, settings, expected):
    assert paste(f"a\nSteps: 25, {settings}", alias) == (expected, "a", [])


def test_the_denoising_strength_is_that_of_a_given_image():
    assert paste("a\nSteps: 25, Denoising strength: 0.4", image=picture())[0] == {"strength": 0.4}


@pytest.mark.parametrize(
    ("alias", "setting", "message"),
    [
        ("sdxl", "Sampler: Restart", "is not a scheduler"),
        ("sdxl", "Clip skip: 1", "it is at least 2"),
        ("sd15", "Clip skip: 40", "leaves none"),
        ("sd15", "CFG scale: high", "must be a number"),
        ("sd15", f"Seed: {2**64}", "--seed"),
        ("flux-dev", "Size: 1000x1000", "multiples of 16"),
        ("flux2-klein", "Hires upscale: 2", "from text alone"),
        ("sd15", 'Lora hashes: "a: 1, b: 2", Hashes: {"a": 1, "b": 2}, ENSD: 1', "used: Lora hashes, Hashes, ENSD."),
        ("sd15", "Denoising strength: 0.4", "not used: Denoising strength."),
    ],
)
def test_a_setting_that_cannot_be_used_is_warned_of_and_the_rest_are_used(alias, setting, message):
    changes, _, (warning,) = paste(f"a\nSteps: 7, {setting}", alias)
    assert changes == {"steps": 7} and message in warning


def test_prompts_with_different_settings_are_refused():
    with pytest.raises(eb.InputError, match="pasted with different ones"):
        paste("", prompts=[PASTED, PASTED.replace("42", "43")])
