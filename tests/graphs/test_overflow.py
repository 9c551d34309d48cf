"""Overflow in fp16 is seen without a GPU, and attention is given to TensorRT in a form that avoids it."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from engine_builder.diagnostics.overflow import measure_ranges
from engine_builder.graphs.passes.attention import AttentionMath, spell_out_attention
from engine_builder.models.families.registry import FAMILIES
from engine_builder.runtime.reference import example_inputs
from tests.support.models import edit_weights
from tests.support.true_fp16 import rounded

AXES = {"batch": 1, "width": 64, "height": 64, "tokens": 77}
BLOCK = "mid_block.attentions.0.transformer_blocks.0"


def unet_ranges(built, model, **options):
    engines = built(model, swappable=True, parts="unet", **options)
    engine = engines["unet"]
    with engines.load("onnx") as loaded:
        weights = loaded.checkpoint.weights["unet"]
    return measure_ranges(engine, weights, example_inputs(engine.network, "fp16", AXES, torch.device("cpu")))


def magnify(model, factor, *names):
    def change(weights):
        return weights | {name: weights[name] * factor for name in names}

    edit_weights(model, "unet", change)


def test_scores_inside_attention_are_watched(built, model, model_copy):
    assert unet_ranges(built, model).first_overflow is None
    magnify(model_copy, 1000, f"{BLOCK}.attn1.to_q.weight", f"{BLOCK}.attn1.to_k.weight")
    ranges = unet_ranges(built, model_copy)
    assert ranges.first_overflow.operator == "MatMul" and ranges.first_overflow.layer.startswith(f"{BLOCK}.attn1")
    assert ranges.first_overflow.value > 65504 and ranges.headroom < 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_an_8_bit_layer_is_watched(built, model_copy, precision):
    assert unet_ranges(built, model_copy, precision=precision).first_overflow is None
    magnify(model_copy, 1000, f"{BLOCK}.ff.net.2.weight")
    magnify(model_copy, 30, f"{BLOCK}.ff.net.0.proj.weight")
    assert unet_ranges(built, model_copy, precision=precision).first_overflow.layer == f"{BLOCK}.ff.net.2"


def attention_model():
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, [1, 2, 8, 64]) for name in "qkvy"]
    node = helper.make_node("Attention", ["q", "k", "v"], ["y"], "attention", scale=64**-0.5)
    graph = helper.make_graph([node], "attention", values[:3], values[3:])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)


@pytest.mark.parametrize(
    ("math", "magnitude"),
    [(AttentionMath(), 50), (AttentionMath(sums_in_fp32=True), 50), (AttentionMath(score_scale=1 / 64), 200)],
    ids=["scaled first", "summed in fp32", "scaled scores"],
)
def test_large_scores_stay_finite_in_true_fp16(math, magnitude):
    """Each token matches itself, with a score of about 20,000, or of 320,000 at the larger magnitude."""
    generator = torch.Generator().manual_seed(0)
    query, value = torch.randn(2, 1, 2, 8, 64, generator=generator).half().float()
    query = (query * magnitude).half().float()
    expected = torch.nn.functional.scaled_dot_product_attention(query, query, value)
    assert (query @ query.mT).max() > 65504

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = rounded(spell_out_attention(attention_model(), math))
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (result,) = session.run(None, {"q": query.numpy(), "k": query.numpy(), "v": value.numpy()})
    assert np.allclose(result, expected, atol=2e-3)


def test_only_sd_2_sums_attention_in_fp32():
    needs = {alias for alias, family in FAMILIES.items() if family.networks[family.DENOISER].needs_fp32_attention}
    assert needs == {"sd21"}
