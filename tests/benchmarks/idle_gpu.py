"""Stand-ins for TensorRT and CUDA that do nothing, so that a benchmark times only our own Python."""

import contextlib
import types
from unittest import mock


class Idle:
    """Any attribute is another of these, and so is any result."""

    def __getattr__(self, name):
        return self.__dict__.setdefault(name, Idle())

    def __call__(self, *args, **kwargs):
        return self

    def __eq__(self, other):
        return True


def _idle(*args):
    return True


def _idle_attention(attention, args, kwargs):
    attention.function.read()
    query = args[0] if args else kwargs["query"]
    return query.new_empty(attention.function.result_shape(*args, **kwargs | {"transformer_options": None}))


def _pass_unchecked(block, route, call):
    route.plan.error, route.is_settled = 0.0, True
    return route.run(call.leaves)


@contextlib.contextmanager
def idle_gpu(capability):
    """While this is on, block plans are built for real, and their calls compute nothing."""
    import tensorrt_rtx
    import torch

    from engine_builder.pipelines.blocks import layer, loading, plans, route
    from engine_builder.plans.bindings import tensorrt_logger
    from engine_builder.plans.target import Gpu
    from engine_builder.runtime import block_runners, device, loaded_plan

    trt, cuda, gpu = Idle(), Idle(), Gpu("", capability, 1, 1, "580", 13)
    cuda.device = contextlib.nullcontext
    context = types.SimpleNamespace(set_tensor_address=_idle, set_device_memory=_idle, execute_async_v3=_idle)
    trt.Runtime.deserialize_cuda_engine.create_execution_context = lambda config: context
    trt.Runtime.deserialize_cuda_engine.create_runtime_config.create_runtime_cache.serialize = lambda: None
    with (
        # A GPU's allocator aligns every tensor, so that none is copied. The CPU's aligns them less.
        mock.patch.multiple(device, cuda=cuda, torch_device=lambda index: torch.device("cpu"), ALIGNMENT=16),
        mock.patch.multiple(
            loaded_plan, import_builder=lambda target: trt, tensorrt_logger=lambda _: tensorrt_logger(tensorrt_rtx)
        ),
        mock.patch.multiple(plans, gpu_to_run_on=lambda index: gpu),
        mock.patch.multiple(loading, gpu_to_run_on=lambda index: gpu),
        mock.patch.multiple(layer, run_on_trial=_pass_unchecked),
        # The host's attention takes the same time with or without plans.
        mock.patch.multiple(route.Route.run, __defaults__=(_idle_attention,)),
        mock.patch.object(
            block_runners.TensorRtBlockRunner, "_set_shapes", lambda runner, shapes: vars(runner).update(_shapes=shapes)
        ),
        torch.no_grad(),
    ):
        yield
