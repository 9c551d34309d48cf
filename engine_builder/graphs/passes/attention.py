"""The forms in which attention is given to TensorRT. The stored graph keeps the operator, for ONNX Runtime."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.graphs.passes.edits import add, lengths_of, producer
from engine_builder.graphs.passes.residual_scale import RESIDUAL_SCALE
from engine_builder.plans.plan import Plan

_TOKEN_AXIS = 2
_HEAD_SIZE_AXIS = 3


class AttentionMath(NamedTuple):
    """What a network's attention needs, beyond the usual steps, to stay accurate and finite in fp16."""

    sums_in_fp32: bool = False
    """Whether both matrix products sum in fp32. TensorRT's fused kernel otherwise sums in fp16."""
    score_scale: float = 1.0
    """The scores are held at this fraction of their size, and get their true size back in fp32, for the softmax."""


USUAL_MATH = AttentionMath()


def attention_math(plan: Plan) -> AttentionMath:
    if plan.scales_residuals:  # The scores of SDXL's VAE encoder reach 140,000.
        return AttentionMath(score_scale=RESIDUAL_SCALE)
    return AttentionMath(sums_in_fp32=plan.precision == "fp16" and plan.network.needs_fp32_attention)


def expects_fused_attention(precision: str, head_sizes: Collection[int]) -> bool:
    """Say whether TensorRT should have a fused kernel for attention in this precision, with heads of these sizes."""
    return precision != "fp32" and all(16 <= size <= 256 and size % 8 == 0 for size in head_sizes)


def allow_unfused_attention(model: onnx.ModelProto) -> onnx.ModelProto:
    """Let TensorRT build each ``Attention`` without a fused kernel, which it would otherwise refuse to do."""
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    return model


def spell_out_attention(model: onnx.ModelProto, math: AttentionMath = USUAL_MATH) -> onnx.ModelProto:
    """Replace each ``Attention`` with its matrix products and softmax, which TensorRT fuses again.

    With dynamic shapes, the operator gets a kernel to copy each of Q, K, V and its result, and its steps get none.
    """
    graph = gs.import_onnx(model)
    for node in [node for node in graph.nodes if node.op == "Attention"]:
        _spell_out(graph, node, math)
    spelled_out: onnx.ModelProto = gs.export_onnx(graph.cleanup().toposort(), ir_version=model.ir_version)
    return spelled_out


def _spell_out(graph: gs.Graph, node: gs.Node, math: AttentionMath) -> None:
    """Replace one node. It is left as it is if it uses a feature that the steps below do not have."""
    query, key, value, *optional_inputs = node.inputs
    settings = {name for name, setting in node.attrs.items() if setting}
    has_key_cache = any(tensor.name for tensor in optional_inputs[1:])
    mask = optional_inputs[0] if optional_inputs and optional_inputs[0].name else None
    if has_key_cache or settings - {"scale", "is_causal"} or (mask is not None and mask.dtype == np.bool_):
        return
    lengths = _fixed_lengths(query)
    if "is_causal" in settings and _TOKEN_AXIS not in lengths:
        return
    if "scale" not in settings and _HEAD_SIZE_AXIS not in lengths:
        return

    # Q is scaled before the product, as NVIDIA advises. The unscaled product overflows fp16 much sooner.
    scale = node.attrs.get("scale") or lengths[_HEAD_SIZE_AXIS] ** -0.5
    if scale != 1:
        query = add(graph, "Mul", query, _constant_like(graph, value, f"{node.name}_scale", np.array(scale)))
    if math.score_scale != 1:
        key = add(graph, "Mul", key, _constant_like(graph, value, f"{node.name}_shrink", np.array(math.score_scale)))
    scores = _product(graph, query, add(graph, "Transpose", key, perm=[0, 1, 3, 2]), math)
    if math.score_scale != 1:
        restore = gs.Constant(f"{node.name}_restore", np.array(1 / math.score_scale, np.float32))
        scores = add(graph, "Mul", add(graph, "Cast", scores, to=onnx.TensorProto.FLOAT), restore)
    if mask is not None:
        scores = add(graph, "Add", scores, mask)
    if "is_causal" in settings:
        tokens = lengths[_TOKEN_AXIS]
        causal_mask = np.triu(np.full((1, 1, tokens, tokens), -np.inf), 1)
        scores = add(graph, "Add", scores, _constant_like(graph, value, f"{node.name}_mask", causal_mask))
    probabilities = add(graph, "Softmax", scores, axis=-1)
    if math.score_scale != 1:
        probabilities = add(graph, "Cast", probabilities, to=onnx.TensorProto.FLOAT16)
    _product(graph, probabilities, value, math, into=node.outputs[0])


def _product(
    graph: gs.Graph, left: gs.Tensor, right: gs.Tensor, math: AttentionMath, into: gs.Tensor | None = None
) -> gs.Tensor:
    """Multiply two matrices. TensorRT takes casts around an fp16 product as a request to sum it in fp32."""
    if not math.sums_in_fp32:
        return add(graph, "MatMul", left, right, into=into)
    factors = [add(graph, "Cast", factor, to=onnx.TensorProto.FLOAT) for factor in (left, right)]
    return add(graph, "Cast", add(graph, "MatMul", *factors), to=onnx.TensorProto.FLOAT16, into=into)


def _constant_like(graph: gs.Graph, tensor: gs.Tensor, name: str, values: np.typing.NDArray[np.float64]) -> gs.Tensor:
    """Add a constant that has the type of this tensor."""
    return add(graph, "CastLike", gs.Constant(name, values.astype(np.float32)), tensor)


def _fixed_lengths(query: gs.Tensor) -> dict[int, int]:
    """Return the length of each axis of Q that has a fixed one. They are read from the reshape that made its heads."""
    transpose = producer(query, "Transpose")
    reshape = producer(transpose.inputs[0], "Reshape") if transpose else None
    if reshape is None:
        return {}
    return {
        list(transpose.attrs["perm"]).index(axis): int(length.values[0])
        for axis, length in enumerate(lengths_of(reshape))
        if isinstance(length, gs.Constant) and length.values[0] >= 0
    }
