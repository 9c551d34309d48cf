"""``generate`` and the service run a model that the GPU has no room for. The GPU is a pretend one."""

import json
import shutil

import pytest
import torch

import engine_builder as eb
from engine_builder.core.events import Reporter
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.place import GpuMemory, choose_way, place
from engine_builder.models.options.sizes import Size
from engine_builder.pipelines.blocks.hooks import hooks_of
from engine_builder.pipelines.blocks.memory import estimate_pipeline_memory
from engine_builder.runtime.memory_estimate import estimate_memory
from engine_builder.runtime.memory_verdict import RESERVED_BYTES
from engine_builder.server.loaded_models import LoadedModels
from engine_builder.server.recipes import Recipe
from tests.doubles import torch_cuda
from tests.server.test_operating import image_of
from tests.support.generating import PROMPT, SMALL, generate, opened, stock, stock_image
from tests.support.other_pipelines import other_folder
from tests.support.service import configuration, generation_queue
from tests.support.stock import LEAST_PSNR, psnr
from tests.support.transformers import folder_of, lora_of, ui_files, write_peft

pytestmark = pytest.mark.xdist_group("offloading")

SIZE = Size(96, 64)
RANGES = {"min_size": 16, "opt_size": 64, "max_size": 256}
REQUEST = {"prompts": [PROMPT], "size": "96x64", "steps": 3, "seed": 5}


@pytest.fixture
def set_memory(machine, monkeypatch):
    """Set the GPU's free memory. On this GPU a block's plan is faster than torch, and so is kept."""
    machine.set(milliseconds={"plan": 1, "torch": 2})

    def set_memory(free_bytes):
        monkeypatch.setattr(torch_cuda, "mem_get_info", lambda index: (free_bytes, 24 * 2**30))

    return set_memory


def on_the_gpu(cache, **options):
    return opened(cache=cache, runtime="tensorrt", **options)


def room_for(way, cache, size=SIZE, **options):
    model = on_the_gpu(cache, **options)
    return estimate_memory(model.spec, model.checkpoint, size=size).needed_bytes[way] + RESERVED_BYTES


@pytest.mark.parametrize(
    ("free_gigabytes", "precision", "way", "message"),
    [
        (48, None, "resident", None),
        (32, None, "encoders_leave", "text encoders leaving the GPU"),
        (24, None, "offloaded", "With --precision fp8, its transformer would stay"),
        (16, "fp8", "encoders_leave", "text encoders leaving the GPU"),
        (12, None, "offloaded", "It runs on block plans, with offloading"),
        (1, None, "offloaded", "may not fit"),
    ],
)
def test_full_size_flux_is_planned_to_fit(set_memory, tmp_path, free_gigabytes, precision, way, message):
    set_memory(free_gigabytes * 10**9)
    flux = on_the_gpu(tmp_path / "cache", model="flux-dev", precision=precision)
    placement = choose_way(flux, [Parameters(prompts=[PROMPT], size=Size(1024, 1024))], GpuMemory())
    fits = free_gigabytes > 1
    assert placement.way == way and (placement.needed_bytes < free_gigabytes * 10**9) == fits
    if message is None:
        assert placement.explanation is None
    else:
        assert message in placement.explanation.message
        assert placement.explanation.kind == ("note" if fits else "warning")


def test_the_vaes_encoder_counts_only_when_it_runs_and_named_parts_all_stay(set_memory, tmp_path):
    set_memory(10 * 10**9)
    sdxl = on_the_gpu(tmp_path / "cache", model="sdxl", precision="fp16")
    plain = Parameters(prompts=[PROMPT], size=Size(1024, 1024))
    assert choose_way(sdxl, [plain], GpuMemory()).way == "resident"
    set_memory(10**9)
    named = on_the_gpu(tmp_path / "cache", model="sdxl", parts="unet,text_encoder")
    assert choose_way(named, [plain], GpuMemory()).way == "resident"


