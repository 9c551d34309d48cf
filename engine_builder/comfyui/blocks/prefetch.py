"""The parts of ComfyUI's prefetching that the node uses. They are private to ComfyUI, and change between versions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import comfy.ops
from comfy import model_prefetch


def check_names() -> None:
    """Raise ``AttributeError`` or ``TypeError`` now, if a function would not take our call in the middle of a run."""
    inspect.signature(model_prefetch.make_prefetch_queue).bind("queue", "device", "options")
    inspect.signature(model_prefetch.prefetch_queue_pop).bind("queue", "device", "module")
    inspect.signature(comfy.ops.uncast_bias_weight).bind("layer", "weight", "bias", "stream")
    _cleanup(model_prefetch.cleanup_prefetched_modules)([])


@functools.cache
def _cleanup(function: Callable[..., None]) -> Callable[[Sequence[Any]], None]:
    """A newer ComfyUI first takes the block whose own memory is to be unpinned, and that is not ours to do."""
    takes_block = len(inspect.signature(function).parameters) > 1
    return functools.partial(function, None) if takes_block else function


def drop_prefetched(layers: Sequence[Any]) -> None:
    """Let go of weights that have been prefetched and used.

    ComfyUI adds a LoRA in place, in its buffer, whenever such a weight is asked for. Asking again would add it twice.
    """
    if layers:
        _cleanup(model_prefetch.cleanup_prefetched_modules)(layers)


def outside_the_memory_compiler() -> contextlib.AbstractContextManager[Any]:
    """A newer ComfyUI records a block's allocations, and expects the same in each call. Ours differ at first."""
    pause: Callable[[], contextlib.AbstractContextManager[Any]]
    pause = getattr(model_prefetch, "pause_malloc_graph", contextlib.nullcontext)
    return pause()
