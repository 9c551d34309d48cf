"""Each option that changes an image, by each way in: the image of the direct way, or an error that names the option."""

import base64
import contextlib
import dataclasses
import functools
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import engine_builder as eb
from engine_builder.generation.parameters import Parameters
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import FLAGS
from tests.generation.test_generate import make
from tests.support.command import run_here
from tests.support.models import edit_json, edit_weights, lora_pairs, write_controlnet, write_kohya
from tests.support.service import Service
from tests.support.stock import mask, picture, psnr

BASE = {"model": "a", "swappable": True, "gpu": "sm89"}
DRAWN = {"prompts": ["a red barn"], "negative_prompt": "fog", "size": (64, 64), "steps": 2, "seed": 1}
CHANGES = {
    "model": {"model": "b"},
    "revision": {"model": "owner/model", "revision": "v2"},
    "vae": {"vae": "other vae"},
    "loras": {"loras": ["film.safetensors:0.8"]},
    "controlnets": {"model": "xl", "controlnets": ["net"], "min_size": 8, "max_size": 1024},
    "prediction_type": {"prediction_type": "v_prediction"},
    "tokenizer": {"tokenizer": "other tokenizer"},
    "plugins": {"plugins": ["seamless.py"]},
    "precision": {"precision": "bf16", "parts": "vae_decoder"},
}
CHANGE_NO_IMAGE = {
    *("min_size", "max_size", "opt_size", "ranges", "batch", "static", "exact", "swappable", "parts"),
    "split_weights",
    *("backend", "gpu", "device", "any_driver", "optimization_level", "remote", "trust", "allow_unsigned"),
    "tokens",  # a prompt is whole, or is cut with a warning
}
REFUSED = {
    "swap": {"controlnets", "tokenizer", "plugins", "precision"},
    "bundle_without_weights": {"loras"},
    "service": {"plugins"},
}
"""Any other refusal is a fault too."""
DRAWING = {
    "prompts": ["a blue barn"],
    "negative_prompt": "rain",
    "size": (72, 64),
    "steps": 4,
    "guidance": 3.0,
    "seed": 2,
    "scheduler": "dpm++2m-karras",
    "count": 2,
    "clip_skip": 1,
    "upscale": 2.0,
    "upscale_strength": 0.8,
}
ELSEWHERE = {"encoders", "embeddings", "ip_adapter", "image_encoder", "frames", "config"}
"""These need models of their own, so tests/transformers, tests/models and tests/generation have them."""
NEED_FILES = {
    "literal",
    "ip_image",
    "ip_scale",
    "image",
    "more_images",
    "mask",
    "strength",
    "control_images",
    "control_scales",
}
ONLY_FOR_FLUX = {"true_cfg_scale"}
ONLY_FOR_VIDEO = {"frames", "fps", "seconds", "lossless"}


def test_every_option_has_a_row():
    assert {field.name for field in dataclasses.fields(eb.Spec)} == {*CHANGES, *CHANGE_NO_IMAGE, *ELSEWHERE}
    assert {field.name for field in dataclasses.fields(Parameters)} == {
        *DRAWING,
        *NEED_FILES,
        *ONLY_FOR_FLUX,
        *ONLY_FOR_VIDEO,
        "pasted_settings",
        "given",
    }


