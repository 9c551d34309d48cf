"""Find the network of each part of a transformer family, from its config, its tensors or both."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from engine_builder.core.errors import InputError, with_context
from engine_builder.models.families.common.infer_config import LayerShapes
from engine_builder.models.families.family import Family
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.infer_config import encoder_or_vae_config
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.tiny_vae import vae_from_config
from engine_builder.models.networks.vae import Vae
from engine_builder.weights.weight import Weights, strip_prefix


class PartReader:
    def __init__(self, family: Family, architecture: Architecture) -> None:
        self._family = family
        self._architecture = architecture

    def from_config(self, part: str, config: Mapping[str, Any]) -> Network:
        published = self._family.networks[part]
        if isinstance(published, Vae):
            return vae_from_config(type(published), config, published.latent_channels)
        if isinstance(published, Clip):
            return Clip.from_config(config, projection=bool(published.projection_dim))
        return published.from_config(config)

    def infer_config(self, part: str, tensors: Weights) -> Mapping[str, Any] | None:
        """Work out a part's config from its tensors, or return None if they are not of this part's kind."""
        tensors = strip_prefix(tensors, *self._architecture.prefixes(part), "")
        if part != self._family.DENOISER:
            return encoder_or_vae_config(part, self._family.PARTS[part], tensors)
        shapes = LayerShapes(functools.partial(self._architecture.KEY_NAMES.find, tensors))
        try:
            return self._architecture.infer_config(shapes)
        except (LookupError, ArithmeticError, ValueError):
            return None

    def from_tensors(self, part: str, tensors: Weights, config: Mapping[str, Any], source: object) -> Network | None:
        """Return the network that has these tensors, or None if they are not of this part's kind.

        ``config`` is the one that came with them, if any did. It wins over what the shapes suggest.
        """
        inferred = self.infer_config(part, tensors)
        if inferred is None:
            return None
        merged = {**inferred, **config}
        if "projection_dim" in inferred:
            # UIs and diffusers both leave out the projection of a single file's first CLIP.
            is_used = bool(config) or part != "text_encoder"
            merged["projection_dim"] = (inferred["projection_dim"] or 0) if is_used else 0
        try:
            return self.from_config(part, merged)
        except (InputError, msgspec.ValidationError, TypeError) as error:
            raise with_context(error, f"The {part} in {source} cannot be built: {error}.") from error
