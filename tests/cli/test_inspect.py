"""``inspect`` on real builds of a small model, which also holds each gain of the tuning."""

import lzma
import re
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import engine_builder as eb
from engine_builder.builder import compile as compiling
from engine_builder.builder.kernels import count_by_kind, read_kernels
from engine_builder.builder.resolution import resolve
from engine_builder.builder.steps import GRAPH_FILE, compile_graph
from engine_builder.cache.jobs import shipped_graph_path
from engine_builder.core.events import Reporter
from engine_builder.core.files import no_memo
from engine_builder.diagnostics.inspection import copies_for_attention
from engine_builder.diagnostics.random_models import write_random_model
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.flat_module import FlatModule
from engine_builder.models.opener import ModelOpener
from tests.support.command import run, run_json

FAMILY = FAMILIES["sd15"]
OPTIONS = ("--parts", "unet", "--gpu", "sm89", "--min", 64, "--opt", 256, "--max", 512, "--batch", 2)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    checkpoint = replace(FAMILY.published("small"), networks=FAMILY.miniature)
    return write_random_model(checkpoint, tmp_path_factory.mktemp("small"), 0)


def compiled_here(small, folder, monkeypatch, **options):
    """A real build of one part in this process. Returns its list of kernels, and its warnings."""
    spec = eb.Spec(small, gpu="sm89", swappable=True, **{"parts": "unet", "opt_size": 256, **options})
    (job,) = resolve(spec, ModelOpener(no_memo), download=False).jobs.values()
    (folder / GRAPH_FILE).write_bytes(lzma.decompress(shipped_graph_path(job.graph_key).read_bytes()))
    results, events, original = [], [], compiling.compile_plan
    monkeypatch.setattr(compiling, "compile_plan", lambda *args: results.append(original(*args)) or results[-1])
    compile_graph(Reporter(events.append), job, folder, folder, {})
    return results[0].listings[-1], [event.message for event in events if event.kind == "warning"]


@pytest.mark.slow
def test_counts_and_gains(small, tmp_path, monkeypatch):
    result = run_json("inspect", small, *OPTIONS, "--size", "512x384", "--against", "swappable")
    baked, swappable = result["parts"]["unet"], result["against"]["unet"]
    assert "predicted" in result["note"] and run_json("ls")["entries"] == []
    network, axes = FAMILY.miniature["unet"], {"batch": 2, "width": 512, "height": 384, "tokens": 77}
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        FlatModule(network)(*(torch.zeros(tensor.shape(axes), device="meta") for tensor in network.inputs("fp32")))
    for each in (baked, swappable):
        assert each["shape"] == axes and each["flops"] == counter.get_total_flops()
        assert (each["fused_attention"], each["unfused_attention"], each["attention_copies"]) == (8, 0, 0)
        assert each["kernels"] == sum(each["kinds"].values()) and each["activation_bytes"] > 0
    assert swappable["weight_copies"] == 0
    assert swappable["bytes_moved"] / baked["bytes_moved"] < 1.25
    unsplit = run_json("inspect", small, *OPTIONS, "--size=512x384", "--swappable", "--no-split-weights")["parts"][
        "unet"
    ]
    assert swappable["bytes_moved"] < 0.97 * unsplit["bytes_moved"] and unsplit["weight_copies"] == 0
    assert swappable["activation_bytes"] <= unsplit["activation_bytes"]  # only the full-size model peaks in its gates
    # The same graph as it was exported, with the operator.
    monkeypatch.setattr("engine_builder.graphs.passes.tune.project_linearly", lambda graph: None)
    monkeypatch.setattr("engine_builder.graphs.passes.tune.tokens_as_rows", lambda graph, copy_prompt_per_width: None)
    monkeypatch.setattr(compiling, "spell_out_attention", lambda model, math: model)
    dynamic = read_kernels(compiled_here(small, tmp_path, monkeypatch)[0])
    assert len(copies_for_attention(dynamic)) == 4 * 8 and swappable["kernels"] <= len(dynamic) - 4 * 8
    static = read_kernels(compiled_here(small, tmp_path, monkeypatch, static=True, opt_size="512x384")[0])
    assert swappable["bytes_moved"] < sum(kernel.bytes for kernel in static)


