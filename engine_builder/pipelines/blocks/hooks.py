"""Work with the hooks through which diffusers and accelerate offload, cast and cache.

A block's own hooks must go on wrapping its plan, so the plan takes the innermost place in their chain. The hooks of the
layers inside a block no longer run by themselves, so those that bring in weights are run around the plan.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from engine_builder.core.diffusers_internals import accelerate_hooks, diffusers_hooks, forward_places
from engine_builder.core.errors import CaptureError

_WEIGHT_HOOKS = frozenset(
    {
        "AlignDevicesHook",
        "GroupOffloadingHook",
        "LayerExecutionTrackerHook",
        "LayerwiseCastingHook",
        "PeftInputAutocastDisableHook",
    }
)
"""These hooks only move or cast a layer's weights. Any other may change what the layer computes."""


def _is_own_forward(module: torch.nn.Module, function: Any) -> bool:
    is_bound_to_it = getattr(function, "__self__", None) is module
    return is_bound_to_it and getattr(function, "__func__", None) is type(module).forward


def forward_chain(module: torch.nn.Module) -> list[Any]:
    """Return the functions that have been put around, or in place of, the module's ``forward``."""
    return [holder[key] for holder, key in forward_places(module) if holder.get(key) is not None]


def install_innermost(block: torch.nn.Module, forward: Callable[..., Any]) -> bool:
    """Put a function in place of the block's own ``forward``, inside any hooks. Say whether that worked."""
    if "forward" not in vars(block):
        vars(block)["forward"] = forward
        return True
    places = [(holder, key) for holder, key in forward_places(block) if _is_own_forward(block, holder.get(key))]
    for holder, key in places:
        holder[key] = forward
    return bool(places)


def uninstall(block: torch.nn.Module, forward: Callable[..., Any]) -> None:
    """Give the block's own ``forward`` back its place, wherever later hooks have moved that."""
    if vars(block).get("forward") is forward:
        del vars(block)["forward"]
    for holder, key in forward_places(block):
        if holder.get(key) is forward:
            holder[key] = type(block).forward.__get__(block)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Return a module's hooks from diffusers and accelerate, in the order in which they prepare a call."""
    hooks = diffusers_hooks(module)
    others, wrapped = accelerate_hooks(module)
    hooks = others + hooks if _is_own_forward(module, wrapped) else hooks + others
    return hooks[::-1]


def weight_hooks_of(path: str, layer: torch.nn.Module) -> list[Any]:
    """Return the hooks of a layer inside a block. Raise ``CaptureError`` if anything else has changed the layer."""
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise CaptureError(f"its layer {path} has a torch hook")
    hooks = hooks_of(layer)
    for hook in hooks:
        if type(hook).__name__ not in _WEIGHT_HOOKS:
            raise CaptureError(f"its layer {path} has a {type(hook).__name__}")
    if not all(_is_own_forward(layer, function) or _runs_a_hook(function) for function in forward_chain(layer)):
        raise CaptureError(f"the forward method of its layer {path} has been replaced")
    return hooks


def _runs_a_hook(function: Any) -> bool:
    """Both libraries put a partial function of their own in a layer's place, under the layer's own name."""
    namespace = getattr(function.func, "__globals__", {}) if isinstance(function, functools.partial) else {}
    return str(namespace.get("__name__")).startswith(("accelerate.", "diffusers.hooks."))


def keeps_own_copy(hook: Any) -> bool:
    """Say whether a hook holds the weights itself, or casts them, so that they cannot be changed under it."""
    group = getattr(hook, "group", None)
    if group is not None:
        return group.stream is not None or getattr(group, "offload_to_disk_path", None) is not None
    return hasattr(hook, "storage_dtype") or bool(getattr(hook, "offload", False))
