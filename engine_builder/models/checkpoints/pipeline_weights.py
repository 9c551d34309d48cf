"""Choose among the files of weights that one component of any diffusers pipeline has."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from engine_builder.core.files import list_folder, read_json
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex

_ENTRY_FILE = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)"
    r"(?:\.(?P<early>bf16|fp16))?\.(?P<format>safetensors|bin)(?P<index>\.index(?:\.(?P<late>bf16|fp16))?\.json)?"
)
_VARIANTS = (None, "bf16", "fp16")
_WITHOUT_WEIGHTS = re.compile(r"tokenizer|scheduler|processor|feature_extractor|guider")


class WeightFiles(NamedTuple):
    """One set of a component's weights."""

    entry: str
    """This names the one file that has them all, or else the index of their shards."""
    variant: str | None

    def shards(self, folder: Path) -> list[str]:
        """Return the names that the index lists, if there is an index."""
        if not self.entry.endswith(".json"):
            return []
        weight_map = read_json(folder / self.entry).get("weight_map")
        return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []


def weight_candidates(names: Iterable[str]) -> list[WeightFiles]:
    """Return the sets of weights among a component's files. Safetensors come first, and then the most exact."""
    ranked = []
    for name in names:
        if match := _ENTRY_FILE.fullmatch(name):
            variant = match["early"] or match["late"]
            ranked.append(((match["format"] == "bin", _VARIANTS.index(variant), name), WeightFiles(name, variant)))
    return [files for _, files in sorted(ranked, key=lambda pair: pair[0])]


def local_weights(folder: Path) -> WeightFiles | None:
    """Return the best set of weights of which a component's folder has every file."""
    for files in weight_candidates(name for name in list_folder(folder) if os.path.isfile(folder / name)):
        if all(os.path.isfile(folder / shard) for shard in files.shards(folder)):
            return files
    return None


def has_weights(component: str) -> bool:
    return not _WITHOUT_WEIGHTS.search(component)


def components_without_weights(index: PipelineIndex) -> list[str]:
    """List the components that need weights, and whose folders lack some or all of them."""
    return [
        name
        for name in index.components
        if has_weights(name) and name not in index.files and not local_weights(index.folder / name)
    ]
