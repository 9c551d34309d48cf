"""Every family, ControlNet and hires fix: real plans, and the same images as stock diffusers."""

import numpy as np
import pytest
from diffusers import ControlNetModel, EulerAncestralDiscreteScheduler
from PIL import Image

import engine_builder as eb
from engine_builder.diagnostics.numerics import compare_with_torch
from tests.generation.test_generate import make
from tests.runtime.test_tensorrt import inputs
from tests.support.command import run_json
from tests.support.models import edit_json, write_controlnet
from tests.support.stock import KINDS, LEAST_PSNR, agreement, arguments, picture, psnr, stock_pipeline
from tests.support.transformers import folder_of


@pytest.mark.parametrize("kind", ["tiny2", "tinyxl", "tiny-inpaint", "tiny2-inpaint", "tinyxl-inpaint"])
def test_a_family_matches_stock(built, make_model, kind):
    model = make_model(kind)
    engines = built(model)
    assert all(engine.path.read_bytes()[:4] == b"vtrt" for engine in engines.values())
    with engines.load("onnx") as loaded:
        for task in ["inpaint"] if "inpaint" in kind else KINDS:
            assert agreement(loaded.pipeline(task), stock_pipeline(model, task), task) >= LEAST_PSNR
        if "inpaint" in kind:
            with pytest.raises(eb.InputError, match="is an inpainting model"):
                loaded.pipeline()


def test_generate_matches_stock_sdxl_and_turbo(built, make_model):
    model = make_model("tinyxl")
    stock = stock_pipeline(model)
    with built(model).load("onnx") as loaded:
        assert psnr(make(loaded, clip_skip=1)[0], stock(**arguments(clip_skip=1)).images[0]) >= LEAST_PSNR
        assert (
            psnr(make(loaded, negative_prompt="")[0], stock(**arguments(negative_prompt=None)).images[0]) >= LEAST_PSNR
        )
        stock.scheduler = EulerAncestralDiscreteScheduler.from_config(
            stock.scheduler.config, timestep_spacing="trailing"
        )
        turbo = stock(**arguments(num_inference_steps=1, guidance_scale=0)).images[0]
        assert (
            psnr(make(loaded, steps=1, guidance=0, negative_prompt="", scheduler="euler-a-trailing")[0], turbo)
            >= LEAST_PSNR
        )


def test_the_sdxl_vae_is_scaled_unless_it_says_that_it_is_safe_in_fp16(built, make_model, model_copy):
    model = make_model("tinyxl")
    on_turing = built(model, parts="vae_decoder,vae_encoder", swappable=True, gpu="sm75")
    assert [(plan.precision, plan.scales_residuals) for plan in on_turing.values()] == [("fp16", True)] * 2
    edit_json(model_copy / "vae/config.json", force_upcast=False)
    plain = built(model, vae=model_copy / "vae", parts="vae_decoder", swappable=True)
    assert (plain["vae_decoder"].precision, plain["vae_decoder"].scales_residuals) == ("fp16", False)
    with plain.load("onnx") as loaded, pytest.raises(eb.InputError, match="another architecture or precision"):
        loaded.swap(vae=None)


@pytest.mark.parametrize(("kind", "swappable"), [("tiny2", False), ("flatxl", True)])
def test_controlnets_match_stock(built, make_model, tmp_path, kind, swappable):
    model, folders = make_model(kind), [write_controlnet(tmp_path / f"net{seed}", kind, seed) for seed in (0, 1)]
    nets, hints = (
        [ControlNetModel.from_pretrained(folder).float() for folder in folders],
        [picture("edges"), picture("depth")],
    )
    with built(model, controlnets=folders[:1], swappable=swappable).load("onnx") as loaded:
        stock = stock_pipeline(model, variant="ControlNet", controlnet=nets[0])
        for changes in ({"controlnet_conditioning_scale": 0.6}, {"guess_mode": True}):
            assert agreement(loaded.pipeline(), stock, image=hints[0], **changes) >= LEAST_PSNR
        assert agreement(loaded.pipeline(controlnet=False), stock_pipeline(model)) >= LEAST_PSNR
        assert psnr(make(loaded)[0], make(loaded, control_images=hints[:1])[0]) < 30
        redraw = stock_pipeline(model, "img2img", "ControlNet", controlnet=nets[0])(
            **arguments("img2img", control_image=hints[0], controlnet_conditioning_scale=1.0)
        )
        assert psnr(make(loaded, image=picture(), control_images=hints[:1])[0], redraw.images[0]) >= LEAST_PSNR
    with built(model, controlnets=folders, swappable=swappable).load("onnx") as loaded:
        stock, both = (
            stock_pipeline(model, variant="ControlNet", controlnet=nets),
            {"image": hints, "controlnet_conditioning_scale": [0.5, 1.0]},
        )
        expected = stock(**arguments(**both)).images
        assert psnr(make(loaded, control_images=hints, control_scales=[0.5, 1])[0], expected[0]) >= LEAST_PSNR
        loaded.attach(stock)
        assert LEAST_PSNR <= psnr(stock(**arguments(**both)).images, expected) < 100


@pytest.mark.slow
def test_the_loader_picks_the_profile_for_each_call(gpu, request):
    engines = gpu.build(parts="unet", min_size=None, opt_size=None, max_size=None, ranges=["64:64:128", "64:192:256"])
    with engines.load() as loaded:
        for side in (64, 256):
            assert loaded["unet"](**inputs(loaded, side=side)).shape[-1] == side // 8
        assert [key[0] for key in loaded["unet"]._runner._bindings] == [0, 1]
        with pytest.raises(
            eb.ShapeError, match=r"width 264 is outside 64\.\.256.*--range 64:64:128 --range 64:192:256 --range "
        ):
            loaded["unet"](**inputs(loaded, side=264))


@pytest.mark.slow
def test_upscale_builds_a_range_for_each_pass_and_matches_stock(store, model, tmp_path):
    options = [
        "--runtime",
        "onnx",
        "--parts",
        "unet,vae_decoder",
        "--prompt",
        "a red barn",
        "--negative-prompt",
        "fog",
        "--steps",
        4,
        "--seed",
        1,
    ]
    (made,) = run_json("generate", model, *options, "--size", "104x72", "--upscale", 2, cwd=tmp_path)["images"]
    first = arguments(output_type="pil")
    small = stock_pipeline(model)(**first).images[0].resize((208, 144), Image.Resampling.LANCZOS)
    expected = stock_pipeline(model, "img2img")(
        **arguments("img2img", image=small, strength=0.5, generator=first["generator"])
    )
    assert psnr(np.asarray(Image.open(tmp_path / made["path"])) / 255, expected.images[0]) >= LEAST_PSNR
    unet = eb.find(eb.Spec(model, parts="unet", ranges=["104x72", "208x144"]))["unet"]
    assert [profile["width"].opt for profile in unet.profiles] == [512, 208]


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [("double-rtx", "int8"), pytest.param("real-rtx", None, marks=pytest.mark.gpu)],
    indirect=["gpu"],
)
@pytest.mark.slow
def test_a_transformer_matches_torch(gpu, shared, precision):
    engines = gpu.build(folder_of(shared, "dev"), swappable=True, parts="transformer", precision=precision)
    with engines.load() as loaded:
        assert [result.ok for result in compare_with_torch(loaded)] == [True]
