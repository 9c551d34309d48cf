"""``generate`` and ``bench`` run a transformer of any family in its stock pipeline, on block plans."""

import functools
import json
import re
import shutil
import threading

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.core.errors import CancelledError
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.diagnostics.records import read_records
from engine_builder.generation.draw import draw
from engine_builder.generation.load import load
from engine_builder.generation.model import Placement
from engine_builder.models.options.sizes import Size
from engine_builder.runtime.timeline import Timeline
from tests.support import generating
from tests.support.command import run
from tests.support.generating import ON_CPU, PROMPT, SMALL, opened, request, stock, stock_image
from tests.support.other_pipelines import other_folder
from tests.support.stages import stages_here
from tests.support.stock import LEAST_PSNR, picture, psnr
from tests.support.transformers import folder_of, lora_of, write_peft


@pytest.fixture
def generate(shared, tmp_path):
    return lambda model, *options, status=0: generating.generate(
        model, shared / "cache", tmp_path, *options, status=status
    )


@pytest.fixture(scope="module")
def qwen(shared):
    return other_folder(shared, "qwen-image")


def edit_index(folder, **changes):
    path = folder / "model_index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_lora(path, transformer, label=""):
    shapes = {
        name: weight.shape for name, weight in transformer.state_dict().items() if re.search(r"\.att[a-z]+\.to_", name)
    }
    return write_peft(path, lora_of(shapes, label))


@pytest.mark.parametrize(
    "kind", ["qwen-image", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("z-image", "krea-2"))]
)
def test_an_unnamed_family_draws_what_diffusers_draws(shared, generate, kind):
    folder = other_folder(shared, kind)
    ours = generate(folder, *SMALL, *ON_CPU, "--negative-prompt=blurry")
    pipe = stock(folder)
    expected = stock_image(pipe, negative_prompt="blurry")
    assert psnr(ours.image, expected) >= LEAST_PSNR
    assert psnr(ours.image, expected) > psnr(ours.image, stock_image(pipe)) + 20
    assert "warning" not in ours.messages and ours.settings["engines"], ours.messages


@pytest.mark.slow
def test_a_hub_model_runs_on_the_plans_that_were_built_ahead_with_the_pipelines_own_defaults(qwen, hub, tmp_path):
    published = shutil.copytree(qwen, tmp_path / "published")
    shutil.rmtree(published / "transformer")
    stock(qwen).transformer.save_pretrained(published / "transformer", max_shard_size="100KB", variant="bf16")
    (published / "transformer/extra.py").write_text("raise SystemExit")
    hub.add("someone/painter", published)
    arguments = ("someone/painter", tmp_path / "cache", tmp_path, "--runtime=onnx", "--size=96x64", "--no-build")

    assert "has no plan" in generating.generate(*arguments, status=3).messages
    assert not any(name.endswith(".py") for name in hub.downloads)
    with stages_here():
        run("someone/painter", "--opt=96x64")
    hub.requests = 0
    ours = generating.generate(*arguments)
    assert hub.requests == 0 and "warning" not in ours.messages
    assert (ours.settings["steps"], ours.settings["guidance"], ours.settings["true_cfg_scale"]) == (50, None, 1)
    # Over 50 steps in bf16, diffusers' own rounding depends on the CPU, and costs more than is allowed here.
    in_fp32 = generating.generate(*arguments[:-1], "--precision=fp32")
    expected = stock(qwen)(PROMPT, width=96, height=64, generator=torch.Generator().manual_seed(5))
    assert psnr(in_fp32.image, expected.images[0]) >= LEAST_PSNR
    in_few_steps = generating.generate(*arguments, "--steps=2")
    expected = stock(qwen, dtype=torch.bfloat16)(
        PROMPT, width=96, height=64, num_inference_steps=2, generator=torch.Generator().manual_seed(5)
    )
    assert psnr(in_few_steps.image, expected.images[0]) >= LEAST_PSNR


