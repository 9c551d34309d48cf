"""Describe everything about a module, apart from the values of its weights, that decides what it computes.

Tracing bakes in whatever the module's code reads: its layers, its settings and its attention processor. A host may
change any of those between two calls, so ``ModuleState.is_current`` checks all of them, in a few microseconds.
"""

import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

HOOK_ATTRIBUTES = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook"})
"""diffusers and accelerate hook a module through these attributes."""
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}
_PLAIN_CLASSES = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, type)
_MAX_DEPTH = 4
ABSENT = "absent"
"""This stands for the value of an attribute that a module does not have."""


class Slot(NamedTuple):
    """The place where a module keeps a tensor, or the strength of a LoRA. It is read anew on every call."""

    holder: dict[str, Any]
    key: str
    path: str
    """The path of the submodule, which is empty for the module itself."""


class ModuleState:
    """A module's submodules, their settings, and the places of their weights, at one moment."""

    def __init__(
        self,
        module: torch.nn.Module,
        ignored_attributes: frozenset[str] = frozenset(),
        is_volatile: Callable[[torch.nn.Module], bool] = lambda layer: False,
    ) -> None:
        """A volatile layer is one in which the host keeps notes that change on every call, so it is not watched."""
        self.modules: dict[str, torch.nn.Module] = dict(module.named_modules(remove_duplicate=False))
        self.settings: dict[tuple[str, str], Hashable] = {}
        """The value of each plain attribute, by its module's path and its name."""
        self.weights: list[Slot] = []
        self.lora_scales: list[Slot] = []
        self.hidden_attributes = _TORCH_ATTRIBUTES | HOOK_ATTRIBUTES | ignored_attributes
        """The attributes that are no settings, because they only concern hooks or the loading of weights."""
        self._watched: list[Any] = []
        self._snapshots: list[Any] = []
        for path, submodule in self.modules.items():
            if not is_volatile(submodule):
                self.watch(vars(submodule))
            self._describe(path, submodule)
        self.skeleton = (
            tuple((path, type(submodule)) for path, submodule in self.modules.items()),
            tuple((slot.path, slot.key) for slot in (*self.weights, *self.lora_scales)),
        )
        """Two modules with equal skeletons differ only in their settings and their weights."""

    def _describe(self, path: str, module: torch.nn.Module) -> None:
        attributes = vars(module)
        for container in (module._modules, module._forward_hooks, module._forward_pre_hooks):
            self.watch(container)
        for holder in (module._parameters, module._buffers):
            self.weights += [Slot(holder, name, path) for name in holder]
        for name, value in attributes.items():
            if name in self.hidden_attributes:
                continue
            if isinstance(value, torch.Tensor):
                self.weights.append(Slot(attributes, name, path))
            elif holds_lora_scales(module, name):
                self.lora_scales += [Slot(value, adapter, path) for adapter in value]
            else:
                self.settings[path, name] = self._freeze(value, 0)

    def watch(self, container: Any) -> None:
        """Make ``is_current`` notice any change to this dictionary, list or set."""
        self._watched.append(container)
        self._snapshots.append(dict(container) if isinstance(container, dict) else container.copy())

    def is_current(self) -> bool:
        """Say whether the module is still as it was described."""
        try:
            return self._watched == self._snapshots
        except (RuntimeError, ValueError):  # An attribute holds another tensor or array, and those do not compare.
            return False

    def _freeze(self, value: Any, depth: int) -> Any:
        """Return a copy of a setting that can be compared, and watch whatever could change inside it."""
        if isinstance(value, _PLAIN_CLASSES):
            return type(value), value
        if isinstance(value, torch.Tensor) or depth > _MAX_DEPTH:
            return id(value)
        freeze = functools.partial(self._freeze, depth=depth + 1)
        if isinstance(value, dict | list | set):
            self.watch(value)
        if isinstance(value, dict):
            return tuple((key, freeze(item)) for key, item in value.items())
        if isinstance(value, tuple | list):
            return tuple(map(freeze, value))
        if isinstance(value, set | frozenset):
            return frozenset(map(freeze, value))
        if isinstance(value, types.MethodType):
            is_own_method = any(value.__self__ is module for module in self.modules.values())
            return value.__func__, None if is_own_method else freeze(value.__self__)
        if isinstance(value, types.FunctionType):  # Each layer may have its own copy of one lambda.
            return value.__code__, tuple(freeze(cell.cell_contents) for cell in value.__closure__ or ())
        if isinstance(value, functools.partial):
            return freeze(value.func), freeze(value.args), freeze(value.keywords)
        if hasattr(value, "__dict__") and not isinstance(value, types.ModuleType):
            return type(value), freeze(vars(value))
        return repr(value)


def holds_lora_scales(module: torch.nn.Module, attribute: str) -> bool:
    """Say whether this is where PEFT keeps its adapters' strengths, which are right only during a call."""
    return attribute == "scaling" and "base_layer" in module._modules and isinstance(vars(module)[attribute], dict)


def weight_name(slot: Slot) -> str:
    """Return a weight's name in a graph. The passes tell weights from other inputs by the dot in their names."""
    return ".".join(filter(None, ("block", slot.path, slot.key)))
