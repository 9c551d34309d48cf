"""Add an IP-Adapter to a model.

Its file has weights for each cross-attention, and a projection from an image's features to tokens.
"""

from typing import cast

from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.networks.unet import UNet
from engine_builder.weights.weight import Weights, strip_prefix

_IMAGE_ENCODER_PATCHES = 257


def with_ip_adapter(checkpoint: Checkpoint, tensors: Weights, source: object) -> Checkpoint:
    """Return the checkpoint with this IP-Adapter in its UNet, having checked that it fits."""
    projection = strip_prefix(tensors, "image_proj.")
    layers = strip_prefix(tensors, "ip_adapter.")
    if not (projection and layers):
        raise InputError(f"{source} was given with --ip-adapter, but it is {identify_tensors(tensors)}.")
    if any("lora" in name for name in layers) or {"proj.0.weight", "norm.weight"} <= projection.keys():
        raise UnsupportedModelError(f"{source} is a FaceID adapter, which is not supported.")
    if "unet" not in checkpoint.networks:
        raise InputError(f"{source} is an IP-Adapter, and {checkpoint.name} has no UNet for it.")
    unet = replace(cast(UNet, checkpoint.networks["unet"]), image_tokens=_image_token_count(projection))
    unet_names = _unet_names_by_file_name(unet)
    unet_shapes = unet.weights()
    expected_shapes = {file_name: unet_shapes.get(name) for file_name, name in unet_names.items()}
    if {name: weight.stored.shape for name, weight in layers.items()} != expected_shapes:
        raise InputError(
            f"{source} is an IP-Adapter for another architecture than {checkpoint.name}, "
            f"which is {checkpoint.family.title}."
        )
    weights = dict(checkpoint.weights)
    if "unet" in weights:
        weights["unet"] = weights["unet"] | {name: layers[file_name] for file_name, name in unet_names.items()}
    networks = checkpoint.networks | {"unet": unet}
    return replace(checkpoint, networks=networks, weights=weights, image_projection=projection)


def _image_token_count(projection: Weights) -> int:
    """Return how many tokens the projection makes of an image, or 0 if it is of no known kind."""
    if "latents" in projection and len(projection["latents"].stored.shape) == 3:  # This is a Plus adapter.
        return projection["latents"].stored.shape[1]
    if "proj.weight" in projection:
        return 4
    if "proj.3.weight" in projection:  # The full-face adapter makes a token of every patch.
        return _IMAGE_ENCODER_PATCHES
    return 0


def _unet_names_by_file_name(unet: UNet) -> dict[str, str]:
    """Map the file's names to the UNet's. The file numbers all attentions, so the cross-attentions are the odd ones."""
    names = {}
    for index, layer in enumerate(unet.cross_attentions()):
        for weight in ("to_k_ip.weight", "to_v_ip.weight"):
            names[f"{2 * index + 1}.{weight}"] = f"{layer}.processor.{weight}"
    return names
