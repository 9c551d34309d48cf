"""Override the methods of every diffusers pipeline that holds an adapter, whoever made that pipeline.

diffusers' own methods pass over a component that is not one of its models, so ``unload_lora_weights`` would do nothing.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers import DiffusionPipeline

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import Adapter, PipelineParts, adapter_in, refusing_method
from engine_builder.models.families.added_tokens import spell_out_inversions
from engine_builder.pipelines.lora_methods import LORA_METHOD_NAMES
from engine_builder.pipelines.textual_inversion import load_textual_inversion

_OVERRIDDEN_NAMES = "_trt_build_overrides"
"""The attribute in which a pipeline lists the methods that were overridden."""
_OWN_CLASS = "_trt_build_own_class"
_LORA_REMOVING_METHODS = ("unload_lora_weights", "disable_lora", "delete_adapters", "unfuse_lora")


@functools.cache
def watch_pipelines() -> None:
    """From now on, update a pipeline's overrides whenever it is given a module or loses one.

    ``from_pipe`` and ``Pipeline(**pipe.components)`` make pipelines of our adapters, and diffusers has no hook that
    tells a component of its new pipeline. So this wraps the assignment. A pipeline with no adapter is left as it is.
    """
    assign = DiffusionPipeline.__setattr__

    @functools.wraps(assign)
    def assign_and_update(pipe: Any, name: str, value: Any) -> None:
        previous = vars(pipe).get(name)
        assign(pipe, name, value)
        if adapter := adapter_in(previous):
            adapter.parts.pipelines.discard(pipe)
        if isinstance(value, torch.nn.Module) or isinstance(previous, torch.nn.Module):
            _update_overrides(pipe)

    DiffusionPipeline.__setattr__ = assign_and_update


def _update_overrides(pipe: Any) -> None:
    """Give a pipeline the overrides that its present components call for, and remove any others."""
    attributes = vars(pipe)
    for name in attributes.pop(_OVERRIDDEN_NAMES, ()):
        attributes.pop(name, None)
    adapters = {name: adapter for name, value in attributes.items() if (adapter := adapter_in(value))}
    own_class = vars(type(pipe)).get(_OWN_CLASS, type(pipe))
    if not adapters:
        pipe.__class__ = own_class
        return
    if not hasattr(pipe, _OWN_CLASS):
        pipe.__class__ = _with_whole_images(own_class)
    for adapter in adapters.values():
        adapter.parts.pipelines.add(pipe)
    family = next(iter(adapters.values())).parts.checkpoint.family
    parts = adapters.get(family.DENOISER, next(iter(adapters.values()))).parts
    methods = _refusals(pipe, parts, adapters)
    methods |= _image_prompt_methods(parts, adapters)
    methods |= _inversion_methods(pipe, parts, adapters)
    methods |= _lora_methods(pipe, parts, adapters)
    methods |= _lora_scale_methods(pipe, parts, adapters)
    attributes.update(methods)
    attributes[_OVERRIDDEN_NAMES] = list(methods)


@functools.cache
def _with_whole_images(pipeline_class: Any) -> type:
    """Return a subclass during whose calls a swap on another thread waits, so that no image mixes two models."""

    @functools.wraps(pipeline_class.__call__)
    def call(pipe: Any, *args: Any, **options: Any) -> Any:
        locks = {
            id(adapter.parts.lock): adapter.parts.lock for adapter in map(adapter_in, vars(pipe).values()) if adapter
        }
        with contextlib.ExitStack() as stack:
            for _, lock in sorted(locks.items()):
                stack.enter_context(lock)
            return pipeline_class.__call__(pipe, *args, **options)

    members = {"__call__": call, "__module__": pipeline_class.__module__, _OWN_CLASS: pipeline_class}
    return type(pipeline_class.__name__, (pipeline_class,), members)


def _refusals(pipe: Any, parts: PipelineParts, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """Return a refusal for each of the pipeline's methods that would change or skip an adapter.

    They must be refused here. By the time that one calls a component, it may have changed the tokenizer or another
    component.
    """
    family = parts.checkpoint.family
    components_by_method_pattern = {
        r"(load|fuse|enable)_lora\w*|set_adapters|set_lora_device": {family.DENOISER, *family.TOKENIZERS},
        r"(un)?load_textual_inversion": set(family.TOKENIZERS),
        r"load_ip_adapter|enable_freeu|set_ip_adapter_scale": {family.DENOISER},
        r"save_pretrained|push_to_hub|enable_\w*offload": set(adapters),
    }
    method_names = dir(type(pipe))
    refusals = {}
    for pattern, components in components_by_method_pattern.items():
        if affected := sorted(components.intersection(adapters)):
            for name in filter(re.compile(pattern).fullmatch, method_names):
                refusals[name] = refusing_method(name, f"This pipeline's {affected[-1]}")
    return refusals


def _image_prompt_methods(parts: PipelineParts, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """Return ``set_ip_adapter_scale``, if the denoiser's engine was built with an IP-Adapter."""
    denoiser: Any = adapters.get(parts.checkpoint.family.DENOISER)
    if denoiser is None or not parts.checkpoint.image_projection:
        return {}

    def set_ip_adapter_scale(scale: Any) -> None:
        if isinstance(scale, list) and len(scale) == 1:
            scale = scale[0]
        if not isinstance(scale, int | float):
            raise InputError("The engine takes one scale for all the layers of its one IP-Adapter.")
        denoiser.image_scale = float(scale)

    return {"set_ip_adapter_scale": set_ip_adapter_scale}


