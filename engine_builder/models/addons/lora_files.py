"""Find a LoRA's files, which may be named by the folder that a trainer left, and read the config of each."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, Memo, list_folder, read_json, sha256_of
from engine_builder.models.families.identity import Lora
from engine_builder.models.families.registry import PARTS
from engine_builder.weights.files import TensorIndex

_STANDARD_FILE_NAMES = (
    "pytorch_lora_weights.safetensors",
    "adapter_model.safetensors",
    "pytorch_lora_weights.bin",
    "adapter_model.bin",
)
"""The names under which diffusers and PEFT save a LoRA, in order of preference."""
_INTERMEDIATE_SAVE = re.compile(r"[-_](step)?\d{6,}\.safetensors$|-save-\d+.*$")
"""How kohya, ai-toolkit and OneTrainer name the files that they save during training."""


def lora_files(path: Path) -> list[Path]:
    """Return the files of the LoRA at this path, which is a file or a trainer's output folder.

    There is one file, except that PEFT leaves one for each part, in a subfolder named for that part.
    """
    if not os.path.isdir(path):
        return [path]
    file = _standard_file_in(path)
    if file:
        return [file]
    part_files = []
    for part in PARTS:
        for subfolder in (part, f"{part}_lora"):
            file = _standard_file_in(path / subfolder)
            if file:
                part_files.append(file)
    return part_files or [_final_save_in(path)]


def _standard_file_in(folder: Path) -> Path | None:
    for name in _STANDARD_FILE_NAMES:
        if os.path.isfile(folder / name):
            return folder / name
    return None


def _final_save_in(folder: Path) -> Path:
    """Return the folder's one safetensors file. Saves made during training count only if there is no other."""
    names = [name for name in list_folder(folder) if name.endswith(".safetensors") and not name.startswith(".")]
    candidates = [name for name in names if not _INTERMEDIATE_SAVE.search(name)] or names
    if not candidates:
        raise InputError(f"--lora {folder} holds no LoRA.")
    if len(candidates) > 1:
        raise InputError(f"--lora {folder} has several LoRAs. Name one of: {', '.join(candidates[:5])}.")
    return folder / candidates[0]


def lora_digest(lora: Lora, memo: Memo) -> str:
    """Return the SHA-256 digests of a LoRA's files, joined together."""

    def file_digest(path: Path) -> str:
        return memo("sha256", [FileState.of(path)], str, lambda: sha256_of(path))

    return "".join(file_digest(path) for path in lora_files(Path(lora.path).expanduser()))


def peft_config(path: Path, index: TensorIndex) -> dict[str, Any]:
    """Return the config in which PEFT keeps alpha. It is beside the file or in its metadata, and may be empty."""
    config_path = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and os.path.isfile(config_path):
        return read_json(config_path)
    try:
        return dict(json.loads(index.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} has damaged LoRA metadata: {error}.") from error


def peft_alpha_over_rank(config: Mapping[str, Any], part: str, layer: str, rank: int, path: Path) -> float:
    """Return the scale that a PEFT config gives one layer, or 1 if it has no alpha.

    The scale is alpha divided by the rank, or for rsLoRA by the square root of the rank.
    """

    def setting(key: str) -> Any:
        return config.get(f"{part}.{key}", config.get(key))

    try:
        alpha_patterns = setting("alpha_pattern") or {}
        overrides = [alpha for pattern, alpha in alpha_patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
        alpha = overrides[0] if overrides else setting("lora_alpha")
        if alpha is None:
            return 1.0
        divisor = math.sqrt(rank) if setting("use_rslora") else rank
        return float(alpha) / divisor
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"{path} has an unreadable alpha in its config: {error}.") from error
