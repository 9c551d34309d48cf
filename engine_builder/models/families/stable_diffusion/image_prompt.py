"""Load the steps of an IP-Adapter that come before the UNet. They run in torch."""

from typing import Any

import torch
import transformers
from diffusers.models.embeddings import MultiIPAdapterImageProjection

from engine_builder.core.diffusers_internals import image_projection_of
from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import PipelineParts
from engine_builder.weights.arrays import WeightReader


def load_image_projection(parts: PipelineParts) -> Any:
    """Return the module that projects an image's features to tokens. It is loaded once, and cached."""
    if "image_projection" not in parts.cached_modules:
        read = WeightReader("fp32")
        weights = parts.checkpoint.image_projection
        state_dict = {name: torch.tensor(read(name, weight)) for name, weight in weights.items()}
        try:
            layer = image_projection_of(state_dict)
        except (KeyError, RuntimeError) as error:
            raise InputError(f"The image_proj of the --ip-adapter is not of a known kind: {error}") from error
        projection = MultiIPAdapterImageProjection([layer]).requires_grad_(False)
        parts.cached_modules["image_projection"] = projection.to(parts.device)
    return parts.cached_modules["image_projection"]


def image_encoder_components(parts: PipelineParts) -> dict[str, Any]:
    """Return the components that let a pipeline read an image, if the model has an image encoder.

    Without them, the pipeline takes only ``ip_adapter_image_embeds``.
    """
    folder = parts.checkpoint.image_encoder
    if folder is None:
        return {}
    if "image_encoder" not in parts.cached_modules:
        try:
            encoder = transformers.CLIPVisionModelWithProjection.from_pretrained(folder, local_files_only=True)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"Cannot read the image encoder in {folder}: {error}") from error
        parts.cached_modules["image_encoder"] = encoder.to(parts.device, parts.dtype)
    encoder = parts.cached_modules["image_encoder"]
    projection = parts.checkpoint.image_projection
    first_layer = next(name for name in ("proj.weight", "proj_in.weight", "proj.0.weight") if name in projection)
    adapter_width = projection[first_layer].stored.shape[-1]
    encoder_width = encoder.config.projection_dim if first_layer == "proj.weight" else encoder.config.hidden_size
    if adapter_width != encoder_width:
        raise InputError(
            f"The --ip-adapter takes features {adapter_width} wide, and {folder} gives {encoder_width}. "
            "Name the one that it was trained with, by --image-encoder."
        )
    size = encoder.config.image_size
    return {"image_encoder": encoder, "feature_extractor": transformers.CLIPImageProcessor(size=size, crop_size=size)}
