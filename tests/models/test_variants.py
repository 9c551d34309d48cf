"""What a file says about itself is used, refused by name, or warned of."""

import os
import re
import shutil

import pytest
import torch
from diffusers import DDPMScheduler, EDMDPMSolverMultistepScheduler, EulerDiscreteScheduler, UNet2DConditionModel
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.core.events import DISCARD
from engine_builder.core.files import no_memo
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name
from engine_builder.pipelines.schedulers import make_scheduler
from engine_builder.runtime.prediction_type import with_prediction_type
from tests.generation.test_generate import make
from tests.models.test_folders import keys
from tests.models.test_single_files import full_shapes, opened, write_sparse
from tests.support.command import run_json
from tests.support.models import edit_json, edit_weights, weights_path, write_controlnet
from tests.support.stock import LEAST_PSNR, agreement, arguments, psnr, stock_pipeline

pytestmark = pytest.mark.filterwarnings("error::UserWarning:engine_builder")


@pytest.mark.parametrize(
    ("suffix", "by_row"), [("scale_weight", False), ("weight_scale", False), ("weight_scale", True)]
)
def test_scaled_fp8_is_its_weights_multiplied_out(small_single_file, tmp_path, suffix, by_row):
    _, stored = small_single_file("sd15", "tiny")
    scaled, plain = dict(stored) | {"model.diffusion_model.scaled_fp8": torch.zeros(0)}, dict(stored)
    for name, value in stored.items():
        if name.endswith(".weight") and value.dim() == 2:
            scale = (value.float().abs().amax(1, keepdim=True) if by_row else value.float().abs().max()) / 448
            scaled[name] = (value / scale).to(torch.float8_e4m3fn)
            scaled |= {name[:-6] + suffix: scale, name[:-6] + "input_scale": torch.ones(())}
            plain[name] = (scaled[name].float() * scale).half()
    save_file(scaled, tmp_path / "scaled.safetensors"), save_file(plain, tmp_path / "plain.safetensors")
    assert keys(tmp_path / "scaled.safetensors") == keys(tmp_path / "plain.safetensors")


@pytest.fixture
def controlnet(model, tmp_path):
    """A folder, and a function that writes its tensors as a file in the original format."""
    folder = write_controlnet(tmp_path / "net")
    network = opened(model, controlnets=[folder]).networks["controlnet"]

    def write(name, change=lambda key, value: value, **extra):
        tensors = load_file(folder / "diffusion_pytorch_model.safetensors").items()
        torch.save(
            {f"control_model.{denoiser_name(k, network)}": change(k, v) for k, v in tensors} | extra, tmp_path / name
        )
        return tmp_path / name

    return folder, write


def test_a_difference_controlnet_gets_the_unet_added_back(model, controlnet):
    folder, write = controlnet
    unet = load_file(weights_path(model, "unet"))
    file = write("a.pth", lambda key, value: value.double() - unet.get(key, 0), difference=torch.tensor(1.0))
    for parts in ((), "controlnet"):
        assert keys(model, controlnets=[file], parts=parts) == keys(model, controlnets=[folder], parts=parts)


def test_the_shuffle_controlnet_is_pooled_as_its_folder_is(model, controlnet, tmp_path):
    folder, write = controlnet
    edit_json(folder / "config.json", global_pool_conditions=True)
    (tmp_path / "renamed.yaml").write_bytes(b"\xef\xbb\xbfmodel:\r\n  params:\r\n    global_average_pooling: True\r\n")
    files = (
        write("renamed.pth"),
        write("control_v11e_sd15_shuffle.pth"),
        folder / "diffusion_pytorch_model.safetensors",
    )
    assert all(keys(model, controlnets=[file]) == keys(model, controlnets=[folder]) for file in files)
    assert keys(model, controlnets=[write("canny.pth")]) != keys(model, controlnets=[folder])


@pytest.mark.parametrize(("key", "name"), [("task_embedding", "Union"), ("lora_controlnet", "Control-LoRA")])
def test_other_controlnets_are_refused_by_name(model, controlnet, key, name):
    folder, write = controlnet
    with pytest.raises(eb.InputError, match=name):
        keys(model, controlnets=[write("a.pth", **{key: torch.ones(6, 32)})])
    edit_json(folder / "config.json", num_control_type=6)
    with pytest.raises(eb.InputError, match="Union"):
        keys(model, controlnets=[folder])


def without(alias, pattern):
    return {name: shape for name, shape in full_shapes(alias).items() if not re.search(pattern, name)}


