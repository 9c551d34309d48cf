"""The functions through which ComfyUI's blocks call attention."""

from collections.abc import Iterator, Sequence
from typing import Any

import comfy.ops
from comfy.ldm.modules import attention as comfy_attention
from comfy.ldm.modules.diffusionmodules import model as comfy_vae

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.attention import (
    Arguments,
    AttentionFunction,
    function_name,
    modules_with,
    sdpa_in,
    shape_of_query,
    usual_attention,
)
from engine_builder.graphs.capture.tracing import Lent

OVERRIDE = "optimized_attention_override"
"""Any node may put a function under this key of ``transformer_options``, to be called in place of ComfyUI's own."""
ARGUMENT = "attn_fn"
"""Some blocks are given their attention as an argument of this name."""


def attention_functions() -> list[AttentionFunction]:
    names = [name for name in vars(comfy_attention) if name.startswith(("optimized_attention", "attention"))]
    return [
        *usual_attention(),
        sdpa_in(vars(comfy.ops)),
        *_vae_attention(),
        *(
            AttentionFunction(namespace, name, _result_shape, _token_axis, _describe)
            for name in names
            if name in ("optimized_attention", "optimized_attention_masked") or _takes_an_override(name)
            for namespace in modules_with(name)
        ),
    ]


def _vae_attention() -> Iterator[AttentionFunction]:
    """Where a VAE does not call SDPA, it calls xformers, or a function that fits its slices to the free memory."""
    namespace = vars(comfy_vae)
    if "slice_attention" in namespace:
        yield AttentionFunction(
            namespace, "slice_attention", lambda q, k, v: k.shape, lambda **_: 2, lambda *_: "split"
        )
    if xformers := namespace.get("xformers"):
        yield AttentionFunction(
            vars(xformers.ops), "memory_efficient_attention", shape_of_query, lambda **_: 1, lambda *_: "xformers"
        )


def _takes_an_override(name: str) -> bool:
    return hasattr(getattr(comfy_attention, name), "__wrapped__")


def _result_shape(
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    mask: Any = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    transformer_options: Any = None,
    **_: Any,
) -> Sequence[Any]:
    if transformer_options and not isinstance(transformer_options, Lent):
        raise CaptureError("it gives its attention options of its own")
    shape = getattr(q, "tensor", q).shape  # A newer ComfyUI passes each tensor in a container.
    tokens, head_size = shape[2:] if skip_reshape else (shape[1], shape[2] // heads)
    return (shape[0], heads, tokens, head_size) if skip_output_reshape else (shape[0], tokens, heads * head_size)


def _token_axis(skip_reshape: bool = False, **_: Any) -> int:
    return 2 if skip_reshape else 1


def _describe(function: Any, arguments: Arguments) -> str:
    """An override comes first, then what the model's file has chosen for the layer, then ComfyUI's own choice."""
    override = (arguments.get("transformer_options") or {}).get(OVERRIDE)
    preferred = getattr(arguments.get("preferred_attention"), "function", None)
    name = function_name(override or preferred or function).removeprefix("attention_")
    return "SDPA" if name == "pytorch" else name


def attention_argument(lent: dict[str, Any]) -> AttentionFunction:
    """Describe the function that a block is given. ``lent`` holds it during each call, beside the call's options.

    It takes Q, K and V as [batch, token, head, channel], and joins the heads of its result.
    """

    def describe(function: Any, arguments: Arguments) -> str:
        return _describe(comfy_attention.optimized_attention, lent | arguments)

    def result_shape(q: Any, *_: Any, **__: Any) -> Sequence[Any]:
        shape = getattr(q, "tensor", q).shape
        return (*shape[:2], shape[2] * shape[3])

    return AttentionFunction(lent, ARGUMENT, result_shape, lambda **_: 1, describe)
