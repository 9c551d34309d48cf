"""Change the LoRAs of a loaded stock pipeline, with diffusers' own methods."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from engine_builder.core.errors import Error, InputError, explaining_missing_packages, is_out_of_memory
from engine_builder.core.events import Reporter
from engine_builder.core.files import FileState, absolute
from engine_builder.families.identity import Lora

_FILE_IN_A_FOLDER = "pytorch_lora_weights.safetensors"


def lora_file(lora: Lora) -> Path:
    """Return the LoRA's file. diffusers would take a name that is not on this machine for one on the Hub."""
    path = absolute(lora.path)
    if os.path.isdir(path):
        path /= _FILE_IN_A_FOLDER
    if not os.path.isfile(path):
        raise InputError(f"--lora {lora.path}: there is no such file.")
    if path.suffix != ".safetensors":
        raise InputError(f"--lora {lora.path}: this model takes LoRAs only as .safetensors files.")
    return path


class PipelineLoras:
    """The LoRAs that one pipeline holds. They are not fused, so the model's own weights never change."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._files: list[tuple[Path, FileState]] | None = []
        """This is None after a failure, when some of a LoRA may have been loaded."""
        self._warnings: list[str] = []

    def use(self, loras: Sequence[Lora], report: Reporter) -> None:
        """Make these the only LoRAs. If nothing but their strengths has changed, no file is read."""
        files = [(path, FileState.of(path)) for path in map(lora_file, loras)]
        names = [f"lora_{position}" for position in range(len(loras))]
        if files != self._files:
            with explaining_missing_packages():
                import peft  # noqa: F401
            holds_some = self._files != []
            self._files = None
            self._warnings = []
            if holds_some:
                self._pipe.unload_lora_weights()
            for name, (path, _) in zip(names, files, strict=True):
                report.check()
                self._load(name, path)
            self._files = files
        if loras:
            self._pipe.set_adapters(names, [self._strengths(*pair) for pair in zip(names, loras, strict=True)])
        for warning in self._warnings:
            report.warn(warning)

    def _load(self, name: str, path: Path) -> None:
        """Load a file, and count its layers, since diffusers only logs those that the model has no place for."""
        pipe = self._pipe
        file = {"weight_name": path.name, "local_files_only": True}
        problem = f"--lora {path.name} is not a LoRA that {type(pipe).__name__} can load"
        try:
            pipe.load_lora_weights(str(path.parent), adapter_name=name, **file)
            tensors = pipe.lora_state_dict(str(path.parent), **file)
        except Exception as error:  # diffusers has a converter for each format, and each fails in its own way.
            if isinstance(error, Error) or is_out_of_memory(error):
                raise
            raise InputError(f"{problem}: {' '.join(str(error).split())[:300]}") from error
        keys = tensors[0] if isinstance(tensors, tuple) else tensors
        layers_in_file = sum(any(word in key for word in (".lora_A.", ".lora.down.", ".lora_down.")) for key in keys)
        modules = [module for module in pipe.components.values() if isinstance(module, torch.nn.Module)]
        layers_in_use = sum(name in getattr(layer, "lora_A", ()) for module in modules for layer in module.modules())
        if not layers_in_use:
            raise InputError(f"{problem}: none of its layers is in this model.")
        if layers_in_use < layers_in_file:
            self._warnings.append(
                f"Only {layers_in_use} of the {layers_in_file} layers of the LoRA {path.name} are in this model. "
                "It may have been made for another."
            )

    def _strengths(self, name: str, lora: Lora) -> dict[str, float]:
        """Return the LoRA's strength in each component that it changes."""
        components = [component for component, names in self._pipe.get_list_adapters().items() if name in names]
        return {component: lora.text_strength if "text" in component else lora.strength for component in components}
