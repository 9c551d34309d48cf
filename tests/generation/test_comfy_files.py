"""A transformer's single file works wherever its folder does, and its quantized weights stay as they are stored."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.core.errors import InputError
from engine_builder.core.events import SILENT
from engine_builder.core.files import no_memo
from engine_builder.generation.load import load
from engine_builder.generation.model import Placement
from engine_builder.models.any_transformer import config_source
from engine_builder.models.checkpoints.conversion import repository_for
from engine_builder.pipelines.blocks.quantized_weight import QuantizedWeight
from engine_builder.pipelines.blocks.single_files import load_weights
from engine_builder.server.policy import admit
from engine_builder.weights.layer_format import OWN_TYPE
from engine_builder.weights.stored_layers import read_contents
from tests.blocks.test_shipping import IMPORTING_NO_TORCH
from tests.generation.test_any_model import write_lora
from tests.support import generating
from tests.support.blocks import calls_on_plans
from tests.support.clips import read_mp4, stock_clip
from tests.support.comfy_files import FORMATS, write_single_file
from tests.support.command import run, run_process
from tests.support.denoisers import DENOISERS, Size, predict, relative_error
from tests.support.generating import ON_CPU, PROMPT, SMALL, opened, stock, stock_image
from tests.support.models import edit_json
from tests.support.other_pipelines import other_folder
from tests.support.service import configuration, generation_queue
from tests.support.stages import stages_here
from tests.support.stock import LEAST_PSNR, psnr

NAMES = {"z-image": "Z-Image", "qwen-image": "Qwen-Image", "wan": "Wan"}
ROUNDS_ITS_INPUTS = pytest.mark.xfail(strict=True, reason="FP8 products round their inputs too, which leaves 33 dB")
WIDE = {"dim": 384, "n_heads": 24, "n_kv_heads": 24, "n_layers": 1}
"""NVFP4 binds only in whole tiles."""


def denoiser(kind, **changes):
    return DENOISERS[NAMES[kind]].make(**changes).requires_grad_(False)


@pytest.mark.parametrize("file_format", [None, *FORMATS])
@pytest.mark.parametrize("kind", NAMES)
def test_every_weight_is_what_comfy_kitchen_says_the_file_holds(tmp_path, kind, file_format):
    changes = WIDE if kind == "z-image" else {}
    path = write_single_file(tmp_path / "a.safetensors", kind, theirs := denoiser(kind, **changes), file_format)
    load_weights(ours := denoiser(kind, seed=1, **changes), "transformer", path)
    for name, weight in theirs.state_dict().items():
        torch.testing.assert_close(ours.get_parameter(name) + 0, weight, atol=1e-6, rtol=1e-5)
    stays_narrow = file_format is not None and (file_format != "nvfp4" or kind == "z-image")
    assert any(isinstance(weight, QuantizedWeight) for weight in ours.parameters()) == stays_narrow


@pytest.mark.parametrize(
    ("kind", "changes", "repository"),
    [
        ("z-image", {}, "Tongyi-MAI/Z-Image-Turbo"),
        ("qwen-image", {}, "Qwen/Qwen-Image"),
        ("wan", {"num_attention_heads": 96, "num_layers": 1}, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
    ],
)
def test_a_file_leads_to_its_repository(tmp_path, kind, changes, repository):
    path = write_single_file(tmp_path / "a.safetensors", kind, denoiser(kind, **changes))
    assert repository_for(read_contents(path)) == repository


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("kind", NAMES)
def test_a_plain_fp8_file_has_its_norms_and_biases_in_fp8_too(tmp_path, kind, dtype):
    tensors = load_file(write_single_file(tmp_path / "a.safetensors", kind, theirs := denoiser(kind)))
    save_file({name: each.to(dtype) for name, each in tensors.items()}, path := tmp_path / "b.safetensors")
    load_weights(ours := denoiser(kind, seed=1), "transformer", path)
    for name, weight in theirs.state_dict().items():
        assert torch.equal(ours.get_parameter(name) + 0, weight.to(dtype).float()), name


@pytest.mark.parametrize("level", ["high", "LOW"])
def test_two_denoisers_files_take_their_own_places(shared, hub, tmp_path, level):
    folder = other_folder(shared, "wan")
    files = {each: tmp_path / f"wan_{each}_noise.safetensors" for each in ("high", "LOW")}
    places = {"transformer": files["high"], "transformer_2": files["LOW"]}
    write_single_file(files[level], "wan", denoiser("wan"))
    with pytest.warns(UserWarning, match="replaces only one"):
        assert opened(files[level], config=str(folder), report=SILENT).index.files.items() < places.items()
    for path in files.values():
        write_single_file(path, "wan", denoiser("wan"))
    assert opened(files[level], config=str(folder)).index.files == places

    older = shutil.copytree(folder, tmp_path / "older")
    edit_json(older / "model_index.json", transformer_2=[None, None])
    hub.add(repository_for(read_contents(files[level])), older)
    with pytest.raises(InputError, match="one of two denoisers"):
        opened(files[level])


@pytest.mark.parametrize(("marker_length", "arithmetic"), [(0, "fp8"), (2, OWN_TYPE)])
def test_an_older_scaled_fp8_file_keeps_its_scales(tmp_path, marker_length, arithmetic):
    path = write_single_file(tmp_path / "a.safetensors", "wan", theirs := denoiser("wan"), "scaled fp8")
    tensors = {
        name.replace("weight_scale", "scale_weight"): each
        for name, each in load_file(path).items()
        if "comfy" not in name
    }
    marker = torch.zeros(marker_length, dtype=torch.float8_e4m3fn)
    save_file(tensors | {"scaled_fp8": marker}, older := tmp_path / "b.safetensors")
    load_weights(ours := denoiser("wan", seed=1), "transformer", older)
    torch.testing.assert_close(ours.blocks[0].attn1.to_q.weight + 0, theirs.blocks[0].attn1.to_q.weight)
    assert ours.blocks[0].attn1.to_q.weight.layer_format.arithmetic == arithmetic


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("blocks.0.ffn.0.weight_scale"), "lacks a scale of blocks.0.ffn.0"),
        (lambda tensors: tensors.pop("blocks.0.ffn.0.comfy_quant"), "integers that it does not explain"),
        (lambda tensors: tensors.update({"blocks.0.ffn.0.comfy_quant": torch.ones(3).byte()}), "damaged account"),
        (lambda tensors: tensors.pop("head.head.bias"), "it lacks proj_out.bias"),
        (lambda tensors: tensors.update({"blocks.9.ffn.0.bias": torch.ones(3)}), "it also has blocks.9"),
    ],
)
def test_a_file_that_would_lose_something_is_refused(shared, tmp_path, change, message):
    tensors = load_file(write_single_file(tmp_path / "a.safetensors", "wan", denoiser("wan"), "convrot"))
    change(tensors)
    save_file(tensors, path := tmp_path / "b.safetensors")
    with pytest.raises(InputError, match=message):
        opened(path, config=str(other_folder(shared, "wan")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "file_format"),
    [
        *(("z-image", each) for each in FORMATS),
        ("qwen-image", "convrot"),
        ("wan", "convrot"),
        pytest.param("wan", "scaled fp8", marks=ROUNDS_ITS_INPUTS),
    ],
)
def test_a_file_draws_what_the_same_weights_draw_from_a_folder(shared, tmp_path, kind, file_format):
    folder = other_folder(shared, kind)
    pipe = stock(folder)
    path = write_single_file(tmp_path / "a.safetensors", kind, pipe.transformer.requires_grad_(False), file_format)
    options = ["--config", folder, *SMALL, *ON_CPU]
    if kind == "wan":
        with stages_here():
            clip = ["--prompt", PROMPT, "--seed=5", "--frames=9", "--lossless", "--cache-dir", shared / "cache"]
            messages = run("generate", path, *options, *clip, cwd=tmp_path).stderr
        ours, theirs = read_mp4((tmp_path / "out/clip-5.mp4").read_bytes()).frames, stock_clip(pipe).frames[0]
        assert "transformer_2 comes from" in messages
    else:
        generated = generating.generate(path, shared / "cache", tmp_path, *options)
        ours, theirs, messages = generated.image, stock_image(pipe), generated.messages
    assert "runs in torch" not in messages
    assert psnr(ours, theirs) >= LEAST_PSNR


@pytest.fixture
def comfy_folder(shared, hub, tmp_path):
    """Return a ComfyUI's folder with Z-Image's three files, and the pipeline that they hold."""
    pipe, models = stock(folder := other_folder(shared, "z-image")), tmp_path / "ComfyUI/models"
    hub.add("Tongyi-MAI/Z-Image-Turbo", folder)
    write_single_file(
        models / "diffusion_models/z.safetensors", "z-image", pipe.transformer.requires_grad_(False), "convrot"
    )
    (models / "text_encoders").mkdir()
    (models / "vae").mkdir()
    encoder = {f"model.{name}": weight for name, weight in pipe.text_encoder.state_dict().items()}
    save_file(encoder, models / "text_encoders/qwen_3.safetensors")
    save_file(
        {name: weight[:1].clone() for name, weight in encoder.items()}, models / "text_encoders/other.safetensors"
    )
    save_file(pipe.vae.state_dict(), models / "vae/ae.safetensors")
    save_file({name: -weight for name, weight in pipe.vae.state_dict().items()}, models / "vae/sd3_vae.safetensors")
    return models, pipe


@pytest.mark.slow
def test_a_comfyui_folder_is_scanned_built_and_served_with_no_weights_downloaded(comfy_folder, shared, hub, tmp_path):
    models, pipe = comfy_folder
    cached = ("--cache-dir", shared / "cache", "--precision=fp32", "--opt=96x64")
    with stages_here():
        scanned = json.loads(run(models, "--dry-run", "--json", *cached).stdout)
        assert sorted(file["kind"] for file in scanned["files"]) == ["VAE", "VAE", "pipeline", *["text encoder"] * 2]
        built = json.loads(run("z", "--models-dir", models, "--json", *cached).stdout)["engines"]
    assert "int8" in {engine["quantization"] for engine in built.values()} and {"Decoder", "Encoder"} <= built.keys()
    run_process("z", "--models-dir", models, "--no-build", *cached, command=IMPORTING_NO_TORCH)
    ours = generating.generate("z", shared / "cache", tmp_path, "--models-dir", models, "--no-build", *SMALL, *ON_CPU)
    assert psnr(ours.image, stock_image(pipe)) >= LEAST_PSNR and "warning" not in ours.messages
    with generation_queue(configuration(models, cache_dir=shared / "cache")) as generate:
        served = generate(model="z", prompts=[PROMPT], size="96x64", steps=3, seed=5, precision="fp32")
    assert len(served["images"]) == 1 and not served["warnings"]
    with stages_here():
        run("bundle", "z", "--models-dir", models, *cached, "--out", tmp_path / "bundle")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    shutil.rmtree(models)
    bundled = generating.generate(tmp_path / "bundle", tmp_path / "empty", tmp_path, "--no-build", *SMALL, *ON_CPU)
    assert bundled.image.tobytes() == ours.image.tobytes()


def test_a_variant_or_a_choice_of_encoders_is_not_guessed_at(comfy_folder, hub):
    models, _ = comfy_folder
    tensors = load_file(models / "diffusion_models/z.safetensors") | {"__x0__": torch.zeros(0)}
    save_file(tensors, variant := models / "diffusion_models/variant.safetensors")
    with pytest.raises(InputError, match="has the marker __x0__"):
        opened(variant)
    encoder = load_file(models / "text_encoders/qwen_3.safetensors")
    renamed = {name.replace("_proj", ""): weight for name, weight in encoder.items()}
    request = ("z", "--models-dir", models, "--dry-run")
    for name, weights in {"renamed": renamed, "second": encoder}.items():
        save_file(weights, models / f"text_encoders/{name}.safetensors")
    message = run(*request, status=2).stderr
    assert "Several files fit as the text_encoder" in message and "renamed" not in message


def test_a_servers_pin_holds_for_a_files_config(comfy_folder):
    config = configuration(comfy_folder[0], allow_hub=("team/z@v2",))
    request = {"model": "z", "config": "team/z"}
    assert config_source(admit(request, config), no_memo) == eb.Spec("team/z", revision="v2")
    for other in (request, {"model": "z"}):
        with pytest.raises(InputError, match="only at"):
            admit(other | {"revision": "v3"}, config)


def test_only_the_missing_weights_are_downloaded(comfy_folder, hub):
    models, _ = comfy_folder
    opened(models / "diffusion_models/z.safetensors", vae=str(models / "vae/ae.safetensors")).read_ahead()
    assert [name for name in hub.downloads if name.endswith(".safetensors")] == ["text_encoder/model.safetensors"]


def test_a_lora_is_not_rounded_away_and_comes_off_again(shared, tmp_path):
    pipe = stock(folder := other_folder(shared, "z-image"))
    path = write_single_file(tmp_path / "a.safetensors", "z-image", pipe.transformer.requires_grad_(False), "convrot")
    lora = write_lora(tmp_path / "lora.safetensors", pipe.transformer)
    plain = opened(path, config=str(folder), precision="fp32")
    with load(plain.with_options(loras=[(lora, 0.01)]), Placement(), "never") as loaded:
        ours, theirs = (each.transformer.layers[0].attention.to_q for each in (loaded.pipe, pipe))
        before = theirs.weight.clone()
        pipe.load_lora_weights(lora)
        pipe.fuse_lora(lora_scale=0.01)
        assert relative_error(ours.weight - before, theirs.weight - before) < 0.01
        assert loaded.switch_to(plain, Placement()) and ours.weight.is_in_8_bits
        torch.testing.assert_close(ours.weight + 0, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_format", "arithmetic"), [("scaled fp8", "fp8"), ("convrot", "int8"), ("nvfp4", "nvfp4")]
)
def test_accelerate_binds_the_tensors_that_diffusers_has_read(shared, tmp_path, file_format, arithmetic):
    exact = denoiser("z-image", **WIDE)
    path = write_single_file(tmp_path / "a.safetensors", "z-image", exact, file_format)
    exact.save_config(tmp_path)
    options = {
        "config": str(tmp_path),
        "quantization_config": diffusers.ComfyQuantizationConfig(),
        "dtype": torch.bfloat16,
    }
    model, size = type(exact).from_single_file(str(path), **options), Size(1, 4, 8, 32)
    with stages_here(), eb.accelerate(model, runtime="onnx", gpu="sm120", cache_dir=shared / "cache-blocks") as handle:
        ours = predict("Z-Image", model, size, torch.bfloat16)
        assert calls_on_plans(handle) == 3 and {row.precision for row in handle.report().blocks} == {arithmetic}
    expected = predict("Z-Image", exact, size)
    assert relative_error(ours, expected) < 2 * relative_error(
        predict("Z-Image", model, size, torch.bfloat16), expected
    )
