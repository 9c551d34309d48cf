import pytest

import engine_builder as eb
from tests.support.stages import stages_here


@pytest.fixture
def accelerate(shared):
    """Accelerate a model on the CPU. A block that runs in torch gives a warning, which fails the test."""
    handles = []

    def start(host, **options):
        defaults = {"runtime": "onnx", "gpu": "sm89", "cache_dir": shared / "cache-blocks"}
        handles.append(eb.accelerate(host, **defaults | options))
        return handles[-1]

    with stages_here():
        yield start
    for handle in handles:
        handle.remove()
