"""These are the trials that ``trt-build selftest`` runs on loaded engines.

Each returns its largest error divided by the limit on that error, so a result of 1 or less passes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from engine_builder.core.errors import NumericsError
from engine_builder.diagnostics.numerics import compare_part
from engine_builder.models.networks.shapes import Profile, shape_at
from engine_builder.pipelines.loaded import Loaded
from engine_builder.runtime.reference import example_inputs

_THREAD_ERROR_LIMIT = 1e-2
"""This relative error is well above what comes of adding fp16 numbers in another order."""


def trials(loaded: Loaded, other_model: Path) -> Iterator[tuple[str, Callable[[], float]]]:
    """Yield the name and function of each trial, in the order in which they must run.

    ``other_model`` is a second model of the same architecture, for swappable plans to swap to.
    """
    for name, part in loaded.items():
        shapes = {_describe(shape): shape for profile in part.engine.profiles for shape in _shapes_to_try(profile)}
        for description, shape in shapes.items():
            yield f"{name} at {description}", functools.partial(_error_ratio, loaded, name, shape)
    calls = "CUDA graph replays" if loaded.runtime == "tensorrt" else "repeated calls"
    yield f"{calls}, around a larger size", functools.partial(_try_replays, loaded)
    yield "two threads", functools.partial(_try_two_threads, loaded)
    yield "an image", functools.partial(_try_image, loaded)
    if loaded.spec.swappable:
        yield "a swap, and a swap back", functools.partial(_try_swaps, loaded, other_model)


def _shapes_to_try(profile: Profile) -> list[dict[str, int]]:
    """Return the profile's opt, min and max shapes, and one whose sides no level of the network divides evenly."""
    shapes = [shape_at(profile, end) for end in ("opt", "min", "max")]
    if "width" in profile:
        uneven_sides = {"width": profile["width"].min + 8, "height": profile["height"].min + 24}
        shapes.append(shapes[0] | uneven_sides)
    return shapes


def _describe(shape: Mapping[str, int]) -> str:
    return ", ".join(f"{axis} {length}" for axis, length in shape.items())


def _error_ratio(loaded: Loaded, name: str, shape: Mapping[str, int], seed: int = 0) -> float:
    """Compare a part with torch at one shape, and return the error of its worst output over the limit."""
    comparisons = list(compare_part(loaded, name, shape, seed))
    if any(comparison.relative_error is None for comparison in comparisons):
        raise NumericsError(f"{name} returned NaN or infinity.")
    return max((comparison.relative_error or 0) / comparison.limit for comparison in comparisons)


def _small_and_large_shapes(loaded: Loaded) -> tuple[dict[str, int], dict[str, int]]:
    """Return the tuned shape of the denoiser's first profile, and the largest shape of its last."""
    profiles = loaded[loaded.checkpoint.family.DENOISER].engine.profiles
    return shape_at(profiles[0], "opt"), shape_at(profiles[-1], "max")


def _try_replays(loaded: Loaded) -> float:
    """Call the denoiser repeatedly at one shape, with one larger call in the middle.

    Each call has new inputs, so a CUDA graph that replays stale ones is caught. The larger call moves the memory that
    the parts share.
    """
    denoiser = loaded.checkpoint.family.DENOISER
    small, large = _small_and_large_shapes(loaded)
    shapes = [small, small, small, large, small, small, small]
    return max(_error_ratio(loaded, denoiser, shape, seed) for seed, shape in enumerate(shapes))


def _try_two_threads(loaded: Loaded) -> float:
    """Call the denoiser from two threads at two shapes, and compare the results with those of calls made alone."""
    denoiser = loaded[loaded.checkpoint.family.DENOISER]
    engine = denoiser.engine
    shapes = _small_and_large_shapes(loaded)
    thread_inputs = [example_inputs(engine.network, engine.precision, shape, loaded.device) for shape in shapes]
    expected_outputs = [denoiser(**inputs).float().cpu() for inputs in thread_inputs]

    def largest_relative_error(inputs: Mapping[str, torch.Tensor], expected: torch.Tensor) -> float:
        stream = torch.cuda.Stream(loaded.device) if loaded.device.type == "cuda" else None
        with torch.cuda.stream(stream):
            outputs = [denoiser(**inputs).float().cpu() for _ in range(5)]
        differences = torch.stack([(output - expected).norm() for output in outputs])
        return float(differences.max() / expected.norm())

    with ThreadPoolExecutor(2) as pool:
        errors = list(pool.map(largest_relative_error, thread_inputs, expected_outputs))
    return float(np.max(errors)) / _THREAD_ERROR_LIMIT  # Unlike max(), np.max() never drops a NaN.


def _try_image(loaded: Loaded) -> float:
    """Generate an image, and check that it is not blank. There is no error to measure."""
    shape, _ = _small_and_large_shapes(loaded)
    pipe = loaded.pipeline()
    (image,) = pipe("a lighthouse", num_inference_steps=4, width=shape["width"], height=shape["height"]).images
    if np.asarray(image).std() == 0:
        raise NumericsError("The image has one colour.")
    return 0


def _try_swaps(loaded: Loaded, other_model: Path) -> float:
    """Swap to the other model and back, and compare every part with torch after each swap."""
    ratios = []
    for model in (other_model, loaded.spec.model):
        loaded.swap(model)
        for name, part in loaded.items():
            ratios.append(_error_ratio(loaded, name, shape_at(part.engine.profiles[0], "opt")))
    return max(ratios)