UNET = "model.diffusion_model."
REFUSED = {
    "has no vae_decoder (AutoencoderKL). Give its file with --vae": lambda: without("sd15", "^first_stage_model"),
    "has no text_encoder_2": lambda: without("sdxl", r"embedders\.1"),
    "It is incomplete": lambda: without("sd15", r"middle_block\.1\.norm\.bias"),
    "InstructPix2Pix": lambda: full_shapes("sd15", 8),
    "depth-to-image": lambda: full_shapes("sd21", 5),
    "unCLIP": lambda: full_shapes("sd21") | {f"{UNET}label_emb.0.0.weight": [1280, 2048]},
    "latent consistency": lambda: full_shapes("sd15") | {f"{UNET}time_embed.0.cond_proj.weight": [320, 256]},
    "the SDXL refiner": lambda: {
        f"{UNET}input_blocks.0.0.weight": [384, 4, 3, 3],
        f"{UNET}a.attn2.to_k.weight": [768, 1280],
    },
    "quantized in blocks": lambda: full_shapes("sd15") | {f"{UNET}time_embed.0.weight_scale_inv": [10, 3]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_variant_that_cannot_run_is_named(tmp_path, message):
    with pytest.raises(eb.InputError, match=re.escape(message)):
        opened(write_sparse(tmp_path / "a.safetensors", REFUSED[message]()))


def test_only_harmless_extras_pass_in_silence(tmp_path, model_copy):
    published = [
        *("betas", "alphas_cumprod", "sqrt_one_minus_alphas_cumprod", "posterior_mean_coef1", "model_ema.decay"),
        *("cond_stage_model.model.logit_scale", "cond_stage_model.model.text_projection"),
        "cond_stage_model.model.transformer.resblocks.23.ln_1.bias",
    ]
    shapes = full_shapes("sd21") | {name: [1] for name in published}
    opened(write_sparse(tmp_path / "a.safetensors", shapes), prediction_type="epsilon")
    with pytest.warns(UserWarning, match="1 of its tensors match no layer.*embedding_manager"):
        opened(
            write_sparse(tmp_path / "b.safetensors", shapes | {"embedding_manager.a": [0]}), prediction_type="epsilon"
        )
    edit_weights(model_copy, "vae", lambda weights: weights | {"bn.running_mean": torch.ones(4)})
    with pytest.warns(UserWarning, match=r"bn\.running_mean"):
        opened(model_copy)


@pytest.mark.parametrize(
    ("alias", "params", "expected"),
    [
        ("sd15", 'parameterization: "v"', {"prediction_type": "v_prediction"}),
        ("sd21", "linear_start: 85e-5\n    linear_end: 0.02", {"prediction_type": "epsilon", "beta_end": 0.02}),
        (
            "sdxl",
            "denoiser_config: {params: {scaling_config: {target: sgm.VScaling}}}",
            {"prediction_type": "v_prediction"},
        ),
    ],
)
def test_a_config_beside_the_file_is_heeded(tmp_path, alias, params, expected):
    (tmp_path / "my model 1.5.yaml").write_text(f"model:\n  params:\n    {params}\n")
    checkpoint = opened(write_sparse(tmp_path / "my model 1.5.safetensors", full_shapes(alias)))
    assert checkpoint.settings.scheduler.items() >= expected.items()


@pytest.mark.parametrize(("alias", "name"), [("sd21", "base"), ("sdxl", "noobVPred")])
def test_a_prediction_type_is_in_doubt_until_it_is_stated(tmp_path, alias, name):
    path = write_sparse(tmp_path / f"{name}.safetensors", full_shapes(alias))
    assert opened(path).doubts_prediction and not opened(path, prediction_type="epsilon").doubts_prediction


@pytest.mark.parametrize("predicted", ["epsilon", "v_prediction"])
def test_a_call_of_the_unet_shows_what_it_was_trained_to_predict(model, tmp_path, predicted):
    torch.manual_seed(0)
    scheduler = DDPMScheduler.from_pretrained(model / "scheduler")
    unet = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(model / "unet"))
    optimizer = torch.optim.Adam(unet.parameters(), 2e-3)
    prompt = torch.zeros(4, 1, unet.config.cross_attention_dim)
    for _ in range(40):
        (latents, noise), timesteps = torch.randn(2, 4, 4, 16, 16), torch.randint(900, 1000, [4])
        target = noise if predicted == "epsilon" else scheduler.get_velocity(latents, noise, timesteps)
        result = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, prompt).sample
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(result, target).backward()
        optimizer.step()
    folder = shutil.copytree(model, tmp_path / "trained", ignore=shutil.ignore_patterns("unet"))
    unet.save_pretrained(folder / "unet")
    checkpoint = with_prediction_type(replace(opened(folder), doubts_prediction=True), no_memo, DISCARD)
    assert checkpoint.settings.scheduler["prediction_type"] == predicted


