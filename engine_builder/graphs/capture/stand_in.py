"""Make the copy of a block that is traced. It has no hooks and no weights, and it shares the block's settings."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.module_state import ModuleState
from engine_builder.graphs.capture.watch import ABSENT


class StandIn:
    """A copy of a block that computes with the given tensors in place of its weights and its LoRAs' strengths."""

    def __init__(
        self,
        state: ModuleState,
        weights: Sequence[Any],
        lora_scales: Sequence[Any],
        weight_attributes: Mapping[str, Any] = {},
    ) -> None:
        self._state = state
        by_module = {id(module): object.__new__(type(module)) for module in state.modules.values()}
        self._copies = {path: by_module[id(module)] for path, module in state.modules.items()}
        self.paths = {id(twin): path for path, twin in reversed(self._copies.items())}
        """The path of each of the copy's modules, by its ``id``."""
        by_module |= {id(wrapper): by_module[id(layer)] for wrapper, layer in state.unwrapped.items()}
        for path, module in state.modules.items():
            self._fill(self._copies[path], module, by_module)
        for slot, weight in zip(state.weights, weights, strict=True):
            if weight is not None:
                vars(weight).update(weight_attributes)
            twin = self._copies[slot.path]
            is_plain_attribute = slot.holder is vars(state.modules[slot.path])
            (vars(twin) if is_plain_attribute else twin._parameters)[slot.key] = weight
        for slot, scale in zip(state.lora_scales, lora_scales, strict=True):
            attributes = vars(self._copies[slot.path])
            attributes["scaling"] = attributes["scaling"] | {slot.key: scale}

    def _fill(self, twin: torch.nn.Module, module: torch.nn.Module, by_module: dict[int, Any]) -> None:
        vars(twin).update(vars(torch.nn.Module()))
        twin._modules.update({name: by_module.get(id(child)) for name, child in module._modules.items()})
        for name, value in vars(module).items():
            if name not in self._state.hidden_attributes:
                is_own_method = isinstance(value, types.MethodType) and id(value.__self__) in by_module
                vars(twin)[name] = value.__func__.__get__(by_module[id(value.__self__)]) if is_own_method else value

    def _attributes(self) -> dict[tuple[str, ...], Any]:
        attributes: dict[tuple[str, ...], Any] = {}
        for path, twin in self._copies.items():
            for holder in (vars(twin), twin._parameters, twin._buffers, twin._modules):
                attributes |= {(path, name): value for name, value in holder.items()}
        for slot in self._state.lora_scales:
            attributes[slot.path, "scaling", slot.key] = vars(self._copies[slot.path])["scaling"].get(slot.key)
        return attributes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the copy. Raise ``CaptureError`` if that changes it, since a plan would not repeat the change."""
        before = self._attributes()
        result = self._copies[""].forward(*args, **kwargs)
        after = self._attributes()
        for key in before | after:
            if before.get(key, ABSENT) is not after.get(key, ABSENT):
                raise CaptureError(f"it changes its own attribute {'.'.join(key).lstrip('.')} as it runs")
        return result