@pytest.fixture
def files(built, shared, model, make_model, tmp_path, monkeypatch):
    """A models folder, as the working folder, with plans for all of it in the cache."""
    folder = tmp_path / "models"
    for name, source in {"a": model, "b": make_model(seed=1), "xl": make_model("flatxl"), "other vae": model}.items():
        shutil.copytree(source, folder / name)
    repository = tmp_path / "hf/hub/models--owner--model"
    for revision, name in {"main": "a", "v2": "b"}.items():
        shutil.copytree(folder / name, repository / "snapshots" / (name * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(name * 40)
    edit_weights(folder / "other vae", "vae", lambda weights: {name: value.flip(0) for name, value in weights.items()})
    tokenizer = shutil.copytree(model / "tokenizer", folder / "other tokenizer")
    words = json.loads((tokenizer / "vocab.json").read_text())
    edit_json(tokenizer / "vocab.json", r=words["b"], b=words["r"])
    write_kohya(folder / "film.safetensors", lora_pairs())
    write_controlnet(folder / "net", "flatxl")
    shutil.copy(Path(__file__).parents[1] / "plugins/seamless.py", folder)
    picture().save(folder / "edges.png")
    mask().save(folder / "mask.png")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TRT_BUILD_CACHE", str(shared / "cache"))
    for change in ({}, *CHANGES.values()):
        options = BASE | change
        built(options.pop("model"), **options)
    return folder


def flags(options):
    names = FLAGS | {"prompts": "prompt"}
    for name, value in options.items():
        flag = "--" + names.get(name, name.replace("_", "-"))
        if name == "size":
            yield from (flag, "{}x{}".format(*value))
        elif name == "model" or value is True:
            yield value if name == "model" else flag
        else:
            yield from (f"{flag}={item}" for item in (value if isinstance(value, list) else [value]))


def generated(*args, options=(), drawn=DRAWN):
    control = ["--control-image", "edges.png"] if "controlnets" in options else []
    result = run_here("generate", *args, *flags(drawn), *control, "--runtime", "onnx", "--no-build", "--out", "../out")
    return [Image.open(image["path"]) for image in result["images"]]


def library(options, drawn=DRAWN, control=True):
    control = {"control_images": [picture()]} if "controlnets" in options and control else {}
    with eb.find(eb.Spec(**options)).load("onnx") as loaded:
        return make(loaded, **drawn | control | {"size": Size(*drawn["size"])})


def command(options):
    return generated(*flags(options), options=options)


def recipe(options):
    Path("recipe.toml").write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in options.items()))
    with contextlib.chdir(".."):
        shutil.copy("models/edges.png", ".")
        return [image.copy() for image in generated("-f", "models/recipe.toml", options=options)]


def swap(options):
    with eb.find(eb.Spec(**BASE)).load("onnx") as loaded:
        pipe = loaded.pipeline()
        loaded.swap(**{name: value for name, value in options.items() if BASE.get(name) != value})
        given = {"width": 64, "height": 64, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(1)}
        return pipe("a red barn", negative_prompt="fog", **given).images


def bundle(options, *more):
    shutil.rmtree("bundle", ignore_errors=True)
    run_here("bundle", *flags(options), "--no-build", "--out", "bundle", *more)
    return generated("bundle", *(["--weights-from", options["model"]] if more else []), options=options)


def bundle_without_weights(options):
    return bundle(options, "--no-weights")


def served(service, options, drawn=DRAWN):
    control = [base64.b64encode(Path("edges.png").read_bytes()).decode()] * ("controlnets" in options)
    response = service.http.post("/generate", json=options | drawn | {"control_images": control})
    if response.status_code == 400:
        raise eb.InputError(response.json()["error"]["message"])
    return [Image.open(io.BytesIO(base64.b64decode(image["png"]))) for image in response.json()["images"]]


def same(ours, theirs):
    return len(ours) == len(theirs) and all(
        a.size == b.size and psnr(a, b) > 60 for a, b in zip(ours, theirs, strict=True)
    )


@pytest.mark.filterwarnings("ignore:--upscale-strength does nothing without --upscale")
@pytest.mark.slow
def test_each_option_by_each_way_in(files):
    service = Service("--models-dir", files, "--allow-hub", "owner/*", "--no-build")
    ways = {way.__name__: way for way in (command, recipe, swap, bundle, bundle_without_weights)}
    ways["service"] = functools.partial(served, service)
    try:
        for name, change in CHANGES.items():
            options = BASE | change
            expected = library(options)
            without = BASE | {key: value for key, value in change.items() if key != name}
            # Plans that take a ControlNet also run without it, which saves building others.
            plain = library(options, control=False) if name == "controlnets" else library(without)
            assert not same(plain, expected), name
            for label, way in ways.items():
                if name in REFUSED.get(label, ()):
                    with pytest.raises((eb.InputError, TypeError), match=FLAGS[name]):
                        way(options)
                else:
                    assert same(way(options), expected), (name, label)
        expected = library(BASE, DRAWING)
        for name in DRAWING:
            assert not same(
                library(BASE, DRAWN | {key: value for key, value in DRAWING.items() if key != name}), expected
            ), name
        assert same(generated(*flags(BASE), drawn=DRAWING), expected) and same(served(service, BASE, DRAWING), expected)
    finally:
        service.stop()


