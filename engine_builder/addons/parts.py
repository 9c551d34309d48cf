"""Parts that come from a file or folder of their own: another VAE, and ControlNets."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from engine_builder.checkpoints.folder import read_weights
from engine_builder.core.errors import InputError
from engine_builder.core.files import Remember
from engine_builder.families.family import Checkpoint
from engine_builder.families.signs import kind_of
from engine_builder.weights.named import read_index, select


def with_vae(checkpoint: Checkpoint, name: str, remember: Remember) -> Checkpoint:
    """A file has no config, so it must have the architecture of the VAE that it replaces."""
    path = Path(name).expanduser()
    path = path / "vae" if os.path.isdir(path / "vae") else path
    checkpoint = checkpoint.family.with_vae(checkpoint, path if os.path.isdir(path) else None)
    return _with_weights(checkpoint, checkpoint.family.AUTOENCODER, path, "--vae", remember)


def with_controlnet(checkpoint: Checkpoint, name: str, remember: Remember) -> Checkpoint:
    path = Path(name).expanduser()
    checkpoint = checkpoint.family.with_controlnet(checkpoint, path if os.path.isdir(path) else None)
    return _with_weights(checkpoint, checkpoint.controlnets[-1:], path, "--controlnet", remember)


def _with_weights(
    checkpoint: Checkpoint, parts: Sequence[str], path: Path, option: str, remember: Remember
) -> Checkpoint:
    weights = dict(checkpoint.weights)
    for part in parts:
        if os.path.isdir(path):
            weights[part] = read_weights(path, checkpoint, part, remember)
            continue
        stored = read_index(path, remember).weights
        found = checkpoint.family.weights_of(part, checkpoint.networks[part], stored)
        if not found:
            raise InputError(f"{path} was given with {option}, but it is {kind_of(stored)}.")
        weights[part] = select(found, checkpoint.networks[part], f"{path}, as the {part} of this model,")
    return replace(checkpoint, weights=weights)
