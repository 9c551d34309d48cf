import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import engine_builder as eb
from engine_builder.cache.bundle_index import model_index_checksum
from engine_builder.cache.store import Store
from tests.doubles.machine import TURING
from tests.generation.test_generate import make
from tests.support.command import files_under, run, run_json, run_process, statuses
from tests.support.confine import ALONE, as_user, assert_readable_by_all, needs_mounts, needs_users
from tests.support.entries import flip
from tests.support.models import edit_json, lora_pairs, write_controlnet, write_json, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, arguments, picture, psnr, stock_pipeline

ORDER = ["--prompt", "a red barn", "--negative-prompt", "fog", "--steps", 4, "--seed", 1, "--size", "104x72"]


@pytest.fixture
def bundle(built, tmp_path):
    return eb.write_bundle(built(), tmp_path / "my bundle")


def test_a_bundle_generates_with_no_checkpoint_cache_or_network(built, shared, model, model_copy, tmp_path):
    built()
    request = [model_copy, "--gpu", "sm89", "--cache-dir", shared / "cache", "--no-build"]
    run("bundle", *request, "--out", tmp_path / "first")
    assert "exists already" in run("bundle", *request, "--out", tmp_path / "first", status=2).stderr
    shutil.rmtree(model_copy)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert {"model_index.json", "unet.plan", "tokenizer/vocab.json"} <= set(files_under(moved))
    assert str(shared) not in (moved / "model_index.json").read_text()
    (made,) = run_json("generate", moved, "--runtime", "onnx", *ORDER, cwd=tmp_path)["images"]
    assert (
        psnr(np.asarray(Image.open(tmp_path / made["path"])) / 255, stock_pipeline(model)(**arguments()).images[0])
        >= LEAST_PSNR
    )
    timing = ["--runtime", "onnx", "--sizes", 64, "--steps", 2, "--compare", "none"]
    assert run_json("bench", moved, *timing, cwd=tmp_path)["records"]
    assert not Store().folder.exists()


def test_a_baked_bundle_needs_no_weights_on_a_gpu_and_names_a_wrong_one(machine, double_cache, model, tmp_path):
    engines = eb.ensure(eb.Spec(model, min_size=64, opt_size=64, max_size=128, batch=2), double_cache)
    folder = eb.write_bundle(engines, tmp_path / "bundle", weights=False)
    assert not list(folder.rglob("*.safetensors"))
    with eb.open_bundle(folder).load() as loaded, engines.load() as cached:
        assert make(loaded) == make(cached)
    with pytest.raises(eb.InputError, match="Bundle without --no-weights"):
        eb.open_bundle(folder).load("onnx")
    machine.set(gpus=[TURING])
    with pytest.raises(eb.UnsupportedSystemError, match=r"GPUs sm80,.*, here Tesla T4"):
        eb.open_bundle(folder).load()
    index = folder / "model_index.json"
    older = json.loads(index.read_text().replace(engines["unet"].target.version, "1.6.1.1"))
    older["_trt_build"]["checksum"] = model_index_checksum(older)
    index.write_text(json.dumps(older))
    with pytest.raises(eb.UnsupportedSystemError, match=r"version 1\.6\.1\.1, here"):
        eb.open_bundle(folder).load()


def test_a_swappable_bundle_may_leave_the_weights_out(built, make_model, tmp_path):
    folder, other = eb.write_bundle(built(swappable=True), tmp_path / "bundle", weights=False), make_model(seed=1)
    assert not list(folder.rglob("*.safetensors"))
    with pytest.raises(eb.InputError, match="--weights-from"):
        eb.open_bundle(folder).load("onnx")
    with eb.open_bundle(folder, other).load("onnx") as loaded:
        assert psnr(make(loaded)[0], stock_pipeline(other)(**arguments()).images[0]) >= LEAST_PSNR


