"""An execution context fixed to one shape, with its own buffers and CUDA graph.

A graph captures a context's state, so NVIDIA advises a context for each graph. Contexts share weights and activations.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine_builder.core.errors import Error
from engine_builder.plans.plan import Plan
from engine_builder.runtime.activations import Activations
from engine_builder.runtime.device import Device
from engine_builder.runtime.runner import torch_type


class Binding:
    def __init__(self, plan: Plan, context: Any, logger: Any, device: Device, activations: Activations) -> None:
        self._plan = plan
        self._context = context
        self._logger = logger
        self._device = device
        self._activations = activations
        self._inputs: list[torch.Tensor] = []
        self._outputs: list[torch.Tensor] = []
        self._need = 0
        self._memory = (0, 0)
        self._graph: Any = None
        self._captures = plan.target.backend == "tensorrt"  # TensorRT-RTX captures by itself
        self._runs = 0

    def bind(self, profile: int, axes: Mapping[str, int], weights: Mapping[str, torch.Tensor]) -> None:
        plan = self._plan
        context = self._context
        if profile:
            self._check(
                self._device.enqueue(lambda stream: context.set_optimization_profile_async(profile, stream)),
                "select a profile",
            )
        for tensor in plan.inputs:
            self._check(context.set_input_shape(tensor.name, tensor.shape(axes)), f"take the shape of {tensor.name}")
        buffers = {
            t.name: self._device.allocate(t.shape(axes), torch_type(t.dtype)) for t in (*plan.inputs, *plan.outputs)
        }
        for name, buffer in (*buffers.items(), *weights.items()):
            self._check(context.set_tensor_address(name, buffer.data_ptr()), f"take the address of {name}")
        self._need = context.update_device_memory_size_for_shapes()
        self._check(self._need, "size its memory")
        for tensor in plan.outputs:
            self._check(
                tuple(context.get_tensor_shape(tensor.name)) == tensor.shape(axes),
                f"agree on the shape of {tensor.name}",
            )
        self._inputs, self._outputs = (
            [buffers[tensor.name] for tensor in side] for side in (plan.inputs, plan.outputs)
        )

    def run(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Call with the device current and after ``follow_caller``."""
        if not self._memory[1] or self._memory != (self._activations.address, self._activations.size):
            self._point_at_activations()
        for buffer, value in zip(self._inputs, values, strict=True):
            if value.dim():
                buffer.copy_(value)
            else:
                buffer.fill_(value)  # a number on the host travels as a kernel argument, with no wait
        if self._captures and self._runs == 1:  # the first run of a shape does set-up work that cannot be captured
            self._graph = self._device.capture(self._context.execute_async_v3)
        if self._graph is not None:
            self._graph.replay()
        else:
            self._check(self._device.enqueue(self._context.execute_async_v3), "run")
        self._runs += 1
        return [buffer.clone() for buffer in self._outputs]

    def _point_at_activations(self) -> None:
        self._activations.reserve(self, self._need)
        self._graph = None
        self._runs = 0
        self._memory = self._activations.address, self._activations.size
        self._context.set_device_memory(*self._memory)

    def _check(self, result: object, action: str) -> None:
        if not result:
            raise Error(f"{self._plan.part}: TensorRT failed to {action}. {self._logger.reason()}")

    def close(self) -> None:
        self._device.drain()
        self._graph = self._context = None
        self._inputs = []
        self._outputs = []
        self._activations.release(self)
