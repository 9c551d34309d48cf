"""The refiner, distilled UNets, tiny autoencoders and IP-Adapters, against diffusers."""

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name
from engine_builder.models.networks.unet import UNet
from tests.generation.test_generate import make
from tests.models.test_folders import keys
from tests.models.test_single_files import opened, to_single_file, write_sparse
from tests.support.command import run_here
from tests.support.models import CONFIGS, CROSS, PLAIN, noise, unet
from tests.support.stock import LEAST_PSNR, agreement, arguments, picture, psnr, stock_pipeline
from tests.support.transformers import random_like

SSD = {"transformer_layers_per_block": [1, [2, 2], [4, 4]], "mid_block_type": "UNetMidBlock2D"}
FULL = {
    "SSD-1B": CONFIGS["sdxl"]["unet"] | SSD | {"reverse_transformer_layers_per_block": [[4, 4, 10], [2, 1, 1], 1]},
    "KOALA": CONFIGS["sdxl"]["unet"]
    | {"layers_per_block": 1, "transformer_layers_per_block": [1, 2, 5], "mid_block_type": None},
    "refiner": CONFIGS["sdxl"]["unet"]
    | unet(
        [384, 768, 1536, 1536], [PLAIN, CROSS, CROSS, PLAIN], cross_attention_dim=1280, transformer_layers_per_block=4
    )
    | {"attention_head_dim": [6, 12, 24, 24], "projection_class_embeddings_input_dim": 2560},
}


def randomized(module):
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            value.copy_(random_like("", name, value.shape).half())
    return module


@pytest.mark.parametrize("kind", FULL)
def test_a_single_file_of_full_size_is_the_unet_that_diffusers_makes(tmp_path, kind):
    with torch.device("meta"):
        theirs = {
            name: tuple(each.shape) for name, each in diffusers.UNet2DConditionModel(**FULL[kind]).state_dict().items()
        }
    networks = dict(FAMILIES["sdxl"].networks) | {"unet": UNet.from_config(FULL[kind])}
    if kind == "refiner":
        del networks["text_encoder"]
    stored = to_single_file("sdxl", networks, lambda part, name, shape: torch.empty(shape, device="meta"))
    shapes = {
        name.replace("embedders.1", f"embedders.{int(kind != 'refiner')}"): list(each.shape)
        for name, each in stored.items()
    }
    checkpoint = opened(write_sparse(tmp_path / "model.safetensors", shapes))
    assert checkpoint.networks["unet"].weights() == theirs and not checkpoint.warnings
    assert checkpoint.networks["unet"].attention_head_dim == tuple(FULL[kind]["attention_head_dim"])
    assert checkpoint.family.refines == (kind == "refiner")
    del shapes[
        "model.diffusion_model."
        + denoiser_name("up_blocks.1.attentions.0.transformer_blocks.0.norm1.weight", networks["unet"])
    ]
    with pytest.raises(eb.InputError, match=r"lacks the tensor|layers that SDXL lacks"):
        opened(write_sparse(tmp_path / "model.safetensors", shapes))


def test_a_distilled_model_draws_as_in_diffusers_and_in_its_bundle(built, make_model, tmp_path):
    model = make_model("distilled")
    eb.write_bundle(built(model, swappable=True, parts="unet"), tmp_path / "bundle")
    with eb.open_bundle(tmp_path / "bundle").load("onnx") as loaded:
        assert agreement(loaded.pipeline(), stock_pipeline(model)) >= LEAST_PSNR


def test_the_refiner_finishes_an_image(built, make_model, tmp_path):
    model = make_model("refiner")
    stock = stock_pipeline(model, "img2img")
    eb.write_bundle(built(model, swappable=True, parts="unet"), tmp_path / "bundle")
    with eb.open_bundle(tmp_path / "bundle").load("onnx") as loaded:
        handed = {"image": noise((1, 4, 9, 13), "latents"), "denoising_start": 0.5, "aesthetic_score": 7.0}
        assert agreement(loaded.pipeline("img2img"), stock, "img2img", **handed) >= LEAST_PSNR
        expected = stock(**arguments("img2img", strength=0.5)).images[0]
        assert psnr(make(loaded, image=picture(), strength=0.5)[0], expected) >= LEAST_PSNR
        with pytest.raises(eb.InputError, match="is a refiner"):
            loaded.pipeline()


