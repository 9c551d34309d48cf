"""See through the layers in which PEFT keeps LoRAs, so that no LoRA needs a capture or a plan of its own.

The bare block is captured. At each call, a plan is given a merged copy of each weight that has a LoRA.
"""

import types
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from engine_builder.graphs.capture.fingerprint import class_name
from engine_builder.graphs.capture.watch import Watch

_WRAPPER = "peft.tuners.lora.layer:Linear"
_DORA = "peft.tuners.lora.variants:DoraLinearVariant"


class LoraLayer:
    """A linear layer and the adapters that are now applied to it."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self.base: torch.nn.Module = wrapper.base_layer
        is_off = wrapper.disable_adapters or wrapper.merged
        self.adapters: list[str] = (
            [] if is_off else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
        )
        self._dropouts = [wrapper.lora_dropout[name] for name in self.adapters]
        self._settings = self._read_settings()

    def _read_settings(self) -> Hashable:
        wrapper = self._wrapper
        return self._is_dropping(), wrapper.disable_adapters, wrapper.merged, *wrapper.active_adapters

    def _is_dropping(self) -> bool:
        return any(dropout.training and vars(dropout).get("p") for dropout in self._dropouts)

    def is_current(self) -> bool:
        return self._read_settings() == self._settings

    @property
    def rank(self) -> int:
        return sum(len(self._wrapper.lora_A[name].weight) for name in self.adapters)

    def called_layers(self) -> Iterator[torch.nn.Module]:
        """Yield the modules that PEFT would call, in order."""
        wrapper = self._wrapper
        yield from (wrapper, self.base)
        for name in self.adapters:
            yield wrapper.lora_dropout[name]
            if name in wrapper.lora_magnitude_vector:
                yield wrapper.lora_magnitude_vector[name]
            yield from (wrapper.lora_A[name], wrapper.lora_B[name])

    def is_plain(self, watch: Watch) -> bool:
        """Say whether ``merged`` gives what PEFT computes. Any other such layer is traced as it is."""
        wrapper = self._wrapper
        variants = vars(wrapper).get("lora_variant", {})
        variant_classes = [type(variants[name]) for name in self.adapters if name in variants]
        linears = [self.base, *(each[name] for name in self.adapters for each in (wrapper.lora_A, wrapper.lora_B))]
        classes = {*map(type, self.called_layers()), *variant_classes}
        functions = {cls: watch.place(getattr, cls, "forward") for cls in classes}
        return (
            all(getattr(each, "__globals__", {}).get("__name__") == cls.__module__ for cls, each in functions.items())
            and isinstance(watch.entry(vars(torch.nn.functional), "linear"), types.BuiltinFunctionType)
            and all(class_name(cls) == _DORA for cls in variant_classes)
            and all(type(each) is torch.nn.Linear for each in linears)
            and all(each.bias is None for each in linears[1:])
            and all(type(each) in (torch.nn.Identity, torch.nn.Dropout) for each in self._dropouts)
            and not self._is_dropping()
            and not (wrapper.disable_adapters and wrapper.merged)  # PEFT then unmerges as it runs.
        )

    def merged(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a copy of the base layer's weight with the adapters in it. A stack is rounded only once."""
        wrapper = self._wrapper
        merged = weight
        ups, downs = [], []
        for name in self.adapters:
            ups.append((wrapper.lora_B[name].weight * wrapper.scaling[name]).to(weight.dtype))
            downs.append(wrapper.lora_A[name].weight.to(weight.dtype))
            if name in wrapper.lora_magnitude_vector:  # A DoRA rescales all that comes before it.
                norms = torch.linalg.vector_norm(_with_factors(weight, ups[-1:], downs[-1:]), dim=1)
                gains = wrapper.lora_magnitude_vector[name].weight / norms
                merged = _with_factors(merged, ups, downs).mul_(gains[:, None])
                ups, downs = [], []
        return _with_factors(merged, ups, downs) if ups else merged


def _with_factors(weight: torch.Tensor, ups: list[torch.Tensor], downs: list[torch.Tensor]) -> torch.Tensor:
    if len(ups) > 1:
        return torch.addmm(weight, torch.cat(ups, dim=1), torch.cat(downs))
    return torch.addmm(weight, ups[0], downs[0])


def lora_layers(block: torch.nn.Module) -> dict[torch.nn.Module, LoraLayer]:
    return {module: LoraLayer(module) for module in block.modules() if class_name(type(module)) == _WRAPPER}