@pytest.mark.slow
def test_an_image_goes_to_the_pipeline_that_diffusers_pairs_with_the_model(qwen, generate, tmp_path):
    start = picture().resize((96, 64))
    start.save(tmp_path / "start.png")
    ours = generate(qwen, *ON_CPU, "--steps=4", "--image=start.png", "--count=2", "--batch=2", "--true-cfg-scale=3")
    pipe = stock(qwen, diffusers.QwenImageImg2ImgPipeline)
    arguments = {"image": start, "num_inference_steps": 4, "true_cfg_scale": 3, "negative_prompt": ""}
    for seed, image in zip((5, 6), ours.images, strict=True):
        assert psnr(image, stock_image(pipe, seed, **arguments)) >= LEAST_PSNR

    command = json.loads(ours.images[1].info["trt-build"])["command"]
    assert str(qwen.parent) not in ours.images[1].info["trt-build"]
    (tmp_path / qwen.name).symlink_to(qwen)
    with stages_here():
        run(*command[1:], "--out=again.png", "--cache-dir", qwen.parent / "cache", cwd=tmp_path)
    assert psnr(Image.open(tmp_path / "again.png"), ours.images[1]) >= 60


@pytest.mark.slow
def test_a_known_family_edits_an_image_in_its_own_pipeline(shared, generate, tmp_path):
    folder = folder_of(shared, "klein")
    picture().save(tmp_path / "reference.png")
    ours = generate(folder, *SMALL, *ON_CPU, "--image=reference.png")
    assert psnr(ours.image, stock_image(stock(folder), image=picture())) >= LEAST_PSNR
    assert ours.settings["pipeline"] == "Flux2KleinPipeline" and ours.settings["engines"]


@pytest.mark.slow
def test_an_edit_may_take_one_step_and_a_reference_beyond_the_largest_size(shared, generate, tmp_path):
    folder, reference = folder_of(shared, "klein"), picture().resize((2064, 272))
    reference.save(tmp_path / "reference.png")
    ours = generate(folder, *ON_CPU, "--image=reference.png", "--steps=1")
    theirs = stock_image(stock(folder), image=reference, num_inference_steps=1, width=None, height=None)
    assert psnr(ours.image, theirs) >= LEAST_PSNR


def test_a_model_that_repaints_needs_a_step_and_is_not_passed_off_as_kontext(shared, generate, tmp_path):
    picture().save(tmp_path / "start.png")
    (tmp_path / "flux1-Kontext-dev").symlink_to(folder_of(shared, "dev"))
    for model in (folder_of(shared, "dev"), tmp_path / "flux1-Kontext-dev"):
        messages = generate(model, *ON_CPU, "--image=start.png", "--size=64", "--steps=1", status=2).messages
        assert "leave at least one of the 1 steps" in messages
    assert (
        "would not follow an instruction"
        in generate(model, *ON_CPU, "--image=start.png", "--size=64", status=2).messages
    )


@pytest.mark.slow
def test_a_modular_pipeline_draws_too(shared, generate, tmp_path):
    folder = shutil.copytree(other_folder(shared, "z-image"), tmp_path / "modular")
    modular = diffusers.ModularPipeline.from_pretrained(str(folder))
    modular.save_config(folder)
    (folder / "model_index.json").unlink()
    ours = generate(folder, *SMALL, *ON_CPU)
    modular.update_components(**stock(other_folder(shared, "z-image")).components)
    arguments = {"prompt": PROMPT, "width": 96, "height": 64, "num_inference_steps": 3, "output": "images"}
    (expected,) = modular(**arguments, generator=torch.Generator().manual_seed(5))
    assert psnr(ours.image, expected) >= LEAST_PSNR and ours.settings["engines"]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("z-image", ["--true-cfg-scale=2"], "--true-cfg-scale does not apply to ZImagePipeline"),
        ("z-image", ["--clip-skip=1"], "--clip-skip does not apply"),
        ("z-image", ["--scheduler=ddim"], "diffusers has no ddim for a flow-matching model"),
        ("krea-2", ["--upscale=2"], "--upscale does not apply"),
        ("z-image", ["--image=start.png", "--image=start.png"], "starts from one image"),
        ("z-image", ["--control-image=start.png"], "--control-image does not apply"),
        ("z-image", ["--ip-image=start.png"], "--ip-image does not apply"),
        ("z-image", ["--vae=start.png"], "start.png is not a weights file"),
        ("z-image", ["--baked"], "--baked does not apply"),
        ("z-image", ["--lora=./missing.safetensors"], "missing.safetensors"),
        ("z-image", ["--size=72x72"], "divisible by 16"),
        ("krea-2", ["--image=start.png"], "--image does not apply to Krea2Pipeline"),
        ("z-image", ["--frames=9"], "--frames does not apply to ZImagePipeline"),
        ("z-image", ["--fps=9"], "--fps does not apply to ZImagePipeline"),
    ],
)
def test_what_the_pipeline_lacks_is_refused_by_name(shared, generate, tmp_path, kind, options, message):
    picture().save(tmp_path / "start.png")
    assert message in generate(other_folder(shared, kind), *ON_CPU, *options, status=2).messages


