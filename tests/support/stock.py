"""Stock diffusers as the reference."""

import diffusers
import numpy as np
import torch
from PIL import Image

from tests.support.models import noise

WIDTH, HEIGHT = 104, 72
LEAST_PSNR = 40
KINDS = {"text2img": "", "img2img": "Img2Img", "inpaint": "Inpaint"}


def stock_pipeline(model, task="text2img", variant="", **components):
    is_xl = (model / "text_encoder_2").exists()
    name = f"StableDiffusion{'XL' * is_xl}{variant}{KINDS[task]}Pipeline"
    pipe = getattr(diffusers, name).from_pretrained(model, **components).to(torch.float32)
    pipe.set_progress_bar_config(disable=True)
    if pipe.text_encoder and not hasattr(
        pipe.text_encoder, "text_model"
    ):  # clip_skip in diffusers still looks for this, which transformers 5 drops
        pipe.text_encoder.__dict__["text_model"] = pipe.text_encoder
    return pipe


def picture(label="picture"):
    return Image.fromarray((noise((9, 13, 3), label).sigmoid() * 255).byte().numpy()).resize((WIDTH, HEIGHT))


def mask():
    image = Image.new("L", (WIDTH, HEIGHT))
    image.paste(255, (20, 10, 80, 50))
    return image


def arguments(task="text2img", seed=1, **changes):
    size = {} if task == "img2img" else {"width": WIDTH, "height": HEIGHT}
    start = {"text2img": {}, "img2img": {"image": picture()}, "inpaint": {"image": picture(), "mask_image": mask()}}[
        task
    ]
    common = {"prompt": "a red barn", "negative_prompt": "fog", "num_inference_steps": 4, "output_type": "np"}
    common["guidance_scale"] = 7.5  # SDXL pipelines have another default
    return {**common, **size, **start, "generator": torch.Generator().manual_seed(seed), **changes}


def psnr(ours, theirs):
    ours, theirs = (np.asarray(image) / 255 if isinstance(image, Image.Image) else image for image in (ours, theirs))
    assert ours.shape == theirs.shape and theirs.std() > 0.02, "a flat reference would prove nothing"
    return -10 * np.log10(np.mean((ours - theirs) ** 2) + 1e-20)


def agreement(ours, theirs, task="text2img", **changes):
    return psnr(ours(**arguments(task, **changes)).images, theirs(**arguments(task, **changes)).images)
