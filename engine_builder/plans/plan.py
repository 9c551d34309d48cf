"""Describe a built plan. The cache stores this description in the plan's manifest."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.registry import MIN_TOKENS, AnyNetwork
from engine_builder.models.networks.shapes import BATCH, Profile, Tensor, shape_at
from engine_builder.plans.target import Target
from engine_builder.plans.weight_inputs import WeightInput, migrate_weight_input
from engine_builder.weights.dtypes import ITEM_BYTES

_FIXED_WORKING_BYTES = 100_000_000
"""This much of a plan's working memory does not shrink with the image."""
_ESTIMATE_MARGIN = 1.25


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """This is all that is known about a built plan, apart from where its files are."""

    part: str
    model: str
    """The name of the model that it was first built for. This is only a label, and no part of the key."""
    network: AnyNetwork
    precision: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]
    """The ranges of batch, width, height and tokens that it takes."""
    target: Target
    """The edition and version of TensorRT, and the GPUs that it is for."""
    weights_digest: str | None
    """The digest of the weights that are baked in, or None for a swappable plan."""
    weight_inputs: tuple[WeightInput, ...]
    weight_bytes: int
    activation_bytes: int | None
    """The working memory that the plan needs at its largest shape, as the builder reported it."""
    versions: dict[str, str]
    """The versions of the packages that exported its graph."""
    quantization: str | None = None
    """This is ``fp8`` or ``int8`` if most linear layers are in 8 bits.

    The other layers, and the plan's inputs and outputs, are in ``precision``.
    """
    rotated: bool = False
    """Whether the columns of its own ``int8`` weights are rotated before they are rounded."""
    scales_residuals: bool = False
    """Whether it is an fp16 VAE whose activations are scaled down inside, so that they do not overflow."""
    loras: tuple[str, ...] = ()
    """The LoRAs that are baked in, as ``name:strength``. Like ``model``, this is only a label."""

    @property
    def swappable(self) -> bool:
        return self.weights_digest is None

    def call_bytes(self, width: int, height: int, rows: int = 1, tokens: int = MIN_TOKENS) -> int | None:
        """Estimate from above the GPU memory that one call needs, beside ``weight_bytes``."""
        return estimate_call_bytes(self, {BATCH: rows, "width": width, "height": height, "tokens": tokens})


def estimate_call_bytes(plan: Plan, axes: Mapping[str, int]) -> int | None:
    """Estimate from above the GPU memory that a call with these lengths needs, beside the plan's weights.

    The builder reports working memory for the largest shape only. It grows in step with each axis but the prompt's.
    """
    if plan.activation_bytes is None:
        return None
    prompt_axis = plan.network.prompt_axis
    scaling_axes = [BATCH, *(axis.name for axis in plan.network.axes if axis != prompt_axis)]

    def volume(lengths: Mapping[str, int]) -> int:
        return math.prod(lengths[name] for name in scaling_axes)

    largest = max((shape_at(profile, "max") for profile in plan.profiles), key=volume)
    lengths = {**axes, BATCH: min(axes[BATCH], largest[BATCH])}  # A larger batch is split into several calls.
    fraction = volume(lengths) / volume(largest)
    if prompt_axis is not None and largest[prompt_axis.name] > prompt_axis.shortest:
        # A long prompt needs memory even for a small image.
        extra_tokens = lengths[prompt_axis.name] - prompt_axis.shortest
        max_extra_tokens = largest[prompt_axis.name] - prompt_axis.shortest
        fraction = max(fraction, lengths[BATCH] / largest[BATCH] * extra_tokens / max_extra_tokens)
    scaled_bytes = int(_ESTIMATE_MARGIN * fraction * plan.activation_bytes)
    working_bytes = min(plan.activation_bytes, scaled_bytes + _FIXED_WORKING_BYTES)
    buffers = (*plan.inputs, *plan.outputs, *plan.outputs)  # Each result is copied out of its buffer.
    buffer_bytes = sum(math.prod(tensor.shape(lengths)) * ITEM_BYTES[tensor.dtype] for tensor in buffers)
    return working_bytes + buffer_bytes


def needs_scaled_residuals(checkpoint: Checkpoint, part: str, precision: str) -> bool:
    """Say whether the part is half of a VAE that would overflow in this precision, unless it is scaled down."""
    return precision == "fp16" and checkpoint.vae_overflows and part in checkpoint.family.AUTOENCODER


def is_safe_for(plan: Plan, checkpoint: Checkpoint) -> bool:
    """Say whether the plan has enough range for this model's activations."""
    if checkpoint.family.precision(checkpoint, plan.part, plan.precision) != plan.precision:
        return False
    return plan.scales_residuals or not needs_scaled_residuals(checkpoint, plan.part, plan.precision)


def with_migrations(plan: Plan) -> Plan:
    """Bring a plan that was read from a manifest or a bundle up to date, whichever release stored it."""
    return replace(plan, weight_inputs=tuple(migrate_weight_input(weight) for weight in plan.weight_inputs))


class Engine(Plan, frozen=True, kw_only=True):
    """An engine is a plan together with its files, which lie in a cache or a bundle."""

    key: str
    status: str
    """This says where the plan came from: ``built``, ``cached``, ``pulled`` or ``bundled``."""
    path: Path
    size: int
    sha256: str
    graph_path: Path
    graph_sha256: str
    libraries: tuple[tuple[Path, str], ...] = ()
    """The TensorRT plugin libraries to load first, each with its SHA-256."""

    def files(self) -> list[tuple[Path, str]]:
        """Return the path and SHA-256 of the plan, then of its graph, and then of every plugin library."""
        return [(self.path, self.sha256), (self.graph_path, self.graph_sha256), *self.libraries]

    def __repr__(self) -> str:
        return f"Engine(part={self.part!r}, status={self.status!r}, path={self.path!r})"
