"""What a release has stored must open in every later one. The archives and recipes here are never edited."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import engine_builder as eb
from engine_builder.builder import resolution
from engine_builder.cache import jobs
from engine_builder.cli.recipe import read_recipe
from engine_builder.matrix.combinations import expand_matrix
from engine_builder.plans.target import Builder
from tests.doubles.machine import Machine
from tests.released.archives import BAKED_FP8, ORDER, REQUEST, SPLIT_FP8, SWAPPABLE_INT8, unpack, write_shallow_flux
from tests.released.interface import interface
from tests.released.keys import first_requests, keys_of, pretend_rtx, second_requests, write_models
from tests.support.command import run, run_json
from tests.support.models import write_json
from tests.support.soundness import assert_whole

HERE = Path(__file__).parent
RELEASES = {"first": HERE, "second": HERE / "second"}


@pytest.fixture
def stored(tmp_path):
    return unpack("baked", tmp_path / "stored")


def assert_same_image(then, now):
    then, now = (np.asarray(Image.open(path), float) for path in (then, now))
    assert then.std() > 10 and np.mean((then - now) ** 2) < 255**2 / 1e4  # 40 dB


def test_a_format_1_cache_is_whole_and_keeps_its_keys(stored, monkeypatch):
    cache = ("--cache-dir", stored / "cache")
    assert run_json("verify", *cache) == {"checked": 9, "damaged": {}, "skipped": {}, "removed": []}
    assert run_json("gc", *cache)["removed"] == []
    listed = run_json("ls", *cache)["entries"]
    assert [(entry["model"], entry["pinned"]) for entry in listed] == [("model", True)] * 5
    # Another builder or revision rightly gives other keys. Nothing else may.
    monkeypatch.setattr(
        "engine_builder.plans.target.installed_builder", lambda backend: Builder(backend, "1.7.1.116", 13)
    )
    monkeypatch.setattr(jobs, "GRAPH_REVISION", 1)
    monkeypatch.setattr(jobs, "PLAN_REVISION", 1)
    found = set()
    for options in ({}, {"swappable": True, "parts": "text_encoder"}):
        spec = eb.Spec(stored / "bundle", min_size=64, max_size=128, gpu="sm89", exact=True, **options)
        engines = eb.find(spec, stored / "cache")
        assert_whole(engines)
        found |= {engine.key for engine in engines.values()}
    assert found == {entry["key"] for entry in listed}


@pytest.mark.parametrize(
    ("archive", "options"),
    [("baked", ()), ("swappable", ("--control-image", "edges.png")), ("transformer", ()), ("split", ())],
)
def test_a_stored_bundle_gives_the_image_that_it_gave(tmp_path, archive, options):
    folder = unpack(archive, tmp_path / archive)
    assert_whole(eb.open_bundle(folder / "bundle"))
    run("generate", "bundle", *ORDER, *options, "--out", "now.png", cwd=folder)
    assert_same_image(folder / "image.png", folder / "now.png")


@pytest.mark.parametrize(
    ("archive", "options", "image"),
    [
        ("baked", (), "image.png"),
        ("swappable", ("--swappable", "--controlnet=bundle/controlnet", "--control-image=edges.png"), "image.png"),
        ("transformer", SWAPPABLE_INT8, "image.png"),
        ("transformer", BAKED_FP8, "baked.png"),
        ("split", SPLIT_FP8, "image.png"),
    ],
)
def test_a_stored_cache_gives_the_image_that_it_gave(tmp_path, archive, options, image):
    """Without its own section, a bundle is the diffusers folder that the cache was built for."""
    folder = unpack(archive, tmp_path / archive)
    index = json.loads((folder / "bundle/model_index.json").read_text())
    del index["_trt_build"]
    write_json(folder / "bundle/model_index.json", index)
    pretend_rtx(folder)
    assert run_json("verify", "--cache-dir", folder / "cache")["damaged"] == {}
    run("generate", "bundle", *ORDER, *REQUEST, "--no-build", *options, "--out", "now.png", cwd=folder)
    assert_same_image(folder / image, folder / "now.png")


@pytest.fixture(scope="module")
def key_models(tmp_path_factory, shared):
    folder = tmp_path_factory.mktemp("keys")
    write_models(folder, shared)
    return folder


@pytest.mark.parametrize(
    ("release", "requests", "plan_revision"), [("first", first_requests, 1), ("second", second_requests, 2)]
)
def test_every_released_key_stands(key_models, tmp_path, monkeypatch, release, requests, plan_revision):
    monkeypatch.setattr(jobs, "GRAPH_REVISION", 1)
    current_job = resolution._make_job

    def released_job(*args):
        """Take the job by which that release's plan is looked up, in place of today's."""
        job = current_job(*args)
        released, is_split = job.released_jobs, job.split_weights and not job.accepts_unsplit
        return next(job for job in released if job.revision == plan_revision and job.split_weights == is_split)

    monkeypatch.setattr(resolution, "_make_job", released_job)
    with Machine(tmp_path / "machine", tmp_path / "recordings", monkeypatch) as machine:
        keys = keys_of(requests(), machine, key_models, monkeypatch)
    assert keys == json.loads((RELEASES[release] / "keys.json").read_text())


def test_every_name_flag_route_and_field_that_the_docs_show_stands(tmp_path):
    assert set((HERE / "interface.txt").read_text().splitlines()) - interface(tmp_path) == set()


def test_stored_block_plans_open_and_are_misses_that_say_why(tmp_path):
    folder = unpack("blocks", tmp_path / "blocks")
    cache = ("--cache-dir", folder / "cache")
    assert run_json("verify", *cache) == {"checked": 4, "damaged": {}, "skipped": {}, "removed": []}
    assert run_json("gc", *cache)["removed"] == []
    listed = {entry["part"]: entry["key"] for entry in run_json("ls", *cache)["entries"] if entry["pinned"]}
    assert listed.keys() == {"FluxTransformerBlock", "FluxSingleTransformerBlock"}
    write_shallow_flux(folder)
    explained = run_json("why", "model", *REQUEST, "--blocks", cwd=folder)["engines"]
    assert not any(why["hit"] for why in explained.values())
    for part, key in listed.items():
        assert explained[part]["nearest"] == key and "more memory than a GPU has" in explained[part]["reason"]


def test_recipes_keep_their_meaning():
    assert eb.Spec(**read_recipe(HERE / "recipe.toml")) == eb.Spec(
        "sd15",
        min_size=256,
        opt_size=(768, 512),
        max_size=1024,
        batch=4,
        any_driver=True,
        loras=[(str(HERE / "film.safetensors"), 0.8)],
        parts=["unet", "vae_decoder"],
    )
    cells = expand_matrix(read_recipe(HERE / "matrix.toml"))
    assert len(cells) == 8 and cells[-1].gpu_type == "A100"
    assert cells[0].spec == eb.Spec("sd15", ranges=[512], exact=True, precision="fp16", backend="rtx", gpu="sm86,sm89")


def test_released_plans_serve_wherever_nothing_is_built_and_a_build_says_why_it_replaces_them(stored, monkeypatch):
    monkeypatch.setattr(
        "engine_builder.plans.target.installed_builder", lambda backend: Builder(backend, "1.7.1.116", 13)
    )
    spec = eb.Spec(stored / "bundle", parts="text_encoder", min_size=64, max_size=128, gpu="sm89")
    cache = stored / "cache"
    old = eb.find(spec, cache)["text_encoder"].key
    assert eb.ensure(spec, cache, build=False)["text_encoder"].key == old
    why = eb.explain(spec, cache)["text_encoder"]
    assert (why.hit, why.nearest, list(map(str, why.differences))) == (False, old, ["plan revision 1 -> 4"])
    remote = dataclasses.replace(spec, remote=str(stored / "remote"), allow_unsigned=True)
    assert eb.push(remote, cache) == {"text_encoder": True}
    assert eb.ensure(remote, stored / "other", build=False)["text_encoder"].key == old
    monkeypatch.undo()
    events = []
    new = eb.ensure(spec, cache, on_event=events.append)["text_encoder"]
    assert new.status == "built" and eb.find(spec, cache)["text_encoder"].key == new.key != old
    assert "fewer kernels" in why.reason and any(event.message.startswith("building: ") for event in events)
