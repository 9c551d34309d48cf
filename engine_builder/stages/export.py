"""Trace a network on the meta device and write it as ONNX, with each weight as a named input."""

from pathlib import Path

import onnx_ir as ir
import torch

from engine_builder.networks.flat import TRACED_AXES, Flat
from engine_builder.networks.network import DTYPE_NAMES, Network, Tensor

OPSET = 23
"""The first with native Attention, which TensorRT maps to its fused kernels."""


def export(network: Network, precision: str, out: Path) -> None:
    module = Flat(network).to(getattr(torch, DTYPE_NAMES[precision])).requires_grad_(False)
    inputs = network.inputs(precision)
    outputs = network.outputs(precision)
    example = tuple(
        torch.zeros(t.shape(TRACED_AXES), dtype=getattr(torch, DTYPE_NAMES[t.dtype]), device="meta") for t in inputs
    )
    dynamic = tuple({i: torch.export.Dim.AUTO for i, dim in enumerate(t.dims) if isinstance(dim, str)} for t in inputs)
    # Left to itself, torch.onnx.export falls back to strict capture, which takes twice as long.
    program = torch.export.export(module, example, dynamic_shapes=(dynamic,), strict=False)
    # The exporter's optimizer would transpose, merge and rename weights.
    exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    assert exported is not None
    graph = exported.model.graph
    for node in graph:
        node.metadata_props.clear()
        for value in node.outputs:
            value.shape = None
            value.metadata_props.clear()
    _declare(list(graph.inputs), inputs)
    _declare(list(graph.outputs), outputs)
    for name in list(graph.initializers):
        weight = graph.initializers.pop(name)
        weight.name = name.removeprefix("inner.")
        weight.const_value = None
        graph.inputs.append(weight)
    ir.save(exported.model, out)


def _declare(values: list[ir.Value], tensors: tuple[Tensor, ...]) -> None:
    for value, tensor in zip(values, tensors, strict=True):
        value.name = tensor.name
        value.shape = ir.Shape(tensor.dims)
