import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx.reference import ReferenceEvaluator

from engine_builder.graphs.passes.attention import allow_unfused_attention, expects_fused_attention
from engine_builder.graphs.passes.clean import (
    drop_dead_nodes,
    drop_no_ops,
    fold_constants,
    merge_duplicates,
    promote_concats,
    split_sequences,
)

X = "float[1,2,4] x"


def parse(body, inputs=X, outputs="float[1,2,4] y"):
    text = f'<ir_version: 10, opset_import: ["": 23]> g ({inputs}) => ({outputs}) {{ {body} }}'
    return gs.import_onnx(onnx.parser.parse_model(text))


def feeds(graph):
    random = np.random.default_rng(0)
    return {tensor.name: random.normal(size=tensor.shape).astype(np.float32) for tensor in graph.inputs}


def run(graph, values):
    return ReferenceEvaluator(gs.export_onnx(graph.cleanup().toposort())).run(None, values)


@pytest.mark.parametrize(
    ("rewrite", "body", "left"),
    [
        (fold_constants, "a = Constant<value_floats = [1.0, 2.0, 3.0, 4.0]>() y = Mul(x, a)", "Mul"),
        (fold_constants, "a = Constant<value = float {2}>() b = Exp(a) y = Mul(x, b)", "Mul"),
        (
            drop_no_ops,
            "a = Cast<to=1>(x) b = Identity(a) one = Constant<value = float {1}>() c = Div(b, one) y = Relu(c)",
            "Relu",
        ),
        (
            drop_no_ops,
            "a = Cast<to=10>(x) b = Cast<to=1>(a) two = Constant<value = float {2}>() c = Div(b, two) y = Identity(c)",
            "Cast Cast Div Identity",
        ),
        (merge_duplicates, "a = Relu(x) b = Relu(x) c = Exp(a) d = Exp(b) y = Add(c, d)", "Relu Exp Add"),
        (merge_duplicates, "a = Softmax<axis=1>(x) b = Softmax<axis=2>(x) y = Add(a, b)", "Softmax Softmax Add"),
        (
            split_sequences,
            "n = Constant<value = int64 {2}>() i = Constant<value = int64 {0}>() j = Constant<value = int64 {1}>() "
            "s = SplitToSequence<axis=-1>(x, n) b = SequenceAt(s, j) a = SequenceAt(s, i) y = Concat<axis=-1>(b, a)",
            "Split Concat",
        ),
    ],
)
def test_a_pass_leaves_these_nodes_and_the_same_result(rewrite, body, left):
    graph = parse(body)
    expected = run(graph, feeds(graph))
    if rewrite is not fold_constants:
        fold_constants(graph)
    rewrite(graph)
    np.testing.assert_allclose(run(graph, feeds(graph)), expected, rtol=1e-6)
    assert [node.op for node in graph.nodes] == left.split()


def test_a_concat_of_two_types_gets_a_cast():
    graph = parse("y = Concat<axis=0>(x, h)", f"{X}, float16[1,2,4] h", "float[2,2,4] y")
    assert promote_concats(graph) == 1
    onnx.checker.check_model(gs.export_onnx(graph.toposort()), full_check=True)


def test_dead_nodes_go_and_unused_inputs_stay():
    graph = parse("a = Exp(w) y = Relu(x)", f"{X}, float[4] w")
    assert drop_dead_nodes(graph) == 1
    assert [tensor.name for tensor in graph.inputs] == ["x", "w"]


@pytest.mark.parametrize(
    ("precision", "heads", "fused"),
    [("fp16", {40, 64, 80, 160, 256}, True), ("fp32", {64}, False), ("fp16", {4}, False), ("fp16", {64, 264}, False)],
)
def test_where_fused_attention_is_expected(precision, heads, fused):
    model = gs.export_onnx(parse("y = Attention(x, x, x)"))
    assert expects_fused_attention(precision, heads) == fused
    allow_unfused_attention(model)
    assert [attribute.name for attribute in model.graph.node[0].attribute] == ["TRT_decomposable"]
