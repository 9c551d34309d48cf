"""The kind of family that SD 1, SD 2 and SDXL all are: one or two CLIPs, a UNet and a VAE."""

from typing import TYPE_CHECKING

from engine_builder.core.errors import explaining_missing_packages
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.stable_diffusion.assembler import StableDiffusionAssembler
from engine_builder.models.families.stable_diffusion.detector import StableDiffusionDetector
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.unet import UNet
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import Assembler, ComfySupport, Detector, PipelineSupport


class StableDiffusion(Family, frozen=True):
    PARTS = {
        "text_encoder": Clip,
        "text_encoder_2": Clip,
        "unet": UNet,
        "vae_decoder": VaeDecoder,
        "vae_encoder": VaeEncoder,
        "controlnet": ControlNet,
    }
    DATA_FLOW = ("text_encoder", "text_encoder_2", "vae_encoder", "controlnet", "unet", "vae_decoder")
    DENOISER = "unet"
    TOKENIZERS = {"text_encoder": "tokenizer", "text_encoder_2": "tokenizer_2"}

    @property
    def denoiser_class(self) -> str:
        return "UNet2DConditionModel"

    def detector(self) -> "Detector":
        return StableDiffusionDetector(self)

    def assembler(self) -> "Assembler":
        return StableDiffusionAssembler()

    def pipeline(self) -> "PipelineSupport":
        with explaining_missing_packages():
            from engine_builder.models.families.stable_diffusion.pipeline import StableDiffusionPipelines
        return StableDiffusionPipelines()

    def comfyui(self) -> "ComfySupport":
        from engine_builder.models.families.stable_diffusion.comfyui import StableDiffusionInComfy

        return StableDiffusionInComfy()

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """The default is fp16, and a VAE that would overflow it is scaled down inside its plan.

        The encoder of such a VAE defaults to fp32. SDXL's amplifies rounding so much that its latent moves by 2% when
        only the image is rounded to fp16.
        """
        if wanted is None and part == "vae_encoder" and checkpoint.vae_overflows:
            return "fp32"
        return wanted or "fp16"
