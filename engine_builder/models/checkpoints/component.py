"""Find a component's weights and config, whether it is named by its folder, its file or one of its shards."""

import os
import re
from pathlib import Path

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo, read_json
from engine_builder.models.checkpoints.folder import saved_file_names, shards_in_index
from engine_builder.models.families.registry import FAMILIES
from engine_builder.weights.files import TensorIndex, read_index
from engine_builder.weights.weight import Weights

_SAVED_NAMES = (*saved_file_names("diffusers"), *saved_file_names("transformers"))


def component_files(path: Path) -> list[Path]:
    """Return all the files of a component's weights. The list is empty for a folder that has none."""
    if os.path.isdir(path):
        for name in _SAVED_NAMES:
            if os.path.lexists(path / name):
                return component_files(path / name) if name.endswith(".json") else [path / name]
        return []
    if path.name in _SAVED_NAMES and path.suffix == ".json":
        return shards_in_index(path)
    if "-of-" in path.name:
        for name in _SAVED_NAMES:
            if name.endswith(".json") and os.path.isfile(path.with_name(name)):
                shards = shards_in_index(path.with_name(name))
                if path in shards:
                    return shards
    return [path]


def read_component(path: Path, memo: Memo) -> TensorIndex:
    """Index a component's weights as one state dict."""
    files = component_files(path)
    if not files:
        raise InputError(
            f"{path} has no weights. Expected diffusion_pytorch_model.safetensors or model.safetensors, "
            "or its .fp16, sharded or .bin form."
        )
    weights: Weights = {}
    metadata: dict[str, str] = {}
    for file in files:
        index = read_index(file, memo)
        weights |= index.weights
        metadata |= index.metadata
    return TensorIndex(weights, metadata)


def find_config(path: Path, library: str = "diffusers") -> Path | None:
    """Return the path of a component's config. A file has one only if it has the name that its library gave it."""
    stems = {name.partition(".")[0] for name in saved_file_names(library)}
    if os.path.isdir(path):
        config_path = path / "config.json"
    elif re.sub(r"(-\d+-of-\d+)?\..*", "", path.name) in stems:
        config_path = path.with_name("config.json")
    else:
        return None
    return config_path if os.path.lexists(config_path) else None


def denoiser_config_path(path: Path) -> Path | None:
    """Return the path of a component's config if it is that of a UNet or a transformer of one of the families."""
    config_path = find_config(path)
    if config_path is None:
        return None
    class_names = [family.denoiser_class for family in FAMILIES.values()]
    return config_path if read_json(config_path).get("_class_name") in class_names else None
