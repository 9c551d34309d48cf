"""Provide a diffusers pipeline's LoRA methods, by swapping the weights of its engines."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from safetensors.torch import save_file

from engine_builder.core.errors import InputError
from engine_builder.models.checkpoints.hub import HUB_ID
from engine_builder.runtime.loader import Loader

LORA_METHOD_NAMES = (
    "load_lora_weights",
    "unload_lora_weights",
    "set_adapters",
    "delete_adapters",
    "enable_lora",
    "disable_lora",
    "fuse_lora",
    "unfuse_lora",
    "get_active_adapters",
    "get_list_adapters",
)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_IGNORED_OPTIONS = ("low_cpu_mem_usage", "use_safetensors", "safe_fusing")
_DENOISER_SIDE = 0
_TEXT_SIDE = 1
_UNSCALED = (1.0, 1.0)


def resolve_weight_file(source: Any, options: Mapping[str, Any], default_hub_name: str) -> str:
    """Return the local path that the arguments of a diffusers loader name, downloading it from the Hub if need be."""
    if unknown := sorted(options.keys() - {"weight_name", "subfolder", *_HUB_OPTIONS, *_IGNORED_OPTIONS}):
        raise InputError(f"A pipeline that runs on engines does not take {unknown[0]} here.")
    if os.path.isfile(source):
        return str(source)
    if os.path.exists(source) or not HUB_ID.fullmatch(str(source)) or str(source).endswith((".safetensors", ".pt")):
        subpath = [options[name] for name in ("subfolder", "weight_name") if options.get(name)]
        return str(os.path.join(source, *subpath))
    from huggingface_hub import hf_hub_download

    hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
    file_name = options.get("weight_name") or default_hub_name
    return str(hf_hub_download(source, file_name, subfolder=options.get("subfolder"), **hub_options))


class _AdapterState(Struct, frozen=True):
    """The state that PEFT would hold. Each tuple has two sides: the denoiser's, then the text encoders'."""

    from_spec: Sequence[Any]
    permanent: Sequence[Any] = ()
    """The LoRAs that were fused and then unloaded."""
    files: dict[str, str] = {}
    strengths: dict[str, tuple[float, ...]] = {}
    active: Sequence[str] = ()
    fused: tuple[dict[str, float], ...] = ({}, {})
    """For each side, the strengths at which adapters were fused."""
    enabled: bool = True
    scales: tuple[float, ...] = _UNSCALED
    """For each side, the ``scale`` of the pipeline call that is under way. It applies to all that is not fused."""

    def loras(self) -> list[Any]:
        """List the LoRAs that the engines should have, in the form that ``Spec`` takes."""
        denoiser_scale, text_scale = self.scales
        loras = [
            (lora.path, lora.strength * denoiser_scale, lora.text_strength * text_scale) for lora in self.from_spec
        ]
        loras += self.permanent
        if self.enabled:
            denoiser = self._strengths_in_effect(_DENOISER_SIDE)
            text_encoders = self._strengths_in_effect(_TEXT_SIDE)
            for name in denoiser | text_encoders:
                loras.append((self.files[name], denoiser.get(name, 0.0), text_encoders.get(name, 0.0)))
        return loras

    def _strengths_in_effect(self, side: int) -> dict[str, float]:
        """Return the strength of each adapter on one side. A call's scale does not reach one that is fused."""
        return {name: self.strengths[name][side] * self.scales[side] for name in self.active} | self.fused[side]


