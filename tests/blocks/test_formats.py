"""Layers in the formats that hosts store. The builder's own list of kernels says what they are multiplied in."""

import pytest
import torch

import engine_builder as eb
from engine_builder.builder import compile as compiling
from engine_builder.builder.steps import GRAPH_FILE
from engine_builder.core.events import SILENT
from engine_builder.diagnostics.inspection import _compile_and_count
from engine_builder.graphs.capture.capture import capture
from engine_builder.pipelines.blocks.forms import forms_of
from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.jobs import block_jobs
from engine_builder.plans.cards import card_named
from engine_builder.plans.target import choose_target
from engine_builder.weights.layer_format import LayerFormat

FORMATS = {
    "int8": (LayerFormat("int8", has_one_scale=True), "Int8"),
    "convrot": (LayerFormat("int8", rotation_size=256), "Int8"),
    "plain fp8": (LayerFormat("fp8", has_one_scale=True), "FP8"),
    "scaled fp8": (LayerFormat("fp8", has_one_scale=True, has_input_scale=True), "FP8"),
    "nvfp4": (LayerFormat("nvfp4", has_one_scale=True), "FP4"),
}


@pytest.fixture(scope="module")
def captured():
    block = HostBlock(torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 512)))
    block.module.bfloat16()
    block.describe()
    call = block.describe_call(block.flatten((torch.zeros(2, 256, 512, dtype=torch.bfloat16),), {}))
    result = capture(call)
    return call, result, result.shape_rules.fit(call.leaves).axes


def forms_for(captured, layer_format, card, **changes):
    call, dense, axes = captured
    call = call._replace(formats=dict.fromkeys(dense.linears, layer_format) if layer_format else {}, **changes)
    return forms_of(dense, call, axes, card_named(card))


@pytest.mark.parametrize("name", FORMATS)
def test_both_factors_of_each_product_keep_the_stored_type(captured, name, tmp_path, monkeypatch):
    layer_format, type_name = FORMATS[name]
    axes, spec = captured[2], eb.Spec("block", gpu="sm120")
    as_stored = forms_for(captured, layer_format, "rtx5090")[-1]
    (job,) = block_jobs("block", as_stored, axes, spec, choose_target(spec))
    builds, compile_plan = [], compiling.compile_plan
    monkeypatch.setattr(compiling, "compile_plan", lambda *args: builds.append(compile_plan(*args)) or builds[-1])
    (tmp_path / GRAPH_FILE).write_bytes(job.captured_graph)
    counts = _compile_and_count(SILENT, job, axes, card_named("rtx5090"), tmp_path)
    kernels = [line for line in builds[0].listings[-1].splitlines() if "LayerType" in line]
    for weight in as_stored.formats:
        (reader,) = [line for line in kernels if f"{weight}:{job.quantization}," in line]
        assert reader.partition("Outputs")[0].count(f"Datatype: {type_name}") >= 2, reader
    assert counts.flops_in_8_bits == 2 * 2 * (2 * 256) * 512 * 1024


@pytest.mark.parametrize(
    ("stored", "card", "allows_int8", "arithmetics"),
    [
        (None, "rtx4090", False, ["fp16 sums", "bf16"]),
        (None, "h100", False, ["bf16"]),
        (None, "rtx3090", True, ["int8", "fp16 sums", "bf16"]),
        ("scaled fp8", "rtx4090", False, ["int8", "fp8"]),
        ("scaled fp8", "l40s", False, ["fp8"]),
        ("convrot", "rtx4090", True, ["int8"]),
    ],
)
def test_a_card_gets_the_arithmetics_that_it_gains_from(captured, stored, card, allows_int8, arithmetics):
    forms = forms_for(captured, stored and FORMATS[stored][0], card, allows_int8=allows_int8)
    assert list(map(str, forms)) == arithmetics