def test_code_in_a_models_folder_never_runs(qwen, generate, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "custom")
    (folder / "transformer/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_index(folder, transformer=["custom", "QwenImageTransformer2DModel"])
    assert "runs no code from a model" in generate(folder, *ON_CPU, status=2).messages
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_refused_and_not_made_up(qwen, generate, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "damaged")
    path = folder / "text_encoder/model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if "up_proj" not in name}, path)
    assert "up_proj" in generate(folder, *ON_CPU, status=2).messages


class Drawing:
    """One loaded model, used as the service uses it."""

    def __init__(self, folder, cache, precision="fp32"):
        self._open = functools.partial(opened, folder, cache, precision=precision)
        self.loaded = load(self._open(), Placement())

    def __call__(self, progress=DISCARD, loras=(), **changes):
        """Return the image and the warnings."""
        events = []
        model = self._open(report=Reporter(events.append), loras=loras)
        params = request(model, **{"prompts": [PROMPT], "size": Size(96, 64), "steps": 3, "seed": 5} | changes)
        assert self.loaded.switch_to(model, Placement())
        with stages_here():
            (drawn,) = draw(self.loaded, [(params, model.context.report)], Timeline(None), progress)
        return drawn.image, " ".join(event.message for event in events if event.kind == "warning")


@pytest.fixture(scope="module")
def drawing(qwen, shared):
    drawing = Drawing(qwen, shared / "cache")
    with drawing.loaded:
        yield drawing


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"guidance": 4.0}, "--guidance does nothing"),
        ({"negative_prompt": "fog", "true_cfg_scale": 1.0}, "--negative-prompt does nothing"),
        ({"size": Size(104, 72)}, "drew 96x64 in place of 104x72"),
        ({"prompts": ["a (red:1.4) fox"]}, "takes no weights"),
        ({"prompts": ["fox " * 200]}, "longer than the 512 tokens"),
        ({"pasted_settings": {"Sampler": "Euler a"}}, 'Sampler: Euler a" is not used'),
    ],
)
def test_an_option_that_the_pipeline_takes_and_ignores_is_warned_of(drawing, changes, warning):
    assert warning in drawing(**changes)[1]


def test_each_step_is_reported_and_a_cancel_spoils_nothing(drawing):
    events = []
    before, _ = drawing(Reporter(events.append))
    steps = [event.fraction for event in events if (event.kind, event.stage) == ("progress", "generate")]
    assert steps == [1 / 3, 2 / 3, 1]
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        drawing(Reporter(lambda event: event.kind == "progress" and cancel.set(), cancel))
    assert drawing()[0] == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_one_loaded_model_serves_every_lora_and_strength(drawing, qwen, tmp_path):
    theirs = stock(qwen)
    plain, _ = drawing()
    files = {name: write_lora(tmp_path / f"{name}.safetensors", theirs.transformer, name) for name in "ab"}
    for name, path in files.items():
        theirs.load_lora_weights(path, adapter_name=name)
    keys = drawing.loaded.plan_keys()
    for strengths in ({"a": 1.0}, {"a": 2.0}, {"b": 1.5}, {"a": 0.5, "b": 1.0}):
        theirs.set_adapters(list(strengths), list(strengths.values()))
        image, warnings = drawing(loras=[(files[name], value) for name, value in strengths.items()])
        assert psnr(image, stock_image(theirs)) >= 60 > psnr(image, plain) and not warnings
    assert drawing.loaded.plan_keys() == keys

    foreign = write_peft(tmp_path / "foreign.safetensors", lora_of({"blocks.0.other.weight": (32, 32)}))
    with pytest.raises(eb.InputError, match=r"foreign\.safetensors is a LoRA whose keys"):
        drawing(loras=[foreign])
    shapes = {"transformer_blocks.0.attn.to_q.weight": (32, 32), "transformer_blocks.9.attn.to_q.weight": (32, 32)}
    with pytest.raises(eb.InputError, match="fits only in part"):
        drawing(loras=[write_peft(tmp_path / "deeper.safetensors", lora_of(shapes))])
    assert drawing()[0] == plain


