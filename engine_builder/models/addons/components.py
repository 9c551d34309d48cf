"""Add the parts that have a file or folder of their own: another VAE, text encoders, ControlNets and an IP-Adapter."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo
from engine_builder.models.addons.tiny_vae import is_tiny_vae, with_tiny_vae
from engine_builder.models.checkpoints.component import component_files, find_config, read_component
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.families.registry import family_with_widths
from engine_builder.models.networks.tiny_vae import TinyVae
from engine_builder.weights.files import read_index
from engine_builder.weights.weight import Weights


def with_vae(checkpoint: Checkpoint, name: str, memo: Memo) -> Checkpoint:
    """Replace the checkpoint's VAE with the one in this file, VAE folder or diffusers model folder."""
    path = Path(name).expanduser()
    if os.path.isdir(path / "vae"):
        path = path / "vae"
    state_dict = read_component(path, memo).weights
    config_path = find_config(path)
    if is_tiny_vae(state_dict, config_path):
        return with_tiny_vae(checkpoint, path, config_path, memo)
    family = checkpoint.family
    if any(isinstance(network, TinyVae) for network in checkpoint.networks.values()):
        checkpoint = _with_published_vae(checkpoint)
    checkpoint = family.assembler().with_vae(checkpoint, config_path, state_dict)
    return _with_weights(checkpoint, family.AUTOENCODER, state_dict, path)


def _with_published_vae(checkpoint: Checkpoint) -> Checkpoint:
    """Restore the family's VAE architecture and latent scale, which a model's own tiny autoencoder hides."""
    family = checkpoint.family
    networks = checkpoint.networks | {part: family.networks[part] for part in family.AUTOENCODER}
    settings = replace(
        checkpoint.settings, latent_scale=family.settings.latent_scale, latent_shift=family.settings.latent_shift
    )
    return replace(checkpoint, networks=networks, settings=settings)


def with_ip_adapter(
    checkpoint: Checkpoint, name: str, image_encoder: str | os.PathLike[str] | None, memo: Memo
) -> Checkpoint:
    """Add an IP-Adapter. If no image encoder is named, any ``image_encoder`` folder beside it is used."""
    path = Path(name).expanduser()
    checkpoint = checkpoint.family.assembler().with_ip_adapter(checkpoint, read_index(path, memo).weights, path)
    folder = Path(image_encoder).expanduser() if image_encoder else implied_image_encoder(path)
    if os.path.isfile(folder / "config.json"):
        return replace(checkpoint, image_encoder=folder)
    if image_encoder:
        raise InputError(f"--image-encoder {folder} has no config.json. Name the folder that transformers saved.")
    return checkpoint


def implied_image_encoder(ip_adapter: Path) -> Path:
    """Return the folder in which an IP-Adapter's image encoder is looked for if none is named."""
    return ip_adapter.with_name("image_encoder")


def with_text_encoders(checkpoint: Checkpoint, names: Sequence[str], memo: Memo) -> Checkpoint:
    """Replace text encoders with these files or folders. Each one's tensors tell which of the model's it is."""
    replaced_parts: list[str] = []
    for name in names:
        path = Path(name).expanduser()
        state_dict = read_component(path, memo).weights
        config_path = find_config(path, "transformers")
        checkpoint, part = checkpoint.family.assembler().with_encoder(checkpoint, state_dict, config_path, path)
        if part in replaced_parts:
            earlier_name = names[replaced_parts.index(part)]
            raise InputError(f"--text-encoder {path} and {earlier_name} are both the model's {part}.")
        checkpoint = _with_weights(checkpoint, [part], state_dict, path)
        replaced_parts.append(part)
    return checkpoint


def with_controlnet(checkpoint: Checkpoint, name: str, memo: Memo) -> Checkpoint:
    """Add the ControlNet in this file or folder as a new part."""
    path = Path(name).expanduser()
    checkpoint = checkpoint.family.assembler().with_controlnet(checkpoint, path, find_config(path))
    part = checkpoint.controlnets[-1]
    state_dict = read_component(path, memo).weights
    try:
        checkpoint = _with_weights(checkpoint, [part], state_dict, path)
    except InputError as error:
        family = controlnet_family(state_dict)
        if family is None or family is checkpoint.family:
            raise
        raise InputError(
            f"{path} is a ControlNet for {family.title}, and {checkpoint.name} is {checkpoint.family.title}."
        ) from error
    if "difference" in state_dict:
        return _with_denoiser_as_base(checkpoint, part, path)
    return checkpoint


def controlnet_family(state_dict: Weights) -> Family | None:
    """Return the family that a ControlNet is for, going by the width of the prompts that it takes."""
    if identify_tensors(state_dict).label != "ControlNet":
        return None
    for name, weight in state_dict.items():
        if name.endswith("attn2.to_k.weight") and len(weight.stored.shape) == 2:
            return family_with_widths({"attn2_to_k": weight.stored.shape[1]})
    return None


def _with_denoiser_as_base(checkpoint: Checkpoint, part: str, path: Path) -> Checkpoint:
    """Add the denoiser's weights to a difference ControlNet's.

    If the denoiser has no weights yet, the ControlNet's are not known either, so it is left with none.
    """
    weights = dict(checkpoint.weights)
    differences = weights.pop(part)
    denoiser = weights.get(checkpoint.family.DENOISER)
    if denoiser:
        shared_names = differences.keys() & denoiser.keys()
        if any(denoiser[name].stored.shape != differences[name].stored.shape for name in shared_names):
            raise InputError(f"{path} is a difference ControlNet, which cannot be added to an inpainting model.")
        weights[part] = {name: replace(weight, base=denoiser.get(name)) for name, weight in differences.items()}
    return replace(checkpoint, weights=weights)


def is_difference_controlnet(name: str | os.PathLike[str], memo: Memo) -> bool:
    """Say whether the file is a difference ControlNet.

    For each tensor that the denoiser has too, such a file holds only what must be added to the denoiser's.
    """
    path = Path(name).expanduser()
    return os.path.exists(path) and bool(component_files(path)) and "difference" in read_component(path, memo).weights


def _with_weights(checkpoint: Checkpoint, parts: Sequence[str], state_dict: Weights, path: Path) -> Checkpoint:
    return checkpoint.family.assembler().with_weights(checkpoint, state_dict, parts, parts, path)
