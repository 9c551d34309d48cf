"""Deserialize a plan, and hold what TensorRT needs to make execution contexts for it."""

import functools
from typing import Any

from engine_builder.cache.hints import HintFile
from engine_builder.plans.bindings import import_builder, load_library, tensorrt_logger
from engine_builder.plans.plan import Engine
from engine_builder.runtime.device import Device
from engine_builder.runtime.kernel_cache import KernelCache
from engine_builder.runtime.verified import open_verified


class LoadedPlan:
    """One plan on one GPU. That GPU must be current whenever this is used."""

    def __init__(
        self, engine: Engine, device: Device, kernels: HintFile | None, eager: bool, cuda_graphs: bool
    ) -> None:
        """``eager`` and ``cuda_graphs`` concern TensorRT-RTX alone, which compiles and captures kernels as it runs."""
        self._device = device
        self._kernel_cache: KernelCache | None = None
        trt = import_builder(engine.target)
        self.trt = trt
        self._logger = tensorrt_logger(trt)
        self.check = functools.partial(self._logger.check, engine.part)
        for path, sha256 in engine.libraries:
            with open_verified(engine.part, path, sha256):
                load_library(trt, path, sha256)
        with open_verified(engine.part, engine.path, engine.sha256) as data:
            # Discard any errors that the application's own use of TensorRT has left.
            self._logger.take_errors()
            self._runtime = trt.Runtime(self._logger)
            self.cuda_engine = self.check(self._runtime.deserialize_cuda_engine(data), "load the plan")
        self._config = self.check(self.cuda_engine.create_runtime_config(), "configure the plan")
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if engine.target.backend == "rtx":
            self._configure_rtx(kernels, eager, cuda_graphs)

    def _configure_rtx(self, kernels: HintFile | None, eager: bool, cuda_graphs: bool) -> None:
        """Choose how TensorRT-RTX runs the plan, and give it the kernels that were stored earlier."""
        # Unless it is eager, slower kernels run, with no CUDA graph, until those for a new shape are compiled.
        if eager:
            strategies = self.trt.DynamicShapesKernelSpecializationStrategy
            self._config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        if cuda_graphs:
            self._config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        runtime_cache = self.check(self._config.create_runtime_cache(), "make a kernel cache")
        self._kernel_cache = KernelCache(runtime_cache, kernels, self._logger)
        self.check(self._config.set_runtime_cache(runtime_cache), "take a kernel cache")

    def new_context(self, profile: int) -> Any:
        context = self.check(self.cuda_engine.create_execution_context(self._config), "make a context")
        if profile:
            self._device.follow_caller()
            selected = self._device.enqueue(lambda stream: context.set_optimization_profile_async(profile, stream))
            self.check(selected, "select a profile")
        return context

    def new_eager_context(self) -> Any:
        """Return a TensorRT-RTX context that waits for each new shape's fast kernels, and shares them with the rest."""
        strategies = self.trt.DynamicShapesKernelSpecializationStrategy
        self._config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        try:
            return self.new_context(0)
        finally:
            self._config.dynamic_shapes_kernel_specialization_strategy = strategies.LAZY

    def save_kernels_if_due(self, run_count: int) -> None:
        if self._kernel_cache:
            self._kernel_cache.save_if_due(run_count)

    def save_kernels(self) -> None:
        if self._kernel_cache:
            self._kernel_cache.save()

    def close(self) -> None:
        """Free the engine and then the runtime. The contexts must be gone, which finishes their kernels."""
        self.save_kernels()
        del self._config, self._kernel_cache, self.cuda_engine, self._runtime
