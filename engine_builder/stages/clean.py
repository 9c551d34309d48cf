"""The passes, in order."""

from collections.abc import Callable, Collection
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from engine_builder.plans.plan import WeightInput
from engine_builder.stages.passes.drop_dead_nodes import drop_dead_nodes
from engine_builder.stages.passes.drop_no_ops import drop_no_ops
from engine_builder.stages.passes.fold_constants import fold_constants
from engine_builder.stages.passes.join_siblings import join_siblings
from engine_builder.stages.passes.merge_duplicates import merge_duplicates
from engine_builder.stages.passes.promote_concats import promote_concats
from engine_builder.stages.passes.split_sequences import split_sequences

PASSES: tuple[Callable[[gs.Graph], int], ...] = (
    fold_constants,
    split_sequences,
    promote_concats,
    drop_no_ops,
    merge_duplicates,
    drop_dead_nodes,
)


def clean(raw: Path, out: Path) -> dict[str, int]:
    """Write the cleaned graph and return what each pass changed."""
    model = onnx.load(raw)
    graph = gs.import_onnx(model)
    changes = {rewrite.__name__: rewrite(graph) for rewrite in PASSES}
    onnx.save(gs.export_onnx(graph, ir_version=model.ir_version), out)
    return changes


def lay_out_swappable(cleaned: Path, weights: Collection[str], out: Path) -> tuple[WeightInput, ...]:
    """Lay the weight inputs out as TensorRT's kernels read them, so that no call has to repack them."""
    model = onnx.load(cleaned)
    graph = gs.import_onnx(model)
    sources = {name: (name,) for name in weights} | join_siblings(graph)
    onnx.save(gs.export_onnx(graph, ir_version=model.ir_version), out)
    # HWC8 pads channels to a multiple of 8, so the few small convolutions that would need padding stay as they are.
    return tuple(
        WeightInput(
            tensor.name, sources[tensor.name], tuple(tensor.shape), len(tensor.shape) == 4 and tensor.shape[1] % 8 == 0
        )
        for tensor in graph.inputs
        if tensor.name in sources
    )