def test_a_tiny_autoencoder_in_each_of_its_files(built, model, tmp_path):
    tiny = randomized(diffusers.AutoencoderTiny())
    tiny.decoder.layers[-1].weight.data *= 8
    tiny.save_pretrained(tmp_path / "taesd")
    decoder = torch.nn.Sequential(torch.nn.Identity(), *tiny.decoder.layers)  # the published one clamps first
    halves = {"encoder": tiny.encoder.layers.state_dict(), "decoder": decoder.state_dict()}
    save_file(
        {f"taesd_{a}.{b}": each for a, half in halves.items() for b, each in half.items()},
        tmp_path / "both.safetensors",
    )
    torch.save(halves["decoder"], tmp_path / "taesd_decoder.pth")
    with pytest.raises(eb.InputError, match="half of a tiny autoencoder"):
        keys(model, vae=tmp_path / "taesd_decoder.pth")
    torch.save(halves["encoder"], tmp_path / "taesd_encoder.pth")
    one, *others = (keys(model, vae=tmp_path / name) for name in ("taesd", "both.safetensors", "taesd_decoder.pth"))
    assert others == [one, one]
    eb.write_bundle(built(vae=tmp_path / "taesd"), tmp_path / "bundle")
    with eb.open_bundle(tmp_path / "bundle").load("onnx") as loaded:
        for task in ("text2img", "img2img"):
            assert agreement(loaded.pipeline(task), stock_pipeline(model, task, vae=tiny), task) >= LEAST_PSNR
    back = opened(tmp_path / "bundle", vae=model)
    assert back.settings.latent_scale == 0.18215 and back.networks == opened(model).networks


def test_an_ip_adapter_at_any_strength_by_each_way_in(built, shared, make_model, tmp_path, monkeypatch):
    model = make_model("flatxl")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPVisionConfig(**sizes, projection_dim=24, image_size=32, patch_size=16)
    randomized(transformers.CLIPVisionModelWithProjection(config)).save_pretrained(tmp_path / "image_encoder")
    shapes = {"proj.weight": (4 * 64, 24), "proj.bias": (4 * 64,), "norm.weight": (64,), "norm.bias": (64,)}
    stored = {
        "image_proj": {name: random_like("", name, torch.Size(shape)) for name, shape in shapes.items()},
        "ip_adapter": {f"1.to_{kind}_ip.weight": noise((32, 64), kind) / 2 for kind in "kv"},
    }
    torch.save(stored, tmp_path / "ip.bin")
    stock = stock_pipeline(model)
    stock.load_ip_adapter(str(tmp_path), "", "ip.bin", low_cpu_mem_usage=False)
    with pytest.raises(eb.InputError, match="IP-Adapter for another architecture"):
        opened(make_model(), ip_adapter=tmp_path / "ip.bin")
    options = {"swappable": True, "parts": "unet", "ip_adapter": tmp_path / "ip.bin"}
    with built(model, **options).load("onnx") as loaded:
        ours = loaded.pipeline()
        assert agreement(ours, stock_pipeline(model)) >= LEAST_PSNR
        images = []
        for scale in (1.0, 0.4):
            ours.set_ip_adapter_scale(scale), stock.set_ip_adapter_scale(scale)
            assert agreement(ours, stock, ip_adapter_image=picture()) >= LEAST_PSNR
            images.append(stock(**arguments(ip_adapter_image=picture())).images[0])
        assert psnr(*images) < LEAST_PSNR
    monkeypatch.chdir(tmp_path)
    picture().save("face.png")
    words = ("--swappable", "--parts=unet", "--gpu=sm89", "--ip-adapter=ip.bin", "--cache-dir", shared / "cache")
    words += (
        "--prompt=a red barn",
        "--negative-prompt=fog",
        "--size=104x72",
        "--steps=4",
        "--seed=1",
        "--runtime=onnx",
    )
    result = run_here("generate", model, *words, "--ip-image=face.png", "--ip-scale=0.4")
    assert psnr(Image.open(result["images"][0]["path"]), images[1]) >= LEAST_PSNR
    with pytest.raises(eb.InputError, match="does nothing without an --ip-image"):
        run_here("generate", model, *words)