@pytest.mark.slow
def test_text_encoders_leave_and_a_model_keeps_its_place_until_another_needs_it(
    set_memory, model, double_cache, tmp_path
):
    options = {"min_size": 64, "opt_size": 64, "max_size": 128, "batch": 2}
    eb.ensure(eb.Spec(model, **options), double_cache)
    flags = (*SMALL, "--min=64", "--opt=64", "--max=128", "--batch=2", "--no-build")
    resident = generate(model, double_cache, tmp_path, *flags)
    assert "text_encoder" in resident.settings["engines"] and "GPU memory" not in resident.messages
    set_memory(1)
    ours = generate(model, double_cache, tmp_path, *flags)
    assert "text encoders leaving the GPU" in ours.messages and "text_encoder" not in ours.settings["engines"]
    assert psnr(ours.image, resident.image) >= LEAST_PSNR

    copy = tmp_path / "models/copy"
    for name in ("first", "copy"):
        shutil.copytree(model, copy.with_name(name))
    set_memory(room_for("resident", double_cache, model=model, **options))
    config = configuration(copy.parent, runtime="tensorrt", cache_dir=double_cache, max_loaded=2)
    with generation_queue(config) as serve:
        for name in ("first", "first", "copy"):
            result = serve(model=name, **REQUEST, **options)
            assert psnr(image_of(result), resident.image) >= LEAST_PSNR
            assert result["models"] == 1 and not any("GPU memory" in note for note in result["notes"])
            set_memory(1)  # The model has taken all that there was.


@pytest.mark.slow
def test_a_small_flux_is_offloaded_and_draws_the_same_image(set_memory, shared, double_cache, tmp_path):
    folder = folder_of(shared, "deep")
    files = ui_files(folder, tmp_path)
    separate = ["model.safetensors", "--vae=ae.safetensors", "--tokenizer", folder]
    separate += [f"--text-encoder={name}.safetensors" for name in files.keys() - {"model", "ae"}]
    options = (*SMALL, "--swappable", "--precision=fp32", "--min=16", "--opt=64", "--max=256")
    expected = stock_image(stock(folder))
    set_memory(room_for("offloaded", double_cache, model=folder, swappable=True, precision="fp32"))
    for model, *add_ons in ([folder], separate):
        ours = generate(model, double_cache, tmp_path, *options, *add_ons)
        assert "on block plans, with offloading" in ours.messages and "warning" not in ours.messages
        assert {"FluxTransformerBlock", "FluxSingleTransformerBlock", "vae_decoder"} <= ours.settings["engines"].keys()
        assert "transformer" not in ours.settings["engines"]
        assert psnr(ours.image, expected) >= LEAST_PSNR


@pytest.mark.slow
def test_the_service_offloads_flux_once_for_every_lora_and_strength(set_memory, shared, double_cache, tmp_path):
    folder = folder_of(shared, "deep")
    theirs = stock(folder)
    shapes = {name: weight.shape for name, weight in theirs.transformer.state_dict().items()}
    lora = write_peft(tmp_path / "film.safetensors", lora_of(shapes))
    request = {"model": "flux", **REQUEST}
    recipe = Recipe("flux", {"model": str(folder), "precision": "fp32", **RANGES})
    set_memory(room_for("offloaded", double_cache, model=folder, swappable=True, precision="fp32"))
    settings = {"runtime": "tensorrt", "no_build": False, "batch": 1, "max_loaded": 2}
    settings |= {"recipes": {"flux": recipe}, "preload": ["flux"]}
    with generation_queue(configuration(tmp_path, cache_dir=double_cache, **settings)) as serve:
        plain = serve(**request)
        assert psnr(image_of(plain), stock_image(theirs)) >= LEAST_PSNR and plain["parts"] == set()
        theirs.load_lora_weights(lora, adapter_name="film")
        for strength in (1.0, 0.4):
            theirs.set_adapters("film", strength)
            result = serve(**request, loras=[f"film:{strength}"])
            assert psnr(image_of(result), stock_image(theirs)) >= LEAST_PSNR > psnr(image_of(result), image_of(plain))
            assert (result["parts"], result["models"], result["warnings"]) == (set(), 1, [])
            assert any("on block plans, with offloading" in note for note in result["notes"])
        assert serve(**request)["images"] == plain["images"]
    assert "FluxTransformerBlock" in json.loads(image_of(plain).info["trt-build"])["engines"]


