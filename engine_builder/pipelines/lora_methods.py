"""A diffusers pipeline's methods for LoRAs, done by swapping the weights of its engines."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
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


class _Adapters(Struct, frozen=True):
    """What PEFT would hold. A pair is for the denoiser and for the text encoders."""

    own: Sequence[Any]
    """The spec's LoRAs, and those that were fused and then unloaded."""
    files: dict[str, str] = {}
    strengths: dict[str, tuple[float, ...]] = {}
    active: Sequence[str] = ()
    fused: tuple[dict[str, float], ...] = ({}, {})
    enabled: bool = True

    def loras(self) -> list[Any]:
        """Where any is fused, the others do nothing."""
        sides = [
            fused or {name: self.strengths[name][side] for name in self.active} for side, fused in enumerate(self.fused)
        ]
        names = sides[0] | sides[1] if self.enabled else {}
        return [*self.own, *((self.files[name], *(each.get(name, 0.0) for each in sides)) for name in names)]


class LoraMethods:
    """One serves all the pipelines of a set of engines, as those share their weights. The spec's own LoRAs stay on."""

    def __init__(self, family: Family, current: Callable[[], Sequence[Any]], swap: Callable[..., Any]) -> None:
        self._parts = [family.DENOISER, *(part for part in family.TOKENIZERS if part in family.networks)]
        self._current = current
        self._swap = swap
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._applied = current()
        self._held = _Adapters(self._applied)

    @property
    def _now(self) -> _Adapters:
        """A swap that names LoRAs replaces all of these."""
        return self._held if self._applied == self._current() else _Adapters(self._current())

    def _apply(self, adapters: _Adapters) -> None:
        self._swap(loras=adapters.loras())
        self._applied = self._current()
        self._held = adapters

    def _change(self, **changes: Any) -> None:
        """PEFT unfuses to change what is active."""
        self._apply(replace(self._now, fused=({}, {}), **changes))

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """As in diffusers, the one that was loaded last is the one that is active."""
        now = self._now
        source = pretrained_model_name_or_path_or_dict
        name = adapter_name or f"default_{len(now.files)}"
        if name in now.files and not hotswap:
            raise InputError(f"The adapter name {name} is in use. Choose another, or give hotswap=True.")
        if isinstance(source, Mapping):
            self._folder = self._folder or tempfile.TemporaryDirectory()
            path = os.path.join(self._folder.name, f"{len(os.listdir(self._folder.name))}.safetensors")
            save_file({key: value.detach().cpu().contiguous().clone() for key, value in source.items()}, path)
            source = path
        self._change(
            files=now.files | {name: os.path.abspath(file_of(source, options, "pytorch_lora_weights.safetensors"))},
            strengths={name: (1.0, 1.0)} | now.strengths,
            active=now.active if name in now.files else [name],
        )

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        names = self._known(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, list | tuple) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise InputError(f"There are {len(names)} adapter names and {len(weights)} weights.")
        strengths = dict(zip(names, map(self._strengths, weights), strict=True))
        self._change(active=names, strengths=self._now.strengths | strengths)

    def _known(self, given: str | Sequence[str]) -> list[str]:
        names = [given] if isinstance(given, str) else list(given)
        if unknown := [name for name in names if name not in self._now.files]:
            raise InputError(
                f"No adapter is called {unknown[0]}. Those loaded are: {', '.join(self._now.files) or 'none'}."
            )
        return names

    def _strengths(self, given: Any) -> tuple[float, float]:
        parts = self._parts
        by_part = given if isinstance(given, Mapping) else dict.fromkeys(parts, 1.0 if given is None else given)
        denoiser, *texts = (by_part.get(part, 1.0) for part in parts)
        is_plain = all(isinstance(each, int | float) for each in by_part.values()) and by_part.keys() <= set(parts)
        if not is_plain or len(set(texts)) > 1:
            raise InputError(f"An adapter takes one number for the {parts[0]}, and one for all the text encoders.")
        return denoiser, texts[0]

    def _sides(self, components: Sequence[str] | None) -> tuple[bool, bool]:
        given = set(self._parts if components is None else components)
        denoiser, *texts = (part in given for part in self._parts)
        if not given or given - set(self._parts) or len(set(texts)) > 1:
            raise InputError(f"components must be the {self._parts[0]}, all of {', '.join(self._parts[1:])}, or both.")
        return denoiser, texts[0]

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        names = self._known(adapter_names)
        now = self._now
        if fused := [name for name in names if any(name in each for each in now.fused)]:
            raise InputError(f"The adapter {fused[0]} is fused. Call unfuse_lora() first, or unload_lora_weights().")
        files, strengths = ({n: v for n, v in each.items() if n not in names} for each in (now.files, now.strengths))
        self._apply(replace(now, files=files, strengths=strengths, active=[n for n in now.active if n in files]))

    def unload_lora_weights(self) -> None:
        """What is fused stays, as in diffusers."""
        self._apply(_Adapters(replace(self._now, active=()).loras()))

    def disable_lora(self) -> None:
        self._change(enabled=False)

    def enable_lora(self) -> None:
        self._apply(replace(self._now, enabled=True))

    def fuse_lora(
        self,
        components: Sequence[str] | None = None,
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: Any = None,
    ) -> None:
        """As in diffusers, ``lora_scale`` scales the active adapters, and they stay so once they are unfused."""
        now = self._now
        sides = self._sides(components)
        names = self._known(adapter_names or now.active)
        strengths = now.strengths | {
            name: tuple(
                each * lora_scale if side else each for each, side in zip(now.strengths[name], sides, strict=True)
            )
            for name in now.active
        }
        fused = tuple(
            {name: strengths[name][side] for name in names if sides[side]} | each for side, each in enumerate(now.fused)
        )
        self._apply(replace(now, strengths=strengths, fused=fused))

    def unfuse_lora(self, components: Sequence[str] | None = None) -> None:
        pairs = zip(self._now.fused, self._sides(components), strict=True)
        self._apply(replace(self._now, fused=tuple({} if side else each for each, side in pairs)))

    def get_active_adapters(self) -> list[str]:
        return list(self._now.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {self._parts[0]: list(self._now.files)} if self._now.files else {}
