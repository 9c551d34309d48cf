"""Tensors that the caller holds in memory, as sources of weights. torch is never imported: they bring it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState
from engine_builder.networks.network import DTYPE_NAMES
from engine_builder.weights.named import FLOAT_BYTES, Stored, Weight, Weights, WeightsFile, with_scales

UNNAMED = ""
"""The component of tensors whose own names must tell which part they are for."""


class Held:
    """One tensor. No two are equal, since a tensor that is given again may have been changed in place."""

    state = None
    kept = True
    """Whether the caller keeps what ``value`` returns, and does not work it out on each call."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._version = self._writes()
        self.shape = tuple(tensor.shape)
        self.dtype = str(tensor.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return "a tensor in memory"

    def _writes(self) -> int:
        return 0 if self._tensor.is_inference() else int(self._tensor._version)

    def value(self) -> Any:
        if self._tensor.is_meta:
            raise InputError("The tensors are on the meta device and hold no data. Load them, or turn offloading off.")
        return self._tensor

    def read(self, offset: int, size: int) -> Any:
        """A copy, as a LoRA is merged into what is read."""
        import torch

        flat = self.value().detach().to(getattr(torch, self.dtype)).reshape(-1).view(torch.uint8)
        return flat[offset : offset + size].to("cpu", copy=True).numpy()

    def mapped(self) -> Any:
        raise NotImplementedError("only child processes map, and they are given a file")

    def check_unchanged(self) -> None:
        if self._writes() != self._version:
            raise InputError("A tensor was changed in place after it was given. Give the weights again.")


class InMemory:
    """A model with no file. docs/library.md says what ``weights`` may be.

    ``config`` has, by component, diffusers' settings for what tensors cannot tell, such as the number of heads.
    """

    def __init__(self, weights: Any, config: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._weights: dict[str, Weights] = {}
        self._modules: dict[str, Any] = {}
        self._tokenizers: dict[str, Any] = {}
        self._configs: dict[str, dict[str, Any]] = {}
        self._base: str | None = None
        """The model on disk that has the other parts."""
        self._is_pipeline = hasattr(weights, "components")
        if self._is_pipeline:
            self._configs[UNNAMED] = _config_of(weights)
            for name, component in weights.components.items():
                self._add_component(name, component)
        elif isinstance(weights, Mapping) and any(map(_is_component, weights.values())):
            for name, component in weights.items():
                self._add(name, component)
        else:
            self._add(UNNAMED, weights)
        for name, settings in (config or {}).items():
            if not isinstance(settings, Mapping) or name not in (*self._weights, "scheduler"):
                raise InputError(f"config has {name!r}. It takes settings for each component that is given, by name.")
            self._configs[name] = self._configs.get(name, {}) | dict(settings)

    def __str__(self) -> str:
        return f"{self._base} with weights in memory" if self._base else "the model in memory"

    def _add_component(self, name: str, component: Any) -> None:
        if hasattr(component, "state_dict"):
            self._add(name, component)
        elif hasattr(component, "pad_token_id"):
            self._tokenizers[name] = component
        elif hasattr(component, "config"):
            self._configs[name] = _config_of(component) | {"_class_name": type(component).__name__}

    def _add(self, name: str, given: Any) -> None:
        if hasattr(given, "nets"):
            for number, each in enumerate(given.nets, 1):
                self._add(f"{name}_{number}".removesuffix("_1"), each)
            return
        if hasattr(given, "state_dict"):
            self._modules[name] = given
            self._configs[name] = _config_of(given)
            given = _tensors_of(given)
        if not isinstance(given, Mapping) or not given:
            raise InputError(f"{name or 'weights'} must be a state dict or a torch module, not {_short(given)}.")
        weights = {}
        for key, value in given.items():
            if not isinstance(key, str) or not (isinstance(value, Held) or hasattr(value, "is_inference")):
                raise InputError(f"A state dict holds torch tensors by name, and {_short(key)} is {_short(value)}.")
            if ".lora_A." in key:
                raise InputError(f"{key} is of a LoRA that is not fused. Call fuse_lora(), or give its file in loras.")
            source = value if isinstance(value, Held) else Held(value)
            weights[key] = Weight(source, Stored(source.dtype, source.shape, 0))
        self._weights[name] = with_scales(weights)

    def _with(self, weights: Mapping[str, Weights], base: str | None) -> "InMemory":
        other = copy.copy(self)
        other._weights = dict(weights)
        other._base = base
        return other


def is_model(value: object) -> bool:
    return isinstance(value, Mapping | InMemory) or hasattr(value, "components") or hasattr(value, "state_dict")


def in_memory(value: Any) -> InMemory:
    return value if isinstance(value, InMemory) else InMemory(value)


def _is_component(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "state_dict")


def _short(value: object) -> str:
    if isinstance(value, str):
        return repr(value[:80])
    return f"{'an empty' if isinstance(value, Mapping) and not value else 'a'} {type(value).__name__}"


def _config_of(owner: Any) -> dict[str, Any]:
    config = getattr(owner, "config", {})
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def _tensors_of(module: Any) -> dict[str, Any]:
    """The parameters themselves. PEFT's layers stay in a module after a LoRA is fused or turned off."""
    idle = tuple(
        f"{name}.lora_"
        for name, layer in module.named_modules()
        if hasattr(layer, "lora_A")
        and (layer.disable_adapters or set(layer.active_adapters) <= {*layer.merged_adapters})
    )
    return {
        name.replace(".base_layer", "").removeprefix("_orig_mod."): tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
        if not name.startswith(idle)
    }


def live(weight: Weight) -> Any:
    """The caller's tensor or a part of it, if the weight is no more than that. Otherwise None."""
    if not isinstance(weight.source, Held) or weight.unread or len(weight.tensors()) > 1:
        return None
    tensor = weight.source.value()
    stored = weight.stored
    if stored != Stored(stored.dtype, tuple(tensor.shape), 0):
        flat = tensor.detach().reshape(-1)
        tensor = flat[stored.offset // FLOAT_BYTES[stored.dtype] :].as_strided(stored.shape, stored.steps)
    return tensor.float().roll(len(tensor) // 2, 0) if weight.rolled else tensor


def is_kept(weight: Weight) -> bool:
    return isinstance(weight.source, Held) and weight.source.kept and not weight.rolled


def spill(weights: Weights, precision: str, path: Path) -> Weights:
    """The same values in a file, for another process."""
    from engine_builder.weights.arrays import Reader

    read = Reader(precision)
    places = {}
    with path.open("wb") as file:
        for name, weight in weights.items():
            places[name] = Stored(DTYPE_NAMES[precision], weight.stored.shape, file.tell())
            file.write(read(name, weight).view("uint8").data)
    source = WeightsFile(path, FileState.of(path))
    return {name: Weight(source, place) for name, place in places.items()}
