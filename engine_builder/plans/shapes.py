"""Check a call's shapes against a plan, before TensorRT sees them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from engine_builder.core.errors import InputError, ShapeError
from engine_builder.networks.network import CHUNK, Profile, Range, distance, split_dim
from engine_builder.plans.plan import Plan
from engine_builder.spec import MOST_RANGES, Spec, command_for


def read_axes(plan: Plan, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """The value of each axis, taken from the first input that has it."""
    axes: dict[str, int] = {}
    for tensor, shape in zip(plan.inputs, map(tuple, shapes), strict=True):
        if tensor.name in plan.network.SHARED_INPUTS and shape in ((), (1,)):
            continue
        expected = ", ".join(map(str, tensor.dims))
        if len(shape) == len(tensor.dims) and 0 not in shape:
            for dim, length in zip(tensor.dims, shape, strict=True):
                if isinstance(dim, str):
                    axis, divisor = split_dim(dim)
                    axes.setdefault(axis, length * divisor)
            if tensor.shape(axes) == shape:
                continue
            expected = ", ".join(map(str, tensor.shape(axes)))
        raise ShapeError(f"{plan.part}: {tensor.name} has shape {list(shape)}, and should have [{expected}].")
    for axis in ("width", "height"):
        if axes.get(axis, 0) % plan.network.side_step:
            raise ShapeError(f"{plan.part}: {axis} {axes[axis]} is not a multiple of {plan.network.side_step}.")
    return axes


def choose_profile(part: str, profiles: Sequence[Profile], axes: Mapping[str, int], spec: Spec) -> int:
    """The profile tuned nearest, of those that fit. Any number of rows fits, since calls are split or padded."""
    wanted = {
        axis: Range(value, value, value) for axis, value in axes.items() if axis != "batch" and axis in profiles[0]
    }
    fitting = [(apart, index) for index, profile in enumerate(profiles) if (apart := distance([profile], [wanted]))]
    if fitting:
        return min(fitting)[1]
    nearest = min(reversed(profiles), key=lambda profile: sum(axes[axis] not in profile[axis] for axis in wanted))
    axis = next(axis for axis in wanted if axes[axis] not in nearest[axis])
    raise ShapeError(f"{part}: {axis} {axes[axis]} is outside {nearest[axis]}. {_way_out(nearest, axes, spec)}")


def _way_out(profile: Profile, axes: Mapping[str, int], spec: Spec) -> str:
    if axes.get("tokens", CHUNK) < CHUNK:
        return f"Pad the prompt to {CHUNK} tokens."
    if "width" not in profile:
        return "Cut the prompt."
    least = [min(profile[axis].min, axes[axis]) for axis in ("width", "height")]
    most = [max(profile[axis].max, axes[axis]) for axis in ("width", "height")]
    fits = "tokens" not in axes or "tokens" not in profile or axes["tokens"] == profile["tokens"].opt
    tokens = spec.tokens if fits else max(spec.tokens, -(-axes["tokens"] // CHUNK) * CHUNK)
    size = (axes["width"], axes["height"])
    sizes: dict[str, Any] = (
        {"ranges": [*spec.ranges[: MOST_RANGES - 1], (least, size, most)]}
        if spec.ranges
        else {"min_size": least, "max_size": most}
    )
    try:
        wider = dataclasses.replace(spec, **sizes, tokens=tokens, static=False)
    except InputError as error:
        return f"No engine can take it: {error}"
    return f"Build it: {command_for(wider)}"
