"""What sets one kind of transformer apart from the others. ``flux.py``, ``flux2.py`` and ``sd3.py`` each have one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine_builder.models.families.common.infer_config import LayerShapes
from engine_builder.models.families.description import ModelDescription
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.transformer.key_names import TransformerKeyNames


class Architecture:
    KEY_NAMES: ClassVar[TransformerKeyNames]
    ENCODER_FILES: ClassVar[dict[str, str]]
    """What UIs call each text encoder, by its part."""
    PIPELINE_CLASS: ClassVar[str]
    """The name of its text-to-image pipeline in diffusers."""

    def infer_config(self, shapes: LayerShapes) -> dict[str, Any]:
        """Work out the transformer's config from its shapes. Raise ``KeyError`` if it is of another kind."""
        raise NotImplementedError

    def is_same_family(self, network: Any, published: Any) -> bool:
        """Tell apart the families that share this kind of transformer, such as FLUX.1 dev and schnell."""
        return True

    def encoder_mismatch(self, networks: Mapping[str, Any]) -> str | None:
        """Say how the text encoders do not fit the transformer, or return None if they do."""
        raise NotImplementedError

    def with_variant(self, checkpoint: Checkpoint, model: ModelDescription) -> Checkpoint:
        """Correct a detected checkpoint, where the model is a variant that differs from the published one."""
        return checkpoint

    def pipeline_config(self, settings: Settings) -> dict[str, Any]:
        """Return the arguments that its diffusers pipeline takes beside the components."""
        return {}

    def prefixes(self, part: str) -> tuple[str, ...]:
        """Return the prefixes that a part's tensors may have in a file that holds several parts."""
        if part in self.ENCODER_FILES:
            return (f"text_encoders.{self.ENCODER_FILES[part]}.transformer.",)
        if part == "transformer":
            return ("model.diffusion_model.", "diffusion_model.")
        return ("vae.", "first_stage_model.")
