"""Find where a named model is: on this machine, or on the Hub."""

import difflib
import os
from pathlib import Path

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, absolute, nearest_path
from engine_builder.models.checkpoints.component import component_files
from engine_builder.models.checkpoints.download import RequiredFiles
from engine_builder.models.checkpoints.hub import HUB_ID, Repository
from engine_builder.models.families.identity import Model
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.families.settings import SCHEDULER

_CONFIGS_BESIDE_A_FILE = ("config.json", "adapter_config.json", "image_encoder/config.json")


def locate(model: Model) -> Path | Repository:
    """Return the model's path or its repository. An alias wins over a path, and a path over a Hub id."""
    name = model.model
    if name in FAMILIES:
        return Repository(FAMILIES[name].repository, model.revision or "main")
    path = absolute(name)
    if os.path.exists(path):
        if model.revision:
            raise InputError(f"--revision is for Hub models, and {name} is on this machine.")
        return path.parent if path.name == "model_index.json" else path

    near_aliases = difflib.get_close_matches(name[:100], FAMILIES, n=1, cutoff=0.7)
    suggestion = nearest_path(name) or next(iter(near_aliases), None)
    hint = f" Did you mean {suggestion}?" if suggestion else ""
    if HUB_ID.fullmatch(name) and not name.endswith((".safetensors", ".ckpt")):
        repository = Repository(name, model.revision or "main")
        looks_like_mistyped_path = suggestion or os.path.isdir(path.parent)
        if model.revision or not looks_like_mistyped_path or repository.snapshot(RequiredFiles()):
            return repository
        raise InputError(f"{name} does not exist.{hint} If you mean the model on the Hub, add --revision main.")
    raise InputError(
        f"{name} does not exist.{hint} Name a model on this machine, "
        f"a Hub id (owner/name) or an alias ({', '.join(FAMILIES)})."
    )


def file_states(model: Model) -> dict[Path, FileState]:
    """Return the state of every file that opening the model may read, so that a change to any of them can be seen.

    For a folder that is two levels of its files. For a single file, it is that file, its other shards and its configs.
    """
    source = locate(model)
    own = source.snapshot(RequiredFiles()) if isinstance(source, Repository) else source
    add_ons = [
        *(model.vae, model.tokenizer, model.ip_adapter, model.image_encoder),
        *(*model.controlnets, *model.encoders, *model.embeddings),
        *(lora.path for lora in model.loras),
    ]
    paths: list[Path] = []
    for root in (absolute(name) for name in (own, *add_ons) if name):
        if os.path.isdir(root):
            paths += [*root.glob("*"), *root.glob("*/*")]
        else:
            paths += component_files(root)
            paths += [root, root.with_suffix(".yaml"), root.with_suffix(".yml")]
            paths += [root.parent / name for name in _CONFIGS_BESIDE_A_FILE]
    if own and os.path.isdir(own):  # A denoiser's folder takes its sampling settings from the pipeline around it.
        paths += [own.parent / "model_index.json", own.parent / SCHEDULER]
    return {path: FileState.of(path) for path in paths if os.path.isfile(path)}