@pytest.mark.parametrize(
    "args",
    [
        [*flags(BASE | CHANGES["loras"] | CHANGES["vae"] | CHANGES["prediction_type"]), *flags(DRAWING)],
        [*flags(BASE | CHANGES["controlnets"]), *flags(DRAWN), "--control-image=edges.png", "--control-scale=0.4"],
        [*flags(BASE), *flags(DRAWN), "--image=edges.png", "--mask=mask.png", "--strength=0.6", "--prompt=--a, b"],
    ],
    ids=["additions", "control", "inpaint"],
)
def test_an_image_can_be_made_again_from_its_metadata(files, args):
    image = generated(*args, drawn={})[-1]
    words = json.loads(image.text["trt-build"])["command"]
    assert str(files) not in str(image.text) and words[:2] == ["trt-build", "generate"]
    assert same(generated(*words[2:], drawn={}), [image])
    for name in ("--control-scale", "--mask", "--strength"):
        if left := [word for word in words if word.startswith(name)]:
            assert not same(generated(*(word for word in words[2:] if word not in left), drawn={}), [image])


def test_a_png_names_no_folder(files):
    for source, folder in {"a": files.parent / "far", "film.safetensors": "loras", "edges.png": "photos"}.items():
        Path(folder).mkdir()
        shutil.move(source, folder)
    options = flags(BASE | {"model": str(files.parent / "far/a")})
    (image,) = generated(*options, "--image=photos/edges.png", drawn=DRAWN | {"prompts": ["a barn <lora:film:0.8>"]})
    words = json.loads(image.text["trt-build"])["command"]
    assert words[2] == "a" and {"film.safetensors:0.8", "--image=edges.png"} <= set(words)
    assert not any(folder in str(image.text) for folder in (str(files.parent), "far/", "loras/", "photos/"))


def test_parameters_are_as_a1111_writes_them(files):
    options = BASE | CHANGES["loras"] | {"vae": (files / "other vae").rename(files / "soft, warm")}
    image = generated(
        *flags(options), "--literal", drawn=DRAWING | {"count": 1, "prompts": ["a barn\nNegative prompt: no"]}
    )[0]
    assert image.size == (144, 128) and image.text["parameters"].split("\n") == [
        "a barn",
        "negative prompt: no <lora:film:0.8>",
        "Negative prompt: rain",
        "Steps: 4, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 3.0, Seed: 2, Size: 72x64, Model: a, "
        'VAE: "soft, warm", Denoising strength: 0.8, Clip skip: 2, Hires upscale: 2.0, Hires steps: 3, '
        "Hires upscaler: Lanczos, RNG: CPU",
    ]


def test_an_image_can_be_made_again_by_pasting_its_parameters(files):
    (image,) = generated(*flags(BASE), drawn=DRAWING | {"count": 1})
    assert same(generated(*flags(BASE), drawn={"prompts": [image.text["parameters"]]}), [image])


@pytest.mark.slow
def test_the_service_reads_pasted_settings(files):
    pasted = "a red barn\nNegative prompt: fog\nSteps: 9, Seed: 1, Size: 64x64"
    service = Service("--models-dir", files, "--no-build")
    try:
        assert same(served(service, BASE, {"prompts": [pasted], "steps": 2}), library(BASE))
        with pytest.raises(eb.InputError, match="--true-cfg-scale does not apply"):
            served(service, BASE, DRAWN | {"true_cfg_scale": 2.0})
    finally:
        service.stop()


def test_what_would_do_nothing_is_refused(files):
    with pytest.raises(eb.InputError, match="--controlnet does nothing without a --control-image"):
        generated("xl", "--parts", "text_encoder", "--controlnet", "net")
    with pytest.raises(eb.InputError, match=r"--plugin seamless\.py changes vae_decoder, which has no engine"):
        generated(*flags(BASE | CHANGES["plugins"] | {"parts": "unet"}))
