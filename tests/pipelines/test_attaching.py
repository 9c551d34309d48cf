"""What a diffusers pipeline would do, and an engine cannot, is refused."""

import shutil
import threading

import pytest
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel, hooks

import engine_builder as eb
from tests.support.models import edit_weights, lora_pairs, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, psnr, stock_pipeline


def circular(pipe, folder):
    pipe.vae.decoder.conv_in.padding_mode = "circular"


def lora(pipe, folder):
    pipe.load_lora_weights(write_kohya(folder / "a.safetensors", lora_pairs(parts=["unet"])))


def fused_lora(pipe, folder):
    lora(pipe, folder)
    pipe.fuse_lora(lora_scale=0.1)
    pipe.unload_lora_weights()


def v_prediction(pipe, folder):
    pipe.scheduler.register_to_config(prediction_type="v_prediction")


PATCHES = {
    "vae has circular padding": circular,
    "unet has a LoRA": lora,
    "weights of the pipeline's unet differ": fused_lora,
    "unet has FreeU": lambda pipe, folder: pipe.enable_freeu(0.9, 0.2, 1.5, 1.6),
    "has prediction_type v_prediction": v_prediction,
}


@pytest.fixture
def attach(built):
    events = []
    with built(swappable=True).load("onnx", on_event=events.append) as loaded:
        yield loaded, lambda: [event.message for event in events if event.kind == "warning"]


@pytest.mark.parametrize("message", PATCHES)
def test_a_patch_that_would_not_run_is_refused(attach, model, tmp_path, message):
    loaded, warned = attach
    pipe = stock_pipeline(model)
    with loaded.attach(pipe):
        assert warned() == []
    PATCHES[message](pipe, tmp_path)
    with pytest.raises(eb.InputError, match=message):
        loaded.attach(pipe)
    assert type(pipe.unet) is UNet2DConditionModel and type(pipe) is StableDiffusionPipeline


def test_another_models_pipeline_needs_a_swap_and_keeps_what_is_assigned(attach, make_model, model):
    loaded, warned = attach
    pipe, vae = stock_pipeline(make_model(seed=1)), AutoencoderKL.from_pretrained(model / "vae")
    unet, scheduler = pipe.unet, pipe.scheduler
    with pytest.raises(eb.InputError, match=r"differ from those of.*swap\(weights=pipe\)"):
        loaded.attach(pipe)
    loaded.swap(weights=pipe)
    with loaded.attach(pipe):
        assert warned() == []
        pipe.vae = vae
        loaded.swap(prediction_type="v_prediction")
        assert pipe.scheduler.config.prediction_type == "v_prediction"
    assert (pipe.vae, pipe.unet, pipe.scheduler) == (vae, unet, scheduler)
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)


def test_a_cache_of_attention_is_refused(attach):
    unet = attach[0].pipeline().unet
    broadcast = hooks.PyramidAttentionBroadcastConfig(2)
    for apply, config in (
        (hooks.apply_pyramid_attention_broadcast, broadcast),
        (hooks.apply_taylorseer_cache, hooks.TaylorSeerCacheConfig()),
    ):
        with pytest.raises(eb.InputError, match="no separate layers"):
            apply(unet, config)


def test_a_swap_waits_for_an_image_that_is_being_drawn(attach, model, make_model):
    loaded, _ = attach
    swap = threading.Thread(target=loaded.swap, args=(make_model(seed=1),))

    def swap_meanwhile(pipe, step, timestep, tensors):
        if step == 0:
            swap.start()
            swap.join(1)
        return tensors

    def draw(pipe, **more):
        return pipe(
            "a barn", width=32, height=32, num_inference_steps=3, generator=torch.Generator().manual_seed(1), **more
        )

    image = draw(loaded.pipeline(), callback_on_step_end=swap_meanwhile).images[0]
    swap.join()
    assert psnr(image, draw(stock_pipeline(model)).images[0]) >= LEAST_PSNR
    assert agreement(loaded.pipeline(), stock_pipeline(make_model(seed=1))) >= LEAST_PSNR


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_fusing_one_lora_leaves_the_others_on(attach, model, tmp_path):
    ours, theirs = attach[0].pipeline(), stock_pipeline(model)
    for pipe in (ours, theirs):
        for seed, name in enumerate("ab"):
            file = write_kohya(tmp_path / f"{name}{id(pipe)}.safetensors", lora_pairs("tiny", seed, parts=["unet"]))
            pipe.load_lora_weights(file, adapter_name=name)
        pipe.set_adapters(["a", "b"])
    ours.fuse_lora(adapter_names=["a"])
    assert agreement(ours, theirs) >= LEAST_PSNR


def test_a_method_that_cannot_be_honoured_says_what_to_do(attach, model, tmp_path):
    loaded, _ = attach
    mine = stock_pipeline(model)
    loaded.attach(mine)
    for pipe in (loaded.pipeline(), mine):
        for call, way in {
            pipe.save_pretrained: "write_bundle",
            pipe.vae.save_pretrained: "write_bundle",
            pipe.unet.load_lora_adapter: r"swap\(loras",
            pipe.unload_textual_inversion: "load the engines again",
            pipe.load_ip_adapter: "stays in torch",
            pipe.unet.enable_freeu: "stays in torch",
            pipe.unet.set_attn_processor: "stays in torch",
            pipe.text_encoder.resize_token_embeddings: "stays in torch",
            pipe.enable_model_cpu_offload: "close them",
            pipe.vae.tiled_decode: "enable_tiling",
        }.items():
            with pytest.raises(eb.InputError, match=way):
                call(tmp_path / "out")
        pipe.enable_attention_slicing(), pipe.vae.enable_slicing(), pipe.disable_freeu(), pipe.to("cpu")
        assert agreement(pipe, stock_pipeline(model)) >= LEAST_PSNR and not (tmp_path / "out").exists()


def test_a_swap_that_cannot_be_undone_leaves_parts_that_refuse(built, model, model_copy, make_model, tmp_path):
    other = shutil.copytree(make_model(seed=1), tmp_path / "other")
    edit_weights(other, "unet", lambda weights: weights | {"conv_out.bias": torch.full((4,), 1e9)})
    with built(model_copy, swappable=True).load("onnx") as loaded:
        model_copy.rename(tmp_path / "moved")
        with pytest.raises(eb.InputError, match=r"other.*too large for fp16"):
            loaded.swap(other)
        with pytest.raises(eb.Error, match="parts of two models"):
            loaded["text_encoder"](input_ids=torch.zeros(1, 77, dtype=torch.int32))
        loaded.swap(model)
        assert agreement(loaded.pipeline(), stock_pipeline(model)) >= LEAST_PSNR


def test_baked_engines_refuse_a_lora_and_say_what_to_do(built, tmp_path):
    with built().load("onnx") as loaded:
        pipe = loaded.pipeline()
        for call in (pipe.load_lora_weights, pipe.set_adapters):
            with pytest.raises(eb.InputError, match=r"swap\(loras"):
                call(tmp_path)
