"""A photograph goes through the published VAEs, whose weights have outliers that random ones lack."""

import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

from engine_builder.diagnostics.overflow import measure_ranges
from tests.support.command import run
from tests.support.downloads import trained_model
from tests.support.models import edit_json
from tests.support.stages import stages_here
from tests.support.stock import psnr
from tests.support.true_fp16 import run_in_true_fp16

LEAST_PSNR = 55
SIZE = (96, 128)


def photograph():
    """Return matplotlib's portrait of Grace Hopper as a VAE takes it."""
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        pixels = np.array(ImageOps.fit(image, SIZE))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def psnr_over(span, ours, theirs):
    """Compare tensors whose values lie ``span`` apart at most."""
    return psnr(ours.float().numpy() / span, theirs.numpy() / span)


@pytest.mark.parametrize(
    ("alias", "repository", "encoder_precision"),
    [("sd15", "stabilityai/sd-vae-ft-mse", "fp16"), ("sdxl", "stabilityai/sdxl-vae", "fp32")],
)
@torch.no_grad()
def test_both_halves_match_diffusers(built, record_property, alias, repository, encoder_precision):
    folder = trained_model(repository)
    image = photograph()
    reference = AutoencoderKL.from_pretrained(folder)
    their_latent = reference.encode(image).latent_dist.mean
    their_image = reference.decode(their_latent).sample
    assert psnr_over(2, their_image, image) > 20, "a trained VAE gives the photograph back"

    engines = built(alias, vae=folder, parts="vae_decoder,vae_encoder")
    assert (engines["vae_encoder"].precision, engines["vae_decoder"].precision) == (encoder_precision, "fp16")
    assert not any(engine.swappable for engine in engines.values())
    with engines.load("onnx") as loaded:
        our_latent, _ = loaded["vae_encoder"](image=image).chunk(2, dim=1)
        our_image = loaded["vae_decoder"](latent=our_latent)

    latent_psnr = psnr_over(float(their_latent.max() - their_latent.min()), our_latent, their_latent)
    image_psnr = psnr_over(2, our_image, their_image)
    record_property("psnr", {"latent": float(latent_psnr), "image": float(image_psnr)})
    assert latent_psnr >= LEAST_PSNR
    assert image_psnr >= LEAST_PSNR


@torch.no_grad()
def test_sdxls_decoder_is_right_in_true_fp16(built):
    folder = trained_model("stabilityai/sdxl-vae")
    reference = AutoencoderKL.from_pretrained(folder)
    latent = reference.encode(photograph()).latent_dist.mean
    engines = built("sdxl", vae=folder, parts="vae_decoder,vae_encoder")
    decoder, weights = engines["vae_decoder"], engines.source.checkpoint.weights["vae_decoder"]

    image = torch.from_numpy(run_in_true_fp16(decoder, weights, latent=latent))
    assert psnr_over(2, image, reference.decode(latent).sample) >= LEAST_PSNR
    assert measure_ranges(decoder, weights, {"latent": latent}).headroom >= 4


@pytest.mark.slow
@torch.no_grad()
def test_sdxls_encoder_in_true_fp16_is_closer_than_diffusers_in_bf16(built, monkeypatch):
    def conv2d(states, weight, bias, *settings):
        """Sum in fp32 and then round, as a bf16 kernel does. torch's own takes minutes on a CPU without bf16."""
        return torch.conv2d(states.float(), weight.float(), bias.float(), *settings).to(states.dtype)

    monkeypatch.setattr(torch.nn.functional, "conv2d", conv2d)
    folder = trained_model("stabilityai/sdxl-vae")
    image = photograph()
    reference = AutoencoderKL.from_pretrained(folder)
    expected = reference.encode(image).latent_dist.mean
    in_bf16 = (
        AutoencoderKL.from_pretrained(folder, torch_dtype=torch.bfloat16).encode(image.bfloat16()).latent_dist.mean
    )
    engines = built("sdxl", vae=folder, parts="vae_encoder", precision="fp16")
    encoder, weights = engines["vae_encoder"], engines.source.checkpoint.weights["vae_encoder"]

    latent = torch.from_numpy(run_in_true_fp16(encoder, weights, image=image)[:, :4])
    assert torch.dist(latent.float(), expected) < torch.dist(in_bf16.float(), expected)
    assert measure_ranges(encoder, weights, {"image": image}).headroom >= 4


@pytest.mark.slow
def test_verify_fails_sdxls_vae_in_plain_fp16_and_passes_sd_1s(shared, tmp_path):
    unsafe = tmp_path / "vae"
    shutil.copytree(trained_model("stabilityai/sdxl-vae"), unsafe)
    edit_json(unsafe / "config.json", force_upcast=False)
    options = ("--numerics", "--runtime=onnx", "--parts=vae_decoder", "--static", "--opt=96", "--gpu=sm89")

    def verify(alias, vae, **settings):
        with stages_here():
            return run("verify", alias, "--vae", vae, *options, "--cache-dir", shared / "cache", **settings).stdout

    report = verify("sdxl", unsafe, status=1)
    assert "vae_decoder would overflow on a GPU" in report and "decoder.up_blocks" in report
    assert '"force_upcast": true' in report
    assert "The least headroom is" in verify("sd15", trained_model("stabilityai/sd-vae-ft-mse"))