def _text_encoder_names(pipe: Any, parts: PipelineParts) -> list[str]:
    return [name for name in parts.checkpoint.family.TOKENIZERS if vars(pipe).get(name) is not None]


def _inversion_methods(pipe: Any, parts: PipelineParts, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """Return the methods for textual inversions, if all the pipeline's text encoders are adapters."""
    encoders = _text_encoder_names(pipe, parts)
    if not encoders or any(name not in adapters for name in encoders):
        return {}
    return {
        "load_textual_inversion": functools.partial(load_textual_inversion, pipe, parts.checkpoint),
        "_maybe_convert_prompt": spell_out_inversions,
    }


def _lora_methods(pipe: Any, parts: PipelineParts, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """Return the engines' LoRA methods, if they are swappable and run every component that a LoRA can change."""
    loras = parts.loras
    if loras is None or not loras.can_swap:
        return {}
    components = [parts.checkpoint.family.DENOISER, *_text_encoder_names(pipe, parts)]
    on_these_engines = [name in adapters and adapters[name].parts.loras is loras for name in components]
    if all(on_these_engines):
        return {name: getattr(loras, name) for name in LORA_METHOD_NAMES}
    if not any(on_these_engines):
        return {}

    def unless_engines_have_loras(name: str) -> Callable[..., Any]:
        def method(*args: Any, **options: Any) -> Any:
            if loras.get_list_adapters():
                raise InputError(
                    f"Only some of this pipeline runs on the engines that hold the LoRAs. Call {name}() on the "
                    "pipeline that loaded them."
                )
            return getattr(type(pipe), name)(pipe, *args, **options)

        return method

    return {name: unless_engines_have_loras(name) for name in _LORA_REMOVING_METHODS if hasattr(type(pipe), name)}


def _lora_scale_methods(pipe: Any, parts: PipelineParts, adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    """Return the methods that make the ``scale`` of a call's attention arguments last for just that call."""
    loras = parts.loras
    if loras is None:
        return {}
    pipeline_class = type(pipe)

    def maybe_free_model_hooks() -> None:
        """Every pipeline calls this when its images are done."""
        loras.reset_scales()
        pipeline_class.maybe_free_model_hooks(pipe)

    methods: dict[str, Any] = {"maybe_free_model_hooks": maybe_free_model_hooks}
    encoders = _text_encoder_names(pipe, parts)
    if not hasattr(pipeline_class, "encode_prompt") or adapters.keys().isdisjoint(encoders):
        return methods
    stock_encode_prompt = pipeline_class.encode_prompt.__get__(pipe)
    has_only_adapters = all(name in adapters for name in encoders)

    @functools.wraps(stock_encode_prompt)
    def encode_prompt(*args: Any, **options: Any) -> Any:
        call = inspect.signature(stock_encode_prompt).bind(*args, **options)
        scale = call.arguments.get("lora_scale")
        if scale is not None and has_only_adapters:  # Without PEFT, diffusers would look for the encoders' layers.
            call.arguments["lora_scale"] = None
        with loras.scaling_text_encoders(1.0 if scale is None else scale):
            return stock_encode_prompt(*call.args, **call.kwargs)

    return methods | {"encode_prompt": encode_prompt}
