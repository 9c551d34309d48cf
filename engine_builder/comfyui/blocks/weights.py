"""Borrow a block's weights from ComfyUI for the length of one call.

ComfyUI expects one layer at a time to be in use, so its streamed layers share two buffers. A plan needs all of a
block's layers at once. Under dynamic loading they are therefore fetched together, as ComfyUI's own prefetching does.
Under classic loading, each gets memory of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.ops
import torch
from comfy import model_management, model_prefetch
from comfy.cli_args import args as comfy_args
from comfy.quant_ops import QuantizedTensor

from engine_builder.comfyui.blocks.formats import is_loaded_dynamically, is_patched_at_each_call, loaded_type
from engine_builder.comfyui.blocks.prefetch import drop_prefetched
from engine_builder.comfyui.internals import stored_values
from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.module_state import Slot
from engine_builder.graphs.capture.tracing import TensorForm
from engine_builder.pipelines.blocks.host_block import Run
from engine_builder.weights.layer_format import LayerFormat


class Need(NamedTuple):
    """One weight that a plan reads."""

    place: int
    """Its index in ``ModuleState.weights``."""
    slot: Slot
    module: Any
    form: TensorForm
    layer_format: LayerFormat | None


class StoredWeight(NamedTuple):
    """The tensors of a quantized weight, under the names by which a ``Route`` reads them."""

    stored_values: torch.Tensor
    scales: torch.Tensor
    input_scale: torch.Tensor
    block_scales: torch.Tensor | None


def is_cast_by_comfyui(module: Any) -> bool:
    """Say whether this is one of ComfyUI's own layers, whose weight and bias it may stream, cast and patch."""
    return hasattr(module, "comfy_cast_weights")


class BorrowedWeights:
    """The way to the weights that one plan reads from one block. It holds for as long as they stay where they are."""

    def __init__(
        self,
        block: torch.nn.Module,
        needs: Sequence[Need],
        place_count: int,
        device: torch.device,
        compute: torch.dtype,
    ) -> None:
        self._block = block
        self._device = device
        self._compute_type = compute
        self._place_count = place_count
        self._dynamic_layers = [layer for layer in block.modules() if is_loaded_dynamically(layer)]
        self._in_place: list[tuple[int, dict[str, Any], str]] = []
        """The weights that are on the device already, in the type that the plan takes."""
        self._to_move: list[Need] = []
        """The weights that need only a copy or another type, such as the biases of a plain FP8 file."""
        self._to_cast: dict[Any, dict[str, Need]] = {}
        self._quantized = [need for need in needs if need.layer_format]
        for need in needs:
            holder, key, _ = need.slot
            is_cast = is_cast_by_comfyui(need.module) and key in ("weight", "bias")
            is_lazy = is_cast and (is_loaded_dynamically(need.module) or is_patched_at_each_call(need.module))
            weight = holder[key]
            is_here = not is_lazy and weight.device == device
            is_dense = not isinstance(weight, QuantizedTensor)
            if is_here and (need.layer_format or (is_dense and weight.dtype == need.form.dtype)):
                self._in_place.append((need.place, holder, key))
            elif (is_here and is_dense) or not is_cast:
                self._to_move.append(need)
            else:
                self._to_cast.setdefault(need.module, {})[key] = need

    def __call__(self, run: Run) -> list[torch.Tensor]:
        weights: list[Any] = [None] * self._place_count
        for place, holder, key in self._in_place:
            weights[place] = holder[key]
        for need in self._to_move:
            weights[need.place] = need.slot.holder[need.slot.key].to(self._device, need.form.dtype)
        borrowed: list[tuple[Any, ...]] = []
        queue = None
        try:
            if self._dynamic_layers:
                queue = self._prefetch()
            for layer, needs in self._to_cast.items():
                borrowed.append(self._cast(layer, needs, weights))
            for need in self._quantized:
                weights[need.place] = self._stored_weight(weights[need.place], need.module)
            return run(weights)
        finally:
            # Each of these makes the stream that filled a buffer wait for the work that reads it.
            for loan in borrowed:
                comfy.ops.uncast_bias_weight(*loan)
            if self._dynamic_layers:
                model_prefetch.prefetch_queue_pop(queue, self._device, None)
                drop_prefetched(self._dynamic_layers)

    def _prefetch(self) -> Any:
        """Fetch the block's layers into one buffer, unless the model has done so. Return the queue that holds them."""
        if model_management.NUM_STREAMS == 0 or any("_prefetch" in vars(layer) for layer in self._dynamic_layers):
            return None
        queue = model_prefetch.make_prefetch_queue([self._block], self._device, {"prefetch_dynamic_vbars": True})
        if queue is None:
            raise CaptureError("ComfyUI streams its layers one at a time with the options that it was started with")
        model_prefetch.prefetch_queue_pop(queue, self._device, self._block)
        return queue

    def _cast(self, layer: Any, needs: dict[str, Need], weights: list[Any]) -> tuple[Any, ...]:
        """Ask ComfyUI for a layer's weight and bias. Return the arguments with which they are given back."""
        weight_need, bias_need = needs.get("weight"), needs.get("bias")
        dense_dtype = weight_need.form.dtype if weight_need else layer.weight.dtype
        keeps_format = weight_need is not None and weight_need.layer_format is not None
        weight, bias, *stream = comfy.ops.cast_bias_weight(
            layer,
            dtype=loaded_type(layer, "weight", layer.weight) if keeps_format else dense_dtype,
            device=self._device,
            bias_dtype=bias_need.form.dtype if bias_need else self._compute_type,
            # Without CUDA's own allocator, classic loading would put every layer in the same two buffers.
            offloadable=comfy_args.cuda_malloc or is_loaded_dynamically(layer),
            compute_dtype=self._compute_type,
            want_requant=keeps_format,
        )
        if weight_need:
            weights[weight_need.place] = weight if keeps_format else _dense(weight, weight_need.form)
        if bias_need:
            weights[bias_need.place] = _dense(bias, bias_need.form)
        return layer, weight, bias, stream[0] if stream else None

    def _stored_weight(self, weight: Any, layer: Any) -> StoredWeight:
        one = _one(self._device)
        if not isinstance(weight, QuantizedTensor):
            if weight.dtype != torch.float8_e4m3fn:
                raise CaptureError("ComfyUI has expanded one of its quantized weights for this call")
            return StoredWeight(weight, one, one, None)
        params = weight.params
        input_scale = layer._parameters.get("input_scale", one)
        if input_scale is not one and (input_scale.device, input_scale.dtype) != (one.device, one.dtype):
            input_scale = model_management.cast_to_device(input_scale, self._device, one.dtype)
        return StoredWeight(
            stored_values(weight), params.scale.float(), input_scale, getattr(params, "block_scale", None)
        )


def _dense(weight: torch.Tensor, form: TensorForm) -> torch.Tensor:
    """A plan is given only an address, so the type and the shape are settled here."""
    if weight.shape != form.shape:
        raise CaptureError("a patch changes the shape of one of its weights")
    return (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).to(form.dtype)


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
