"""Trace comfy-kitchen's fused operators as the plain torch code that its eager backend has for each."""

from typing import Any

import torch
from comfy_kitchen.backends import eager
from torch.overrides import TorchFunctionMode

_NAMESPACE = "comfy_kitchen."


class EagerKitchen(TorchFunctionMode):
    """While this is on, ``torch.ops.comfy_kitchen.NAME`` runs the eager function of that name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cudnn_convolution:  # ComfyUI calls this to avoid a fault in some versions of torch.
            states, kernel, padding, stride, dilation, groups = args[:6]
            return torch.convolution(states, kernel, None, stride, padding, dilation, False, [0] * len(stride), groups)
        if not type(func).__module__.startswith("torch._ops") or not str(func).startswith(_NAMESPACE):
            return func(*args, **kwargs or {})
        name = str(func).split(".")[1]
        # The eager form of an in-place operator checks its tensors' addresses, which tracing does not have.
        results = getattr(eager, name.removesuffix("_"))(*args, **kwargs or {})
        if not name.endswith("_"):
            return results
        for target, result in zip(args, results if isinstance(results, tuple) else [results], strict=False):
            target.copy_(result)
        return None