@pytest.mark.parametrize("kind", ["tiny2", "flatxl"])
def test_additions_and_settings_travel_with_a_bundle(built, make_model, tmp_path, kind):
    lora, net = write_kohya(tmp_path / "a.safetensors", lora_pairs(kind)), write_controlnet(tmp_path / "net", kind)
    additions = {"loras": [lora], "controlnets": [net], "prediction_type": "v_prediction"}
    engines = built(make_model(kind), swappable=kind == "flatxl", **additions)
    with engines.load("onnx") as loaded:
        expected = make(loaded, control_images=[picture()])[0]
    folder = eb.write_bundle(engines, tmp_path / "bundle")
    lora.unlink(), shutil.rmtree(net)
    with eb.open_bundle(folder).load("onnx") as loaded:
        assert np.array_equal(make(loaded, control_images=[picture()])[0], expected)


def test_damage_is_named_and_nothing_is_deleted(bundle):
    plan = bundle / "unet.plan"
    plan.write_bytes(flip(plan.read_bytes()))
    with pytest.raises(eb.DamagedEngineError, match=r"unet\.plan is damaged.*make the bundle again"):
        eb.open_bundle(bundle).load("onnx")
    plan.write_bytes(plan.read_bytes()[:1000])
    with pytest.raises(eb.DamagedEngineError, match="wrong size"):
        eb.open_bundle(bundle)
    edit_json(bundle / "model_index.json", _trt_build={"format": 2})
    with pytest.raises(eb.InputError, match="from a newer trt-build"):
        eb.open_bundle(bundle)


@pytest.mark.parametrize("path", ["../unet.plan", "/unet.plan", "a/../../unet.plan", "..\\unet.plan", "C:unet.plan"])
def test_paths_cannot_point_outside(bundle, path):
    index = bundle / "model_index.json"
    shutil.copy(bundle / "unet.plan", bundle.parent)
    index.write_text(index.read_text().replace('"unet.plan"', json.dumps(path)))
    with pytest.raises(eb.InputError, match="outside the bundle"):
        eb.open_bundle(bundle)


def test_links_cannot_point_outside(bundle):
    (bundle / "unet.plan").symlink_to((bundle / "unet.plan").rename(bundle.parent / "unet.plan"))
    with pytest.raises(eb.InputError, match="outside the bundle"):
        eb.open_bundle(bundle)


def test_a_bundle_that_fails_leaves_nothing(built, shared, model, tmp_path):
    built()
    engines = eb.ensure(eb.Spec(model, gpu="sm89", remote=shared / "cache", allow_unsigned=True))
    engines["unet"].path.write_bytes(b"damaged")
    with pytest.raises(eb.DamagedEngineError, match="unet is damaged in the cache"):
        eb.write_bundle(engines, tmp_path / "bundle")
    assert os.listdir(tmp_path) == ["cache"]


@needs_users
@needs_mounts
@pytest.mark.slow
def test_the_conditions_of_a_docker_image(built, shared, model, bundle, tmp_path):
    """Another user and path, a read-only filesystem, changed timestamps, no home and no network."""
    image, mounted = tmp_path / "image", tmp_path / "mounted"
    image.mkdir()
    eb.ensure(eb.Spec(model, gpu="sm89", remote=shared / "cache", allow_unsigned=True))
    for name, source in {"cache": Store().folder, "model": model, "bundle": bundle}.items():
        shutil.move(source, image / name) if name != "model" else shutil.copytree(source, image / name)
    for path in image.rglob("*"):
        os.utime(path, (0, 2e9 if path.suffix == ".plan" else 0))
    assert_readable_by_all(image / "cache"), assert_readable_by_all(image / "bundle")
    mounted.mkdir()
    mount = 'mount --bind -o ro "$1" "$2" && shift 2 && exec "$@"'
    prefix = [*ALONE, "sh", "-c", mount, "sh", image, mounted, *as_user(65534)]
    env = {"HOME": "/nonexistent", "TRT_BUILD_CACHE": str(mounted / "cache")}
    hit = run_process(mounted / "model", "--gpu", "sm89", "--no-build", "--json", prefix=prefix, env=env)
    assert list(statuses(json.loads(hit.stdout)).values()) == ["cached"] * 4
    program = "import sys, engine_builder as eb; print(*eb.open_bundle(sys.argv[1]).load('onnx').pipeline().components)"
    assert (
        "unet"
        in run_process(mounted / "bundle", command=[sys.executable, "-c", program], prefix=prefix, env=env).stdout
    )


