import types

import pytest
import torch

import engine_builder as eb
from engine_builder.plans.target import BACKEND_MODULES, detect_gpus, installed_builder

GPUS = [
    "double-rtx",
    pytest.param("double-tensorrt", marks=pytest.mark.slow),
    pytest.param("real-rtx", marks=pytest.mark.gpu),
    pytest.param("real-tensorrt", marks=pytest.mark.gpu),
]


@pytest.fixture(params=GPUS)
def gpu(request, shared, model):
    """The same tests run on the strict double and, under ``pytest -m gpu``, on hardware."""
    kind, backend = request.param.split("-")
    if kind == "real":
        if not (detect_gpus().devices and torch.cuda.is_available()):
            pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
        if not installed_builder(backend):
            pytest.skip(f"needs {BACKEND_MODULES[backend]}")
        cuda = torch.cuda
    else:
        from tests.doubles import torch_cuda as cuda

        request.getfixturevalue("machine").install_tensorrt()
    cache = shared / "cache" if kind == "real" else request.getfixturevalue("double_cache")

    def build(source=model, **options):
        return eb.ensure(
            eb.Spec(
                source, **{"min_size": 64, "opt_size": 64, "max_size": 128, "batch": 2, "backend": backend, **options}
            ),
            cache,
        )

    return types.SimpleNamespace(build=build, cuda=cuda, backend=backend, cache=cache)
