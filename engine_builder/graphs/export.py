"""Trace a network on the meta device and write it as ONNX, with each weight as a named input.

Each distinct block is traced once. Its nodes are copied for the others, which costs next to nothing.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from engine_builder.models.networks.flat_module import FlatModule, traced_axes
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Tensor
from engine_builder.weights.dtypes import DTYPE_NAMES

OPSET = 23
"""This is the first opset with a native Attention operator, which TensorRT maps to its fused kernels."""
_MARKERS = "blocks"
ONNX_TYPES = {"fp16": "FLOAT16", "bf16": "BFLOAT16", "fp32": "FLOAT"}


def export(network: Network, precision: str, out: Path) -> None:
    """Trace the network, and write its graph to ``out``."""
    module = FlatModule(network).to(getattr(torch, DTYPE_NAMES[precision])).requires_grad_(False)
    mark_blocks(module.inner, network.BLOCKS)
    inputs = network.inputs(precision)
    outputs = network.outputs(precision)
    axes = traced_axes(network)
    example = tuple(
        torch.zeros(t.shape(axes), dtype=getattr(torch, DTYPE_NAMES[t.dtype]), device="meta") for t in inputs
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
    weights = {}
    for name, parameter in module.inner.named_parameters():
        kind = ir.TensorType(ir.DataType[ONNX_TYPES[precision]])
        weight = graph.initializers.pop(f"inner.{name}", None) or ir.Value(type=kind, shape=ir.Shape(parameter.shape))
        weight.name = name
        weight.const_value = None
        weights[name] = weight
    graph.inputs.extend(weights.values())
    repeat_blocks(graph, weights)
    ir.save(exported.model, out)


def _declare(values: list[ir.Value], tensors: tuple[Tensor, ...]) -> None:
    for value, tensor in zip(values, tensors, strict=True):
        value.name = tensor.name
        value.shape = ir.Shape(tensor.dims)


def mark_blocks(root: torch.nn.Module, classes: Collection[str]) -> None:
    """Make each distinct block be traced only once.

    The first block of a kind is traced between an Enter and a Leave marker. Each later one leaves a Repeat marker,
    which ``repeat_blocks`` replaces with a copy of the first one's nodes.
    A block must return one tensor, shaped like its first argument.
    """
    first_paths: dict[str, str] = {}

    def call(
        path: str, settings: str, forward: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        signature = settings + repr(arguments | {name: (value.dtype, value.shape) for name, value in tensors.items()})
        if (first := first_paths.setdefault(signature, path)) != path:
            return _marker("Repeat", list(tensors.values()), path=path, first=first)
        arguments |= {name: _marker("Enter", [value], path=path) for name, value in tensors.items()}
        result = forward(
            *(arguments[index] for index in range(len(args))), **{name: arguments[name] for name in kwargs}
        )
        return _marker("Leave", [result], path=path)

    for path, block in root.named_modules():
        if type(block).__name__ in classes:
            marked = functools.partial(call, path, _settings_of(block), block.forward)
            block.forward = functools.update_wrapper(marked, block.forward)


def _settings_of(block: torch.nn.Module) -> str:
    """Describe a block's settings. Its ``repr`` leaves out such things as its number of heads."""
    plain = bool | int | float | str
    values = [(name, value) for layer in block.modules() for name, value in vars(layer).items()]
    return repr((block, [(name, value) for name, value in values if isinstance(value, plain)]))


def _marker(name: str, inputs: list[torch.Tensor], **names: str) -> torch.Tensor:
    like = inputs[0]
    marker = torch.onnx.ops.symbolic(
        f"{_MARKERS}::{name}", inputs, {**names}, dtype=like.dtype, shape=like.shape, version=1
    )
    return marker.to(like.device)


def repeat_blocks(graph: ir.Graph, weights: Mapping[str, ir.Value]) -> None:
    """Replace each Repeat marker with a copy of its block, on that layer's weights, and remove all the markers.

    The exporter keeps the order of the trace, so a block's nodes are those between its Enter and Leave markers.
    """
    entries: dict[str, list[ir.Value]] = {}
    bodies: dict[str, list[ir.Node]] = {}
    body: list[ir.Node] = []
    markers = [node for node in graph if node.domain == _MARKERS]
    for node in list(graph):
        if node.domain != _MARKERS:
            body.append(node)
            continue
        path = node.attributes["path"].as_string()
        if node.op_type == "Enter":
            if path not in entries:
                body = []
            entries.setdefault(path, []).append(node.outputs[0])
        elif node.op_type == "Leave":
            bodies[path] = [*body, node]
        else:
            first = node.attributes["first"].as_string()
            copies: dict[Any, Any] = dict(zip(entries[first], node.inputs, strict=True))
            for name in weights:
                if name.startswith(f"{first}."):
                    copies[weights[name]] = weights[path + name.removeprefix(first)]
            *nodes, leave = bodies[first]
            graph.insert_before(node, [_copy(original, copies, path) for original in nodes])
            if not {use.node for entry in entries[first] for use in entry.uses()} <= set(nodes):
                raise ValueError(f"the exporter has moved nodes out of {first}, so it cannot be repeated")
            node.replace_input_with(0, copies[leave.inputs[0]])
    for node in markers:
        assert node.inputs[0] is not None
        node.outputs[0].replace_all_uses_with(node.inputs[0])
        graph.remove(node, safe=True)
    graph.opset_imports.pop(_MARKERS, None)


def _copy(node: ir.Node, copies: dict[Any, Any], path: str) -> ir.Node:
    outputs = [ir.Value(name=f"{value.name}@{path}", type=value.type) for value in node.outputs]
    inputs = [copies.get(value, value) for value in node.inputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    return ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=f"{node.name}@{path}"
    )
