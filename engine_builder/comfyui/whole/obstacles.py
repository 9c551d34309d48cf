"""Find the changes to a ComfyUI model that a whole plan cannot reproduce. Each is named in its user's words."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP

from engine_builder.comfyui.settings import KEY, CannotRunError
from engine_builder.graphs.capture.attention import function_name

_MAX_NAMED_OBSTACLES = 6
_REPLACEABLE_METHODS = {"forward", "_forward", "_conv_forward", "encode", "decode"}
_UNSUPPORTED_CONTROLS = {
    "t2i_model": "a T2I-Adapter",
    "control_weights": "a Control-LoRA, which borrows the model's torch weights",
}
"""The controls that cannot feed a plan, each by an attribute that only it has."""


def raise_if_any(obstacles: Iterator[str]) -> None:
    """Raise ``CannotRunError`` if there are any obstacles, naming the first few."""
    if names := list(dict.fromkeys(obstacles)):
        raise CannotRunError(f"it has {', '.join(names[:_MAX_NAMED_OBSTACLES])}")


def in_options(transformer_options: Mapping[str, Any]) -> Iterator[str]:
    """Name the patches in a model's ``transformer_options``.

    Some patches come with a single call only, such as the extra pass of perturbed-attention guidance.
    """
    for patch_point, patches in transformer_options.get("patches", {}).items():
        for patch in patches:
            yield f"{function_name(patch)} ({patch_point})"
    for patch_point, patches in transformer_options.get("patches_replace", {}).items():
        for patch in patches.values():
            yield f"{function_name(patch)} (in place of {patch_point})"
    if override := transformer_options.get("optimized_attention_override"):
        yield f"{function_name(override)} (in place of attention)"


def in_control(control: Any) -> Iterator[str]:
    """Name what keeps one link in a chain of ComfyUI's controls from feeding a plan."""
    return (name for attribute, name in _UNSUPPORTED_CONTROLS.items() if hasattr(control, attribute))


def in_patcher(patcher: Any, module_name: str) -> Iterator[str]:
    """Name the obstacles in a ``ModelPatcher``. The plan replaces the submodule ``module_name`` of its model."""
    for name, injections in patcher.injections.items():
        if injections:
            yield f"a bypass LoRA or other injection ({name})"
    for name in patcher.object_patches:
        if name.startswith(module_name):
            yield f"a patched object ({name})"
    if patcher.weight_wrapper_patches:
        yield "weight wrappers"
    if patcher.forced_hooks:
        yield "hooks"
    if patcher.get_additional_models_with_key("multigpu"):
        yield "copies on other GPUs"
    for key, callbacks in patcher.callbacks.get(CallbacksMP.ON_LOAD, {}).items():
        if key != KEY:
            for callback in callbacks:
                yield f"{function_name(callback)} (run as its weights load)"


def in_module(module: Any) -> Iterator[str]:
    """Name the changes to the torch layers themselves. Unload the model first, so that only lasting ones show."""
    for layer in module.modules():
        layer_class = type(layer)
        if not layer_class.__module__.startswith(("comfy.", "torch.nn.")):
            yield f"layers of the class {layer_class.__name__}"
        if layer._forward_hooks or layer._forward_pre_hooks:  # Torch has no public way to list a module's hooks.
            yield "torch hooks"
        if isinstance(layer, torch.nn.Conv2d) and layer.padding_mode != "zeros":
            yield f"{layer.padding_mode} padding"
        for name in vars(layer).keys() & _REPLACEABLE_METHODS:
            # A method that is set on the instance is harmless if it is only the class's own method, bound.
            method = vars(layer)[name]
            if getattr(method, "__func__", None) is not getattr(layer_class, name, False):
                yield f"{function_name(method)} (in place of {name})"
