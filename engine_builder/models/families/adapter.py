"""A pipeline is made from adapters: modules that look like diffusers' own, hold no weights, and call parts."""

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import msgspec
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.attention_processor import Attention

from engine_builder.core.errors import InputError
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.shapes import Profile


class EngineLoras(Protocol):
    """The LoRAs of a set of engines. It also has diffusers' LoRA methods, which pipelines are given by name."""

    can_swap: bool

    def get_list_adapters(self) -> dict[str, list[str]]: ...

    def scaling_denoiser(self, scale: float) -> contextlib.AbstractContextManager[None]: ...

    def scaling_text_encoders(self, scale: float) -> contextlib.AbstractContextManager[None]: ...

    def reset_scales(self) -> None: ...


@dataclass(frozen=True)
class PipelineParts:
    """A model's parts, whether engines or torch run them."""

    call: Callable[[str, Mapping[str, Any]], Any]
    check_finite: Callable[[], None]
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    profiles: Mapping[str, Sequence[Profile]] = field(default_factory=dict)
    """The profiles of the parts that have engines."""
    cached_modules: dict[str, Any] = field(default_factory=dict)
    """Torch modules that are worth keeping from one pipeline to the next."""
    loras: EngineLoras | None = None
    pipelines: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    """The pipelines that hold an adapter of these parts."""
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    """No weights change while this is held."""
    borrows_tokenizers: bool = False
    """Whether the tokenizers belong to a user's pipeline, and so must be copied before a token is added."""


_LORA_ADVICE = "Give LoRAs to Spec(loras=...), or to swap(loras=...) on swappable engines."
TORCH_ADVICE = "Leave that part out of Spec(parts=...), so that it stays in torch."
_CONTROLNET_ADVICE = "For a ControlNet, build the engines with Spec(controlnets=[...])."
_ADVICE_BY_METHOD_PATTERN = {
    r"lora|adapter": _LORA_ADVICE,
    r"^(save_|push_)": "Engines hold no torch weights. To keep them, use write_bundle.",
    r"offload": "Engines stay on the GPU. To free their memory, close them.",
    r"tiled": "Call enable_tiling(), and then encode() or decode().",
    r"textual": "To be rid of a textual inversion, load the engines again.",
}
_HARMLESS_METHODS = re.compile(r"disable_\w+|\w*(slicing|attention_slice|xformers|fuse_qkv_projections)\w*")
"""These methods change only how torch spends memory or time, or switch off what an engine never has on."""


def refusing_method(method: str, owner: str) -> Callable[..., NoReturn]:
    """Return a stand-in for a method that an engine cannot honour. It raises an error that says what to do instead."""
    advice = _advice_for(method)

    def refuse(*args: Any, **options: Any) -> NoReturn:
        raise InputError(f"{owner} runs on an engine, which cannot honour {method}(). {advice}")

    return refuse


def _advice_for(method: str) -> str:
    if "ip_" in method:  # An IP-Adapter's methods have "adapter" in their names, but are not about LoRAs.
        return TORCH_ADVICE
    for pattern, advice in _ADVICE_BY_METHOD_PATTERN.items():
        if re.search(pattern, method):
            return advice
    return TORCH_ADVICE


def _do_nothing(*args: Any, **options: Any) -> None:
    pass


class _NoAttention(Attention):
    """diffusers' caches look for a layer like this to put a hook on, and do nothing if they find none."""

    is_cross_attention = False

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_diffusers_hook":
            raise InputError("An engine has no separate layers whose results could be cached.", "Use accelerate().")
        super().__setattr__(name, value)


class Adapter(torch.nn.Module):
    """A module that stands in for the ``original`` class in a pipeline, and runs a part.

    A method of the original that the adapter lacks does nothing if that is harmless, and is refused otherwise.
    """

    def __init__(self, parts: PipelineParts, part: str, original: type, **config: Any) -> None:
        torch.nn.Module.__init__(self)
        self._parts = parts
        self._part = part
        self._internal_dict = FrozenDict(msgspec.structs.asdict(parts.checkpoint.networks[part]) | config)
        self._stub_missing_methods(original)
        if part == parts.checkpoint.family.DENOISER:
            self.blocks = torch.nn.ModuleDict({"attn": _NoAttention()})

    def _stub_missing_methods(self, original: type) -> None:
        provided = {*dir(torch.nn.Module), "register_to_config"}
        for base in type(self).__mro__:
            if issubclass(base, Adapter):
                provided.update(vars(base))
        for name in set(dir(original)) - provided:
            if name.startswith("_") or not inspect.isfunction(inspect.getattr_static(original, name)):
                continue
            is_harmless = _HARMLESS_METHODS.fullmatch(name) and "lora" not in name and "adapter" not in name
            vars(self)[name] = _do_nothing if is_harmless else refusing_method(name, self._part)
        vars(self)["load_state_dict"] = refusing_method("load_state_dict", self._part)

    @property
    def parts(self) -> PipelineParts:
        return self._parts

    @property
    def config(self) -> Any:
        return self._internal_dict

    def replace_config(self, config: Mapping[str, Any]) -> None:
        self._internal_dict = FrozenDict(config)

    @property
    def device(self) -> torch.device:
        return self._parts.device

    @property
    def dtype(self) -> torch.dtype:
        return self._parts.dtype

    def _mask_input(self, mask: torch.Tensor | None) -> dict[str, torch.Tensor]:
        """Return the attention mask as an extra input, or no input if the mask hides nothing."""
        return {} if mask is None or mask.all() else {"attention_mask": mask}

    def _call_denoiser(self, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> torch.Tensor:
        """Run the denoiser with its LoRAs at the ``scale`` of the attention arguments, and refuse any other option."""
        self._refuse_options(options)
        scale = next((value["scale"] for name, value in options.items() if _is_lora_scale(name, value)), 1.0)
        loras = self._parts.loras
        with loras.scaling_denoiser(scale) if loras else contextlib.nullcontext():
            result: torch.Tensor = self._parts.call(self._part, tensors)
        return result

    def _refuse_options(self, options: Mapping[str, Any]) -> None:
        """Raise ``InputError`` for any of these arguments of ``forward`` that the engine would ignore."""
        for name, value in options.items():
            is_unset = value is None or (isinstance(value, dict) and not value)
            if not is_unset and not _is_lora_scale(name, value):
                is_from_controlnet = "residual" in name and "intrablock" not in name
                advice = _CONTROLNET_ADVICE if is_from_controlnet else TORCH_ADVICE
                raise InputError(f"The {self._part} engine does not take {name}. {advice}")


def _is_lora_scale(name: str, value: Any) -> bool:
    """Say whether an argument of ``forward`` holds a LoRA scale and nothing else."""
    return name.endswith("attention_kwargs") and isinstance(value, dict) and value.keys() == {"scale"}


def adapter_in(component: Any) -> Adapter | None:
    """Return the adapter that a pipeline's component is, or that it wraps as ``torch.compile`` does, if any."""
    if not isinstance(component, torch.nn.Module):
        return None
    children = dict(component.named_children())
    controlnets = children["nets"].children() if "nets" in children else ()
    candidates = (component, *children.values(), *controlnets)
    return next((module for module in candidates if isinstance(module, Adapter)), None)
