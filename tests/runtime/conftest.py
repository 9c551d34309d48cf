import types

import pytest
import torch

import engine_builder as eb
from engine_builder.target.machine import MODULES, detect, installed

BACKENDS = ("rtx", "tensorrt")


@pytest.fixture(
    params=[*(f"double-{b}" for b in BACKENDS), *(pytest.param(f"real-{b}", marks=pytest.mark.gpu) for b in BACKENDS)]
)
def gpu(request, shared, model):
    """The same tests run on the strict double and, under ``pytest -m gpu``, on hardware."""
    kind, backend = request.param.split("-")
    if kind == "real":
        if not (detect().devices and torch.cuda.is_available()):
            pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
        if not installed(backend):
            pytest.skip(f"needs {MODULES[backend]}")
        cuda = torch.cuda
    else:
        from tests.doubles import torch_cuda as cuda

        request.getfixturevalue("machine").install_tensorrt()
    cache = shared / f"cache-{kind}"
    request.getfixturevalue("seed_graphs")(cache)

    def build(source=model, **options):
        return eb.ensure(
            eb.Spec(
                source, **{"min_size": 64, "opt_size": 64, "max_size": 128, "batch": 2, "backend": backend, **options}
            ),
            cache,
        )

    return types.SimpleNamespace(build=build, cuda=cuda, backend=backend, cache=cache)
