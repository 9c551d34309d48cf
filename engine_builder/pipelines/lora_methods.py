"""A diffusers pipeline's methods for LoRAs, done by swapping the weights of its engines."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from safetensors.torch import save_file

from engine_builder.checkpoints.hub import HUB_ID
from engine_builder.core.errors import InputError
from engine_builder.families.family import Family

METHODS = (
    *("load_lora_weights", "unload_lora_weights", "set_adapters", "delete_adapters", "enable_lora", "disable_lora"),
    *("fuse_lora", "unfuse_lora", "get_active_adapters", "get_list_adapters"),
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_NO_EFFECT = ("low_cpu_mem_usage", "use_safetensors", "safe_fusing")


def file_of(source: Any, options: Mapping[str, Any], usual: str) -> str:
    """The path that diffusers' arguments name, on this machine or from the Hub."""
    if unknown := sorted(options.keys() - {"weight_name", "subfolder", *_HUB_OPTIONS, *_NO_EFFECT}):
        raise InputError(f"A pipeline that runs on engines does not take {unknown[0]} here.")
    inside = [options[name] for name in ("subfolder", "weight_name") if options.get(name)]
    if os.path.isfile(source):
        return str(source)
    if os.path.exists(source) or not HUB_ID.fullmatch(str(source)) or str(source).endswith((".safetensors", ".pt")):
        return str(os.path.join(source, *inside))
    from huggingface_hub import hf_hub_download

    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    return str(hf_hub_download(source, options.get("weight_name") or usual, subfolder=options.get("subfolder"), **hub))


class LoraMethods:
    """One serves all the pipelines of a set of engines, as those share their weights. The spec's own LoRAs stay on."""

    def __init__(self, family: Family, current: Callable[[], Sequence[Any]], swap: Callable[..., Any]) -> None:
        self._family = family
        self._current = current
        self._swap = swap
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._applied: Sequence[Any] | None = None
        self._follow()

    def _follow(self) -> None:
        """A swap that names LoRAs replaces all of these."""
        if self._applied != self._current():
            self._own = self._applied = self._current()
            self._files: dict[str, str] = {}
            self._active: dict[str, tuple[float, float]] = {}
            self._scale = 1.0
            self._unfused: tuple[Any, ...] = ()

    def _apply(self, files: dict[str, str], active: dict[str, tuple[float, float]], scale: float) -> None:
        loras = [(files[name], scale * denoiser, scale * text) for name, (denoiser, text) in active.items()]
        self._swap(loras=[*self._own, *loras])
        self._applied = self._current()
        self._files = files
        self._active = active
        self._scale = scale

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """As in diffusers, the one that was loaded last is the one that is active."""
        self.unfuse_lora()
        source = pretrained_model_name_or_path_or_dict
        name = adapter_name or f"default_{len(self._files)}"
        if name in self._files and not hotswap:
            raise InputError(f"The adapter name {name} is in use. Choose another, or give hotswap=True.")
        if isinstance(source, Mapping):
            self._folder = self._folder or tempfile.TemporaryDirectory()
            path = os.path.join(self._folder.name, f"{len(os.listdir(self._folder.name))}.safetensors")
            save_file({key: value.detach().cpu().contiguous().clone() for key, value in source.items()}, path)
            source = path
        path = os.path.abspath(file_of(source, options, "pytorch_lora_weights.safetensors"))
        self._apply(
            self._files | {name: path}, self._active if name in self._files else {name: (1.0, 1.0)}, self._scale
        )

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        self.unfuse_lora()  # as PEFT does
        names = self._known(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, list | tuple) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise InputError(f"There are {len(names)} adapter names and {len(weights)} weights.")
        self._apply(self._files, dict(zip(names, map(self._strengths, weights), strict=True)), self._scale)

    def _known(self, given: str | Sequence[str]) -> list[str]:
        self._follow()
        names = [given] if isinstance(given, str) else list(given)
        if unknown := [name for name in names if name not in self._files]:
            raise InputError(
                f"No adapter is called {unknown[0]}. Those loaded are: {', '.join(self._files) or 'none'}."
            )
        return names

    def _strengths(self, given: Any) -> tuple[float, float]:
        parts = [self._family.DENOISER, *(part for part in self._family.TOKENIZERS if part in self._family.networks)]
        by_part = given if isinstance(given, Mapping) else dict.fromkeys(parts, 1.0 if given is None else given)
        denoiser, *texts = (by_part.get(part, 1.0) for part in parts)
        is_plain = all(isinstance(each, int | float) for each in by_part.values()) and by_part.keys() <= set(parts)
        if not is_plain or len(set(texts)) > 1:
            raise InputError(f"An adapter takes one number for the {parts[0]}, and one for all the text encoders.")
        return denoiser, texts[0]

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        names = self._known(adapter_names)
        files = {name: path for name, path in self._files.items() if name not in names}
        self._apply(files, {name: each for name, each in self._active.items() if name in files}, self._scale)

    def unload_lora_weights(self) -> None:
        self._follow()
        self._apply({}, {}, 1.0)
        self._unfused = ()

    def _rescale(self, scale: float) -> None:
        self._follow()
        self._apply(self._files, self._active, scale)

    def disable_lora(self) -> None:
        self._rescale(0.0)

    def enable_lora(self) -> None:
        self._rescale(1.0)

    def fuse_lora(self, *, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Any = None) -> None:
        """They are merged anyway. What is fused outlasts ``unload_lora_weights``, as in diffusers."""
        self.unfuse_lora()
        names = self._known(adapter_names) if adapter_names else list(self._active)
        fused = [(self._files[n], *(lora_scale * each for each in self._active.get(n, (1.0, 1.0)))) for n in names]
        self._swap(loras=[*self._own, *fused])
        self._unfused = (self._own, self._files, self._active, self._scale)
        self._own = self._applied = self._current()
        self._active = {}

    def unfuse_lora(self) -> None:
        self._follow()
        if self._unfused:
            self._own = self._unfused[0]
            self._apply(*self._unfused[1:])
            self._unfused = ()

    def get_active_adapters(self) -> list[str]:
        self._follow()
        return list(self._active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        self._follow()
        return {self._family.DENOISER: list(self._files)} if self._files else {}
