"""What a model needs of a GPU's memory, and what would fit."""

import json
import math
import shutil
import sys

import pytest
import torch

import engine_builder as eb
from engine_builder.cache.store import Store
from engine_builder.core.events import DISCARD
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import Size
from engine_builder.pipelines.blocks.prebuild import prebuild
from engine_builder.runtime.memory_estimate import estimate_memory
from tests.benchmarks.fit import Case, builder_and_estimate
from tests.support.command import run, run_json, run_process
from tests.support.other_pipelines import other_folder
from tests.support.transformers import stock

FLUX = eb.Spec("flux-dev", swappable=True, gpu="sm89")


def write_fp8_flux(path):
    """A sparse file, which takes no room."""
    header, end = {}, 0
    for name, shape in FAMILIES["flux-dev"].networks["transformer"].weights().items():
        header[name] = {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [end, end := end + math.prod(shape)]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


@pytest.mark.parametrize(
    "case",
    [Case("flux-dev", "vae_decoder"), pytest.param(Case("flux-dev", "transformer"), marks=pytest.mark.slow)],
)
def test_the_estimate_is_a_little_above_the_builders_figure(case, store):
    figures = builder_and_estimate(case, store)
    assert figures.builder_bytes <= figures.estimated_bytes <= 1.2 * figures.builder_bytes


@pytest.mark.parametrize(
    ("vram", "way", "offered"),
    [
        ("48GB", "resident", []),
        ("32GB", "encoders_leave", [(None, "encoders_leave"), ("fp8", "resident")]),
        ("16GB", "offloaded", [(None, "offloaded"), ("fp8", "encoders_leave")]),
        ("12GB", "offloaded", [(None, "offloaded")]),
        ("2GB", None, []),
    ],
)
def test_what_flux_is_offered_with_each_amount_of_memory(vram, way, offered):
    verdict = eb.explain(FLUX, vram=vram).memory
    assert (verdict.way, verdict.fits) == (way, way == "resident")
    assert [(option.precision, option.way) for option in verdict.fitting_alternatives() if not verdict.fits] == offered
    assert ("It fits in" if verdict.fits else "It does not fit in") in str(verdict)


def test_weights_are_those_of_the_torch_modules_and_working_memory_grows_with_the_call():
    explanations = eb.explain(FLUX)
    for part, network in FAMILIES["flux-dev"].networks.items():
        with torch.device("meta"):
            assert explanations[part].weight_bytes == 2 * sum(map(torch.numel, network.module().parameters()))
    assert explanations.memory.fits is None and "--vram" in str(explanations.memory)
    checkpoint = FAMILIES["flux-dev"].published("flux-dev")
    one = estimate_memory(FLUX, checkpoint).parts
    four = estimate_memory(FLUX, checkpoint, images=4).parts
    assert four["transformer"].working_bytes == pytest.approx(4 * one["transformer"].working_bytes, rel=0.01)
    assert four["vae_decoder"] == one["vae_decoder"]  # It takes one image a call.
    ranges = eb.explain(eb.Spec("flux-dev", swappable=True, gpu="sm89", ranges=["512", "512:1536:2048"])).memory
    assert ranges.working_bytes == estimate_memory(FLUX, checkpoint, size=Size(1536, 1536)).working_bytes


def test_the_verdict_is_for_this_gpu_and_offers_only_what_it_can_run(machine):
    machine.set(gpus=[machine.state["gpus"][0] | {"name": "RTX 3090", "major": 8, "minor": 6}])
    verdict = eb.explain(eb.Spec("flux-dev", swappable=True)).memory
    assert (verdict.gpu, verdict.fits) == ("RTX 3090", False)
    assert {option.precision for option in verdict.alternatives} == {None, "int8"}
    assert eb.explain(eb.Spec("sd15", swappable=True)).memory.fits
    assert "offloaded" not in {option.way for option in eb.explain(eb.Spec("sdxl")).memory.alternatives}


def test_an_fp8_file_is_not_widened_in_silence(tmp_path):
    (tmp_path / "models").mkdir()
    path = write_fp8_flux(tmp_path / "models/flux-fp8.safetensors")
    result = run(path, "--swappable", "--dry-run", "--vram=16GB")
    assert "stored in FP8, and its plan widens them to bf16, which takes 23.8 GB" in result.stderr
    assert "With --precision fp8 they stay in 8 bits, and take 12.0 GB" in result.stderr
    assert "FP8 weights of transformer" in result.stdout
    narrow = run(path, "--swappable", "--dry-run", "--precision=fp8")
    assert "widen" not in narrow.stdout + narrow.stderr
    table = run(path.parent, "--dry-run", "--vram=12GB").stdout
    assert "33.7 GB*" in table and "* FP8 weights are widened" in table and "only on block plans" in table
    (row,) = run_json(path.parent, "--dry-run", "--vram=12GB")["memory"]
    assert (row["model"], row["way"], row["widened_parts"]) == (str(path), "offloaded", ["transformer"])


def test_a_model_on_block_plans_has_the_weights_that_diffusers_loads(shared):
    folder = other_folder(shared, "z-image")
    estimate = prebuild(eb.Spec(folder, opt_size=256), Store(shared / "cache"), DISCARD).memory
    pipe = stock(folder).to(torch.bfloat16)
    for name in ("transformer", "text_encoder", "vae"):
        loaded_bytes = sum(value.nbytes for value in getattr(pipe, name).state_dict().values())
        assert estimate.parts[name].weight_bytes == pytest.approx(loaded_bytes, rel=0.01)
    assert [name for name, part in estimate.parts.items() if part.is_text_encoder] == ["text_encoder"]
    assert estimate.in_8_bits.weight_bytes < estimate.weight_bytes and estimate.width == 256


@pytest.mark.slow
def test_a_dry_run_of_block_plans_has_a_verdict(shared):
    memory = run_json(other_folder(shared, "z-image"), "--opt=64", "--dry-run", "--vram=1GB")["memory"]
    assert memory["fits"] and memory["width"] == 64


@pytest.mark.slow
def test_a_scan_gives_the_memory_of_a_transformer_of_no_named_family(shared, tmp_path):
    folder = shutil.copytree(other_folder(shared, "z-image"), tmp_path / "models/diffusers/painter")
    shutil.rmtree(shutil.copytree(folder, folder.with_name("torn")) / "transformer")
    cache = ("--cache-dir", shared / "cache")
    scanned = run_json(tmp_path / "models", "--dry-run", "--vram=12GB", *cache, status=1)
    assert [file["kind"] for file in scanned["files"]] == ["pipeline", "bad"]
    (row,) = scanned["memory"]
    assert row["fits"] and row["weight_bytes"] == run_json(folder, "--dry-run", *cache)["memory"]["weight_bytes"]
    assert "has no transformer/config.json" in run(folder.with_name("torn"), status=2).stderr


def test_vram_is_used_or_refused():
    assert "Write it as" in run("sd15", "--dry-run", "--vram=12", status=2).stderr
    assert "Write it as" in run("sd15", "--dry-run", "--vram=0", status=2).stderr
    assert "Add --dry-run" in run("sd15", "--vram=12GB", status=2).stderr


def test_a_verdict_imports_no_heavy_library(tmp_path):
    write_fp8_flux(tmp_path / "flux.safetensors")
    command = [sys.executable, "-X", "importtime", "-m", "engine_builder"]
    result = run_process("flux", "--swappable", "--dry-run", "--vram=12GB", "--models-dir", tmp_path, command=command)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "with offloading" in result.stdout and "msgspec" in imported
    assert not imported & {"torch", "diffusers", "transformers", "onnx", "tensorrt_rtx", "huggingface_hub", "numpy"}
