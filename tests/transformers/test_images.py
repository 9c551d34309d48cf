"""FLUX and SD3 against their stock diffusers pipelines in fp32."""

import base64
import dataclasses
import functools
import io

import diffusers
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.models.options.sizes import Size
from tests.generation.test_generate import make
from tests.support.command import run_here
from tests.support.service import Service
from tests.support.stock import mask, picture, psnr
from tests.support.transformers import folder_of, lora_of, stock, ui_files, write_peft

LEAST_PSNR = 35
RANGES = {"min_size": 16, "opt_size": 64, "max_size": 256}
FLAGS = ("--min=16", "--opt=64", "--max=256", "--gpu=sm89", "--swappable", "--runtime=onnx", "--no-build")
PARTS = {
    "dev": (),
    "schnell": ("text_encoder_2", "transformer"),
    "medium": ("text_encoder_3", "transformer", "vae_decoder", "vae_encoder"),
    "large": ("transformer",),
    "klein": (),
}
"""The others run in torch, which tries that too."""


@pytest.fixture
def engines(built, shared):
    def build(kind, **options):
        return built(folder_of(shared, kind), **RANGES | {"swappable": True, "parts": PARTS[kind]} | options)

    return build


def draw(pipe, **changes):
    given = {"prompt": "a red barn", "width": 80, "height": 48, "num_inference_steps": 3, "output_type": "np"}
    return pipe(**given | changes, generator=torch.Generator().manual_seed(1)).images


@pytest.mark.parametrize("kind", PARTS)
def test_each_family_draws_as_diffusers_does_with_and_without_a_lora(engines, shared, tmp_path, kind):
    theirs = stock(folder_of(shared, kind))
    with engines(kind).load("onnx") as loaded:
        ours = loaded.pipeline()
        assert isinstance(ours, type(theirs))
        plain = draw(ours)
        assert psnr(plain, draw(theirs)) >= LEAST_PSNR
        changes = {"prompt": ["a barn", "fog"], "width": 32, "height": 64, "max_sequence_length": 64}
        assert psnr(draw(ours, **changes), draw(theirs, **changes)) >= LEAST_PSNR
        lora = write_peft(tmp_path / "lora.safetensors", lora_of(loaded["transformer"].engine.network.weights()))
        theirs.load_lora_weights(lora)
        loaded.swap(loras=[lora])
        assert psnr(draw(ours), expected := draw(theirs)) >= LEAST_PSNR > psnr(plain, expected)
        loaded.swap(loras=[])
        assert (draw(ours) == plain).all()


@pytest.mark.parametrize("kind", ["dev", "medium"])
def test_img2img_and_inpainting(engines, shared, kind):
    with engines(kind).load("onnx") as loaded:
        for task, given in {"img2img": {}, "inpaint": {"mask_image": mask()}}.items():
            ours = loaded.pipeline(task)
            images = (
                draw(pipe, image=picture(), strength=0.7, **given)
                for pipe in (ours, stock(folder_of(shared, kind), type(ours)))
            )
            assert psnr(*images) >= LEAST_PSNR


def test_a_baked_plan_in_fp16_runs_in_someone_elses_pipeline(engines, shared):
    """ONNX Runtime computes bf16 in fp32, so this is the one that meets real rounding."""
    pipe = stock(folder_of(shared, "dev"))
    expected = draw(pipe)
    with engines("dev", swappable=False, precision="fp16", parts="transformer").load("onnx") as loaded:
        with loaded.attach(pipe):
            assert LEAST_PSNR <= psnr(draw(pipe), expected) < 100
            assert psnr(draw(pipe, joint_attention_kwargs={"scale": 0.5}), expected) >= LEAST_PSNR
            with pytest.raises(eb.InputError, match="joint_attention_kwargs"):
                draw(pipe, joint_attention_kwargs={"scale": 0.5, "other": 1})
            with pytest.raises(eb.InputError, match=r"no blocks to cache.*Spec\(parts="):
                diffusers.apply_first_block_cache(pipe.transformer, diffusers.FirstBlockCacheConfig())
            assert "in the engine" in repr(pipe.transformer)
            given = {
                "encoder_hidden_states": torch.zeros(1, 77, 128),
                "timestep": torch.ones(1),
                "txt_ids": torch.zeros(77, 3),
            }
            with pytest.raises(eb.InputError, match="usual img_ids, and no reference"):
                pipe.transformer(torch.zeros(1, 1, 64), img_ids=torch.tensor([[1.0, 0, 0]]), **given)
        with pytest.raises(eb.InputError, match="has no FluxTransformer2DModel"):
            loaded.attach(stock(folder_of(shared, "large")))


