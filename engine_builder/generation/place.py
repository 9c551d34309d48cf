"""Decide where each part of a model runs: on a whole plan, on block plans or in torch, and on the GPU or offloaded."""

import math
from collections.abc import Sequence

from engine_builder.core.events import Event
from engine_builder.core.units import format_bytes
from engine_builder.generation.model import OpenedModel, Placement
from engine_builder.generation.parameters import Parameters
from engine_builder.runtime.memory_verdict import MemoryEstimate, Way, describe_size, describe_way


class GpuMemory:
    """The GPU memory that a model may have. A command runs one model, which may have whatever is free."""

    def available_bytes(self, index: int) -> int | None:
        """Return the most that one model may use, or None if torch cannot use the GPU. Loading then says why."""
        return self.free_bytes(index)

    def free_bytes(self, index: int) -> int | None:
        from engine_builder.runtime.device import free_memory

        return free_memory(index)


def place(model: OpenedModel, requests: Sequence[Parameters], gpu_memory: GpuMemory | None = None) -> Placement:
    """Check the requests, choose the fastest way that fits the GPU, and find or build the whole plans that it runs.

    Without ``gpu_memory``, every part stays on the GPU whether or not it has room.
    """
    for params in requests:
        model.check(params)
    placement = choose_way(model, requests, gpu_memory)
    placement.explain(model.context.report)
    return placement._replace(engines=model.whole_plans(placement.way, requests))


def choose_way(model: OpenedModel, requests: Sequence[Parameters], gpu_memory: GpuMemory | None) -> Placement:
    if gpu_memory is None or model.context.runtime != "tensorrt":
        return Placement()
    available_bytes = gpu_memory.available_bytes(model.spec.device)
    if available_bytes is None:
        return Placement()
    size = max((size for params in requests for size in params.sizes(model.side_step)), key=math.prod)
    # Requests that share a batch are not added up, as they run alone if the batch fails.
    images = min(model.spec.batch, max(params.image_count for params in requests))
    encodes = any(params.image is not None or params.upscale > 1 for params in requests)
    estimate = model.estimate_memory(size, images, encodes, max(params.frames for params in requests))
    return _fastest_that_fits(estimate, available_bytes) if estimate else Placement()


def _fastest_that_fits(estimate: MemoryEstimate, available_bytes: int) -> Placement:
    """Choose the fastest way that fits. If none does, the one that needs least is tried, with a warning."""
    needed = estimate.needed_bytes
    fitting_way = estimate.fastest_way(available_bytes)
    if fitting_way == "resident":
        return Placement(fitting_way, needed[fitting_way])
    way: Way = fitting_way or min(needed, key=needed.__getitem__)
    message = (
        f"At {describe_size(estimate)} the model needs about {format_bytes(needed['resident'])} of GPU "
        f"memory, and {format_bytes(available_bytes)} is free. It runs {describe_way(way)}, "
        f"which takes about {format_bytes(needed[way])}"
    )
    if fitting_way is None:
        return Placement(way, needed[way], Event("warning", message=f"{message} and may not fit. Try a smaller size."))
    message += "."
    narrow = estimate.in_8_bits
    if way == "offloaded" and narrow and narrow.fastest_way(available_bytes) in ("resident", "encoders_leave"):
        message += f" With --precision {narrow.quantization}, its transformer would stay on the GPU."
    return Placement(way, needed[way], Event("note", message=message))
