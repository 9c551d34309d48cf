"""One block of a ComfyUI model, as ``blocks`` needs to see it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from comfy.quant_ops import QuantizedTensor

from engine_builder.comfyui.blocks.attention import ARGUMENT, OVERRIDE, attention_functions
from engine_builder.comfyui.blocks.formats import dense_type, is_loaded_dynamically, stored_format
from engine_builder.comfyui.blocks.kitchen import EagerKitchen
from engine_builder.comfyui.blocks.options import OPTIONS, OptionFilter, TracedOptions
from engine_builder.comfyui.blocks.prefetch import drop_prefetched, outside_the_memory_compiler
from engine_builder.comfyui.blocks.weights import (
    BorrowedWeights,
    Need,
    is_cast_by_comfyui,
)
from engine_builder.core.errors import CaptureError
from engine_builder.core.version import installed_version
from engine_builder.graphs.capture.arguments import Flattened
from engine_builder.graphs.capture.attention import function_name
from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.graphs.capture.module_state import ModuleState, Slot, weight_name
from engine_builder.graphs.capture.tracing import PLAIN_TENSORS, TensorForm, Tracing
from engine_builder.pipelines.blocks.hooks import weight_hooks_of
from engine_builder.pipelines.blocks.host_block import HostBlock, WeightAccess, leaf_form

_TRACING = Tracing(attention_functions, EagerKitchen, (("comfy.ops", "run_every_op"),))
"""That function only looks for a cancel."""
_LOADING_ATTRIBUTES = frozenset(
    {
        *("weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function"),
        *("comfy_cast_weights", "prev_comfy_cast_weights", "comfy_force_cast_weights", "comfy_patched_weights"),
        *("_v", "_v_signature", "_v_weight", "_v_bias", "_prefetch", "_pin_state", "_pins", "seed_key"),
        *("layout_type", "quant_format"),
    }
)
"""These say how ComfyUI loads, patches and stores a layer. Without them, the layer is traced as a plain one."""


class Hardware(NamedTuple):
    """Where a model runs, and in what types."""

    device: torch.device
    compute_type: torch.dtype
    quantizations: frozenset[str]
    allows_int8: bool = False
    """Whether the node asks for INT8 products, whatever the file."""


class ComfyBlock(HostBlock):
    """A block whose weights ComfyUI loads, patches and streams."""

    def __init__(self, module: torch.nn.Module, hardware: Hardware, options: OptionFilter) -> None:
        super().__init__(module)
        self._hardware = hardware
        self._options = options
        self._positions: dict[str, int] = {}
        self._layer_attributes: list[dict[str, Any]] = []
        self._dynamic_layers: list[torch.nn.Module] = []

    def _replace(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], replace: Callable[[Any], Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with ``replace(value)`` in place of one, whether it is given by name or by position."""
        position = self._positions.get(name)
        if position is not None and position < len(args):
            return (*args[:position], replace(args[position]), *args[position + 1 :]), kwargs
        if position is None and kwargs.get(name) is None:
            return args, kwargs
        return args, {**kwargs, name: replace(kwargs.get(name))}

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flattened:
        options = self._options
        if ARGUMENT in self._positions:
            args, kwargs = self._replace(ARGUMENT, args, kwargs, lambda given: given and options.lend_attention(given))
        return super().flatten(*self._replace(OPTIONS, args, kwargs, lambda given: options.reduce(given or {})))

    def attention_settings(self) -> Hashable:
        override = self._options.real_options.get(OVERRIDE)
        return override and function_name(override)

    def setting_up(self) -> AbstractContextManager[Any]:
        return outside_the_memory_compiler()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the block as ComfyUI would, with its own kernels and all of the call's options."""
        if any(isinstance(value, TracedOptions) for value in (*args, *kwargs.values())):
            args, kwargs = self._replace(OPTIONS, args, kwargs, lambda _: self._options.real_options)
        try:
            return super().forward(*args, **kwargs)
        finally:
            drop_prefetched(self._dynamic_layers)

    @property
    def streams_weights(self) -> bool:
        is_elsewhere = (weight is not None and weight.device != self._hardware.device for weight in self.weights())
        return any(is_elsewhere) or any(layer.get("weight_function") for layer in self._layer_attributes)

    def _new_state(self) -> ModuleState:
        state = ModuleState(self.module, _LOADING_ATTRIBUTES)
        self._positions = {name: position for position, name in enumerate(self.parameter_names)}
        layers = state.modules.values()
        self._layer_attributes = [vars(layer) for layer in layers if is_cast_by_comfyui(layer)]
        self._dynamic_layers = [layer for layer in layers if is_loaded_dynamically(layer)]
        return state

    def _find_peft_layers(self) -> dict[torch.nn.Module, Any]:
        return {}  # ComfyUI lends the weights, so any such layer is traced as it is.

    def _read_weight_forms(self) -> list[Any]:
        """ComfyUI may unload a layer in the middle of a run, and then patch it at each call."""
        forms = [None if weight is None else (type(weight), weight.dtype, weight.device) for weight in self.weights()]
        return forms + [
            (not layer.get("weight_function"), not layer.get("bias_function")) for layer in self._layer_attributes
        ]

    def describe_call(self, call: Flattened) -> BlockCall:
        for path, layer in list(self.state.modules.items())[1:]:
            _check_layer(path, layer)
        needs = {need.place: need for need in self._needs()}
        return BlockCall(
            state=self.state,
            weights=[needs[place].form if place in needs else None for place in range(len(self.state.weights))],
            formats={weight_name(need.slot): need.layer_format for need in needs.values() if need.layer_format},
            parameter_names=self.parameter_names,
            structure=call.structure,
            leaves=[leaf_form(leaf) for leaf in call.leaves],
            tracing=_TRACING._replace(lender=self._options, version=str(installed_version("comfy-kitchen"))),
            allows_int8=self._hardware.allows_int8,
        )

    def weight_access(self, capture: Capture) -> WeightAccess:
        needs = [need for need in self._needs() if weight_name(need.slot) in capture.weights_read]
        device, compute_type, *_ = self._hardware
        return BorrowedWeights(self.module, needs, len(self.state.weights), device, compute_type)

    def _needs(self) -> list[Need]:
        places = enumerate(zip(self.state.weights, self.weights(), strict=True))
        return [self._need(place, slot, weight) for place, (slot, weight) in places if weight is not None]

    def _need(self, place: int, slot: Slot, weight: torch.Tensor) -> Need:
        module = self.state.modules[slot.path]
        is_layer_weight = slot.key == "weight" and is_cast_by_comfyui(module)
        if type(weight) not in PLAIN_TENSORS and not (is_layer_weight and isinstance(weight, QuantizedTensor)):
            raise CaptureError(f"its weights are in a format of another node's ({type(weight).__name__})")
        form = TensorForm(dense_type(module, slot.key, weight, self._hardware.compute_type), tuple(weight.shape))
        layer_format = stored_format(module, self._hardware.quantizations) if is_layer_weight else None
        return Need(place, slot, module, form, layer_format)


def _check_layer(path: str, layer: torch.nn.Module) -> None:
    """Raise ``CaptureError`` if another node has changed what a layer computes."""
    forward = vars(layer).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(layer).forward:
        raise CaptureError(f"{function_name(forward)} has replaced its layer {path}")
    weight_hooks_of(path, layer)
