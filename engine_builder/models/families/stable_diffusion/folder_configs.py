"""Write a Stable Diffusion checkpoint back as the configs of a diffusers folder."""

from typing import Any

from engine_builder.models.families.common.vae_config import with_decoder_widths
from engine_builder.models.families.family import Checkpoint, FolderConfigs
from engine_builder.models.families.settings import SCHEDULER
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.unet import UNet
from engine_builder.models.networks.vae import Vae


def folder_configs(checkpoint: Checkpoint) -> FolderConfigs:
    """Return the contents of the folder's JSON files, by their paths in it."""
    settings = checkpoint.settings
    is_xl = "text_encoder_2" in checkpoint.networks
    model_index: dict[str, Any] = {
        "_class_name": "StableDiffusionXLPipeline" if is_xl else "StableDiffusionPipeline",
        "_diffusers_version": "0.43.0",
        "scheduler": ["diffusers", settings.scheduler.get("_class_name", "PNDMScheduler")],
    }
    if checkpoint.family.refines:
        model_index |= {"_class_name": "StableDiffusionXLImg2ImgPipeline", "requires_aesthetics_score": True}
        model_index |= {"text_encoder": [None, None], "tokenizer": [None, None]}
    if is_xl:
        model_index["force_zeros_for_empty_prompt"] = settings.zero_empty_prompt
    else:
        model_index |= {
            "safety_checker": [None, None],
            "feature_extractor": [None, None],
            "requires_safety_checker": False,
        }
    files = {"model_index.json": model_index, SCHEDULER: settings.scheduler}
    for part, network in checkpoint.networks.items():
        config = network.config()
        if isinstance(network, Clip):
            model_index[part] = ["transformers", network.class_name]
            model_index[checkpoint.family.TOKENIZERS[part]] = ["transformers", "CLIPTokenizer"]
        elif isinstance(network, UNet):
            config |= {"sample_size": checkpoint.family.sides.opt // 8}
            model_index[part] = ["diffusers", "UNet2DConditionModel"]
        elif isinstance(network, Vae):
            config |= {
                "scaling_factor": settings.latent_scale,
                "force_upcast": checkpoint.vae_overflows,
            }
            config |= {"latents_mean": settings.latents_mean, "latents_std": settings.latents_std}
            model_index["vae"] = ["diffusers", network.class_name]
        files[f"{network.COMPONENT or part}/config.json"] = config
    return with_decoder_widths(files, checkpoint.networks)
