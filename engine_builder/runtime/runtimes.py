"""These are the two runtimes. A runtime opens engines as runners, and holds what those runners share."""

from collections.abc import Iterable

import torch

from engine_builder.cache.store import Store
from engine_builder.plans.fit import check_plan_runs_on, gpu_to_run_on
from engine_builder.plans.plan import Engine
from engine_builder.runtime.activations import Activations
from engine_builder.runtime.device import Device
from engine_builder.runtime.kernel_cache import kernel_file
from engine_builder.runtime.runner import Runner
from engine_builder.runtime.tensorrt_runner import TensorRtRunner


class OnnxRuntime:
    """Runs the engines' ONNX graphs on the CPU."""

    name = "onnx"
    device = torch.device("cpu")
    gpu = None
    activation_bytes = 0

    def open(self, engine: Engine) -> Runner:
        from engine_builder.runtime.onnx_runner import OnnxRunner

        return OnnxRunner(engine)


class TensorRtRuntime:
    """Runs plans on one GPU. Creating it checks that this machine can run the engines."""

    name = "tensorrt"

    def __init__(
        self, engines: Iterable[Engine], index: int, any_driver: bool, cache: Store | None, eager: bool
    ) -> None:
        self._eager = eager
        self._gpu = gpu_to_run_on(index)
        self._cache = cache
        for engine in engines:
            check_plan_runs_on(engine.target, self._gpu, any_driver)
        self._device = Device(index)
        self._activations = Activations(self._device)
        self.device = self._device.torch
        self.gpu = index

    @property
    def activation_bytes(self) -> int:
        return self._activations.size

    def open(self, engine: Engine) -> Runner:
        kernels = kernel_file(self._cache, self._gpu, engine) if self._cache else None
        return TensorRtRunner(engine, self._device, self._activations, kernels, self._eager)


Runtime = OnnxRuntime | TensorRtRuntime
