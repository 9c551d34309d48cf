"""Rewrites that leave TensorRT fewer kernels to run. Each stays only while ``trt-build inspect`` shows that it helps.

They run after plugins, so that a plugin sees the graph as it was exported. A pattern that it changed is left alone.
"""

import math
from collections import defaultdict
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from msgspec.structs import replace

from engine_builder.graphs.export_sketch import ONNX_TYPES
from engine_builder.graphs.passes.edits import add, lengths_of, only_consumer, producer, replace_uses, weight_shape
from engine_builder.graphs.passes.narrow_glue import narrow_glue
from engine_builder.graphs.passes.quantize import quantize
from engine_builder.graphs.passes.token_rows import TO_IMAGE, TO_TOKENS, tokens_as_rows
from engine_builder.models.networks.network import Network
from engine_builder.plans.weight_inputs import WeightInput

WeightInputs = dict[str, WeightInput]


def tune(
    path: Path,
    network: Network,
    swappable: bool,
    any_channels: bool = False,
    split: bool = False,
    quantization: str | None = None,
    narrows_to: str | None = None,
) -> tuple[WeightInput, ...]:
    """Rewrite the file in place. Return a swappable graph's weight inputs, laid out as the kernels read them.

    With ``any_channels``, a convolution's weight is taken channels last even if its channels are no multiple of 8.
    With ``split``, each gated layer's weight is taken as two inputs. ``narrows_to`` is the 16-bit type of a sketch
    whose glue is to be computed in that type.
    """
    model = onnx.load(path)
    graph = gs.import_onnx(model)
    weights = {name: WeightInput(name, (name,), shape) for name, shape in network.weights().items()}
    if not network.SKETCHED:  # A sketch is written in this form to begin with.
        if swappable:
            weights |= join_siblings(graph)
        project_linearly(graph)
        tokens_as_rows(graph, copy_prompt_per_width=not swappable)
        if swappable and split:
            weights |= split_gates(graph)
    if narrows_to:
        narrow_glue(graph, ONNX_TYPES[narrows_to])
    if swappable:
        declare_views(graph)
    if formats := network.layer_formats(quantization):
        matrices = {
            name: (weight, formats[weight.sources[0]])
            for name, weight in weights.items()
            if weight.sources[0] in formats
        }
        weights |= {weight.name: weight for weight in quantize(graph, matrices)}
    onnx.save(gs.export_onnx(graph, ir_version=model.ir_version), path)
    if not swappable:
        return ()
    channel_multiple = 1 if any_channels else 8  # HWC8 would pad the channels of the few small convolutions.
    inputs = []
    for tensor in graph.inputs:
        if tensor.name in weights:
            shape = tuple(tensor.shape)
            channels_last = len(shape) == 4 and shape[1] % channel_multiple == 0 and not network.HOST_WEIGHTS
            inputs.append(replace(weights[tensor.name], shape=shape, channels_last=channels_last))
    return tuple(inputs)


def project_linearly(graph: gs.Graph) -> None:
    """Turn the 1x1 convolutions through which SD 1 enters and leaves a transformer into linear layers on its tokens."""
    for conv in [node for node in graph.nodes if _is_pointwise(node)]:
        if not _rewrite_proj_in(graph, conv):
            _rewrite_proj_out(graph, conv)
    graph.cleanup().toposort()


def _rewrite_proj_in(graph: gs.Graph, conv: gs.Node) -> bool:
    """Move a convolution to after the reshape that turns its result into tokens. Say whether there is a reshape."""
    transpose = only_consumer(conv.outputs[0], "Transpose", perm=TO_TOKENS)
    reshape = only_consumer(transpose.outputs[0], "Reshape") if transpose else None
    if reshape is None:
        return False
    if len(lengths_of(reshape)) == 3:
        channels_last = add(graph, "Transpose", conv.inputs[0], perm=TO_TOKENS)
        tokens = add(graph, "Reshape", channels_last, reshape.inputs[1])
        _as_linear(graph, conv, tokens, into=reshape.outputs[0])
    return True


def _rewrite_proj_out(graph: gs.Graph, conv: gs.Node) -> None:
    """Move a convolution to before the reshape that turns tokens into its input, if there is one."""
    transpose = producer(conv.inputs[0], "Transpose", perm=TO_IMAGE)
    reshape = producer(transpose.inputs[0], "Reshape") if transpose else None
    if reshape is not None:
        channels_last = add(graph, "Reshape", _as_linear(graph, conv, reshape.inputs[0]), reshape.inputs[1])
        add(graph, "Transpose", channels_last, perm=TO_IMAGE, into=conv.outputs[0])


def _as_linear(graph: gs.Graph, conv: gs.Node, tokens: gs.Tensor, into: gs.Tensor | None = None) -> gs.Tensor:
    _, weight, bias = conv.inputs
    matrix = add(graph, "Transpose", add(graph, "Reshape", weight, list(weight.shape[:2])), perm=[1, 0])
    return add(graph, "Add", add(graph, "MatMul", tokens, matrix), bias, into=into)


