"""Describe what a module is made of: its submodules, their hooks, and the places of their weights."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from engine_builder.core.diffusers_internals import HOOK_ATTRIBUTES
from engine_builder.graphs.capture.watch import Watch

TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_TORCH_ATTRIBUTES = frozenset(vars(torch.nn.Module())) - {"training"}


class Slot(NamedTuple):
    """The place where a module keeps a tensor, or the strength of a LoRA. It is read anew on every call."""

    holder: dict[str, Any]
    key: str
    path: str
    """The path of the submodule, which is empty for the module itself."""


class ModuleState:
    """A module's submodules and the places of their weights, at one moment."""

    def __init__(
        self,
        module: torch.nn.Module,
        ignored_attributes: frozenset[str] = frozenset(),
        unwrapped: Mapping[Any, torch.nn.Module] | None = None,
    ) -> None:
        """``unwrapped`` has the layer that is described in place of each wrapper that is to be left out."""
        self.unwrapped = unwrapped or {}
        self.modules = dict(self._walk("", module))
        self.weights: list[Slot] = []
        self.lora_scales: list[Slot] = []
        self.hidden_attributes = _TORCH_ATTRIBUTES | HOOK_ATTRIBUTES | ignored_attributes
        """The attributes that are no settings, because they only concern hooks or the loading of weights."""
        self.watch = Watch()
        """This says whether the module is still as it was described."""
        for path, submodule in self.modules.items():
            self._describe(path, submodule)
        self.skeleton = (
            tuple((path, type(submodule)) for path, submodule in self.modules.items()),
            tuple((slot.path, slot.key) for slot in (*self.weights, *self.lora_scales)),
        )
        """Two modules with equal skeletons differ only in their settings and their weights."""

    def _walk(self, path: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                yield from self._walk(f"{path}.{name}" if path else name, self.unwrapped.get(child, child))

    def _describe(self, path: str, module: torch.nn.Module) -> None:
        attributes, watch = vars(module), self.watch
        watch.place(getattr, module, "__class__")
        if path:  # The module's own hooks run around its plan.
            watch.entry(attributes, "forward")
            for name in TORCH_HOOKS:
                watch.size(watch.entry(attributes, name))
        if module._modules:
            watch.items(module._modules, is_ordered=hasattr(module, "__iter__"))
        else:
            watch.size(module._modules)
        for holder in (module._parameters, module._buffers):
            watch.size(holder)
            self.weights += [Slot(holder, name, path) for name in holder]
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and name not in self.hidden_attributes:
                self.weights.append(Slot(attributes, name, path))
            elif _holds_lora_scales(module, name):
                watch.size(watch.entry(attributes, name))
                self.lora_scales += [Slot(value, adapter, path) for adapter in value]


def _holds_lora_scales(module: torch.nn.Module, attribute: str) -> bool:
    """Say whether this is where PEFT keeps its adapters' strengths, which are right only during a call."""
    return attribute == "scaling" and "base_layer" in module._modules and isinstance(vars(module)[attribute], dict)


def weight_name(slot: Slot) -> str:
    """Return a weight's name in a graph. The passes tell weights from other inputs by the dot in their names."""
    return ".".join(filter(None, ("block", slot.path, slot.key)))
