"""Block plans are entries like any other, and can be built ahead from a model's configs."""

import shutil

import diffusers
import pytest
import torch

from engine_builder.cache.store import Store
from tests.support.blocks import calls_on_plans, stack_of
from tests.support.command import run, run_json, statuses
from tests.support.denoisers import noise, relative_error
from tests.support.other_pipelines import other_folder
from tests.support.stages import stages_here
from tests.support.transformers import folder_of

STATES = noise(2, 7, 32)
OPTIONS = ("--opt=32", "--gpu=sm89", "--precision=fp32")


def residual(block, x):
    return x + block.linear(x)


def quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def without_weights(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"))


def test_the_commands_of_the_cache_treat_it_as_any_other_entry(accelerate, tmp_path):
    cache = tmp_path / "cache"

    def status(**options):
        model = stack_of(residual)
        with accelerate(model, cache_dir=cache, **options) as handle:
            model(STATES)
        return handle.report().blocks[0].status

    with pytest.warns(UserWarning, match="it has no plan: Stack is not in the cache"):
        assert status(build=False) is None
    assert (status(), status(build=False)) == ("built", "cached")
    (entry,) = run_json("ls")["entries"]
    assert (entry["model"], entry["part"], entry["kind"]) == ("Stack", "Computing", "plan")
    run("pin", "Stack")
    run("gc", "--max-size=0")
    assert status() == "cached"

    (plan,) = Store(cache).blobs.glob("*.plan")
    plan.write_bytes(plan.read_bytes()[::-1])
    assert "1 damaged" in run("verify", status=1).stdout
    assert status() == "built"


def test_plans_that_are_built_from_configs_serve_the_real_pipeline_through_a_remote(accelerate, shared, tmp_path):
    folder = other_folder(shared, "wan")
    configs = without_weights(folder, tmp_path / "configs")
    remote = ("--remote", tmp_path / "remote", "--allow-unsigned")
    with stages_here():
        pushed = statuses(run_json("push", configs, *OPTIONS, "--frames=1", *remote))
    assert {part.partition("#")[0] for part in pushed} == {"WanTransformerBlock", "WanDecoder3d", "WanEncoder3d"}
    assert set(pushed.values()) == {"pushed"}

    pipe = quiet(diffusers.DiffusionPipeline.from_pretrained(folder))

    def draw():
        sizes = {"height": 48, "width": 32, "num_frames": 5, "num_inference_steps": 4, "max_sequence_length": 16}
        return pipe("a barn", **sizes, output_type="latent", generator=torch.Generator().manual_seed(0)).frames

    expected = draw()
    handle = accelerate(
        pipe, cache_dir=tmp_path / "other", build=False, vae=False, remote=tmp_path / "remote", allow_unsigned=True
    )
    assert relative_error(draw(), expected) < 1e-4
    assert calls_on_plans(handle) == 16
    assert [(row.denoiser, row.status) for row in handle.report().blocks] == [
        ("transformer", "pulled"),
        ("transformer_2", "pulled"),
    ]


@pytest.mark.slow
def test_a_hub_model_is_built_with_no_download_of_weights(accelerate, shared, hub, tmp_path):
    folder = other_folder(shared, "z-image")
    hub.add("someone/z-image", folder)
    with stages_here():
        assert set(statuses(run_json("someone/z-image", *OPTIONS)).values()) == {"built"}
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert "There is nothing to build" in run("someone/z-image", *OPTIONS, "--dry-run").stdout

    pipe = quiet(diffusers.DiffusionPipeline.from_pretrained(folder))
    handle = accelerate(pipe, cache_dir=tmp_path / "cache", build=False)
    for prompts, guidance in [(["a barn"], 0.0), (["a barn", "a barn in a field of red flowers, at dawn"], 4.0)]:
        pipe(prompts, height=64, width=48, num_inference_steps=1, guidance_scale=guidance, output_type="latent")
    assert calls_on_plans(handle) == 10


@pytest.mark.slow
def test_a_named_family_gets_block_plans_when_asked_and_inspect_counts_them(accelerate, shared, tmp_path):
    folder = folder_of(shared, "schnell")
    options = ("--blocks", "--opt=64", "--gpu=sm89", "--precision=fp8")
    with stages_here():
        built = statuses(run_json(folder, *options))
    # Two blocks of two pieces, in INT8 and FP8, and in two 16-bit forms for LoRAs
    assert sum(part.startswith("Flux") for part in built) == 2 * 2 * (2 + 2)
    pipe = quiet(diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16))
    handle = accelerate(pipe, precision="fp8", cache_dir=tmp_path / "cache", build=False)
    pipe("a barn", height=48, width=80, num_inference_steps=1, output_type="latent")
    assert calls_on_plans(handle) == 4
    inspected = run_json("inspect", folder, *options, "--card=l40s")
    assert inspected["predicted"]["arithmetic"] == "fp8" and inspected["predicted"]["speedup"] > 0
    for counts in inspected["parts"].values():
        assert (counts["layers"], counts["weight_copies"]) == (2, 0)
        assert counts["flops_in_8_bits"] > 0.95 * counts["linear_flops"]


def test_code_in_a_models_folder_is_never_run(shared, tmp_path):
    folder = without_weights(other_folder(shared, "wan"), tmp_path / "model")
    marker = tmp_path / "ran"
    (folder / "transformer/custom.py").write_text(f"open({str(marker)!r}, 'w')")
    index = folder / "model_index.json"
    index.write_text(index.read_text().replace('"diffusers",\n    "WanTransformer3DModel"', '"custom", "Custom"', 1))
    assert "runs no code from a model" in run(folder, *OPTIONS, status=2).stderr
    assert not marker.exists()


def test_an_option_that_block_plans_lack_is_refused_by_name(shared):
    assert "--static does not apply" in run(other_folder(shared, "wan"), *OPTIONS, "--static", status=2).stderr