def _is_pointwise(node: gs.Node) -> bool:
    """Say whether this is a 1x1 convolution that keeps its channels, so that the shapes around it fit both sides."""
    if node.op != "Conv" or len(node.inputs) != 3:
        return False
    shape = weight_shape(node.inputs[1])
    return (
        bool(shape)
        and shape[1:] == (shape[0], 1, 1)
        and node.attrs.get("group", 1) == 1
        and not any(node.attrs.get("pads", ()))
        and math.prod(node.attrs.get("strides", ())) == 1
    )


def join_siblings(graph: gs.Graph) -> WeightInputs:
    """Give the layers that read the time embedding one weight, as TensorRT does itself when weights are baked.

    Return the new inputs. Q, K and V are not ``Gemm`` nodes yet, so they stay apart. That is intended, since attention
    would need a copy of each piece of a joined result.
    """
    groups: dict[str, list[gs.Node]] = defaultdict(list)
    for node in graph.nodes:
        is_linear = node.op == "Gemm" and len(node.inputs) == 3 and node.attrs.get("transB") == 1
        if is_linear and all(weight_shape(weight) and not weight.inputs for weight in node.inputs[1:]):
            groups[repr((node.inputs[0].name, sorted(node.attrs.items())))].append(node)
    joined: WeightInputs = {}

    def join(tensors: list[gs.Variable]) -> gs.Variable:
        shape = [sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]]
        graph.inputs.append(gs.Variable(f"{tensors[0].name}+{len(tensors) - 1}", tensors[0].dtype, shape))
        name = graph.inputs[-1].name
        joined[name] = WeightInput(name, tuple(tensor.name for tensor in tensors), tuple(shape))
        return graph.inputs[-1]

    for nodes in groups.values():
        if len(nodes) == 1:
            continue
        weight = join([node.inputs[1] for node in nodes])
        bias = join([node.inputs[2] for node in nodes])
        whole = add(graph, "Gemm", nodes[0].inputs[0], weight, bias, **nodes[0].attrs)
        start = 0
        for node in nodes:
            end = start + node.inputs[1].shape[0]
            add(graph, "Slice", whole, [start], [end], [1], into=node.outputs[0])
            start = end
    _drop_replaced(graph, joined)
    return joined


def _drop_replaced(graph: gs.Graph, new_inputs: WeightInputs) -> None:
    """Remove the inputs whose place the new ones have taken, unless something still reads them."""
    graph.cleanup().toposort()
    replaced = {name for weight in new_inputs.values() for name in weight.sources}
    graph.inputs = [tensor for tensor in graph.inputs if tensor.outputs or tensor.name not in replaced]


def _gated_layers(graph: gs.Graph) -> list[tuple[gs.Node, gs.Node, int]]:
    """Return each linear layer whose result is split in two, with that split and the width of a half."""
    gated_layers = []
    for split in graph.nodes:
        if split.op != "Split" or split.attrs.get("axis") != -1 or not isinstance(split.inputs[-1], gs.Constant):
            continue
        widths = split.inputs[-1].values.tolist()
        layer = producer(split.inputs[0], "Gemm")
        if layer and len(widths) == 2 and widths[0] == widths[1]:
            gated_layers.append((layer, split, widths[0]))
    return gated_layers


def split_gates(graph: gs.Graph) -> WeightInputs:
    """Split each gated layer into two products with their own inputs. The gate then fuses, as it does when baked."""
    halves: WeightInputs = {}
    for layer, split, width in _gated_layers(graph):
        rows, *weights = layer.inputs
        if layer.attrs != {"transB": 1} or any(weight.inputs or not weight_shape(weight) for weight in weights):
            continue
        for start, result in zip((0, width), list(split.outputs), strict=True):
            for weight in weights:
                name = f"{weight.name}[{start}:{start + width}]"
                shape = (width, *weight.shape[1:])
                graph.inputs.append(gs.Variable(name, weight.dtype, list(shape)))
                halves[name] = WeightInput(name, (weight.name,), shape, row_span=(start, start + width))
            add(graph, "Gemm", rows, *graph.inputs[-len(weights) :], into=result, transB=1)
    _drop_replaced(graph, halves)
    return halves


def declare_views(graph: gs.Graph) -> None:
    """Take each weight in the shape in which it is read. TensorRT would run a kernel to reshape an input."""
    for weight in filter(weight_shape, graph.inputs):
        reshape = only_consumer(weight, "Reshape")
        new_shape = weight_shape(reshape.outputs[0]) if reshape else ()
        layer = only_consumer(weight, "Gemm")
        if new_shape and min(new_shape) > 0:
            weight.shape = list(new_shape)
            replace_uses(reshape.outputs[0], weight)
        elif layer and layer.inputs[-1] is weight and len(weight.shape) == 1:  # A bias is read as one row.
            weight.shape = [1, *weight.shape]
    graph.cleanup().toposort()
