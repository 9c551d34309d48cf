"""Run a plan's graph with every 16-bit tensor really rounded, which ONNX Runtime does not do by itself."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from engine_builder.diagnostics.overflow import run_in_fp32
from engine_builder.graphs.passes.attention import attention_math, spell_out_attention
from engine_builder.runtime.onnx_runner import session_options, widen

NARROW_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
SUMMED_AT_ONCE = 16
"""A tensor core adds this many products to its running sum in one step."""


def rounding(exact, name, narrow_type):
    return [
        helper.make_node("Cast", [exact], [f"{name}/narrow"], to=narrow_type),
        helper.make_node("Cast", [f"{name}/narrow"], [name], to=TensorProto.FLOAT),
    ]


def summed_in_fp16(product, depth):
    """Spell out a linear layer whose running sum is rounded to fp16 at each step."""
    name = product.output[0]
    count = depth // SUMMED_AT_ONCE
    pieces = [[f"{name}/{side}{step}" for step in range(count)] for side in "ab"]
    nodes = [
        helper.make_node("Split", [factor], parts, axis=1, num_outputs=count)
        for factor, parts in zip(product.input, pieces, strict=True)
    ]
    total = []
    for step, factors in enumerate(zip(*pieces, strict=True)):
        nodes.append(helper.make_node("Gemm", [*factors, *total], [f"{name}/exact{step}"], transB=1))
        total = [name if step == count - 1 else f"{name}/sum{step}"]
        nodes += rounding(f"{name}/exact{step}", total[0], TensorProto.FLOAT16)
    return nodes


def rounded(model, sums_in_fp16=False):
    """Widen the graph to fp32, and follow each tensor that was in 16 bits with a cast to its type and back."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {value.name: value.type.tensor_type for value in (*inferred.input, *inferred.value_info, *inferred.output)}
    for narrow_type in NARROW_TYPES:
        widen(model, narrow_type)
    nodes = []
    for node in model.graph.node:
        narrow = {name: types[name].elem_type for name in node.output if name in types}
        if sums_in_fp16 and node.op_type == "Gemm" and narrow[node.output[0]] == TensorProto.FLOAT16:
            nodes += summed_in_fp16(node, types[node.input[1]].shape.dim[1].dim_value)
            continue
        nodes.append(node)
        for index, name in enumerate(node.output):
            if narrow.get(name) in NARROW_TYPES:
                node.output[index] = f"{name}/exact"
                nodes += rounding(f"{name}/exact", name, narrow[name])
    graph = model.graph
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def rounding_session(model, sums_in_fp16=True):
    """A session that rounds at least as often as a GPU does, since a fused kernel keeps its steps in fp32."""
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(rounded(model, sums_in_fp16).SerializeToString(), options)

    def run(names, feeds):
        halves = {name: value.astype(np.float32) for name, value in feeds.items() if getattr(value, "dtype", 0) == "f2"}
        return session.run(names, feeds | halves)

    return SimpleNamespace(run=run)


def run_in_true_fp16(engine, weights, **inputs):
    """Return the part's one output, with attention in the form that the builder was given."""
    model = rounded(spell_out_attention(onnx.load(engine.graph_path), attention_math(engine)))
    (output,) = run_in_fp32(model, engine, weights, {name: value.half() for name, value in inputs.items()}).values()
    return output
