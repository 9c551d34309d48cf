"""Watch a stock pipeline's components while it draws: time them, and catch NaN."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from engine_builder.core.errors import NumericsError
from engine_builder.runtime.timeline import Timeline


def timed_parts(pipe: Any) -> dict[str, torch.nn.Module]:
    """Return the pipeline's modules by the name of their part. A VAE is never called whole, so it gives its halves."""
    parts: dict[str, torch.nn.Module] = {}
    for name, component in pipe.components.items():
        if not isinstance(component, torch.nn.Module):
            continue
        if hasattr(component, "decode") and hasattr(component, "decoder"):
            halves = {half: getattr(component, half, None) for half in ("encoder", "decoder")}
            parts |= {f"{name}_{half}": module for half, module in halves.items() if module is not None}
        else:
            parts[name] = component
    return parts


@contextlib.contextmanager
def watching(pipe: Any, timeline: Timeline) -> Iterator[Counter[str]]:
    """Measure each part's calls. Yield a count of the rows that each has been given as its first argument."""
    rows: Counter[str] = Counter()
    with contextlib.ExitStack() as hooks:
        for name, module in timed_parts(pipe).items():
            _time_calls(module, name, timeline, rows, hooks)
            if name.endswith("_decoder"):
                hooks.enter_context(module.register_forward_hook(_check_finite))
        yield rows


def _time_calls(
    module: torch.nn.Module, name: str, timeline: Timeline, rows: Counter[str], hooks: contextlib.ExitStack
) -> None:
    span = contextlib.ExitStack()

    def start(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        rows[name] += sum(len(first) for first in args[:1] if isinstance(first, torch.Tensor) and first.ndim)
        span.enter_context(timeline.span(name))

    hooks.enter_context(module.register_forward_pre_hook(start))
    hooks.enter_context(module.register_forward_hook(lambda *_: span.close()))


def _check_finite(module: torch.nn.Module, inputs: Any, pixels: Any) -> None:
    if isinstance(pixels, torch.Tensor) and not pixels.isfinite().all():
        advice = "Use --precision bf16 or fp32." if pixels.dtype == torch.float16 else "Check its files and LoRAs."
        raise NumericsError(f"The model returned NaN or infinity, which would give a black image. {advice}")
