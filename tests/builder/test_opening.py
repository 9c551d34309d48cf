"""One request opens its model once, and looks each plan up once."""

import shutil
import time
from unittest import mock

import pytest

import engine_builder as eb
from engine_builder.builder import ensure
from engine_builder.cache import explanation, lookup
from engine_builder.models import add_ons, opener
from tests.support.command import run
from tests.support.models import edit_json, lora_pairs, write_kohya
from tests.support.stages import small_spec


def let_files_settle():
    """A file that was written within the last tick of the clock is never taken to be unchanged."""
    time.sleep(0.1)


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def test_generate_opens_the_model_and_matches_its_lora_once(built, shared, model, tmp_path):
    built(swappable=True)
    write_kohya(tmp_path / "film.safetensors", lora_pairs())
    let_files_settle()
    options = ("--swappable", "--gpu", "sm89", "--cache-dir", shared / "cache", "--no-build", "--runtime", "onnx")
    with spy(opener, "open_checkpoint") as opened, spy(add_ons, "with_loras") as matched:
        run("generate", model, "--prompt", "a <lora:film>", "--size", 64, "--steps", 1, *options, cwd=tmp_path)
    assert (opened.call_count, matched.call_count) == (1, 1)


def test_loading_sees_a_config_that_changed_after_the_lookup(built, model_copy):
    let_files_settle()
    engines = built(model_copy, swappable=True)
    edit_json(model_copy / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    with engines.load("onnx") as loaded:
        assert loaded.checkpoint.settings.scheduler["prediction_type"] == "v_prediction"


def test_loading_repeats_the_warnings_of_a_model_that_is_open_already(built, shared, model, tmp_path):
    built(swappable=True)
    vae = shutil.copytree(model / "vae", tmp_path / "vae")
    edit_json(vae / "config.json", scaling_factor=0.3)
    let_files_settle()
    spec = small_spec(model, swappable=True, vae=vae)
    engines = eb.find(spec, shared / "cache", on_event=lambda event: None)
    with spy(opener, "open_checkpoint") as opened, pytest.warns(UserWarning, match="may be for another family"):
        engines.load("onnx").close()
    assert opened.call_count == 0


def test_a_miss_is_looked_up_once(model):
    spec = small_spec(model, swappable=True, parts="unet")
    with (
        spy(lookup, "lookup") as looked_up,
        mock.patch.object(ensure, "lookup", looked_up),
        mock.patch.object(explanation, "lookup", looked_up),
        pytest.raises(eb.CacheMissError),
    ):
        eb.ensure(spec, build=False)
    assert [job.revision for _, job in (call.args for call in looked_up.call_args_list)].count(None) == 1
