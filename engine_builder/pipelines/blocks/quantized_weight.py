"""Hold a host's weight in 8 or 4 bits, in such a way that the host can go on treating it as a float tensor."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_map_only

from engine_builder.core.errors import InputError
from engine_builder.pipelines.blocks.hooks import hooks_of, keeps_own_copy
from engine_builder.weights import nvfp4
from engine_builder.weights.layer_format import LayerFormat, own_format
from engine_builder.weights.quantize import quantize_matrix, rotate

_ATEN = torch.ops.aten


@dataclass(eq=False)
class Matrix:
    """The memory that a weight shares with its views."""

    values: torch.Tensor
    scales: torch.Tensor | None
    """A column with one for each row, or one in all. There are none once the matrix has been changed into floats."""
    layer_format: LayerFormat = LayerFormat()
    input_scale: torch.Tensor | None = None
    block_scales: torch.Tensor | None = None
    is_from_a_file: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *others = self.values.shape
        return (rows, 2 * others[0]) if self.block_scales is not None else tuple(self.values.shape)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def floats(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scales is None:
            return self.values
        if self.block_scales is not None:
            return nvfp4.unpack(self.values, self.block_scales, dtype).mul_(self.scales)
        return rotate(self.values.to(dtype), self.layer_format.rotation_size).mul_(self.scales).contiguous()


class QuantizedWeight(torch.Tensor):
    """A matrix of 8-bit values, or a view of one. It has the float type of the weight that it replaced.

    Moving it moves the 8 bits, and reading it gives floats. Changing it, as fusing a LoRA does, turns it into floats
    for good, because most of a small change would be rounded away.
    """

    _matrix: Matrix
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, weight: Any, requires_grad: bool = False) -> Self:
        """accelerate makes a parameter's class anew in this way whenever it moves one."""
        is_whole = isinstance(weight, cls) and weight._is_whole
        floats = weight.to_float() if isinstance(weight, cls) and not is_whole else weight.detach()
        matrix = weight._matrix if is_whole else Matrix(floats.contiguous(), None)
        return cls._of(matrix, weight.dtype, weight.shape, requires_grad=requires_grad)

    def __init__(self, weight: Any, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def _of(cls, matrix: Matrix, dtype: torch.dtype, *layout: Any, requires_grad: bool = False) -> Self:
        """``layout`` is the shape, and for a view also the strides and the offset."""
        options: dict[str, Any] = {"dtype": dtype, "device": matrix.values.device, "requires_grad": requires_grad}
        with torch.inference_mode(False):  # A view of an ordinary tensor cannot be an inference tensor.
            weight = torch.Tensor._make_wrapper_subclass(cls, *layout, **options)
        vars(weight).update(_matrix=matrix, _is_param=True)
        return weight

    @classmethod
    def from_float(cls, weight: torch.Tensor, quantization: str) -> Self:
        layer_format = own_format(quantization, weight.shape[1])
        values, scales = quantize_matrix(weight.detach(), layer_format)
        return cls._of(
            Matrix(values, scales, layer_format), weight.dtype, weight.shape, requires_grad=weight.requires_grad
        )

    @classmethod
    def from_matrix(cls, matrix: Matrix, dtype: torch.dtype) -> Self:
        return cls._of(matrix, dtype, matrix.shape)

    @property
    def stored_values(self) -> torch.Tensor:
        return self._matrix.values

    @property
    def scales(self) -> torch.Tensor | None:
        return self._matrix.scales

    @property
    def input_scale(self) -> torch.Tensor | None:
        return self._matrix.input_scale

    @property
    def block_scales(self) -> torch.Tensor | None:
        return self._matrix.block_scales

    @property
    def layer_format(self) -> LayerFormat:
        return self._matrix.layer_format

    @property
    def is_from_a_file(self) -> bool:
        return self._matrix.is_from_a_file

    @property
    def stored_bytes(self) -> int:
        return sum(part.nbytes for part in self._matrix.tensors.values())

    @property
    def _is_whole(self) -> bool:
        return self.shape == self._matrix.shape and self.is_contiguous()

    @property
    def is_in_8_bits(self) -> bool:
        """Whether a plan can take ``stored_values`` as they are."""
        return self._matrix.scales is not None and self._is_whole

    def to_float(self) -> torch.Tensor:
        floats = self._matrix.floats(self.dtype)
        offset = floats.storage_offset() + self.storage_offset()
        return floats if self._is_whole else floats.as_strided(self.shape, self.stride(), offset)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, weight: torch.Tensor) -> None:
        wrapped = QuantizedWeight(weight)
        torch.Tensor.data.__set__(self, wrapped)  # type: ignore[attr-defined]
        self._matrix = wrapped._matrix

    def tolist(self) -> Any:
        return self.to_float().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.to_float().numpy(force=force)
        array.flags.writeable = self.scales is None  # A write to a copy would be lost.
        return array

    def untyped_storage(self) -> NoReturn:
        """safetensors asks for this first, and would then read the memory as floats."""
        raise InputError(
            "Weights that accelerate holds in 8 bits cannot be saved or shared. Call remove() on its handle first, "
            "which turns them back into floats."
        )

    storage = untyped_storage

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(self.to_float(), self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.stored_values.dtype} for {self.dtype}, {tuple(self.shape)}, on {self.device})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        if isinstance(args[0], cls) and (result := args[0]._view_or_move(func, args[1:], kwargs)) is not NotImplemented:
            return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [given[each.name] for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        tree_map_only(cls, cls._turn_into_floats, written)
        float_args, float_kwargs = tree_map_only(cls, cls.to_float, (args, kwargs))
        result = func(*float_args, **float_kwargs)
        return written[0] if len(written) == 1 and result is not None else result

    def _turn_into_floats(self) -> None:
        with torch.inference_mode(False):
            vars(self._matrix).update(vars(Matrix(self._matrix.floats(self.dtype), None)))

    def _view_or_move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do an operator that needs no floats, or else return ``NotImplemented``."""
        operator = func.overloadpacket
        parts = self._matrix.tensors
        if operator in (_ATEN.is_pinned, _ATEN.record_stream):
            return [func(part, *args, **kwargs) for part in parts.values()][-1]
        dtype = kwargs.get("dtype") or self.dtype
        if operator in (_ATEN._to_copy, _ATEN.clone, _ATEN._pin_memory) and dtype.is_floating_point and self._is_whole:
            if self.scales is not None:
                kwargs.pop("dtype", None)
            moved: dict[str, Any] = {name: func(part, *args, **kwargs) for name, part in parts.items()}
            return self._of(dataclasses.replace(self._matrix, **moved), dtype, self.shape)
        if not func.is_view or func is _ATEN.view.dtype:
            return NotImplemented
        # In inference mode, an operator that is only sometimes a view is not broken down before it arrives.
        if (result := func.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        whole = torch.empty(self._matrix.shape, device="meta")
        views = func(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        return tree_map_only(
            torch.Tensor,
            lambda view: self._of(self._matrix, self.dtype, view.shape, view.stride(), view.storage_offset()),
            views,
        )


def quantizable_layers(block: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the linear layers whose sides are both multiples of 16, by path. A LoRA's own layers stay as they are."""
    layers = {}
    for path, layer in block.named_modules():
        is_plain = type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter
        if is_plain and "lora_" not in path and math.gcd(*layer.weight.shape) % 16 == 0:
            layers[path] = layer
    return layers


def find_obstacle_to_quantizing(denoiser: torch.nn.Module) -> str | None:
    """Name a hook that was set up on the weights as they are now, if the denoiser has one."""
    hooks = (hook for module in denoiser.modules() for hook in hooks_of(module))
    return next((type(hook).__name__ for hook in hooks if keeps_own_copy(hook)), None)


def quantize_block(block: torch.nn.Module, quantization: str) -> None:
    """Replace one weight at a time, so that memory never holds the block twice."""
    for layer in quantizable_layers(block).values():
        layer._parameters["weight"] = QuantizedWeight.from_float(layer.weight, quantization)  # type: ignore[assignment]


def replace_weight(weight: torch.Tensor, value: torch.Tensor) -> None:
    """Give a weight another value, which is rounded if ``precision`` has put the weight in 8 bits.

    A file's values lie on the steps of their type already, so a small change to one of those would be rounded away.
    """
    value = value.to(weight.device)
    if isinstance(weight, QuantizedWeight) and weight.is_in_8_bits and not weight.is_from_a_file:
        value = QuantizedWeight.from_float(value, str(weight.layer_format.quantization))
    weight.data = value


def dequantize_block(block: torch.nn.Module) -> None:
    """Give the block float weights again, which keep their rounding. Those that a hook has offloaded stay in 8 bits."""
    is_held_by_a_hook = any(keeps_own_copy(hook) for layer in block.modules() for hook in hooks_of(layer))
    for layer in block.modules():
        weight = layer._parameters.get("weight")
        if isinstance(weight, QuantizedWeight) and not weight.is_from_a_file and not is_held_by_a_hook:
            layer._parameters["weight"] = torch.nn.Parameter(weight.to_float(), weight.requires_grad)
