"""Wrap the tensors that a caller holds in memory as weights.

This module does not import torch until a tensor is read, and by then the caller has imported it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState
from engine_builder.weights.dtypes import DTYPE_NAMES
from engine_builder.weights.files import with_scales
from engine_builder.weights.weight import FLOAT_BYTES, TensorLayout, Weight, Weights, WeightsFile

UNNAMED = ""
"""The component name for tensors that were given without one. Their keys must tell which part they are for."""


class InMemoryTensor:
    """One tensor as a ``Source``. No two are equal, since a tensor given again may have been changed in place."""

    state = None
    kept = True
    """Whether the caller keeps the tensor that ``value`` returns. A subclass may compute it on each call instead."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._version = self._write_count()
        self.shape = tuple(tensor.shape)
        self.dtype = str(tensor.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return "a tensor in memory"

    def _write_count(self) -> int:
        """Return torch's count of in-place writes to the tensor. An inference tensor has none."""
        return 0 if self._tensor.is_inference() else int(self._tensor._version)

    def value(self) -> Any:
        """Return the torch tensor, or raise ``InputError`` if it holds no data."""
        if self._tensor.is_meta:
            raise InputError("The tensors are on the meta device and hold no data. Load them, or turn offloading off.")
        return self._tensor

    def read(self, offset: int, size: int) -> Any:
        """Return a copy of these bytes. It must be a copy, because a LoRA is merged into what is read."""
        import torch

        all_bytes = self.value().detach().to(getattr(torch, self.dtype)).reshape(-1).view(torch.uint8)
        return all_bytes[offset : offset + size].to("cpu", copy=True).numpy()

    def mapped(self) -> Any:
        raise NotImplementedError("only child processes map, and they are given a file")

    def check_unchanged(self) -> None:
        if self._write_count() != self._version:
            raise InputError("A tensor was changed in place after it was given. Give the weights again.")


class Contents(msgspec.Struct, frozen=True, kw_only=True):
    """What an ``InMemory`` holds. The keys of each dict are the names of components."""

    weights: dict[str, Weights] = {}
    modules: dict[str, Any] = {}
    tokenizers: dict[str, Any] = {}
    configs: dict[str, dict[str, Any]] = {}
    pipeline_config: dict[str, Any] | None = None
    """The pipeline's own config, if a whole pipeline was given."""
    base: str | None = None
    """The model on disk that has the other components, if these do not stand alone."""

    def __str__(self) -> str:
        return f"{self.base} with weights in memory" if self.base else "the model in memory"


class InMemory:
    """A model that has no file. docs/python.md says what ``weights`` may be.

    ``config`` has, by component, diffusers' settings for what tensors cannot tell, such as the number of heads.
    """

    def __init__(self, weights: Any, config: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        if isinstance(weights, Contents):
            contents = weights
        elif hasattr(weights, "components"):
            contents = _pipeline_contents(weights)
        else:
            contents = Contents()
            is_by_component = isinstance(weights, Mapping) and any(map(_is_component, weights.values()))
            components = weights if is_by_component else {UNNAMED: weights}
            for name, component in components.items():
                _add_component(contents, name, component)
        for name, settings in (config or {}).items():
            if not isinstance(settings, Mapping) or name not in (*contents.weights, "scheduler"):
                raise InputError(f"config has {name!r}. It takes settings for each component that is given, by name.")
            contents.configs[name] = contents.configs.get(name, {}) | dict(settings)
        self.contents = contents

    def __str__(self) -> str:
        return str(self.contents)


def _pipeline_contents(pipe: Any) -> Contents:
    """Sort a diffusers pipeline's components into networks, tokenizers and others that have only a config."""
    contents = Contents(pipeline_config=_config_of(pipe))
    for name, component in pipe.components.items():
        if hasattr(component, "state_dict"):
            _add_component(contents, name, component)
        elif hasattr(component, "pad_token_id"):
            contents.tokenizers[name] = component
        elif hasattr(component, "config"):
            contents.configs[name] = _config_of(component) | {"_class_name": type(component).__name__}
    return contents


def _add_component(contents: Contents, name: str, component: Any) -> None:
    """Add a state dict, a torch module, or diffusers' wrapper around several ControlNets."""
    if hasattr(component, "nets"):
        for number, controlnet in enumerate(component.nets, 1):
            _add_component(contents, name if number == 1 else f"{name}_{number}", controlnet)
    elif hasattr(component, "state_dict"):
        contents.modules[name] = component
        contents.configs[name] = _config_of(component)
        contents.weights[name] = state_dict_weights(_module_state_dict(component), name)
    else:
        contents.weights[name] = state_dict_weights(component, name)


def state_dict_weights(state_dict: Any, component: str = UNNAMED) -> Weights:
    """Check a state dict, and wrap each of its tensors as a weight."""
    if not isinstance(state_dict, Mapping) or not state_dict:
        name = component or "weights"
        raise InputError(f"{name} must be a state dict or a torch module, not {_describe_value(state_dict)}.")
    weights = {}
    for key, value in state_dict.items():
        is_tensor = isinstance(value, InMemoryTensor) or hasattr(value, "is_inference")
        if not isinstance(key, str) or not is_tensor:
            raise InputError(
                f"A state dict holds torch tensors by name, and {_describe_value(key)} is {_describe_value(value)}."
            )
        if ".lora_A." in key:
            raise InputError(f"{key} is of a LoRA that is not fused. Call fuse_lora(), or give its file in loras.")
        source = value if isinstance(value, InMemoryTensor) else InMemoryTensor(value)
        weights[key] = Weight(source, TensorLayout(source.dtype, source.shape, 0))
    return with_scales(weights)


def is_model(value: object) -> bool:
    """Say whether the value is a model in memory: a state dict, a torch module, a pipeline or an ``InMemory``."""
    return isinstance(value, Mapping | InMemory) or hasattr(value, "components") or hasattr(value, "state_dict")


def as_in_memory(value: Any) -> InMemory:
    return value if isinstance(value, InMemory) else InMemory(value)


def _is_component(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "state_dict")


def _describe_value(value: object) -> str:
    """Describe a value in a few words, for an error message."""
    if isinstance(value, str):
        return repr(value[:80])
    if isinstance(value, Mapping) and not value:
        return f"an empty {type(value).__name__}"
    return f"a {type(value).__name__}"


def _config_of(owner: Any) -> dict[str, Any]:
    config = getattr(owner, "config", {})
    return dict(config.to_dict() if hasattr(config, "to_dict") else config)


def _module_state_dict(module: Any) -> dict[str, Any]:
    """Return a module's own parameters, under the names that they have without PEFT or ``torch.compile``.

    PEFT's layers stay in a module after a LoRA is fused or turned off, and their tensors are left out.
    """
    idle_prefixes = tuple(f"{name}.lora_" for name, layer in module.named_modules() if _is_idle_lora_layer(layer))
    return {
        name.replace(".base_layer", "").removeprefix("_orig_mod."): tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
        if not name.startswith(idle_prefixes)
    }


def _is_idle_lora_layer(layer: Any) -> bool:
    """Say whether this is a PEFT layer whose LoRAs are all fused or turned off."""
    if not hasattr(layer, "lora_A"):
        return False
    return bool(layer.disable_adapters) or set(layer.active_adapters) <= set(layer.merged_adapters)


def caller_tensor(weight: Weight) -> Any:
    """Return the caller's tensor, or a part of it. Return None if the weight's value is more than that."""
    if not isinstance(weight.source, InMemoryTensor) or weight.is_unused or len(weight.tensors()) > 1:
        return None
    tensor = weight.source.value()
    layout = weight.stored
    if layout != TensorLayout(layout.dtype, tuple(tensor.shape), 0):
        first_element = layout.offset // FLOAT_BYTES[layout.dtype]
        tensor = tensor.detach().reshape(-1)[first_element:].as_strided(layout.shape, layout.element_strides)
    if weight.halves_swapped:
        return tensor.float().roll(len(tensor) // 2, 0)
    return tensor


def is_kept_by_caller(weight: Weight) -> bool:
    """Say whether the weight's tensor is one that the caller keeps in memory anyway."""
    return isinstance(weight.source, InMemoryTensor) and weight.source.kept and not weight.halves_swapped


def spill_to_file(weights: Weights, precision: str, path: Path) -> Weights:
    """Write the weights to a file so that another process can read them, and return them as weights of that file."""
    from engine_builder.weights.arrays import WeightReader

    read = WeightReader(precision)
    layouts = {}
    with path.open("wb") as file:
        for name, weight in weights.items():
            layouts[name] = TensorLayout(DTYPE_NAMES[precision], weight.stored.shape, file.tell())
            file.write(read(name, weight).view("uint8").data)
    source = WeightsFile(path, FileState.of(path))
    return {name: Weight(source, layout) for name, layout in layouts.items()}
