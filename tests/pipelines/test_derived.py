"""LoRAs and swaps belong to the engines, so they reach every pipeline that holds them, however it was made."""

import diffusers
import peft
import pytest
import torch

import engine_builder as eb
from tests.support.models import lora_pairs, noise, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, arguments, picture, psnr, stock_pipeline
from tests.support.transformers import folder_of, lora_of, stock, write_peft
from tests.transformers.test_images import LEAST_PSNR as LEAST_FLUX_PSNR
from tests.transformers.test_images import RANGES, draw

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config` attribute")
SMALL = {"num_inference_steps": 2, "width": 32, "height": 32}


@pytest.mark.slow
def test_a_flux_pipeline_from_from_pipe_shares_the_loras(built, shared, tmp_path):
    folder = folder_of(shared, "dev")
    with built(folder, **RANGES, swappable=True).load("onnx") as loaded:
        shapes = loaded["transformer"].engine.network.weights()
        a, b = (write_peft(tmp_path / f"{name}.safetensors", lora_of(shapes, name)) for name in "ab")
        pipes = []
        for first in (loaded.pipeline(), stock(folder)):
            first.load_lora_weights(a, adapter_name="a")
            pipes.append(diffusers.FluxImg2ImgPipeline.from_pipe(first))
        steps = [
            (lambda pipe: None, {"joint_attention_kwargs": {"scale": 0.5}}),
            (lambda pipe: None, {}),
            (lambda pipe: pipe.disable_lora(), {}),
            (lambda pipe: (pipe.enable_lora(), pipe.load_lora_weights(b, "b"), pipe.set_adapters("b", 0.6)), {}),
            (lambda pipe: pipe.unload_lora_weights(), {}),
        ]
        previous = None
        for number, (step, options) in enumerate(steps):
            for pipe in pipes:
                step(pipe)
            ours, theirs = (draw(pipe, image=picture(), strength=1, **SMALL, **options) for pipe in pipes)
            assert psnr(ours, theirs) >= LEAST_FLUX_PSNR, number
            assert previous is None or psnr(previous, theirs) < LEAST_FLUX_PSNR, number
            previous = theirs


def test_a_pipeline_from_an_attached_sdxl_shares_its_loras_and_their_scale(built, make_model, tmp_path):
    model = make_model("tinyxl")
    lora = write_kohya(tmp_path / "a.safetensors", lora_pairs("tinyxl", parts=["unet"]))
    mine, reference = stock_pipeline(model), stock_pipeline(model)
    with built(model, swappable=True).load("onnx") as loaded, loaded.attach(mine):
        for pipe in (mine, reference):
            pipe.load_lora_weights(lora)
        ours, theirs = (diffusers.AutoPipelineForImage2Image.from_pipe(pipe) for pipe in (mine, reference))
        scaled = {"num_inference_steps": 2, "strength": 1, "cross_attention_kwargs": {"scale": 0.5}}
        assert agreement(ours, theirs, "img2img", **scaled) >= LEAST_PSNR
        assert loaded.spec.loras == ((str(lora), 1.0, 1.0),)
        ours.unload_lora_weights(), theirs.unload_lora_weights()
        assert agreement(ours, theirs, "img2img", **scaled) >= LEAST_PSNR and not loaded.spec.loras


def test_a_scale_reaches_the_text_encoder_and_ends_with_its_call(built, model, tmp_path):
    lora = write_kohya(tmp_path / "a.safetensors", lora_pairs())
    theirs = stock_pipeline(model)
    theirs.load_lora_weights(write_kohya(tmp_path / "unet.safetensors", lora_pairs(parts=["unet"])))
    # diffusers cannot load a text encoder's LoRA under transformers 5, so PEFT is given that half directly.
    pairs = {name.removeprefix("text_model."): pair for (_, name), pair in lora_pairs(parts=["text_encoder"]).items()}
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=2, target_modules=list(pairs)), theirs.text_encoder)
    for name, (down, up) in pairs.items():
        layer = theirs.text_encoder.get_submodule(name)
        layer.lora_A.default.weight.data, layer.lora_B.default.weight.data = down.float(), up.float()
    scaled = SMALL | {"cross_attention_kwargs": {"scale": 0.4}}

    def interrupt(*args):
        raise KeyboardInterrupt

    with built(swappable=True, loras=[lora]).load("onnx") as loaded:
        ours = loaded.pipeline()
        embeds, expected = (pipe.encode_prompt("a barn", "cpu", 1, False, lora_scale=0.4)[0] for pipe in (ours, theirs))
        unscaled = theirs.encode_prompt("a barn", "cpu", 1, False)[0]
        assert (embeds - expected).norm() < 3e-3 * expected.norm() < (unscaled - expected).norm()
        assert agreement(ours, theirs, **scaled) >= LEAST_PSNR
        with pytest.raises(KeyboardInterrupt):
            ours(**arguments(**scaled), callback_on_step_end=interrupt)
        assert agreement(ours, theirs, **SMALL) >= LEAST_PSNR


def test_a_baked_lora_refuses_a_scale(built, tmp_path):
    lora = write_kohya(tmp_path / "a.safetensors", lora_pairs(parts=["unet"]))
    with (
        built(loras=[lora], parts="text_encoder").load("onnx") as loaded,
        pytest.raises(eb.InputError, match=r"LoRA scale of 0\.5.*Spec\(swappable=True\)"),
    ):
        loaded.pipeline()(**arguments(cross_attention_kwargs={"scale": 0.5}))


def test_a_pipeline_made_of_components_follows_a_swap_and_is_guarded(built, model, tmp_path):
    with built(swappable=True).load("onnx") as loaded:
        first = loaded.pipeline()
        second = diffusers.StableDiffusionPipeline(**first.components, requires_safety_checker=False)
        loaded.swap(prediction_type="v_prediction")
        assert second.scheduler.config.prediction_type == "v_prediction"
        with pytest.raises(eb.InputError, match="write_bundle"):
            second.save_pretrained(tmp_path / "out")

        first.load_lora_weights(write_kohya(tmp_path / "a.safetensors", lora_pairs()))
        second.text_encoder = stock_pipeline(model).text_encoder
        with pytest.raises(eb.InputError, match="on the pipeline that loaded them"):
            second.unload_lora_weights()
        first.unet = torch.nn.Sequential(first.unet)  # torch.compile wraps a module in the same way.
        first.unload_lora_weights()
        assert not loaded.spec.loras


def test_an_inversion_for_a_derived_pipeline_leaves_the_users_tokenizer_alone(built, model):
    mine, theirs = stock_pipeline(model), stock_pipeline(model)
    tokenizer, size = mine.tokenizer, len(mine.tokenizer)
    with built(swappable=True).load("onnx") as loaded, loaded.attach(mine):
        derived = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(mine)
        for pipe in (derived, theirs):
            pipe.load_textual_inversion({"<moss>": noise((32,), "moss")})
        expected = theirs.encode_prompt("a <moss> barn", "cpu", 1, False)[0]
        for pipe in (mine, derived):
            assert (pipe.encode_prompt("a <moss> barn", "cpu", 1, False)[0] - expected).norm() < 3e-3 * expected.norm()
    assert mine.tokenizer is tokenizer and len(tokenizer) == size