def test_a_sampler_and_a_hires_fix_do_what_they_do_in_diffusers(drawing, qwen):
    theirs = stock(qwen)
    theirs.scheduler = type(theirs.scheduler).from_config(theirs.scheduler.config, use_karras_sigmas=True)
    image, _ = drawing(scheduler="Euler Karras")
    assert psnr(image, stock_image(theirs)) >= 60 > psnr(image, drawing()[0])
    assert psnr(drawing(scheduler="dpm++2m", steps=30)[0], drawing(steps=120)[0]) > psnr(
        drawing(steps=30)[0], drawing(steps=120)[0]
    )

    generator = torch.Generator().manual_seed(5)
    settings = {"prompt": PROMPT, "num_inference_steps": 4, "generator": generator}
    first = stock(qwen)(width=96, height=64, **settings).images[0].resize((192, 128), Image.Resampling.LANCZOS)
    repaint = stock(qwen, diffusers.QwenImageImg2ImgPipeline)
    expected = repaint(image=first, width=192, height=128, strength=0.5, **settings).images[0]
    assert psnr(drawing(upscale=2, steps=4)[0], expected) >= LEAST_PSNR


def test_a_scaled_fp8_file_keeps_its_scales(qwen, shared, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "scaled")
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    tensors, theirs = {name: value.clone() for name, value in load_file(path).items()}, stock(qwen)
    for name in [name for name in tensors if ".attn.to_" in name and name.endswith("weight")]:
        scale = tensors[name].abs().max() / 448
        tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
        theirs.transformer.get_parameter(name).data = tensors[name].float() * scale
    save_file(tensors, path)
    assert psnr(Drawing(folder, shared / "cache")()[0], stock_image(theirs)) >= 60


@pytest.mark.slow
def test_a_model_that_takes_several_references_gets_them_all(shared, generate, tmp_path):
    folder, references = folder_of(shared, "klein"), [picture(), picture().rotate(90)]
    for name, image in zip("ab", references, strict=True):
        image.save(tmp_path / f"{name}.png")
    ours = generate(folder, *SMALL, *ON_CPU, "--image=a.png", "--image=b.png")
    assert psnr(ours.image, stock_image(stock(folder), image=references)) >= 60
    assert psnr(ours.image, stock_image(stock(folder), image=references[1])) < 60


def test_kontext_keeps_the_shape_of_its_picture(shared, tmp_path):
    folder = shutil.copytree(folder_of(shared, "dev"), tmp_path / "editor")
    edit_index(folder, _class_name="FluxKontextPipeline")
    model = opened(folder, has_image=True)
    params = request(model, prompts=[PROMPT], image=Image.new("RGB", (300, 600)))
    assert params.size == (720, 1440) and model.passes("size", params)


def test_nan_is_an_error_and_not_a_black_image(drawing):
    bias = drawing.loaded.pipe.transformer.proj_out.bias.data
    original = bias.clone()
    bias.fill_(torch.nan)
    try:
        with pytest.raises(eb.NumericsError):
            drawing()
    finally:
        bias.copy_(original)


@pytest.mark.slow
def test_bench_sets_block_plans_beside_eager_and_compiled_blocks(qwen, shared, tmp_path, monkeypatch):
    compiled = []

    def compile_eagerly(module):
        compiled.append(type(module).__name__)
        original(module, backend="eager")

    original = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", compile_eagerly)  # Inductor would take a minute.
    words = ("bench", qwen, *ON_CPU, "--sizes=64", "--batches=1,2", "--steps=2", "--cache-dir", shared / "cache")
    with stages_here():
        assert "warning" not in run(*words, cwd=tmp_path).stderr
    records = read_records(tmp_path / "bench.json")
    for metric in ("images_per_second", "steps_per_second"):
        measured = {(record.variant, record.batch) for record in records if record.metric == metric}
        assert measured == {(variant, batch) for variant in ("blocks", "eager", "compile") for batch in (1, 2)}
    assert compiled == ["QwenImageTransformerBlock"] * 2
    assert "--compare" in run(*words, "--compare=baked", cwd=tmp_path, status=2).stderr
