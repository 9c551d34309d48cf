"""List the kernels that eager torch would run for some code, by running it on tensors that have no values."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_builder.core.events import SILENT
from engine_builder.graphs.capture.arguments import Flattened, unflatten
from engine_builder.graphs.capture.attention import AttentionFunction, intercepting
from engine_builder.graphs.capture.capture import BlockCall, Capture, EagerWork, new_reads
from engine_builder.graphs.capture.lengths import evaluate
from engine_builder.graphs.capture.module_state import weight_name
from engine_builder.graphs.capture.observer import Observer
from engine_builder.graphs.capture.stand_in import StandIn
from engine_builder.graphs.capture.tracing import Lent, TensorForm
from engine_builder.plans.roofline import Work

_WEIGHTED_PRODUCTS = frozenset({"linear", "conv1d", "conv2d", "conv3d"})
_NORMS = frozenset({"rms_norm", "group_norm", "layer_norm"})
_SDPA = "scaled_dot_product_attention"
_MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_NO_KERNEL = ("_unsafe_view", "empty", "detach", "lift_fresh")


def _bytes_of(values: Any) -> int:
    """A tensor that is broadcast is read only once."""
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    counts = (math.prod(n for n, stride in zip(each.shape, each.stride(), strict=True) if stride) for each in tensors)
    return sum(count * tensor.element_size() for count, tensor in zip(counts, tensors, strict=True))


def _arithmetic_of(tensor: torch.Tensor) -> str:
    return "fp32" if tensor.dtype == torch.float32 else "bf16"


class _Operators(TorchDispatchMode):
    """This counts a kernel for each of torch's operators, and for each fused operator of a host's."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Work] = []
        self.is_on = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if not self.is_on or func.is_view or func.namespace == "prim" or any(word in name for word in _NO_KERNEL):
            return result
        moved = _bytes_of((args, kwargs, result))
        if name in _MATRIX_PRODUCTS:
            operations = 2 * result.numel() * args[-1].shape[-2]
            self.kernels.append(Work("products", moved, operations, _arithmetic_of(result)))
        else:
            written = [
                value for value, declared in zip(args, func._schema.arguments, strict=False) if declared.is_write
            ]
            self.kernels.append(Work("glue", moved + (_bytes_of(written) if result is None else 0)))
        return result


class _Layers(TorchFunctionMode):
    """This counts the functions that are one kernel on a GPU, though torch takes them apart elsewhere."""

    def __init__(self, operators: _Operators, left_out: Collection[int]) -> None:
        self._operators = operators
        self._left_out = left_out

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in (*_WEIGHTED_PRODUCTS, *_NORMS, _SDPA) or not self._operators.is_on:
            return func(*args, **kwargs)
        self._operators.is_on = False
        result = func(*args, **kwargs)
        self._operators.is_on = True
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        moved = _bytes_of((tensors, result))
        if name == _SDPA:
            self._operators.kernels.append(_attention_work(tensors, result, tensors[1].shape[-2]))
        elif name in _NORMS:
            self._operators.kernels.append(Work("glue", moved))
        elif id(tensors[1]) not in self._left_out:
            operations = 2 * result.numel() * math.prod(tensors[1].shape[1:])
            self._operators.kernels.append(Work("products", moved, operations, _arithmetic_of(result)))
        return result


def _attention_work(tensors: list[torch.Tensor], result: torch.Tensor, key_count: int) -> Work:
    return Work("attention", _bytes_of((tensors, result)), 4 * result.numel() * key_count, _arithmetic_of(result))


def count_kernels(run: Callable[[], object]) -> list[Work]:
    """Return the kernels of a function whose tensors are fake, or are on the meta device."""
    operators = _Operators()
    with torch.no_grad(), operators, _Layers(operators, ()):
        run()
    return operators.kernels


def with_eager_work(call: BlockCall, capture: Capture, axes: Mapping[str, int]) -> Capture:
    """Return the capture with the kernels of this call."""
    try:
        kernels = _count_block_kernels(call, capture.linears)
    except Exception:  # The block's own code runs. Its layers alone still give a prediction.
        kernels = []
    return dataclasses.replace(capture, eager_work=EagerWork(dict(axes), kernels))


def eager_kernels(capture: Capture, axes: Mapping[str, int]) -> list[Work]:
    """Scale the kernels that were counted once to other lengths, so that a new size runs none of the block's code."""
    if capture.eager_work is None:
        return []

    def sizes(axes: Mapping[str, int]) -> tuple[int, int]:
        scores = (math.prod(each.shape) * each.keys for each, _ in capture.attention_calls)
        return capture.shape_rules.written_bytes(axes), sum(int(evaluate(each, axes)) for each in scores)

    glue, attention = (
        now / max(1, then) for now, then in zip(sizes(axes), sizes(capture.eager_work.axes), strict=True)
    )
    return [
        work._replace(
            bytes=round(work.bytes * glue),
            operations=round(work.operations * (attention if work.kind == "attention" else glue)),
        )
        for work in capture.eager_work.kernels
    ]


def _count_block_kernels(call: BlockCall, left_out: Collection[str]) -> list[Work]:
    """Return the kernels of a block's call, apart from the products with the weights that are named."""
    operators = _Operators()

    def attend(function: AttentionFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        leaves = Flattened((args, kwargs), False, lambda value: isinstance(value, torch.nn.Module | Lent)).leaves
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        result = tensors[0].new_empty(function.result_shape(*args, **kwargs))
        if result.ndim == 4 and tensors[0].stride(1) < tensors[0].stride(2):  # A fused kernel keeps the query's layout.
            result = result.new_empty(result.transpose(1, 2).shape).transpose(1, 2)
        operators.kernels.append(_attention_work(tensors, result, tensors[1].shape[function.token_axis(**kwargs)]))
        return result

    def fake(form: TensorForm | int | None) -> Any:
        return torch.empty(form.shape, dtype=form.dtype, device="cpu") if isinstance(form, TensorForm) else form

    with torch.inference_mode(False), torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        weights = list(map(fake, call.weights))
        stand_in = StandIn(call.state, weights, [1.0] * len(call.state.lora_scales), call.tracing.weight_attributes)
        args, kwargs = unflatten(call.structure, map(fake, call.leaves))
        named = zip(map(weight_name, call.state.weights), weights, strict=True)
        layers = _Layers(operators, {id(weight) for name, weight in named if name in left_out})
        observer = Observer(call.state, new_reads(call), SILENT.check)
        with operators, layers, intercepting(call.tracing.attention(), attend), observer.observing(stand_in.paths, []):
            stand_in(*args, **kwargs)
    return operators.kernels
