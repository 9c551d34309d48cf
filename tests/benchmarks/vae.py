"""SDXL's published VAE in true fp16, on photographs: python -m tests.benchmarks.vae [PHOTO...]

It needs what ``python -m tests.fetch`` downloads. With no arguments it uses matplotlib's portrait.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

import engine_builder as eb
from engine_builder.diagnostics.overflow import measure_ranges
from tests.fetch import model_folder
from tests.support.stock import psnr
from tests.support.true_fp16 import run_in_true_fp16

SIDE = 192
LEAST_PSNR = 55
LEAST_HEADROOM = 4


@torch.no_grad()
def main(work, photos):
    folder = model_folder("stabilityai/sdxl-vae")
    reference = AutoencoderKL.from_pretrained(folder)
    parts = ("vae_decoder", "vae_encoder")
    spec = eb.Spec("sdxl", vae=folder, parts=parts, precision="fp16", static=True, opt_size=SIDE, gpu="sm89")
    engines = eb.ensure(spec, work)
    weights = engines.source.checkpoint.weights
    missed = False
    print("| Photograph | Half in fp16 | PSNR of the image | Headroom |\n|---|---|---|---|")
    for photo in photos:
        with Image.open(photo) as opened:
            pixels = np.array(ImageOps.fit(opened.convert("RGB"), (SIDE, SIDE)))
        image = torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
        latent = reference.encode(image).latent_dist.mean
        expected = reference.decode(latent).sample
        for part, inputs in zip(parts, ({"latent": latent}, {"image": image}), strict=True):
            result = torch.from_numpy(run_in_true_fp16(engines[part], weights[part], **inputs))
            if part == "vae_encoder":
                result = reference.decode(result[:, :4].float()).sample
            decibels = psnr(result.numpy() / 2, expected.numpy() / 2)
            headroom = measure_ranges(engines[part], weights[part], inputs).headroom
            met = decibels >= LEAST_PSNR and headroom >= LEAST_HEADROOM
            missed |= not met
            print(f"| {Path(photo).stem} | {part} | {decibels:.1f} dB | {headroom:.1f}x{'' if met else ' MISSED'} |")
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), sys.argv[1:] or [get_sample_data("grace_hopper.jpg", asfileobj=False)]))
