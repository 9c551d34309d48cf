"""What is known about a model before its family is. A folder, a single file and weights in memory each give one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.weights.weight import Weights


class Component(msgspec.Struct, frozen=True, kw_only=True):
    """One component of a pipeline, such as its ``vae``. A folder gives only a config, and a state dict only weights."""

    weights: Weights = {}
    config: dict[str, Any] = {}
    config_path: Path | None = None


class SingleFile(msgspec.Struct, frozen=True, kw_only=True):
    """A model as one state dict. UIs keep it in one file, which may hold all of its parts or only its denoiser."""

    weights: Weights
    metadata: Mapping[str, str] = {}
    yaml_params: Mapping[str, Any] = {}
    """``model.params`` from the YAML config beside the file."""
    config: dict[str, Any] = {}
    config_path: Path | None = None
    """The denoiser's config, if its weights lie in the folder where diffusers saved them."""


class ModelDescription(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    components: dict[str, Component] = {}
    unnamed: Component | None = None
    """Tensors in memory whose own names must tell which components they belong to."""
    file: SingleFile | None = None
    folder: Path | None = None
    is_pipeline: bool = False
    """Whether it is a pipeline in memory, which may have components that get no plan, such as a safety checker."""
    pipeline_config: dict[str, Any] = {}
    scheduler_config: dict[str, Any] = {}

    @property
    def vae_config(self) -> dict[str, Any]:
        return self.components["vae"].config if "vae" in self.components else {}