def test_a_kohya_lora_on_joined_layers_is_what_diffusers_makes_of_it(engines, shared, tmp_path):
    """diffusers splits a single block's layer at the published width only. ComfyUI's tests have that one."""
    folder = folder_of(shared, "dev")
    shapes = {name: value.shape for name, value in ui_files(folder, tmp_path)["model"].items()}
    pairs = lora_of({name: shape for name, shape in shapes.items() if "_blocks" in name and "linear1" not in name})
    pairs = {f"lora_unet_{layer}": pair for layer, pair in pairs.items()}
    pairs |= lora_of({"lora_te1_text_model_encoder_layers_0_mlp_fc1": (64, 64)})
    tensors = {}
    for layer, (down, up) in pairs.items():
        stem = layer.replace(".", "_")
        tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up, f"{stem}.alpha": torch.tensor(2.0)}
    save_file(tensors, tmp_path / "kohya.safetensors")
    theirs = stock(folder)
    plain = draw(theirs)
    theirs.load_lora_weights(tmp_path / "kohya.safetensors")
    with engines("dev", loras=[tmp_path / "kohya.safetensors"]).load("onnx") as loaded:
        assert psnr(draw(loaded.pipeline()), expected := draw(theirs)) >= LEAST_PSNR > psnr(plain, expected)


@pytest.mark.parametrize("kind", [pytest.param("dev", marks=pytest.mark.slow), "klein"])
def test_separate_files_a_bundle_and_the_service_draw_with_the_models_own_defaults(
    engines, shared, tmp_path, monkeypatch, kind
):
    folder = folder_of(shared, kind)
    engines(kind)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRT_BUILD_CACHE", str(shared / "cache"))
    encoders = [f"{name}.safetensors" for name in ui_files(folder, tmp_path) if name not in ("model", "ae")]
    files = ("model.safetensors", "--vae=ae.safetensors", *(f"--text-encoder={name}" for name in encoders[::-1]))
    steps, guidance = {"dev": (28, 3.5), "klein": (4, 1.0)}[kind]
    (expected,) = draw(stock(folder), num_inference_steps=steps, guidance_scale=guidance, output_type="pil")

    def generated(*words):
        result = run_here("generate", *words, "--prompt=a red barn", "--size=80x48", "--seed=1", "--runtime=onnx")
        return Image.open(result["images"][0]["path"])

    if kind == "klein":  # Its file does not say whether it is distilled.
        with pytest.raises(eb.InputError, match="Give --guidance 1 if it is"):
            generated(*files, f"--tokenizer={folder}", *FLAGS)
    stated = ["--guidance=1"] if kind == "klein" else []
    assert psnr(generated(*files, f"--tokenizer={folder}", *FLAGS, *stated), expected) >= LEAST_PSNR
    run_here("bundle", *files, f"--tokenizer={folder}", *FLAGS[:5], "--no-build", "--out=bundle")
    assert psnr(generated("bundle", *stated), expected) >= LEAST_PSNR
    again = draw(
        stock(tmp_path / "bundle").to(torch.float32),
        num_inference_steps=steps,
        guidance_scale=guidance,
        output_type="pil",
    )
    assert psnr(again[0], expected) >= LEAST_PSNR
    if kind == "dev":
        run_here("bundle", *files, f"--tokenizer={folder}", *FLAGS[:5], "--no-build", "--out=bare", "--no-weights")
        assert psnr(generated("bare", "--weights-from=model.safetensors"), expected) >= LEAST_PSNR
        service = Service("--models-dir", tmp_path, "--no-build")
        body = {"model": "model.safetensors", "vae": "ae.safetensors", "encoders": encoders, "tokenizer": "bundle"}
        body |= {"swappable": True, "gpu": "sm89", "prompts": ["a red barn"], "size": "80x48", "seed": 1}
        try:
            answer = service.http.post("/generate", json=body | {"negative_prompt": "fog"}).json()
        finally:
            service.stop()
        assert psnr(Image.open(io.BytesIO(base64.b64decode(answer["images"][0]["png"]))), expected) >= LEAST_PSNR
        assert "--negative-prompt does nothing" in answer["warnings"][0]


def test_sd3_takes_a_negative_prompt_clip_skip_and_a_second_pass(engines, shared, tmp_path):
    folder = folder_of(shared, "medium")
    words = (folder, *FLAGS, "--parts", ",".join(engines("medium")), "--cache-dir", shared / "cache", "--out", tmp_path)
    words += ("--prompt=a red barn", "--size=80x48", "--seed=1", "--steps=3", "--negative-prompt=fog", "--clip-skip=1")
    ours, larger = (
        Image.open(run_here("generate", *words, *more)["images"][0]["path"]) for more in ((), ("--upscale=1.5",))
    )
    (theirs,) = draw(stock(folder), negative_prompt="fog", clip_skip=1, guidance_scale=4.5, output_type="pil")
    assert psnr(ours, theirs) >= LEAST_PSNR and larger.size == (128, 64)