@pytest.mark.slow
def test_an_offloaded_transformer_in_8_bits_takes_a_lora_and_gives_it_back(set_memory, shared, double_cache, tmp_path):
    folder = folder_of(shared, "deep")
    theirs = stock(folder)
    shapes = {name: weight.shape for name, weight in theirs.transformer.state_dict().items()}
    theirs.load_lora_weights(write_peft(tmp_path / "film.safetensors", lora_of(shapes)))
    request = {"model": str(folder), "precision": "fp8", **REQUEST, **RANGES}
    set_memory(1)
    settings = {"runtime": "tensorrt", "no_build": False, "batch": 1, "allow_dir": [folder]}
    with generation_queue(configuration(tmp_path, cache_dir=double_cache, **settings)) as serve:
        plain, changed = serve(**request), serve(**request, loras=["film"])
        assert "transformer" in plain["parts"] and changed["parts"] == set()
        expected = stock_image(theirs)
        assert psnr(image_of(changed), expected) >= 20 > psnr(image_of(plain), expected)
        assert serve(**request)["images"] == plain["images"]


def offloaded_components(loaded):
    modules = {name: part for name, part in loaded.pipe.components.items() if isinstance(part, torch.nn.Module)}
    return {name for name, module in modules.items() if any(map(hooks_of, module.modules()))}


def test_a_stock_pipeline_gives_up_as_much_of_the_gpu_as_its_largest_image_needs(set_memory, shared, tmp_path):
    folder = other_folder(shared, "qwen-image")
    set_memory(
        estimate_pipeline_memory(stock(folder).components, eb.Spec(folder), SIZE).needed_bytes["resident"]
        + RESERVED_BYTES
    )
    events = []
    qwen = on_the_gpu(tmp_path / "cache", model=folder, precision="fp32", report=Reporter(events.append))
    models = LoadedModels(max_loaded=2)

    def load(size):
        events.clear()
        loaded = models.load(qwen, place(qwen, [Parameters(prompts=[PROMPT], size=size)], models))
        events[:] = [event for event in events if event.stage != "load" and "Target" not in event.message]
        return loaded

    first = load(Size(64, 64))
    assert load(SIZE) is first and offloaded_components(first) == set() and not events
    second = load(Size(96, 96))
    assert "text_encoder" in offloaded_components(second) and first.pipe is None
    assert load(SIZE) is second and "At 96x96" in events[0].message
    models.close()


@pytest.mark.slow
def test_a_stock_pipeline_is_offloaded_by_diffusers(set_memory, shared, double_cache, tmp_path):
    folder = other_folder(shared, "qwen-image")
    theirs = stock(folder)
    set_memory(
        estimate_pipeline_memory(theirs.components, eb.Spec(folder), SIZE).needed_bytes["offloaded"] + RESERVED_BYTES
    )
    lora = write_peft(tmp_path / "a.safetensors", lora_of({"transformer_blocks.0.attn.to_v.weight": (32, 32)}))
    theirs.load_lora_weights(lora)
    ours = generate(folder, double_cache, tmp_path, *SMALL, "--precision=fp32", "--lora", lora)
    assert "on block plans, with offloading" in ours.messages and "warning" not in ours.messages
    assert psnr(ours.image, stock_image(theirs)) >= 60 and ours.settings["engines"]
