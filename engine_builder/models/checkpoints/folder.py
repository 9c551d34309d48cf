"""Read a diffusers folder: its configs, and the files that hold its parts' weights."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo, read_json
from engine_builder.models.families.description import Component, ModelDescription
from engine_builder.models.families.detect import detect_model
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.registry import FAMILIES, unsupported
from engine_builder.models.families.settings import SCHEDULER
from engine_builder.models.networks.network import Network
from engine_builder.weights.files import read_index
from engine_builder.weights.weight import Weights

_VARIANTS = ("", ".fp16", ".bf16")
TOKENIZER_FILES = (
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "chat_template.jinja",
    "tokenizer_config.json",
)


def folder_networks(folder: Path, name: str) -> tuple[Family, dict[str, Network]]:
    """Return the first family that has the components in ``model_index.json``, and its published networks for them."""
    if not os.path.isfile(folder / "model_index.json"):
        hint = " Name the folder above it." if os.path.isfile(folder.parent / "model_index.json") else ""
        raise InputError(f"{name} is not a diffusers folder: it has no model_index.json.{hint}")
    index = read_json(folder / "model_index.json")
    known_components = {component for family in FAMILIES.values() for component in subfolders(family.networks).values()}
    # diffusers writes [null, null] for a component that a pipeline lacks.
    listed = {component for component in known_components if index.get(component) not in (None, [None, None])}
    for family in FAMILIES.values():
        networks = {
            part: network
            for part, network in family.networks.items()
            if part in listed or part not in family.OPTIONAL_PARTS
        }
        if set(subfolders(networks).values()) == listed:
            return family, networks
    raise unsupported(f"{name} is a {index.get('_class_name', 'pipeline')} whose parts are")


def subfolders(networks: Mapping[str, Network]) -> dict[str, str]:
    """Map each part to its subfolder in a diffusers folder. The two halves of a VAE share one."""
    return {part: network.COMPONENT or part for part, network in networks.items()}


def tokenizer_names(family: Family, parts: Collection[str] | None = None) -> dict[str, str]:
    """Map each text encoder to the subfolder of its tokenizer. ``parts`` are a model's own, and default to all."""
    return {part: name for part, name in family.TOKENIZERS.items() if part in (parts or family.networks)}


def has_tokenizer(folder: Path) -> bool:
    """Say whether the folder has a tokenizer's config, and its vocabulary in either of the two formats."""

    def has(name: str) -> bool:
        return os.path.isfile(folder / name)

    has_vocabulary = has("tokenizer.json") or (has("vocab.json") and has("merges.txt"))
    return has("tokenizer_config.json") and has_vocabulary


def describe_folder(folder: Path, name: str) -> ModelDescription:
    """Read the configs of a diffusers folder."""
    components = {}
    _, networks = folder_networks(folder, name)
    for component in dict.fromkeys(subfolders(networks).values()):
        config_path = folder / component / "config.json"
        components[component] = Component(config=read_json(config_path), config_path=config_path)
    return ModelDescription(
        name=name,
        folder=folder,
        components=components,
        pipeline_config=read_json(folder / "model_index.json"),
        scheduler_config=read_json(folder / SCHEDULER) if os.path.isfile(folder / SCHEDULER) else {},
    )


def read_architecture(folder: Path, name: str) -> Checkpoint:
    """Return the architecture and settings of a diffusers folder, with no weights."""
    return detect_model(describe_folder(folder, name))


def weight_file_names(network: Network, variants: tuple[str, ...] = _VARIANTS) -> list[str]:
    """List the names that a part's weights, or the index of their shards, may have, in order of preference."""
    return saved_file_names(network.LIBRARY, variants)


def saved_file_names(library: str, variants: tuple[str, ...] = _VARIANTS) -> list[str]:
    """List the names that a library gives to weights, or to the index of their shards, in order of preference."""
    if library == "transformers":
        stems = {"safetensors": "model", "bin": "pytorch_model"}
    else:
        stems = {"safetensors": "diffusion_pytorch_model", "bin": "diffusion_pytorch_model"}
    names = []
    for extension, stem in stems.items():
        for variant in variants:
            names += [
                f"{stem}{variant}.{extension}",
                f"{stem}.{extension}.index{variant}.json",
                f"{stem}{variant}.{extension}.index.json",
            ]
    return names


def weight_files(folder: Path, network: Network) -> list[Path]:
    """Return the file or the shards that hold a part's weights, or an empty list if its folder has none."""
    for name in weight_file_names(network):
        path = folder / name
        if os.path.lexists(path):
            return shards_in_index(path) if path.suffix == ".json" else [path]
    return []


def shards_in_index(index_path: Path) -> list[Path]:
    """Return the files that an index of shards names."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(_is_bare_file_name(shard) for shard in weight_map.values()):
        raise InputError(f"{index_path} must have a weight_map that names files in its own folder.")
    return [index_path.parent / shard for shard in sorted(set(weight_map.values()))]


def _is_bare_file_name(value: object) -> bool:
    return isinstance(value, str) and Path(value).name == value


def read_shards(files: Sequence[Path], memo: Memo) -> Weights:
    """Index these files as one state dict."""
    state_dict: Weights = {}
    for file in files:
        state_dict |= read_index(file, memo).weights
    return state_dict


def with_folder_weights(
    checkpoint: Checkpoint, folder: Path, parts_inside: Sequence[str], wanted: Collection[str], memo: Memo
) -> Checkpoint:
    """Give the checkpoint the weights of the ``wanted`` parts, from one component's folder.

    ``parts_inside`` lists all the parts that the folder holds.
    """
    network = checkpoint.networks[parts_inside[0]]
    files = weight_files(folder, network)
    if not files:
        raise InputError(
            f"{folder} has no weights. Expected {weight_file_names(network)[0]}, or its .fp16, sharded or .bin form."
        )
    state_dict = read_shards(files, memo)
    source = files[0] if len(files) == 1 else folder
    return checkpoint.family.assembler().with_weights(checkpoint, state_dict, parts_inside, wanted, source)
