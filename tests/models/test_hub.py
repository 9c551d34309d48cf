import shutil
import socket

import pytest

import engine_builder as eb
from tests.support.command import run, run_json, statuses
from tests.support.models import edit_json, weights_path

CONFIGS = [
    "model_index.json",
    "scheduler/scheduler_config.json",
    "text_encoder/config.json",
    "unet/config.json",
    "vae/config.json",
]


def test_only_needed_files_are_fetched_and_a_hit_needs_no_hub(hub, store, model_copy, tmp_path, monkeypatch):
    shutil.copy(weights_path(model_copy, "vae"), weights_path(model_copy, "vae").with_suffix(".fp16.safetensors"))
    (model_copy / "v1-5-pruned.ckpt").write_bytes(b"large")
    hub.add("owner/model", model_copy, "v2")
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    spec, events = eb.Spec("owner/model", revision="v2", parts="vae_decoder"), []
    assert eb.find(spec) is None and hub.requests == 0
    key = eb.ensure(spec, on_event=events.append)["vae_decoder"].key
    assert sorted(hub.downloads) == sorted([*CONFIGS, "vae/diffusion_pytorch_model.fp16.safetensors"])
    assert [event.fraction for event in events if event.stage == "download" and event.kind == "progress"][-1] == 1
    assert key == eb.explain(eb.Spec(model_copy))["vae_decoder"].key
    hub.requests = 0
    assert statuses(run_json("owner/model", "--revision", "v2", "--parts", "vae_decoder")) == {"vae_decoder": "cached"}
    assert hub.requests == 0
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_swappable_plans_and_dry_runs_fetch_no_weights(hub, store, model):
    hub.add("owner/model", model)
    assert eb.explain(eb.Spec("owner/model"))["unet"].reason == "its weights have not been downloaded"
    assert eb.ensure(eb.Spec("owner/model", swappable=True, parts="vae_encoder"))["vae_encoder"].swappable
    assert sorted(hub.downloads) == CONFIGS


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, model_copy):
    edit_json(model_copy / "unet/config.json", dual_cross_attention=True)
    hub.add("owner/model", model_copy)
    assert "unsupported architecture" in run("owner/model", status=2).stderr
    assert sorted(hub.downloads) == CONFIGS


@pytest.mark.parametrize(
    ("args", "message"), [(["owner/other"], "HF_TOKEN"), (["owner/model", "--revision", "v9"], "no revision 'v9'")]
)
def test_an_unknown_model_is_bad_input(hub, model, args, message):
    hub.add("owner/model", model)
    assert message in run(*args, status=2).stderr


@pytest.mark.parametrize("option", ["--vae", "--controlnet", "--lora"])
def test_a_hub_id_for_an_add_on_is_refused_with_the_command_that_downloads_it(model, tmp_path, option):
    message = run(model, option, "owner/add-on-1.0", status=2, cwd=tmp_path).stderr
    assert f"{option} takes a file" in message and "hf download owner/add-on-1.0 --local-dir add-on-1.0" in message
    assert "hf download" not in run(model, option, "mistyped/add-on.safetensors", status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_an_unreachable_hub_names_the_ways_out(tmp_path, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        message = run("sd15", status=1, env={"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}).stderr
    assert all(way in message for way in ("local copy", "HF_ENDPOINT", "--swappable"))
    assert not (tmp_path / "cache").exists()
