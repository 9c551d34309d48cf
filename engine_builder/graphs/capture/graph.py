"""Write one piece of a traced graph as an ONNX graph that has only the inputs that it reads."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch.fx import Node

from engine_builder.graphs.capture.dtypes import plan_type
from engine_builder.graphs.capture.lengths import Lengths, as_dims
from engine_builder.graphs.capture.partition import Stage
from engine_builder.graphs.capture.steps import Piece
from engine_builder.graphs.capture.translation import Translation
from engine_builder.graphs.capture.writer import Operand, Writer
from engine_builder.graphs.export_sketch import sketch_to_onnx
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, Value
from engine_builder.weights.dtypes import FLOAT_TYPES


def write_piece(
    stage: Stage,
    lengths: Lengths,
    names: Mapping[Node, str],
    literals: Mapping[Node, torch.Tensor],
    registers: Mapping[Node, int],
    channels_last: Callable[[Node], bool],
) -> Piece:
    """Translate a stage. ``names`` has the program's own inputs, among which only the weights' names have a dot."""
    given = [node for node in names if node in stage.inputs]
    carried = [node for node in stage.inputs if node not in names and node not in literals]
    nodes = {names[node]: node for node in given} | {f"carried_{index}": node for index, node in enumerate(carried)}
    shapes = {name: lengths.shape_of(node.meta["val"]) for name, node in nodes.items()}
    types = {name: plan_type(node.meta["val"].dtype) for name, node in nodes.items()}
    sources: dict[str, int | str] = {name: registers[node] for name, node in nodes.items()}
    for axis in lengths.axes:  # The piece may need a length that none of its tensors has by itself.
        name = f"length_of_{axis.name}"
        shapes[name], types[name], sources[name] = (axis,), "int32", axis.name
    tensors = {name: Tensor(name, types[name], as_dims(shape)) for name, shape in shapes.items()}
    weight_names = [name for name in tensors if "." in name]

    precision = _main_float_type([tensors[name] for name in weight_names or nodes])
    sketch = Sketch(list(tensors.values()), precision)
    writer = Writer(sketch, lengths, shapes)
    translation = Translation(writer, {node: sketch.inputs[name] for name, node in nodes.items()}, literals)
    results = zip(translation.translate(stage.nodes, stage.outputs), stage.outputs, strict=True)
    operands = [operand if channels_last(node) else operand.unshaped or operand for operand, node in results]
    outputs = _name_outputs(operands, tensors)
    sketch.drop_unused_steps(outputs.values())

    used = {str(name) for step in sketch.steps for name in step.inputs if name in tensors}
    axes = {axis for name in used for length in shapes[name] for axis in length.free_symbols}
    inputs = tuple(tensor for name, tensor in tensors.items() if name in used and name not in weight_names)
    weights = tuple(tensors[name] for name in weight_names if name in used)
    graph = sketch_to_onnx(sketch, "Block", [*inputs, *weights], outputs).SerializeToString()
    boundary = [*nodes.values(), *stage.outputs]
    named = {name: node for name, node in nodes.items() if name in used}
    named |= {tensor.name: node for tensor, node in zip(outputs, stage.outputs, strict=True)}
    moved = tuple(name for name, node in named.items() if channels_last(node))
    return Piece(
        network=Block(hashlib.sha256(graph).hexdigest(), inputs, tuple(outputs), weights, channels_last=moved),
        graph=graph,
        precision=precision,
        axes=[axis.name for axis in lengths.axes if axis in axes],
        inputs=[sources[tensor.name] for tensor in inputs],
        weights={tensor.name: registers[nodes[tensor.name]] for tensor in weights},
        outputs=[registers[node] for node in stage.outputs],
        output_shapes=[lengths.shape_of(node.meta["val"]) for node in stage.outputs],
        in_fp64=frozenset(registers[node] for node in boundary if node.meta["val"].dtype == torch.float64),
    )


def _main_float_type(tensors: Sequence[Tensor]) -> str:
    """Return the type that most of the matrices have. Some models keep their norms and tables in fp32."""
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in FLOAT_TYPES and len(tensor.dims) >= 2]
    return max(dtypes, key=dtypes.count, default="fp32")


def _name_outputs(operands: Sequence[Operand], input_names: Collection[str]) -> dict[Tensor, Value]:
    outputs: dict[Tensor, Value] = {}
    for index, operand in enumerate(operands):
        value = operand.value
        while value.name in input_names or value.name in [other.name for other in outputs.values()]:
            value = value.op("Identity")
        outputs[Tensor(f"output_{index}", value.dtype, as_dims(operand.shape))] = value
    return outputs