def test_flux_without_a_guidance_input_takes_a_second_pass_as_in_diffusers(engines, shared, tmp_path):
    folder = folder_of(shared, "schnell")
    words = (
        folder,
        *FLAGS,
        "--parts",
        ",".join(engines("schnell")),
        "--cache-dir",
        shared / "cache",
        "--out",
        tmp_path,
    )
    words += ("--prompt=a red barn", "--size=80x48", "--seed=1", "--steps=3", "--negative-prompt=blur")
    ours = Image.open(run_here("generate", *words, "--true-cfg-scale=3.5")["images"][0]["path"])
    pipe = stock(folder)
    (theirs,) = draw(pipe, negative_prompt="blur", true_cfg_scale=3.5, output_type="pil")
    assert psnr(ours, theirs) >= LEAST_PSNR > psnr(draw(pipe, output_type="pil")[0], theirs)
    assert "--true-cfg-scale=3.5" in ours.text["trt-build"] and "CFG scale: 3.5, Seed" in ours.text["parameters"]


def test_another_sampler_inpaints_and_keeps_to_its_seed(engines, shared):
    drawn = {"size": Size(80, 48), "negative_prompt": "", "guidance": 1, "image": picture(), "mask": mask()}
    with engines("dev").load("onnx") as loaded:
        first, again, heun = (
            make(loaded, **drawn, strength=0.5, scheduler=name)[0] for name in ("DPM++ 2M SDE", "dpmpp_2m_sde", "heun")
        )
    assert first.tobytes() == again.tobytes() != heun.tobytes()


def test_sd3_without_its_t5_draws_as_diffusers_does(engines, shared):
    theirs = stock(folder_of(shared, "medium"))
    theirs.text_encoder_3 = theirs.tokenizer_3 = None
    expected = draw(theirs, negative_prompt="fog")
    with engines("medium").load("onnx") as loaded:
        parts = loaded.pipeline_parts()
        networks = {part: network for part, network in parts.checkpoint.networks.items() if part != "text_encoder_3"}
        parts = dataclasses.replace(parts, checkpoint=replace(parts.checkpoint, networks=networks))
        support = parts.checkpoint.family.pipeline()
        tokenizers = {name: loaded.tokenizers()[name] for name in ("tokenizer", "tokenizer_2")}
        ours = support.make_pipeline(parts, "text2img", tokenizers, theirs.scheduler, False)
        assert psnr(draw(ours, negative_prompt="fog"), expected) >= LEAST_PSNR
        encoded = support.prompt_arguments(parts, tokenizers, ["a red barn"], "fog", 77, 0)
        assert psnr(draw(ours, prompt=None, **encoded), expected) >= LEAST_PSNR
        (warning,) = support.prompt_warnings(parts.checkpoint, tokenizers, ["a " * 76])
        assert "first 75 tokens" in warning


def test_a_live_pipeline_needs_no_file(engines, built, shared):
    pipe = stock(folder_of(shared, "dev"))
    keys = {part: engine.key for part, engine in engines("dev").items()}
    live = built(pipe, **RANGES, swappable=True)
    assert {part: engine.key for part, engine in live.items()} == keys
    with live.load("onnx") as loaded:
        assert psnr(draw(loaded.pipeline()), draw(pipe)) >= LEAST_PSNR


def test_verify_bench_and_inspect(engines, shared, tmp_path):
    words = (folder_of(shared, "dev"), "--cache-dir", shared / "cache", *FLAGS[:5])
    engines("dev")
    checked = run_here("verify", *words, *FLAGS[5:], "--numerics")["comparisons"]
    assert all(result["ok"] for result in checked) and len({result["part"] for result in checked}) == 5
    timing = ("--compare=eager", "--steps=1", "--iterations=2", "--out", tmp_path / "bench.json")
    records = run_here("bench", *words, *FLAGS[5:], *timing)["records"]
    timed = {(record["variant"], record["metric"]) for record in records if record["stage"] == "transformer"}
    assert timed >= {(variant, metric) for variant in ("swappable", "eager") for metric in ("mean", "p50", "p99")}
    shape = ("--parts=transformer", "--static", "--opt=64")
    counted = run_here("inspect", *words[:3], *FLAGS[3:5], *shape)["parts"]["transformer"]
    theirs = stock(folder_of(shared, "dev")).transformer
    assert counted["weight_bytes"] == 2 * theirs.num_parameters()
    assert counted["fused_attention"] == len(theirs.transformer_blocks) + len(theirs.single_transformer_blocks)


@pytest.mark.parametrize(
    ("kind", "words", "message"),
    [
        ("dev", ["--size=72x48"], "multiples of 16. Use --size 64x48"),
        ("dev", ["--scheduler=ddim"], "no ddim for a flow-matching model. Use one of: euler"),
        ("dev", ["--clip-skip=1"], "--clip-skip does not apply to FLUX.1"),
        ("dev", ["--prediction-type=epsilon"], "flow-matching"),
        ("dev", ["--controlnet=."], "--controlnet is not supported for FLUX.1"),
        ("klein", ["--upscale=2"], "draws from text alone"),
    ],
)
def test_what_does_not_apply_is_refused(engines, shared, tmp_path, kind, words, message):
    engines(kind)
    generate = functools.partial(run_here, "generate", folder_of(shared, kind), *FLAGS, "--cache-dir", shared / "cache")
    with pytest.raises(eb.InputError, match=message):
        generate("--prompt=a", "--out", tmp_path, *words)
