"""Clean an exported graph. Each pass changes the graph in place, and returns how many nodes it changed."""

from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import dtype_to_onnx

from engine_builder.graphs.passes.edits import feeds_output, replace_uses


def clean(raw: Path, out: Path) -> dict[str, int]:
    """Write the cleaned graph and return what each pass changed."""
    model = onnx.load(raw)
    graph = gs.import_onnx(model)
    changes = {rewrite.__name__: rewrite(graph) for rewrite in PASSES}
    onnx.save(gs.export_onnx(graph, ir_version=model.ir_version), out)
    return changes


def fold_constants(graph: gs.Graph) -> int:
    """Compute what depends on no input. Weights are inputs, so they are never folded or renamed."""
    before = len(graph.nodes)
    for node in graph.nodes:
        if node.op == "Constant" and node.attrs.keys() & {"value_float", "value_floats"}:
            (values,) = node.attrs.values()  # graphsurgeon would read these as float64.
            node.attrs = {"value": gs.Constant(node.outputs[0].name, np.array(values, np.float32))}
    graph.fold_constants(fold_shapes=False, error_ok=False, should_exclude_node=_makes_bf16).cleanup()
    return before - len(graph.nodes)


def _makes_bf16(node: gs.Node) -> bool:
    """Say whether a node gives bf16. ONNX Runtime does the folding, and cannot hand that type back."""
    return any(tensor.dtype == onnx.TensorProto.BFLOAT16 for tensor in node.outputs)


def split_sequences(graph: gs.Graph) -> int:
    """Replace ``SplitToSequence`` and its ``SequenceAt`` readers with one ``Split``. TensorRT has no sequences."""
    splits = [node for node in graph.nodes if node.op == "SplitToSequence"]
    for node in splits:
        readers = sorted(node.outputs[0].outputs, key=lambda reader: int(reader.inputs[1].values))
        if [int(reader.inputs[1].values) for reader in readers] != list(range(len(readers))):
            raise ValueError(f"{node.name}: each piece of the sequence must be read exactly once")
        sizes = np.broadcast_to(node.inputs[1].values, len(readers)).astype(np.int64)
        pieces = [reader.outputs.pop() for reader in readers]
        node.op = "Split"
        node.attrs = {"axis": node.attrs.get("axis", 0)}
        node.inputs[1] = gs.Constant(f"{node.name}_sizes", sizes)
        node.outputs = pieces
    return len(splits)


def promote_concats(graph: gs.Graph) -> int:
    """Cast a Concat's inputs to its result's type. torch joins SDXL's fp16 and fp32 embeddings, and ONNX cannot."""
    casts = 0
    for node in [node for node in graph.nodes if node.op == "Concat" and node.outputs[0].dtype is not None]:
        wanted = dtype_to_onnx(node.outputs[0].dtype)
        for index, tensor in enumerate(node.inputs):
            if tensor.dtype is not None and dtype_to_onnx(tensor.dtype) != wanted:
                (node.inputs[index],) = graph.layer(
                    op="Cast", inputs=[tensor], outputs=["promoted"], attrs={"to": wanted}
                )
                casts += 1
    return casts


def drop_no_ops(graph: gs.Graph) -> int:
    """Bypass nodes that return their input: identities, casts to the same type, and division by one."""
    idle = [node for node in graph.nodes if _is_no_op(node) and not feeds_output(graph, node)]
    for node in idle:
        replace_uses(node.outputs[0], node.inputs[0])
    return len(idle)


def _is_no_op(node: gs.Node) -> bool:
    if node.op == "Cast":
        source = node.inputs[0].dtype
        return source is not None and dtype_to_onnx(source) == node.attrs["to"]
    if node.op == "Div":
        divisor = node.inputs[1]
        return isinstance(divisor, gs.Constant) and len(divisor.shape) == 0 and bool(divisor.values == 1)
    return bool(node.op == "Identity")


def merge_duplicates(graph: gs.Graph) -> int:
    """Keep one of the nodes that compute the same thing, such as the shapes that every block works out again."""
    first: dict[Hashable, gs.Node] = {}
    merged = 0
    for node in graph.toposort().nodes:
        signature = (node.op, repr(sorted(node.attrs.items())), len(node.outputs), tuple(map(_identity, node.inputs)))
        twin = first.setdefault(signature, node)
        if twin is not node and not feeds_output(graph, node):
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                replace_uses(old, new)
            merged += 1
    return merged


def _identity(tensor: gs.Tensor) -> Hashable:
    if isinstance(tensor, gs.Constant):
        return str(tensor.dtype), tuple(tensor.shape), tensor.values.tobytes()
    return str(tensor.name)


def drop_dead_nodes(graph: gs.Graph) -> int:
    """Remove nodes that no output needs."""
    before = len(graph.nodes)
    graph.cleanup().toposort()
    return before - len(graph.nodes)


PASSES: tuple[Callable[[gs.Graph], int], ...] = (
    fold_constants,
    split_sequences,
    promote_concats,
    drop_no_ops,
    merge_duplicates,
    drop_dead_nodes,
)
