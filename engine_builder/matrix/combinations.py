"""Expand the lists in a recipe's ``[matrix]`` into one spec for each combination of their values."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.files import absolute
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.spec import BACKENDS, Spec, is_url_or_public_key, map_paths

MAX_COMBINATIONS = 50_000


class Combination(msgspec.Struct, frozen=True):
    """One cell of a matrix: a spec, and the type of GPU that must build it."""

    spec: Spec
    gpu_type: str | None = None
    """Ray's name for the GPU that a ``tensorrt`` plan is to be built on."""


def expand_matrix(options: Mapping[str, Any]) -> list[Combination]:
    """Return every combination of the matrix. A malformed one is refused here, before any is built."""
    shared_options = dict(options)
    matrix = shared_options.pop("matrix", {})
    count = math.prod(len(values) for values in matrix.values())
    if count > MAX_COMBINATIONS:
        raise InputError(f"The matrix has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}. Split it.")
    if "ranges" in matrix:
        # Otherwise a wide range that happened to be built first would stand in for the rest.
        shared_options.setdefault("exact", True)
    choices_per_axis = [[_options_for(axis, value) for value in values] for axis, values in matrix.items()]
    combinations = []
    for choices in itertools.product(*choices_per_axis):
        spec_options = dict(shared_options)
        for choice in choices:
            spec_options |= choice
        gpu_type = spec_options.pop("gpu_type", None)
        spec = map_paths(Spec(**spec_options), _absolute_if_path)
        combinations.append(Combination(spec, gpu_type))
    return combinations


def _options_for(axis: str, value: Any) -> dict[str, Any]:
    """Return the options that one item in one of the matrix's lists stands for."""
    if axis == "ranges":
        return _range_options(value)
    if axis == "targets":
        return _target_options(value)
    return {axis.removesuffix("s"): value}  # "models" sets "model", and "precisions" sets "precision".


def _range_options(value: Any) -> dict[str, Any]:
    if not isinstance(value, list):
        return {"ranges": [value]}
    if len(value) > 1 and all(isinstance(size, int) for size in value):
        sizes = [str(size) for size in value]
        as_one_range = ":".join(sizes)
        as_fixed_sizes = json.dumps(sizes)
        raise InputError(
            f'ranges: {value} is ambiguous. Write "{as_one_range}" for one range, or {as_fixed_sizes} for fixed sizes.'
        )
    return {"ranges": value}


def _target_options(value: Any) -> dict[str, Any]:
    """Read a target, which is a backend, ``tensorrt:GPU_TYPE``, or the GPUs that an ``rtx`` plan is for."""
    backend, _, gpu_type = str(value).partition(":")
    backend = backend.strip()
    gpu_type = gpu_type.strip()
    if backend == "tensorrt" or (backend in BACKENDS and not gpu_type):
        return {"backend": backend, "gpu_type": gpu_type or None}
    with contextlib.suppress(InputError):
        gpus = Spec("sd15", gpu=value).gpu  # The spec only parses the list, so any model will do.
        if gpus:
            return {"backend": "rtx", "gpu": gpus}
    raise InputError(f'{value!r} is not a target. Write "rtx", "sm89", "sm86,sm89", "tensorrt" or "tensorrt:A100".')


def _absolute_if_path(field: str, value: str) -> str:
    """Make a path absolute, so that it means the same to a worker that runs in another folder."""
    is_alias_or_hub_id = field == "model" and (value in FAMILIES or not os.path.exists(absolute(value)))
    if is_alias_or_hub_id or is_url_or_public_key(value):
        return value
    return str(absolute(value))
