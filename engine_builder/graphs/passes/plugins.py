"""Run users' plugins over a cleaned graph."""

import sys
import types
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs

from engine_builder.core.errors import BuildError
from engine_builder.models.addons.plugin import Plugin


def apply_plugins(path: Path, part: str, plugins: Sequence[Plugin]) -> None:
    """Rewrite the file in place. What runs is the source that went into the key, whatever is on disk by now."""
    model = onnx.load(path)
    graph = gs.import_onnx(model)
    interface = _interface(graph)
    for number, plugin in enumerate(plugins):
        module = sys.modules[f"trt_build_plugin_{number}"] = types.ModuleType(f"trt_build_plugin_{number}")
        module.__file__ = str(plugin.path)
        try:
            exec(compile(plugin.source, plugin.path, "exec"), module.__dict__)
            module.rewrite(graph, part)
            graph.cleanup().toposort()
        except Exception as error:
            raise BuildError(f"the plugin {plugin.path} raised {type(error).__name__}: {error}") from error
        if _interface(graph) != interface:
            raise BuildError(
                f"the plugin {plugin.path} changed the graph's inputs or outputs, which must stay as they are."
            )
    onnx.save(gs.export_onnx(graph, ir_version=model.ir_version), path)


def _interface(graph: gs.Graph) -> list[object]:
    return [(tensor.name, tensor.dtype, list(tensor.shape or ())) for tensor in (*graph.inputs, *graph.outputs)]
