"""The kind of family that FLUX and SD 3.5 are: text encoders, a transformer that is sampled by flow, and a VAE."""

from typing import TYPE_CHECKING, Any, ClassVar

from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.assembler import TransformerAssembler
from engine_builder.models.families.transformer.detector import TransformerDetector
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.language import LanguageModel
from engine_builder.models.networks.mmdit import MMDiT

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import Assembler, ComfySupport, Detector


class TransformerFamily(Family, frozen=True):
    DENOISER = "transformer"
    ARCHITECTURE: ClassVar[Architecture]

    vae_overflows: bool = True

    def detector(self) -> "Detector":
        return TransformerDetector(self, self.ARCHITECTURE)

    def assembler(self) -> "Assembler":
        return TransformerAssembler(self, self.ARCHITECTURE)

    def comfyui(self) -> "ComfySupport":
        from engine_builder.models.families.transformer.comfyui import TransformerInComfy

        transformer = self.networks[self.DENOISER]
        assert isinstance(transformer, MMDiT)
        return TransformerInComfy(transformer)

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """The default is bf16, and fp16 is given only to parts that do not overflow it.

        CLIP is the exception. It is safe in fp16, and more exact there than in bf16.
        """
        if wanted == "fp32":
            return "fp32"
        if self.PARTS[part] is Clip:
            return "fp16"
        if part in self.AUTOENCODER:
            overflows = checkpoint.vae_overflows
        else:
            overflows = issubclass(self.PARTS[part], LanguageModel)
        return "fp16" if wanted == "fp16" and not overflows else "bf16"


def flow_settings(shift: float, dynamic_shift: bool, **settings: Any) -> Settings:
    """Return the settings of a flow-matching model. A dynamic shift grows with the image."""
    scheduler = {
        "_class_name": "FlowMatchEulerDiscreteScheduler",
        "num_train_timesteps": 1000,
        "shift": shift,
        "base_image_seq_len": 256,
        "base_shift": 0.5,
        "max_image_seq_len": 4096,
        "max_shift": 1.15,
        "use_dynamic_shifting": dynamic_shift,
    }
    return Settings(scheduler=scheduler, flow=True, **settings)
