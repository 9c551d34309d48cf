"""Stand-ins for the ``tensorrt`` and ``tensorrt_rtx`` modules that offer only names which the real ones have."""

import json
import types
from pathlib import Path

import tensorrt_rtx_bindings as real

from tests.doubles.machine import note, state

NAMES_11_4 = json.loads(Path(__file__).with_name("tensorrt_11_4_names.json").read_text())
"""Members of the TensorRT 11.4 classes that are in use. To use another class, add it from those bindings."""


def offered(flavor, kind):
    return NAMES_11_4[kind] if flavor == "tensorrt" else dir(getattr(real, kind))


class Strict:
    """Shows ``inner`` as the TensorRT class ``kind``. Using a name that this class lacks fails the test."""

    def __init__(self, flavor, kind, inner):
        self.__dict__.update(_names=set(offered(flavor, kind)), _label=f"{flavor}.{kind}", _inner=inner)

    def __getattr__(self, name):
        assert name in self._names, f"{self._label} has no {name}"
        return getattr(self._inner, name)

    def __setattr__(self, name, value):
        assert name in self._names, f"{self._label} has no {name}"
        setattr(self._inner, name, value)


def make_module(flavor, file):
    from tests.doubles import building

    if state()["fault"] == "import":
        raise ImportError("libnvinfer.so.11: cannot open shared object file")
    if state()["fault"] == "wheels only":  # The package that re-exports the bindings is published only as source.
        raise ModuleNotFoundError(f"No module named {flavor!r}", name=flavor)
    if flavor == "tensorrt" and "tensorrt" not in state():
        raise ImportError("No module named 'tensorrt'")
    module = types.ModuleType(flavor)
    module.__file__ = file
    module.__version__ = state()["tensorrt"] if flavor == "tensorrt" else real.__version__
    for name in ("ILogger", "Logger", "IProgressMonitor", "IStreamWriter"):
        setattr(module, name, getattr(real, name))
    enums = [
        "MemoryPoolType",
        "NetworkDefinitionCreationFlag",
        "PreviewFeature",
        "TensorFormat",
        "BuilderFlag",
        "ExecutionContextAllocationStrategy",
    ]
    rtx = ["ComputeCapability", "CudaGraphStrategy", "DynamicShapesKernelSpecializationStrategy", "ProfilingVerbosity"]
    for name in enums + rtx * (flavor == "tensorrt_rtx"):
        setattr(module, name, Strict(flavor, name, getattr(real, name)))
    module.Builder = lambda logger: Strict(flavor, "Builder", building.Builder(flavor, logger))
    module.OnnxParser = lambda network, logger: Strict(flavor, "OnnxParser", building.Parser(network._inner, logger))

    def runtime(logger):
        from tests.doubles import running

        return Strict(flavor, "Runtime", running.Runtime(flavor, logger))

    module.Runtime = runtime
    registry = types.SimpleNamespace(load_library=lambda path: note("library", path) or object())
    module.get_plugin_registry = lambda: Strict(flavor, "IPluginRegistry", registry)
    return module