def test_no_flipped_bit_in_the_index_goes_unnoticed(bundle):
    index = bundle / "model_index.json"
    whole = index.read_bytes()
    for place in {*range(0, len(whole), 53), *(whole.index(word) + 1 for word in (b"checksum", b"_trt_build"))}:
        index.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(eb.Error, match="damaged"):
            eb.open_bundle(bundle)


def test_an_index_with_no_checksum_is_checked_against_its_configs(bundle):
    index = json.loads((bundle / "model_index.json").read_text())
    for name in ("checksum", "model", "lora_digests"):
        del index["_trt_build"][name]
    text = json.dumps(index)
    for old, new in [("out_sample", "out_samplf"), ('"height/8"', '"height/9"'), ('"tokens": [', '"tokenr": [')]:
        (bundle / "model_index.json").write_text(text.replace(old, new, 1))
        with pytest.raises(eb.DamagedEngineError):
            eb.open_bundle(bundle)
    (bundle / "model_index.json").write_text(text)
    assert list(eb.open_bundle(bundle)) == list(index["_trt_build"]["parts"])


def test_a_lora_that_is_merged_in_is_recorded(built, model, tmp_path):
    lora = write_kohya(tmp_path / "film.safetensors", lora_pairs())
    folder = eb.write_bundle(built(swappable=True, loras=[(lora, 0.5)]), tmp_path / "bundle")
    recorded = json.loads((folder / "model_index.json").read_text())["_trt_build"]["model"]["loras"]
    assert recorded == [[lora.name, 0.5, 0.5]]
    with pytest.raises(eb.InputError, match=r"merged into .* already"):
        eb.open_bundle(folder, loras=[lora.rename(tmp_path / "renamed.safetensors")]).load("onnx").close()
    with pytest.warns(UserWarning, match="with them its --lora film"):
        eb.open_bundle(folder, model).load("onnx").close()


def test_an_empty_folder_is_filled_where_it_is_and_a_killed_draft_is_cleared(built, tmp_path, monkeypatch):
    for name in ("here", "linked"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "linked")
    for home, name in [(tmp_path / "here", "here"), (tmp_path, "new")]:
        write_json(home / f".{name}.{'0' * 16}.partial/new/model_index.json", {})
    (tmp_path / f"here/.here.{'0' * 16}.partial/moved unet.plan").touch()
    (tmp_path / "here/unet.plan").write_text("half")
    monkeypatch.chdir(tmp_path / "here")
    for out in (".", tmp_path / "link", tmp_path / "new"):
        eb.write_bundle(built(), out)
        assert eb.open_bundle(out) and "unet.plan" in os.listdir(out)
    assert (tmp_path / "link").is_symlink() and not list(tmp_path.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "has_weights"), [((), False), (("--swappable",), True), (("--parts=unet",), True)])
def test_weights_if_needed_gives_a_bundle_that_can_generate(built, shared, model, tmp_path, options, has_weights):
    built(), built(swappable=True)
    words = ("--gpu=sm89", "--cache-dir", shared / "cache", "--no-build", "--weights-if-needed", *options)
    run("bundle", model, *words, "--out", tmp_path / "bundle")
    assert any((tmp_path / "bundle").glob("text_encoder/*.safetensors")) == has_weights
    if has_weights:
        with eb.open_bundle(tmp_path / "bundle").load("onnx") as loaded:
            assert agreement(loaded.pipeline(), stock_pipeline(model), num_inference_steps=1) >= LEAST_PSNR
