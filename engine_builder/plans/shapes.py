"""Check a call's shapes against a plan, before TensorRT sees them."""

from collections.abc import Mapping, Sequence

from engine_builder.core.errors import InputError, ShapeError
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import BATCH, Profile, Range, parse_dimension, profile_distance
from engine_builder.models.spec import Spec, command_for, widen_spec
from engine_builder.plans.plan import Plan


def read_axes(plan: Plan, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the length of each axis, as the first input that has it tells. The other inputs must agree."""
    axes: dict[str, int] = {}
    for tensor, shape in zip(plan.inputs, map(tuple, shapes), strict=True):
        if tensor.name in plan.network.SHARED_INPUTS and shape in ((), (1,)):
            continue
        expected = tensor.dims  # If no lengths can be read, the error shows the names of the axes.
        if len(shape) == len(tensor.dims) and 0 not in shape:
            for dim, length in zip(tensor.dims, shape, strict=True):
                if isinstance(dim, str):
                    name, divisor = parse_dimension(dim)
                    axes.setdefault(name, length * divisor)
            expected = tensor.shape(axes)
            if expected == shape:
                continue
        expected_text = ", ".join(map(str, expected))
        raise ShapeError(f"{plan.part}: {tensor.name} has shape {list(shape)}, and should have [{expected_text}].")
    for axis in plan.network.axes:
        if axes[axis.name] % axis.step:
            raise ShapeError(f"{plan.part}: {axis.name} {axes[axis.name]} is not a multiple of {axis.step}.")
    return axes


def choose_profile(
    part: str, network: Network, profiles: Sequence[Profile], axes: Mapping[str, int], spec: Spec
) -> int:
    """Return the index of the profile that is tuned nearest, of those that take these lengths.

    Any number of rows fits, since calls are split or padded.
    """
    wanted = {name: Range(length, length, length) for name, length in axes.items() if name in profiles[0]}
    wanted.pop(BATCH, None)
    fitting = []
    for index, profile in enumerate(profiles):
        distance = profile_distance([profile], [wanted])
        if distance is not None:
            fitting.append((distance, index))
    if fitting:
        _, best_index = min(fitting)
        return best_index

    def axes_outside(profile: Profile) -> list[str]:
        return [name for name in wanted if axes[name] not in profile[name]]

    # The error describes the profile that misses by the fewest axes. The last one wins a tie.
    nearest = min(reversed(profiles), key=lambda profile: len(axes_outside(profile)))
    name = axes_outside(nearest)[0]
    advice = _advice(network, nearest, {name: axes[name] for name in wanted}, spec)
    raise ShapeError(f"{part}: {name} {axes[name]} is outside {nearest[name]}. {advice}")


def _advice(network: Network, profile: Profile, axes: dict[str, int], spec: Spec) -> str:
    """Say how to get a plan that takes these lengths, or how to change the call if no plan can."""
    tokens = spec.tokens
    prompt_axis = network.prompt_axis
    if prompt_axis is not None and prompt_axis.name in axes:
        length = axes.pop(prompt_axis.name)
        if length < min(prompt_axis.shortest, profile[prompt_axis.name].min):
            return f"Pad the prompt to {prompt_axis.shortest} tokens."
        if not axes:  # A text encoder's range is the same in every plan.
            return "Cut the prompt."
        if length != profile[prompt_axis.name].opt:
            tokens = max(tokens, prompt_axis.rounded_up(length))
    ranges = {
        name: Range(min(profile[name].min, length), length, max(profile[name].max, length))
        for name, length in axes.items()
    }
    try:
        return f"Build it: {command_for(widen_spec(spec, ranges, tokens))}"
    except InputError as error:
        return f"No engine can take it: {error}"
