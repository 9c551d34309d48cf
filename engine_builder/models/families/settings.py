"""A model's sampling settings, which generating needs beside the networks."""

from collections.abc import Mapping
from typing import Any

import msgspec

from engine_builder.core.errors import InputError

SCHEDULER = "scheduler/scheduler_config.json"
"""Where a diffusers folder keeps its scheduler's config."""
ASSUMED = "_assumed"
"""This key marks a scheduler config as the family's default, for a model that brought none of its own."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """How a model is sampled. None of it changes a plan."""

    scheduler: dict[str, Any]
    latent_scale: float
    zero_empty_prompt: bool = True
    """Whether zeros stand in for an absent negative prompt, in a family that has that choice."""
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    """The mean and deviation of each channel, for a model that was trained on normalized latents."""
    latent_shift: float | None = None
    flow: bool = False
    """Whether it is sampled by flow matching, and so has no prediction type."""
    steps: int = 25
    guidance: float = 7.5
    """``generate`` uses these steps and this guidance unless it is given others."""
    distilled: bool = False
    """Whether it was trained to need no second pass without the prompt."""


def checked_settings(values: Mapping[str, Any], model_name: str) -> Settings:
    """Make settings from values that came out of a model's configs, checking their types."""
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{model_name} has a config with a value of the wrong type: {error}.") from error
