"""Keep a VAE's residual stream within the range of fp16, by holding it at a fraction of its true size.

SDXL's VAE has activations of over 400,000, and fp16 ends at 65,504. All of them lie between a convolution or
attention and the next group norm, where every step is linear. So the stream can be scaled down on its way in, with each
bias that is added to it. A group norm gives the same result for a scaled input, once its epsilon is scaled to match.
The factor is a power of two, which changes no mantissa, and the weights stay as they were published.
The scores of the VAE's attention overflow too, and ``attention.py`` scales those.
"""

from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.core.errors import BuildError
from engine_builder.graphs.passes.edits import add

RESIDUAL_SCALE = 2.0**-6
"""A smaller factor would leave more headroom, but would round more small activations to zero."""
_LINEAR_IN_FIRST_INPUT = ("Conv", "MatMul", "Reshape", "Transpose", "Resize", "Pad", "Div")


def scale_residual_stream(path: Path) -> None:
    """Rewrite the graph in place. It computes what it did before."""
    model = onnx.load(path)
    graph = gs.import_onnx(model)
    norms = [node for node in graph.nodes if node.op == "GroupNormalization"]
    stream = _stream_before(norms)
    factor = gs.Constant("residual_scale", np.array(RESIDUAL_SCALE, np.float16))
    for norm in norms:
        norm.attrs["epsilon"] = norm.attrs.get("epsilon", 1e-5) * RESIDUAL_SCALE**2
    for node in stream.values():
        for reader in node.outputs[0].outputs:
            if reader.op not in ("GroupNormalization", "Shape") and reader.outputs[0].name not in stream:
                raise BuildError(f"{reader.op} reads the VAE's residual stream, so that cannot be scaled.")
        for index in _summed_inputs(node):
            if node.inputs[index].name not in stream:
                node.inputs[index] = add(graph, "Mul", node.inputs[index], factor)
    onnx.save(gs.export_onnx(graph.cleanup().toposort(), ir_version=model.ir_version), path)


def _stream_before(norms: list[gs.Node]) -> dict[str, gs.Node]:
    """Walk back from the norms for as long as each step is linear. Return those steps, by the name of their result."""
    stream = {}
    waiting = [norm.inputs[0] for norm in norms]
    while waiting:
        tensor = waiting.pop()
        for node in tensor.inputs:
            if tensor.name not in stream and (summed := _summed_inputs(node)):
                stream[tensor.name] = node
                waiting += [node.inputs[index] for index in summed]
    return stream


def _summed_inputs(node: gs.Node) -> list[int]:
    """Return the inputs that must all be scaled to scale the node's result. A node that is not linear has none."""
    if node.op == "Add":
        return [0, 1]
    if node.op == "Conv" and len(node.inputs) == 3:
        return [0, 2]
    return [0] if node.op in _LINEAR_IN_FIRST_INPUT else []
