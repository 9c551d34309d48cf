"""Use a tiny autoencoder (TAESD) as a model's VAE.

It may be a diffusers folder, ComfyUI's single file, or the pair of files that was first published.
"""

import functools
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo, read_config, read_json
from engine_builder.models.checkpoints.folder import with_folder_weights
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.file_kinds import TINY_VAE, identify_tensors
from engine_builder.models.networks.tiny_vae import TINY_VAE_CLASS, vae_from_config
from engine_builder.weights.files import read_index
from engine_builder.weights.weight import Weights, strip_prefix


def is_tiny_vae(state_dict: Weights, config_path: Path | None) -> bool:
    """Say whether a VAE is a tiny autoencoder, going by its config if it has one and otherwise by its tensors."""
    if config_path:
        return read_json(config_path).get("_class_name") == TINY_VAE_CLASS
    return identify_tensors(state_dict) is TINY_VAE


def with_tiny_vae(checkpoint: Checkpoint, path: Path, config_path: Path | None, memo: Memo) -> Checkpoint:
    """Replace the checkpoint's VAE with a tiny autoencoder, which takes the denoiser's latents with no scaling."""
    family = checkpoint.family
    parts = family.AUTOENCODER
    networks = dict(checkpoint.networks)
    for part in parts:
        published: Any = family.networks[part]
        if published.patched:
            raise InputError(f"{path} is a tiny autoencoder, which is not supported for {family.title}.")
        parse = functools.partial(vae_from_config, type(published), channels=published.latent_channels)
        if config_path:
            networks[part] = read_config(config_path, parse)
        else:
            networks[part] = parse({"_class_name": TINY_VAE_CLASS, "latent_channels": published.latent_channels})
    shift = checkpoint.settings.latent_shift
    if shift:  # A model that has no shift keeps its None.
        shift = 0.0
    settings = replace(checkpoint.settings, latent_scale=1.0, latent_shift=shift, latents_mean=None, latents_std=None)
    checkpoint = replace(checkpoint, networks=networks, settings=settings, vae_overflows=False)
    if os.path.isdir(path):
        return with_folder_weights(checkpoint, path, parts, parts, memo)
    return family.assembler().with_weights(checkpoint, _read_both_halves(path, memo), parts, parts, path)


def _read_both_halves(path: Path, memo: Memo) -> Weights:
    """Return the weights of the encoder and the decoder, under diffusers' names."""
    state_dict = read_index(path, memo).weights
    if any(".layers." in name for name in state_dict):  # It has diffusers' names already.
        return state_dict
    renamed = {}
    for half in ("encoder", "decoder"):
        weights = strip_prefix(state_dict, f"taesd_{half}.")
        if not weights:
            weights = read_index(_file_of_half(path, half), memo).weights
        for name, weight in weights.items():
            renamed[_diffusers_name(half, name)] = weight
    return renamed


def _file_of_half(path: Path, half: str) -> Path:
    """Given either of the two published files, return the encoder's or the decoder's."""
    other_half = "decoder" if half == "encoder" else "encoder"
    file = path.with_name(path.name.replace(other_half, half))
    if half not in file.name or not os.path.isfile(file):
        raise InputError(f"{path} is half of a tiny autoencoder. Keep its _encoder and _decoder files together.")
    return file


def _diffusers_name(half: str, name: str) -> str:
    """Translate a published tensor name, which starts with the number of its layer."""
    first_word, _, rest = name.partition(".")
    if not first_word.isdecimal():
        return name
    layer = int(first_word)
    if half == "decoder":
        layer -= 1  # The published decoder begins with a layer that diffusers does not count.
    return f"{half}.layers.{layer}.{rest}"
