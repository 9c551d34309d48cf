"""Find the tensors of an fp16 graph that would overflow on a GPU, without one.

ONNX Runtime computes fp16 in fp32, so its results are finite where a GPU's would not be. Here the graph runs in fp32
on purpose, and the largest magnitude of each fp16 tensor is compared with the largest value that fp16 has.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper
from polygraphy.backend.onnx import modify_outputs
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

from engine_builder.graphs.passes.attention import attention_math, spell_out_attention
from engine_builder.plans.plan import Engine
from engine_builder.plans.weight_inputs import WeightInput
from engine_builder.runtime.feed import WeightFeed
from engine_builder.runtime.onnx_runner import as_onnx_input, session_options, widen
from engine_builder.weights.weight import Weights

FP16_MAX = float(np.finfo(np.float16).max)
_BOUNDED_OPERATORS = {
    *("Reshape", "Transpose", "Slice", "Split", "Concat", "Gather", "Squeeze", "Unsqueeze", "Expand", "Resize", "Pad"),
    *("Softmax", "Sigmoid", "CastLike"),
}
"""The results of these are no larger than their inputs, or than 1, so they need no watching of their own."""


class Peak(msgspec.Struct, frozen=True):
    """The largest magnitude that one tensor reached."""

    tensor: str
    operator: str
    layer: str
    """The last layer whose weights went into the tensor. It tells a user where in the model the tensor is."""
    value: float | None
    """It is None for NaN or infinity, which JSON cannot hold."""

    def __str__(self) -> str:
        return f"{self.tensor} ({self.operator}, at {self.layer})" if self.layer else f"{self.tensor} ({self.operator})"


class TensorRanges(msgspec.Struct, frozen=True):
    """How near a part's fp16 tensors come to the limit of their type."""

    part: str
    tensors: int
    largest: Peak
    headroom: float
    """The limit over the largest tensor's peak. Below 1, that tensor overflows."""
    first_overflow: Peak | None
    advice: str = ""


def measure_ranges(engine: Engine, weights: Weights, inputs: Mapping[str, torch.Tensor]) -> TensorRanges:
    """Run the engine's graph on the CPU, with attention in the form that it was compiled in, and watch its tensors."""
    model = spell_out_attention(onnx.load(engine.graph_path), attention_math(engine))
    watched = _add_peak_outputs(model)
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        model = modify_outputs(widen(model, TensorProto.FLOAT16), outputs=list(watched))
        values = run_in_fp32(model, engine, weights, inputs)
        zeros = {name: np.zeros_like(value) for name, value in values.items()}
        within_range = SimpleCompareFunc(atol=FP16_MAX, rtol=0)(IterationResult(zeros), IterationResult(values))

    magnitudes = {name: float(np.nan_to_num(value, nan=math.inf, posinf=math.inf)) for name, value in values.items()}

    def peak(name: str) -> Peak:
        return msgspec.structs.replace(watched[name], value=magnitudes[name] if magnitudes[name] < math.inf else None)

    largest = max(magnitudes, key=magnitudes.__getitem__)
    overflows = [name for name in watched if not within_range[name]]
    return TensorRanges(
        part=engine.part,
        tensors=len(watched),
        largest=peak(largest),
        headroom=FP16_MAX / max(magnitudes[largest], 1.0),
        first_overflow=peak(overflows[0]) if overflows else None,
    )


def fp16_tensors(model: onnx.ModelProto) -> set[str]:
    """Return the names of the tensors that the graph computes in fp16."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.value_info, *graph.output)
    return {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT16}


def _add_peak_outputs(model: onnx.ModelProto) -> dict[str, Peak]:
    """Follow each fp16 tensor with nodes that find its largest magnitude. Return their results' names, in order.

    Marking the tensors themselves as outputs would keep all of them in memory at once.
    """
    in_fp16 = fp16_tensors(model)
    softmax_inputs = {node.input[0] for node in model.graph.node if node.op_type == "Softmax"}
    layers = _layers_by_tensor(model)
    watched = {}
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for name in node.output:
            adds_mask = node.op_type == "Add" and name in softmax_inputs  # A mask holds minus infinity on purpose.
            if name in in_fp16 and node.op_type not in _BOUNDED_OPERATORS and not adds_mask:
                nodes += [
                    helper.make_node("ReduceMax", [name], [f"{name}/max"], keepdims=0),
                    helper.make_node("ReduceMin", [name], [f"{name}/min"], keepdims=0),
                    helper.make_node("Neg", [f"{name}/min"], [f"{name}/-min"]),
                    helper.make_node("Max", [f"{name}/max", f"{name}/-min"], [f"{name}/peak"]),
                ]
                watched[f"{name}/peak"] = Peak(name, node.op_type, layers[name], None)
    graph = model.graph
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return watched


def _layers_by_tensor(model: onnx.ModelProto) -> dict[str, str]:
    """For each tensor, name the last layer whose weights went into it. Weights are the inputs with dotted names."""
    weights = {value.name: value.name.rpartition(".")[0] for value in model.graph.input if "." in value.name}
    latest = dict.fromkeys(weights, (-1, ""))
    for position, node in enumerate(model.graph.node):
        used = [weights[name] for name in node.input if name in weights]
        inherited = max((latest[name] for name in node.input if name in latest), default=(-1, ""))
        latest |= dict.fromkeys(node.output, (position, used[0]) if used else inherited)
    return {name: layer for name, (_, layer) in latest.items()}


class _WideWeights:
    """Takes a plan's weights as its runner would, rounded to fp16, and keeps them in fp32."""

    gpu: torch.device | None = None

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def set_weight(self, weight: WeightInput, value: torch.Tensor, shared: bool = False) -> torch.Tensor:
        self.values[weight.name] = _as_wide_input(value)
        return value


def _as_wide_input(value: torch.Tensor) -> Any:
    return as_onnx_input(value.float() if value.dtype == torch.half else value)


def run_in_fp32(
    model: onnx.ModelProto, engine: Engine, weights: Weights, inputs: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """Run a form of the engine's graph that has been widened to fp32, node by node, and return its outputs."""
    wide_weights = _WideWeights()
    WeightFeed(engine, wide_weights).load(weights)
    options = session_options()
    # The nodes must run as they are and in their own order, so that each tensor is freed once its peak is known.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    feeds = wide_weights.values | {name: _as_wide_input(value) for name, value in inputs.items()}
    return dict(zip(names, session.run(names, feeds), strict=True))
