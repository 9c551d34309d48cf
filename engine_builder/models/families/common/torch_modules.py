"""Look into a user's own torch module, to tell how an engine in its place would differ from it."""

import re
from typing import Any

from engine_builder.core.diffusers_internals import accelerate_hooks
from engine_builder.models.families.common.key_names import published_name

_PLAIN_ATTENTION = re.compile(r"(Fused|XFormers|Sliced)?(Flux2?|Joint)?(ParallelSelf)?AttnProcessor(2_0)?")
"""These attention processors all compute the same thing, in different ways."""


def patches_in(module: Any) -> list[str]:
    """Name what has been done to a module, beyond its weights, that an engine in its place will not do."""
    layers = list(module.modules())
    processors = {type(layer.processor).__name__ for layer in layers if hasattr(layer, "processor")}
    is_present = {
        "a LoRA": any(hasattr(layer, "lora_A") and not layer.disable_adapters and not layer.merged for layer in layers),
        "FreeU": any(getattr(layer, "b1", None) for layer in layers),
        "circular padding": any(getattr(layer, "padding_mode", "zeros") != "zeros" for layer in layers),
        "hooks": any(_has_foreign_hooks(layer) for layer in layers),
        "a replaced forward": any("forward" in vars(layer) and not accelerate_hooks(layer)[0] for layer in layers),
        **{name: not _PLAIN_ATTENTION.fullmatch(name) for name in processors},
    }
    return [patch for patch, present in is_present.items() if present]


def _has_foreign_hooks(layer: Any) -> bool:
    """transformers puts hooks on its own layers, to collect their hidden states."""
    return "transformers" not in type(layer).__module__ and bool(layer._forward_hooks or layer._forward_pre_hooks)


def module_weights(part: str, module: Any) -> dict[str, Any]:
    """Return a module's tensors under its own names, and also under the names that our networks list."""
    state_dict = {name.replace(".base_layer", ""): value for name, value in module.state_dict().items()}
    return {published_name(name, part): value for name, value in state_dict.items()} | state_dict