def test_zero_snr_gets_a_scheduler_that_has_it(tmp_path):
    settings = opened(
        write_sparse(tmp_path / "a.safetensors", full_shapes("sd15") | {"v_pred": [0], "ztsnr": [0]})
    ).settings
    assert all(
        make_scheduler(settings, name).alphas_cumprod[-1] < 1e-6 for name in (None, "ddim", "dpm++2m", "euler-a")
    )
    with pytest.raises(eb.InputError, match="no setting for rescale_betas_zero_snr"):
        make_scheduler(settings, "pndm")


@pytest.mark.parametrize(
    "saved",
    [
        {"_class_name": "DPMSolverMultistepScheduler", "algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True},
        {"_class_name": "DEISMultistepScheduler", "algorithm_type": "deis", "solver_type": "logrho"},
    ],
)
def test_a_named_scheduler_takes_nothing_from_the_saved_sampler(model, model_copy, saved):
    edit_json(model_copy / "scheduler/scheduler_config.json", **saved)
    ours, plain = (make_scheduler(opened(folder).settings, "dpm++2m").config for folder in (model_copy, model))
    assert ours == plain and (ours.algorithm_type, ours.use_karras_sigmas) == ("dpmsolver++", False)
    assert make_scheduler(opened(model_copy).settings).config.algorithm_type == saved["algorithm_type"]


@pytest.fixture
def xl(small_single_file, built, tmp_path):
    """SDXL's folder, and a function that loads it from a single file with some other tensors."""
    folder, stored = small_single_file("sdxl", "tinyxl")

    def load(**changes):
        path = tmp_path / f"{len(changes)}.safetensors"
        save_file(stored | changes, path)
        return built(path, swappable=True, tokenizer=folder)

    return folder, stored, load


def stock_xl(folder, task="text2img"):
    stock = stock_pipeline(folder, task)
    stock.tokenizer_2.pad_token = "!"
    return stock


def test_playground_matches_stock_and_survives_a_bundle(xl, tmp_path):
    folder, _, load = xl
    mean, deviation = [-1.6, 1.9, -1.4, 2.5], [8.4, 5.9, 6.5, 5.2]
    engines = load(edm_mean=torch.tensor(mean).view(1, 4, 1, 1), edm_std=torch.tensor(deviation).view(1, 4, 1, 1))
    for source in (engines, eb.open_bundle(eb.write_bundle(engines, tmp_path / "bundle"))):
        with source.load("onnx") as loaded:
            for task in ("text2img", "img2img"):
                stock = stock_xl(folder, task)
                stock.scheduler = EDMDPMSolverMultistepScheduler()
                stock.vae.register_to_config(scaling_factor=0.5, latents_mean=mean, latents_std=deviation)
                assert agreement(loaded.pipeline(task), stock, task) >= LEAST_PSNR
            with pytest.raises(eb.InputError, match="EDM schedule, for euler or dpm"):
                make(loaded, scheduler="ddim")


def test_one_step_starts_from_the_last_timestep_and_an_unread_nan_is_harmless(xl):
    folder, stored, load = xl
    last = [name for name in stored if re.search(r"embedders\.0.*layers\.2\.", name)]
    stock = stock_xl(folder)
    stock.scheduler = EulerDiscreteScheduler.from_config(stock.scheduler.config, timestep_spacing="trailing")
    expected = stock(**arguments(num_inference_steps=1, guidance_scale=0)).images[0]
    assert last and stock.scheduler.timesteps.tolist() == [999]
    with load(**{name: stored[name] * torch.nan for name in last}).load("onnx") as loaded:
        assert psnr(make(loaded, steps=1, guidance=0, negative_prompt="")[0], expected) >= LEAST_PSNR


def test_a_build_names_a_weight_that_holds_nan_and_takes_any_path(store, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "copy")
    edit_weights(folder, "vae", lambda weights: weights | {"quant_conv.bias": weights["quant_conv.bias"] * torch.nan})
    spec = eb.Spec(folder.rename(tmp_path / os.fsdecode(b"caf\xe9")), parts="vae_encoder", gpu="sm89")
    events = []
    with eb.ensure(spec, on_event=events.append).load("onnx") as loaded:
        assert loaded.tokenizers()
    assert ["quant_conv.bias" in event.message for event in events if event.kind == "warning"] == [True]
    assert run_json("ls")["entries"][0]["model"].endswith("caf\\udce9")
