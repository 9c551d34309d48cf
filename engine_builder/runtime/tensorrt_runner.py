"""The ``tensorrt`` runtime, for plans of either builder."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine_builder.cache.hints import Hint
from engine_builder.core.errors import Error
from engine_builder.plans.plan import Engine, WeightInput
from engine_builder.runtime.activations import Activations
from engine_builder.runtime.binding import Binding
from engine_builder.runtime.device import Device
from engine_builder.runtime.runner import Call, torch_type
from engine_builder.runtime.verified import verified
from engine_builder.target.bindings import import_builder, load_library, make_logger

KEPT_SHAPES = 4
"""For each part: enough for two sizes, each with and without guidance."""


class TensorRtRunner:
    def __init__(self, engine: Engine, device: Device, activations: Activations, kernels: Hint | None) -> None:
        self._plan = engine
        self._device = device
        self._activations = activations
        self._kernels = kernels
        self._bindings: OrderedDict[object, Binding] = OrderedDict()
        self._weights: dict[str, torch.Tensor] = {}
        self._kernel_cache: Any = None
        self._trt = trt = import_builder(engine.target)
        self._logger = make_logger(trt)
        for path, sha256 in engine.libraries:
            with verified(engine.part, path, sha256):
                load_library(trt, path, sha256)
        with verified(engine.part, engine.path, engine.sha256) as data, device.current():
            self._runtime = trt.Runtime(self._logger)
            self._engine = self._made(self._runtime.deserialize_cuda_engine(data), "load the plan")
            self._config = self._made(self._engine.create_runtime_config(), "configure the plan")
            self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            if engine.target.backend == "rtx":
                self._configure_rtx()

    def _configure_rtx(self) -> None:
        self._config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._kernel_cache = self._made(self._config.create_runtime_cache(), "make a kernel cache")
        if self._kernels and (stored := self._kernels.read()) and not self._kernel_cache.deserialize(stored):
            self._logger.reason()
            self._kernels.merge(lambda _: b"")
        self._config.set_runtime_cache(self._kernel_cache)

    def _made(self, result: Any, action: str) -> Any:
        if result is None:
            raise Error(f"{self._plan.part}: TensorRT failed to {action}. {self._logger.reason()}")
        return result

    def prepare(self, profile: int, axes: Mapping[str, int]) -> Call:
        key = (profile, *sorted(axes.items()))
        device = self._device
        bindings = self._bindings

        def call(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with device.current():
                device.follow_caller()
                binding = bindings.get(key) or self._bind(key, profile, axes)
                bindings.move_to_end(key)
                return binding.run(values)

        return call

    def _bind(self, key: object, profile: int, axes: Mapping[str, int]) -> Binding:
        if len(self._bindings) >= KEPT_SHAPES:
            self._bindings.popitem(last=False)[1].close()
        context = self._made(self._engine.create_execution_context(self._config), "make a context")
        binding = Binding(self._plan, context, self._logger, self._device, self._activations)
        binding.bind(profile, axes, self._weights)
        self._bindings[key] = binding
        self._save_kernels()  # many applications never close their engines
        return binding

    def set_weight(self, weight: WeightInput, value: torch.Tensor) -> None:
        """A weight keeps its address for good, so contexts and captured graphs outlive a swap."""
        value = value.permute(0, 2, 3, 1) if weight.channels_last else value
        self._device.follow_caller()
        if weight.name not in self._weights:
            self._check_format(weight)
            self._weights[weight.name] = self._device.allocate(tuple(value.shape), torch_type(self._plan.precision))
        self._weights[weight.name].copy_(value)

    def _check_format(self, weight: WeightInput) -> None:
        formats = self._trt.TensorFormat
        found = self._engine.get_tensor_format(weight.name)
        if found not in ((formats.HWC8, formats.HWC) if weight.channels_last else (formats.LINEAR,)):
            raise Error(
                f"{self._plan.part}: the plan takes {weight.name} as {found}, which is not the layout it was built for."
            )

    def _save_kernels(self) -> None:
        """TensorRT-RTX documents no way to merge kernel caches. Each starts from the stored one, and the fuller is
        kept.
        """
        if self._kernels and self._kernel_cache is not None and (data := self._kernel_cache.serialize()) is not None:
            self._kernels.merge(lambda stored: max(bytes(data), stored, key=len))

    def close(self) -> None:
        """In the order that TensorRT requires: contexts, then the engine, then the runtime."""
        with self._device.current():
            self._device.drain()
            self._save_kernels()
            while self._bindings:
                self._bindings.popitem()[1].close()
            self._weights.clear()
            del self._config, self._kernel_cache, self._engine, self._runtime
            self._device.release_cached()
