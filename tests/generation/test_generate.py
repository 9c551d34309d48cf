import json

import numpy as np
import pytest
import torch
from PIL import Image

import engine_builder as eb
from engine_builder.api import EngineCache
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.generation.context import Context
from engine_builder.generation.draw import draw
from engine_builder.generation.family import FamilyModel
from engine_builder.generation.images import read_image
from engine_builder.generation.loaded_family import LoadedFamily
from engine_builder.generation.model import Placement
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import Size
from engine_builder.runtime.timeline import Timeline
from tests.support.command import run, run_json, run_process
from tests.support.generating import request
from tests.support.stock import HEIGHT, LEAST_PSNR, WIDTH, arguments, mask, picture, psnr, stock_pipeline


def as_loaded_model(engines):
    context = Context(EngineCache(None), engines.runtime, DISCARD)
    model = FamilyModel({"model": engines.checkpoint.family.alias}, context)
    model.checkpoint = engines.checkpoint
    return LoadedFamily(model, Placement(), engines)


def make(loaded, events=None, **changes):
    usual = {"prompts": ["a red barn"], "negative_prompt": "fog", "size": Size(WIDTH, HEIGHT), "steps": 4, "seed": 1}
    report = Reporter(None if events is None else events.append)
    loaded = loaded if isinstance(loaded, LoadedFamily) else as_loaded_model(loaded)
    return [made.image for made in draw(loaded, [(request(**usual | changes), report)], Timeline(None), report)]


def published(alias):
    """Return the family's published model, without weights."""
    family = FAMILIES[alias]
    return Checkpoint(name=alias, family=family, networks=dict(family.networks), settings=family.settings)


def test_each_task_matches_stock(built, model):
    starts = {"text2img": {}, "img2img": {"image": picture()}, "inpaint": {"image": picture(), "mask": mask()}}
    with built().load("onnx") as loaded:
        for task, start in starts.items():
            expected = stock_pipeline(model, task)(**arguments(task, clip_skip=1)).images[0]
            image = make(loaded, clip_skip=1, **start)[0]
            if task == "inpaint":
                kept = np.asarray(mask()) == 0
                assert np.array_equal(np.asarray(image)[kept], np.asarray(picture())[kept])
                expected[kept] = np.asarray(picture())[kept] / 255
            assert psnr(image, expected) >= LEAST_PSNR


def test_any_image_of_a_batch_can_be_made_alone(built):
    with built().load("onnx") as loaded:
        many = make(loaded, prompts=["one", "two", "three"], count=2, scheduler="euler-a")
        assert len(many) == 6 and psnr(many[4], many[5]) < 30
        assert psnr(make(loaded, prompts=["two"], seed=4, scheduler="euler-a")[0], many[3]) >= LEAST_PSNR


@pytest.mark.parametrize("tokens", [77, 154])
def test_the_76th_token_is_used_or_its_loss_is_reported(built, tokens):
    events = []
    with built(tokens=tokens, exact=True).load("onnx") as loaded:
        one, other = (np.asarray(make(loaded, events, prompts=["a " * 75 + last])[0]) for last in "xy")
    warnings = [event.message for event in events if event.kind == "warning"]
    assert np.array_equal(one, other) == bool(warnings) == (tokens == 77)
    assert all("--tokens 154" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": ["a"] * 17}, "1 to 16 prompts"),
        ({"steps": 0}, "--steps"),
        ({"guidance": torch.nan}, "--guidance"),
        ({"mask": mask()}, "need an --image"),
        ({"image": picture(), "strength": 0.1}, "at least one of the 4 steps"),
        ({"scheduler": "fast"}, "is not a scheduler"),
        ({"true_cfg_scale": 2}, "--guidance is classifier-free guidance already"),
        ({"clip_skip": 3}, "leaves none of the 3 layers"),
    ],
)
def test_bad_orders(built, changes, message):
    with built().load("onnx") as loaded, pytest.raises(eb.InputError, match=message):
        make(loaded, **changes)


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    path, grey, exif = tmp_path / "a.png", picture().convert("L"), Image.Exif()
    exif[0x0112] = 6
    for saved, options in [
        (grey.rotate(90, expand=True), {"exif": exif}),
        (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        (grey.convert("RGBA"), {}),
    ]:
        saved.save(path, **options)
        assert read_image(path).tobytes() == grey.convert("RGB").tobytes()
    Image.merge("LA", [Image.new("L", mask().size, 255), mask()]).save(path)
    assert read_image(path, mask=True).tobytes() == mask().tobytes()
    path.write_text("not an image")
    with pytest.raises(eb.InputError, match="Cannot read the image"):
        read_image(path)


def test_the_command_writes_pngs_that_carry_their_settings(built, model, shared, tmp_path):
    built()
    prompt, first = "caf\u00e9 [red] {x}\nnext", tmp_path / "my images/image-7.png"
    first.parent.mkdir()
    first.write_text("mine")
    options = [
        "--runtime",
        "onnx",
        "--gpu",
        "sm89",
        "--cache-dir",
        shared / "cache",
        "--no-build",
        "--size",
        "104x72",
        "--steps",
        2,
    ]
    result = run_process(
        "generate", model, *options, "--prompt", prompt, "--prompt", "b", "--seed", 7, "--out", first.parent
    )
    assert all(text in result.stdout for text in ("text_encoder", "unet", "vae_decoder", "total", "on the CPU"))
    assert all(
        line.startswith(("Target:", "text_encoder:", "unet:", "vae_", "generate"))
        for line in result.stderr.splitlines()
    )
    assert first.read_text() == "mine" and (first.parent / "image-8.png").exists()
    with Image.open(first.with_name("image-7-2.png")) as image:
        assert image.size == (104, 72) and image.text["parameters"].startswith(prompt)
        assert json.loads(image.text["trt-build"]).items() >= {"prompt": prompt, "seed": 7, "steps": 2}.items()


def test_with_no_gpu_the_command_exits_4_before_building(machine, model, tmp_path):
    machine.set(driver=None)
    assert "--runtime onnx" in run("generate", model, "--prompt", "a", status=4).stderr
    assert not (tmp_path / "cache").exists()


def test_verify_prints_each_parts_error(built, model, shared):
    built()
    options = ["--runtime", "onnx", "--gpu", "sm89", "--cache-dir", shared / "cache", "--parts", "text_encoder,unet"]
    results = run_json("verify", model, "--numerics", *options)["comparisons"]
    assert {result["part"] for result in results} == {"text_encoder", "unet"}
    assert all(0 < result["relative_error"] < 5e-3 for result in results)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompts": ["a cat <lora:film:0.8>"]}, "'<lora:film:0.8>' in a prompt is read as plain text"),
        ({"negative_prompt": "a [cat:dog:0.5]"}, "'[cat:dog:0.5]' in a prompt"),
        ({"guidance": 1}, "--negative-prompt does nothing"),
        ({"prompts": ["a " * 5000]}, "No engine reads more than 1200, so shorten it"),
    ],
)
def test_what_will_not_do_what_it_seems_to_is_warned_of(built, changes, message):
    events = []
    with built().load("onnx") as loaded:
        make(loaded, events, prompts=["a barn (red), at 5:30"], steps=1), make(loaded, events, steps=1, **changes)
    assert [message in event.message for event in events if event.kind == "warning"] == [True]
