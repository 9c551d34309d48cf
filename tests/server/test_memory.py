"""What the service keeps in memory, tried below its HTTP layer."""

import asyncio
import json
import shutil
import threading
import weakref
from unittest import mock

import pytest
import torch
from PIL import Image

import engine_builder as eb
from engine_builder.api import EngineCache
from engine_builder.cache.store import Store
from engine_builder.core.events import DISCARD
from engine_builder.generation import draw
from engine_builder.generation.context import Context
from engine_builder.generation.images import read_image
from engine_builder.generation.open import open_model
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.place import place
from engine_builder.models.options.sizes import Size
from engine_builder.server.bodies import GenerateBody
from engine_builder.server.build_queue import BuildQueue
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.errors import BusyError
from engine_builder.server.generation_queue import GenerationQueue
from engine_builder.server.generation_state import Generation
from engine_builder.server.loaded_models import LoadedModels
from engine_builder.server.metrics import Metrics
from engine_builder.server.recipes import Recipe
from tests.server.test_operating import encoded, image_of
from tests.support.models import edit_json, lora_pairs, write_kohya
from tests.support.other_pipelines import other_folder
from tests.support.service import configuration, generation_queue
from tests.support.stages import stages_here
from tests.support.stock import LEAST_PSNR, agreement, picture, psnr, stock_pipeline

SMALL = {"num_inference_steps": 2, "width": 32, "height": 32}


@pytest.mark.slow
def test_a_swappable_bundle_is_loaded_once_for_all_strengths(built, model, make_model, tmp_path):
    bundle = eb.write_bundle(built(swappable=True), tmp_path / "bundle")
    lora = write_kohya(tmp_path / "a.safetensors", lora_pairs(parts=["unet"]))
    theirs = stock_pipeline(model)
    theirs.load_lora_weights(lora, adapter_name="a")
    models = LoadedModels(max_loaded=4)

    def load(weights_from=None, **options):
        opened = open_model({"model": bundle, **options}, Context(EngineCache(None), "onnx", DISCARD), weights_from)
        return models.load(opened, place(opened, [Parameters(prompts=["a"], size=Size(32, 32))])).engines

    first = load()
    for strength in (0.8, 0.3):
        assert load(loras=[(lora, strength)]) is first
        theirs.set_adapters("a", strength)
        assert agreement(first.pipeline(), theirs, **SMALL) >= LEAST_PSNR

    other = make_model(seed=1)
    assert load(other) is first and first.spec.model == str(other)
    shutil.rmtree(bundle)
    eb.write_bundle(built(other, swappable=True), bundle)
    replaced = load()
    assert replaced is not first and len(models) == 1
    assert agreement(replaced.pipeline(), stock_pipeline(other), **SMALL) >= LEAST_PSNR
    models.close()


def test_a_requests_lora_is_not_baked_unless_it_asks_for_that(built, shared, model, models):
    built(swappable=True)
    theirs = stock_pipeline(model)
    theirs.load_lora_weights(write_kohya(models / "a.safetensors", lora_pairs(parts=["unet"])), adapter_name="a")
    request = {"model": "my model", "prompts": ["a barn"], "size": 32, "steps": 2, "seed": 1, "gpu": "sm89"}
    config = configuration(models, cache_dir=shared / "cache", no_build=False, max_loaded=2)
    with generation_queue(config) as serve, mock.patch.object(BuildQueue, "submit", side_effect=BusyError("A build")):
        for strength in (0.85, 0.35):  # A cached baked plan would serve, so no other test may bake these strengths.
            theirs.set_adapters("a", strength)
            (expected,) = theirs("a barn", **SMALL, generator=torch.Generator().manual_seed(1)).images
            result = serve(**request, loras=[f"a:{strength}"])
            assert psnr(image_of(result), expected) >= LEAST_PSNR and result["models"] == 1
        with pytest.raises(BusyError, match="A build"):
            serve(**request, loras=["a:0.55"], swappable=False)


@pytest.mark.slow
def test_a_pipeline_that_takes_an_image_is_preloaded_with_its_plans(shared, tmp_path):
    folder = shutil.copytree(other_folder(shared, "qwen-image"), tmp_path / "painter")
    edit_json(folder / "model_index.json", _class_name="QwenImageImg2ImgPipeline")
    recipe = Recipe("painter", {"model": str(folder), "precision": "fp32", "opt_size": 64})
    settings = {"recipes": {"painter": recipe}, "preload": ["painter"], "no_build": False}
    with stages_here(), generation_queue(configuration(None, cache_dir=shared / "cache", **settings)) as serve:
        result = serve(model="painter", prompts=["a barn"], steps=2, image=encoded(picture()))
    assert result["parts"] == set() and json.loads(image_of(result).info["trt-build"])["engines"]


def test_other_models_are_closed_when_memory_runs_out(built, shared, models, monkeypatch):
    built()
    built(swappable=True)
    request = {"model": "my model", "prompts": ["a barn"], "size": 32, "steps": 1, "seed": 1, "gpu": "sm89"}
    own_draw = draw.draw
    failures = []

    def fail_or_generate(*args):
        if failures:
            raise failures.pop()
        return own_draw(*args)

    monkeypatch.setattr(draw, "draw", fail_or_generate)
    with generation_queue(configuration(models, cache_dir=shared / "cache", max_loaded=2)) as serve:
        first = serve(**request)
        assert serve(**request, swappable=True)["models"] == 2
        failures.append(torch.OutOfMemoryError("CUDA out of memory."))
        again = serve(**request)
        assert (again["images"], again["models"]) == (first["images"], 1)
        failures.append(torch.OutOfMemoryError("CUDA out of memory."))
        with pytest.raises(torch.OutOfMemoryError):
            serve(**request)


def test_waiting_requests_hold_no_pixels(built, shared, models, monkeypatch):
    built(swappable=True)
    config = configuration(models, cache_dir=shared / "cache", max_queue=8)
    metrics = Metrics(Store(config.cache_dir))
    queue = GenerationQueue(config, BuildQueue(config, metrics), Catalogue(config), metrics)
    decoded, alive_counts, threads = [], [], set()

    def read_and_count(*args, **options):
        image = read_image(*args, **options)
        decoded.append(weakref.ref(image))
        alive_counts.append(sum(reference() is not None for reference in decoded))
        threads.add(threading.get_ident())
        return image

    monkeypatch.setattr("engine_builder.server.encoded_images.read_image", read_and_count)
    exif = Image.Exif()
    exif[0x0112] = 6  # The picture is to be turned by a quarter.
    photo = encoded(picture().resize((48, 32)), "JPEG", exif=exif)
    body = GenerateBody(model="my model", prompts=["a"], image=photo, steps=1, strength=1.0, swappable=True, gpu="sm89")

    async def send_all():
        return await asyncio.gather(*(queue.generate(body, Generation("id")) for _ in range(5)))

    try:
        results = asyncio.run(send_all())
    finally:
        queue.close(0)
    assert [image_of(result).size for result in results] == [(32, 48)] * 5
    assert max(alive_counts) <= 2 and len(threads) == 2  # One is being checked, and one is being drawn from.
