"""Make the copy of a block that is traced. It has no hooks, and it notes what the block's code reads and calls.

A setting that is never read, such as a layer's index, then does not keep two layers from sharing a capture.
"""

import copy
import types
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from engine_builder.capture.module_state import ABSENT, ModuleState
from engine_builder.core.errors import CaptureError


class StandIn:
    """A copy of a block that computes with the given tensors in place of its weights and its LoRAs' strengths."""

    def __init__(self, state: ModuleState, weights: Sequence[Any], lora_scales: Sequence[Any]) -> None:
        self._state = state
        self._read_names: dict[tuple[str, str], None] = {}
        self.called_paths: dict[str, None] = {}
        """The submodules that have run, in order."""
        self._is_recording = False
        self._recording_classes: dict[type, type] = {}
        self._paths: dict[int, str] = {}
        self._copies = {path: self._new_module(path, module) for path, module in state.modules.items()}
        for path, module in state.modules.items():
            self._fill(path, module)
        for slot, weight in zip(state.weights, weights, strict=True):
            twin = self._copies[slot.path]
            is_plain_attribute = slot.holder is vars(state.modules[slot.path])
            (vars(twin) if is_plain_attribute else twin._parameters)[slot.key] = weight
        for slot, scale in zip(state.lora_scales, lora_scales, strict=True):
            vars(self._copies[slot.path])["scaling"][slot.key] = scale

    def _new_module(self, path: str, module: torch.nn.Module) -> torch.nn.Module:
        cls = type(module)
        if cls not in self._recording_classes:
            self._recording_classes[cls] = self._recording_class(cls)
        twin: torch.nn.Module = object.__new__(self._recording_classes[cls])
        self._paths[id(twin)] = path
        torch.nn.Module.__init__(twin)
        return twin

    def _recording_class(self, cls: type[torch.nn.Module]) -> type:
        def get_attribute(module: torch.nn.Module, name: str) -> Any:
            if self._is_recording and id(module) in self._paths:
                self._read_names[self._paths[id(module)], name] = None
            return cls.__getattribute__(module, name)

        def call(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            self.called_paths[self._paths[id(module)]] = None
            return module.forward(*args, **kwargs)

        members = {"__getattribute__": get_attribute, "__call__": call, "__module__": cls.__module__}
        return type(cls.__name__, (cls,), members)

    def _fill(self, path: str, module: torch.nn.Module) -> None:
        twin = self._copies[path]
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else self._copies[f"{path}.{name}".lstrip(".")]
        for name, value in vars(module).items():
            if name not in self._state.hidden_attributes and not isinstance(value, torch.Tensor):
                vars(twin)[name] = self._copy_setting(value)

    def _copy_setting(self, value: Any) -> Any:
        """Copy a setting far enough that tracing cannot change the host's."""
        if isinstance(value, types.MethodType):
            for path, module in self._state.modules.items():
                if value.__self__ is module:
                    return types.MethodType(value.__func__, self._copies[path])
        if isinstance(value, torch.nn.Module | types.ModuleType):
            return value
        return copy.copy(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the copy. Raise ``CaptureError`` if that changes it, since a plan would not repeat the change."""
        block = self._copies[""]
        before = ModuleState(block)
        weights_before = [slot.holder[slot.key] for slot in before.weights]
        self._is_recording = True
        try:
            result = block(*args, **kwargs)
        finally:
            self._is_recording = False
        after = ModuleState(block)
        changed = [
            key for key in before.settings | after.settings if before.settings.get(key) != after.settings.get(key)
        ]
        old_weights = {
            (slot.path, slot.key): weight for slot, weight in zip(before.weights, weights_before, strict=True)
        }
        for slot in after.weights:
            if old_weights.get((slot.path, slot.key), ABSENT) is not slot.holder[slot.key]:
                changed.append((slot.path, slot.key))
        if changed:
            raise CaptureError(f"it changes its own attribute {'.'.join(changed[0]).lstrip('.')} as it runs")
        return result

    def path_of(self, module: torch.nn.Module) -> str | None:
        """Return the path of one of the copy's modules, or None for any other module."""
        return self._paths.get(id(module))

    def settings_read(self) -> dict[tuple[str, str], Hashable]:
        """Return each attribute that the run has read, with its value if it is a setting."""
        return {key: self._state.settings.get(key, ABSENT) for key in self._read_names}
