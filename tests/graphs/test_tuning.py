"""Each rewrite keeps the numbers, in ONNX Runtime, and the gain that it is there for, in the builder's list."""

import lzma

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest

from engine_builder.cache.jobs import graph_key, shipped_graph_path
from engine_builder.graphs.passes import tune
from engine_builder.graphs.passes.attention import spell_out_attention
from engine_builder.graphs.passes.token_rows import tokens_as_rows
from engine_builder.models.families.registry import FAMILIES

SMALL = FAMILIES["sd15"].miniature
AXES = {"batch": 3, "width": 72, "height": 104, "tokens": 154}


def exported(part):
    return onnx.load_from_string(lzma.decompress(shipped_graph_path(graph_key(SMALL[part], "fp16")).read_bytes()))


def values_for(network):
    random = np.random.default_rng(0)
    values = {}
    for name, shape in network.weights().items():
        noise = random.normal(size=shape)
        values[name] = (noise / np.prod(shape[1:]) ** 0.5 if len(shape) > 1 else 0.5 + noise / 4).astype(np.float16)
    for tensor in network.inputs("fp16"):
        shape = tensor.shape(AXES)
        value = random.integers(500, size=shape) if tensor.dtype != "fp16" else random.normal(size=shape)
        values[tensor.name] = value.astype({"fp16": np.float16, "fp32": np.float32, "int32": np.int32}[tensor.dtype])
    return values


def run(model, values, joined=None):
    values = values | {
        name: np.concatenate([values[source] for source in weight.sources])[weight.rows]
        for name, weight in (joined or {}).items()
    }
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {
        each.name: values[each.name].reshape(each.shape) if "." in each.name else values[each.name]
        for each in session.get_inputs()
    }
    return [result.astype(np.float32) for result in session.run(None, feeds)]


def rows(graph):
    tokens_as_rows(graph, copy_prompt_per_width=False)


def rows_by_width(graph):
    tokens_as_rows(graph, copy_prompt_per_width=True)


STEPS = [tune.join_siblings, tune.project_linearly, rows, tune.declare_views]


@pytest.mark.parametrize(
    ("part", "steps"),
    [
        ("unet", STEPS),
        ("unet", [tune.project_linearly, rows_by_width]),
        ("unet", [rows, tune.split_gates, tune.declare_views]),
        *((part, [rows, tune.declare_views]) for part in ("text_encoder", "vae_decoder")),
    ],
)
def test_each_pass_changes_the_graph_and_not_the_numbers(part, steps):
    model, values = exported(part), values_for(SMALL[part])
    expected, joined = run(model, values), {}
    graph = gs.import_onnx(model)

    def check(before, after):
        assert before.SerializeToString() != after.SerializeToString()
        for ours, theirs in zip(run(after, values, joined), expected, strict=True):
            assert np.linalg.norm(ours - theirs) < 3e-3 * np.linalg.norm(theirs)

    for step in steps:
        before = gs.export_onnx(graph, ir_version=model.ir_version)
        joined |= step(graph) or {}
        check(before, tuned := gs.export_onnx(graph, ir_version=model.ir_version))
    spelled = spell_out_attention(onnx.load_from_string(tuned.SerializeToString()))
    assert "Attention" not in {node.op_type for node in spelled.graph.node}
    check(tuned, spelled)


def test_a_swappable_graph_takes_each_weight_whole_and_once(tmp_path):
    """Programs with their own runtime join ``sources`` and view the result as ``shape``."""
    onnx.save(exported("unet"), tmp_path / "graph.onnx")
    shapes = SMALL["unet"].weights()
    inputs = tune.tune(tmp_path / "graph.onnx", SMALL["unet"], swappable=True)
    assert sorted(name for each in inputs for name in each.sources) == sorted(shapes)
    assert all(np.prod(each.shape) == sum(np.prod(shapes[name]) for name in each.sources) for each in inputs)
    assert [len(each.sources) for each in inputs if len(each.sources) > 1] == [8, 8]