def test_a_plan_of_two_profiles_has_no_copies_either(small, tmp_path, monkeypatch):
    listing, warnings = compiled_here(small, tmp_path, monkeypatch, opt_size=None, ranges=["64:96:128", "128:160:192"])
    assert warnings == [] and copies_for_attention(read_kernels(listing)) == []


def test_a_step_is_predicted_for_the_card_that_is_named(small):
    results = {
        card: run_json("inspect", small, "--parts=unet", "--swappable", "--static", "--opt=512", "--card", card)
        for card in ("rtx3060", "rtx4090")
    }
    for card, result in results.items():
        predicted = result["predicted"]
        ours, theirs = (sum(predicted[side].values()) for side in ("plans", "host"))
        assert predicted["card"] == card and predicted["speedup"] == pytest.approx(theirs / ours)
        assert set(predicted["host"]) == {"products_ms", "attention_ms", "glue_ms"}
    slow, fast = (result["predicted"]["host"]["glue_ms"] for result in results.values())
    assert slow / fast == pytest.approx(1008 / 360), "NVIDIA gives these bandwidths"
    assert "rtx4090" in run("inspect", small, "--card=voodoo", status=2).stderr


def test_the_table_and_bad_input(small):
    shown = run("inspect", small, "--parts", "text_encoder", "--swappable", "--static", "--against", "sm86").stdout
    assert re.search("Fused attention +2 ", shown) and "Ratio" in shown and "times are predicted" in shown
    for args, message in {("--against", "quick"): "--against", ("--size", "1024"): "outside 64..512"}.items():
        assert message in run("inspect", small, *OPTIONS, *args, status=2).stderr


def test_the_parser_on_a_recorded_log():
    """TensorRT-RTX 1.7.1 logged it for the start of SD 1.5's UNet, as exported and swappable, at 2 x 64 x 64."""
    kernels = read_kernels(lzma.decompress(Path(__file__).with_name("kernels.txt.xz").read_bytes()).decode())
    assert (len(kernels), count_by_kind(kernels)["attention"], count_by_kind(kernels)["convolution"]) == (121, 6, 16)
    assert (kernels[0].kind, kernels[0].reads, kernels[0].bytes) == ("copy", ("conv_in.weight",), 2 * 2 * 320 * 4 * 9)
    assert round(sum(kernel.bytes for kernel in kernels) / 1e6) == 1279


def test_the_bias_of_a_square_layer_is_not_taken_for_its_input():
    def tensors(*shapes):
        return ", ".join(f"{{ Name: t, Dimensions: [{shape}], Datatype: Half }}" for shape in shapes)

    inputs, outputs = tensors("1,5120", "32760,5120", "5120,5120"), tensors("32760,5120")
    log = f"Name: __myl_FcAdd_myl0_8, LayerType: runtime_fusion, Inputs: [ {inputs}], Outputs: [ {outputs}]"
    assert [kernel.flops for kernel in read_kernels(log)] == [2 * 32760 * 5120 * 5120]


@pytest.mark.parametrize("log", ["", "Layers:\nconv_in\nconv_out", "Layers:\nName: a, LayerType: kgen, In: []"])
def test_a_log_in_another_form_is_named(log):
    with pytest.raises(eb.BuildError, match="does not list its kernels in a form"):
        read_kernels(log)


def test_a_log_that_cannot_be_read_fails_no_build(small, tmp_path, monkeypatch):
    """The operator is used then, for which a finished build is the proof."""
    monkeypatch.setattr(compiling, "read_kernels", lambda log: read_kernels(""))
    listing, warnings = compiled_here(small, tmp_path, monkeypatch, parts="text_encoder")
    assert warnings == [] and count_by_kind(read_kernels(listing))["attention"] == 2
    assert "Softmax" not in listing