class LoraMethods:
    """The LoRA methods of diffusers, with the same names and arguments. The spec's own LoRAs always stay on.

    One instance serves all the pipelines of a set of engines, since those share their weights.
    """

    def __init__(self, loader: Loader, swap: Callable[..., Any]) -> None:
        family = loader.checkpoint.family
        self._parts = [family.DENOISER, *(part for part in family.TOKENIZERS if part in family.networks)]
        self._loader = loader
        self._swap = swap
        self.can_swap = loader.spec.swappable
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._applied_loras = loader.spec.loras
        self._applied_state = _AdapterState(self._applied_loras)

    @property
    def _state(self) -> _AdapterState:
        """The adapters that are loaded. A direct swap to other LoRAs replaces them all."""
        if self._applied_loras == self._loader.spec.loras:
            return self._applied_state
        return _AdapterState(self._loader.spec.loras)

    def _apply(self, state: _AdapterState) -> None:
        """Swap the engines' weights to match this state, and keep the state if that succeeds."""
        with self._loader.lock:
            self._swap(loras=state.loras())
            self._keep(state)

    def _keep(self, state: _AdapterState) -> None:
        """Record the state that the engines' present LoRAs stand for."""
        self._applied_loras = self._loader.spec.loras
        self._applied_state = state

    def _set_scale(self, side: int, scale: float) -> None:
        """Scale the LoRAs of one side. The weights are written only if that changes them."""
        state = self._state
        if state.scales[side] == scale:
            return
        if not self.can_swap:
            if state.from_spec or any(part.engine.loras for part in self._loader.parts.values()):
                raise InputError(
                    f"These engines have their LoRAs baked in, so they cannot take a LoRA scale of {scale}. "
                    "Give the strength to Spec(loras=...), or build with Spec(swappable=True)."
                )
            return
        scales = list(state.scales)
        scales[side] = float(scale)
        scaled = replace(state, scales=tuple(scales))
        if scaled.loras() != state.loras():
            self._apply(scaled)
        else:
            self._keep(scaled)

    @contextlib.contextmanager
    def scaling_denoiser(self, scale: float) -> Iterator[None]:
        """Scale the denoiser's LoRAs for one step. They stay so for the next step, until ``reset_scales``."""
        with self._loader.lock:
            self._set_scale(_DENOISER_SIDE, scale)
            yield

    @contextlib.contextmanager
    def scaling_text_encoders(self, scale: float) -> Iterator[None]:
        """Scale the text encoders' LoRAs while a prompt is encoded."""
        with self._loader.lock:
            self._set_scale(_TEXT_SIDE, scale)
            try:
                yield
            finally:
                self._set_scale(_TEXT_SIDE, 1.0)

    def reset_scales(self) -> None:
        """Go back to the LoRAs' own strengths, once an image is done."""
        with self._loader.lock:
            self._set_scale(_DENOISER_SIDE, 1.0)

    def _unfuse_and_change(self, **changes: Any) -> None:
        """Change these fields of the state. This unfuses every adapter, as PEFT does to change what is active."""
        self._apply(replace(self._state, fused=({}, {}), **changes))

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: Any,
        adapter_name: str | None = None,
        hotswap: bool = False,
        **options: Any,
    ) -> None:
        """Load a LoRA as a named adapter. As in diffusers, the one that was loaded last is the active one."""
        state = self._state
        source = pretrained_model_name_or_path_or_dict
        name = adapter_name or f"default_{len(state.files)}"
        if name in state.files and not hotswap:
            raise InputError(f"The adapter name {name} is in use. Choose another, or give hotswap=True.")
        if isinstance(source, Mapping):
            source = self._save_state_dict(source)
        path = os.path.abspath(resolve_weight_file(source, options, "pytorch_lora_weights.safetensors"))
        self._unfuse_and_change(
            files=state.files | {name: path},
            strengths={name: (1.0, 1.0)} | state.strengths,
            active=state.active if name in state.files else [name],
        )

    def _save_state_dict(self, state_dict: Mapping[str, Any]) -> str:
        """Write a LoRA to a temporary file, since a swap takes only files, and return its path."""
        self._folder = self._folder or tempfile.TemporaryDirectory()
        file_count = len(os.listdir(self._folder.name))
        path = os.path.join(self._folder.name, f"{file_count}.safetensors")
        save_file({key: value.detach().cpu().contiguous().clone() for key, value in state_dict.items()}, path)
        return path

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        names = self._checked_names(adapter_names)
        weights = adapter_weights if isinstance(adapter_weights, list | tuple) else [adapter_weights] * len(names)
        if len(weights) != len(names):
            raise InputError(f"There are {len(names)} adapter names and {len(weights)} weights.")
        strengths = {name: self._parse_strengths(weight) for name, weight in zip(names, weights, strict=True)}
        self._unfuse_and_change(active=names, strengths=self._state.strengths | strengths)

    def _checked_names(self, adapter_names: str | Sequence[str]) -> list[str]:
        """Return the names as a list, having checked that all those adapters are loaded."""
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        files = self._state.files
        for name in names:
            if name not in files:
                raise InputError(f"No adapter is called {name}. Those loaded are: {', '.join(files) or 'none'}.")
        return names

    def _parse_strengths(self, adapter_weight: Any) -> tuple[float, float]:
        """Convert a number, a dict by component or None to strengths for the denoiser and for the text encoders."""
        denoiser, *text_encoders = self._parts
        if isinstance(adapter_weight, Mapping):
            by_part = adapter_weight
        else:
            by_part = dict.fromkeys(self._parts, 1.0 if adapter_weight is None else adapter_weight)
        text_strengths = [by_part.get(part, 1.0) for part in text_encoders]
        are_numbers = all(isinstance(strength, int | float) for strength in by_part.values())
        if not are_numbers or by_part.keys() - set(self._parts) or len(set(text_strengths)) > 1:
            raise InputError(f"An adapter takes one number for the {denoiser}, and one for all the text encoders.")
        return by_part.get(denoiser, 1.0), text_strengths[0]

    def _selected_sides(self, components: Sequence[str] | None) -> tuple[bool, bool]:
        """Return whether ``components`` selects the denoiser, and whether it selects the text encoders."""
        denoiser, *text_encoders = self._parts
        selected = set(self._parts if components is None else components)
        text_is_selected = [part in selected for part in text_encoders]
        if not selected or selected - set(self._parts) or len(set(text_is_selected)) > 1:
            raise InputError(f"components must be the {denoiser}, all of {', '.join(text_encoders)}, or both.")
        return denoiser in selected, text_is_selected[0]

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        names = self._checked_names(adapter_names)
        state = self._state
        for name in names:
            if any(name in fused for fused in state.fused):
                raise InputError(f"The adapter {name} is fused. Call unfuse_lora() first, or unload_lora_weights().")
        files = {name: path for name, path in state.files.items() if name not in names}
        strengths = {name: pair for name, pair in state.strengths.items() if name not in names}
        active = [name for name in state.active if name in files]
        self._apply(replace(state, files=files, strengths=strengths, active=active))

    def unload_lora_weights(self, reset_to_overwritten_params: bool = False) -> None:
        """Remove all adapters. As in diffusers, what was fused stays in the weights.

        The argument is FLUX's, for LoRAs that change a layer's shape. Engines take none of those.
        """
        state = self._state
        only_fused = replace(state, from_spec=(), active=())
        self._apply(_AdapterState(state.from_spec, permanent=only_fused.loras()))

    def disable_lora(self) -> None:
        self._unfuse_and_change(enabled=False)

    def enable_lora(self) -> None:
        self._apply(replace(self._state, enabled=True))

    def fuse_lora(
        self,
        components: Sequence[str] | None = None,
        lora_scale: float = 1.0,
        safe_fusing: bool = False,
        adapter_names: Any = None,
    ) -> None:
        """Fuse adapters. As in diffusers, ``lora_scale`` scales the active ones, and they stay so when unfused."""
        state = self._state
        sides = self._selected_sides(components)
        names = self._checked_names(adapter_names or state.active)
        strengths = dict(state.strengths)
        for name in state.active:
            strengths[name] = tuple(
                strength * lora_scale if is_selected else strength
                for strength, is_selected in zip(state.strengths[name], sides, strict=True)
            )
        fused = []
        for side, already_fused in enumerate(state.fused):
            newly_fused = {name: strengths[name][side] for name in names} if sides[side] else {}
            fused.append(newly_fused | already_fused)
        self._apply(replace(state, strengths=strengths, fused=tuple(fused)))

    def unfuse_lora(self, components: Sequence[str] | None = None) -> None:
        state = self._state
        sides = self._selected_sides(components)
        still_fused = tuple({} if sides[side] else fused for side, fused in enumerate(state.fused))
        self._apply(replace(state, fused=still_fused))

    def get_active_adapters(self) -> list[str]:
        return list(self._state.active)

    def get_list_adapters(self) -> dict[str, list[str]]:
        return {self._parts[0]: list(self._state.files)} if self._state.files else {}
