"""Hold a host's weight in 8 bits, in such a way that the host can go on treating it as a float tensor."""

from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from engine_builder.networks.layer_format import LayerFormat, own_format
from engine_builder.weights.quantize import quantize_matrix, rotate

_ATEN = torch.ops.aten


class QuantizedWeight(torch.Tensor):
    """A matrix of 8-bit values with a scale for each row. It has the float type of the weight that it replaced.

    Moving it moves the 8 bits. Reading it gives floats, and changing it in place, as fusing a LoRA does, rounds again.
    """

    stored_values: torch.Tensor
    scales: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, weight: "QuantizedWeight", requires_grad: bool = False) -> Self:
        """accelerate makes a parameter's class anew in this way whenever it moves one."""
        return cls.of(weight.stored_values, weight.scales, weight.dtype)

    def __init__(self, weight: "QuantizedWeight", requires_grad: bool = False) -> None:
        pass

    @classmethod
    def of(cls, values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Self:
        with torch.inference_mode(False):  # A view of an ordinary tensor cannot be an inference tensor.
            weight = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=dtype, device=values.device)
        vars(weight).update(stored_values=values, scales=scales, _is_param=True)
        return weight

    @classmethod
    def from_float(cls, matrix: torch.Tensor, quantization: str) -> Self:
        return cls.of(*quantize_matrix(matrix.detach(), own_format(quantization, matrix.shape[1])), matrix.dtype)

    @property
    def quantization(self) -> str:
        return "int8" if self.stored_values.dtype == torch.int8 else "fp8"

    @property
    def layer_format(self) -> LayerFormat:
        return own_format(self.quantization, self.shape[1])

    def to_float(self) -> torch.Tensor:
        return rotate(self.stored_values.float() * self.scales, self.layer_format.rotation_size).to(self.dtype)

    def _store(self, matrix: torch.Tensor) -> None:
        values, scales = quantize_matrix(matrix, self.layer_format)
        self.stored_values.copy_(values)
        self.scales.copy_(scales)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, matrix: torch.Tensor) -> None:
        weight = matrix if isinstance(matrix, QuantizedWeight) else self.from_float(matrix, self.quantization)
        torch.Tensor.data.__set__(self, weight)  # type: ignore[attr-defined]
        vars(self).update(vars(weight))

    def __setitem__(self, index: Any, value: Any) -> None:
        matrix = self.to_float()
        matrix[index] = value
        self._store(matrix)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.quantization}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        first = args[0]
        if isinstance(first, cls):
            parts = (first.stored_values, first.scales)
            operator = func.overloadpacket
            if operator in (_ATEN.detach, _ATEN.alias):
                return cls.of(*parts, first.dtype)
            dtype = kwargs.get("dtype") or first.dtype
            if operator in (_ATEN._to_copy, _ATEN.clone, _ATEN._pin_memory) and dtype.is_floating_point:
                kwargs.pop("dtype", None)
                values, scales = (func(part, *args[1:], **kwargs) for part in parts)
                return cls.of(values, scales, dtype)
            if operator in (_ATEN.is_pinned, _ATEN.record_stream):
                return [func(part, *args[1:], **kwargs) for part in parts][-1]
            if operator is _ATEN.to:  # In inference mode, this is not broken down before it arrives.
                return func.decompose(*args, **kwargs)
        float_args, float_kwargs = tree_map_only(cls, cls.to_float, (args, kwargs))
        result = func(*float_args, **float_kwargs)
        if isinstance(first, cls) and func._schema.is_mutable:
            first._store(float_args[0])
            return first
        return result
