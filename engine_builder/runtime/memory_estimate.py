"""Estimate the GPU memory of a model of a known family, from its architecture alone. No heavy library is imported."""

import functools
import math
import re
from collections import Counter

from msgspec.structs import replace

from engine_builder.core.units import format_bytes
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.mmdit import MMDiT
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import BATCH
from engine_builder.models.networks.working_memory import PlanKind, activation_bytes, buffer_bytes
from engine_builder.models.opener import spec_parts
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec, shape_requests
from engine_builder.plans.target import WITHOUT_FP8, Target, choose_target
from engine_builder.runtime.memory_verdict import MemoryEstimate, PartMemory, bytes_together
from engine_builder.weights.dtypes import ITEM_BYTES
from engine_builder.weights.weight import FLOAT_BYTES

BLOCKS_ON_GPU = 2
"""Offloading may bring the next block to the GPU before it has freed the last."""
_BLOCK_PLAN_OVERHEAD = 1.3
"""Between its blocks, torch holds copies of the hidden states that a whole plan does not need."""
_BLOCK_NAME = re.compile(r"(.*?\.\d+)\.")


def estimate_memory(
    spec: Spec, checkpoint: Checkpoint, target: Target | None = None, size: Size | None = None, images: int = 1
) -> MemoryEstimate:
    """Estimate the memory for drawing ``images`` at once, at ``size`` or else at the largest size that is tuned for.

    Only the spec's ``parts`` are counted. Leave ``vae_encoder`` out of those if no image will be encoded.
    """
    target = target or choose_target(spec)
    size = size or _largest_tuned_size(spec, checkpoint)
    quantization = split_precision(spec.precision).quantization
    estimate = _estimate(spec, checkpoint, target, size, images, quantization)
    denoiser = checkpoint.family.DENOISER
    suggested = suggested_quantization(target)
    if not quantization and suggested and denoiser in estimate.parts:
        narrow = _estimate(spec, checkpoint, target, size, images, suggested)
        if narrow.weight_bytes < estimate.weight_bytes:
            return replace(estimate, in_8_bits=narrow)
    return estimate


def suggested_quantization(target: Target) -> str | None:
    """Return the 8-bit type to suggest for these GPUs, or None if they have none."""
    if not set(target.capabilities).issubset(WITHOUT_FP8):
        return "fp8"
    return None if "sm75" in target.capabilities else "int8"


def _largest_tuned_size(spec: Spec, checkpoint: Checkpoint) -> Size:
    denoiser = checkpoint.networks[checkpoint.family.DENOISER]
    sizes = []
    for request in shape_requests(spec, checkpoint.family.sides):
        sides = {axis.name: axis.range_for(request).opt for axis in denoiser.axes}
        sizes.append(Size(sides["width"], sides["height"]))
    return max(sizes, key=math.prod)


def _estimate(
    spec: Spec, checkpoint: Checkpoint, target: Target, size: Size, images: int, quantization: str | None
) -> MemoryEstimate:
    family = checkpoint.family
    request = shape_requests(spec, family.sides)[0]
    images = spec.batch if spec.static else images
    parts = {}
    for part in spec_parts(spec, checkpoint):
        network = checkpoint.networks[part]
        precision = family.precision(checkpoint, part, split_precision(spec.precision).float_type)
        lengths = {axis.name: axis.range_for(request).max for axis in network.axes} | size._asdict()
        lengths[BATCH] = network.max_rows(images, lengths)
        kind = PlanKind(precision, spec.swappable, portable=len(target.capabilities) > 1, static=spec.static)
        parts[part] = PartMemory(
            weight_bytes=_weight_bytes(network, precision, quantization),
            working_bytes=activation_bytes(network, lengths, kind) + buffer_bytes(network, lengths, precision),
            largest_weight_bytes=_largest_weight(network) * ITEM_BYTES[precision],
            is_text_encoder=part in family.TOKENIZERS,
        )
    denoiser = checkpoint.networks[family.DENOISER]
    offloaded_bytes = None
    if family.DENOISER in parts and isinstance(denoiser, MMDiT):
        precision = family.precision(checkpoint, family.DENOISER, split_precision(spec.precision).float_type)
        transformer_bytes = _offloaded_weight_bytes(denoiser, precision, quantization)
        transformer_bytes += int(_BLOCK_PLAN_OVERHEAD * parts[family.DENOISER].working_bytes)
        encoder_bytes = [
            part.largest_weight_bytes + part.working_bytes for part in parts.values() if part.is_text_encoder
        ]
        # The VAE's plans stay on the GPU, and keep their working memory from one image to the next.
        vae_bytes = bytes_together(parts[part] for part in family.AUTOENCODER if part in parts)
        offloaded_bytes = vae_bytes + max([transformer_bytes, *encoder_bytes])
    return MemoryEstimate(
        width=size.width,
        height=size.height,
        parts=parts,
        offloaded_bytes=offloaded_bytes,
        quantization=quantization,
        widened_parts=tuple(part for part in parts if _is_widened(checkpoint, part, quantization)),
    )


@functools.lru_cache(64)
def _weight_bytes(network: Network, precision: str, quantization: str | None) -> int:
    """A folder has many models of one architecture, so the answer is remembered."""
    return network.weight_bytes(precision, quantization)


@functools.lru_cache(64)
def _largest_weight(network: Network) -> int:
    return max(map(math.prod, network.weights().values()))


@functools.lru_cache(64)
def _offloaded_weight_bytes(network: Network, precision: str, quantization: str | None) -> int:
    """Return the most weights that are on the GPU at once: those outside the blocks, and the largest blocks."""
    quantized = set(network.quantized() if quantization else ())
    bytes_by_block: Counter[str] = Counter()
    for name, shape in network.weights().items():
        block = _BLOCK_NAME.match(name)
        item_bytes = 1 if name in quantized else ITEM_BYTES[precision]
        bytes_by_block[block[1] if block else ""] += math.prod(shape) * item_bytes
    outside_blocks = bytes_by_block.pop("", 0)
    return outside_blocks + BLOCKS_ON_GPU * max(bytes_by_block.values(), default=0)


def _is_widened(checkpoint: Checkpoint, part: str, quantization: str | None) -> bool:
    """Say whether most of a part's weights are stored in 8 bits, though its plan holds them in more."""
    values_by_item_bytes: Counter[int | None] = Counter()
    for weight in checkpoint.weights.get(part, {}).values():
        values_by_item_bytes[FLOAT_BYTES.get(weight.stored.dtype)] += math.prod(weight.stored.shape)
    if 2 * values_by_item_bytes[1] <= values_by_item_bytes.total():
        return False
    return not (quantization and checkpoint.networks[part].quantized())


def widening_note(
    checkpoint: Checkpoint, part: str, precision: str, quantization: str | None, target: Target
) -> str | None:
    """Return the note for a part that takes more memory than its 8-bit file suggests, or None for any other part."""
    if not _is_widened(checkpoint, part, quantization):
        return None
    network = checkpoint.networks[part]
    note = (
        f"The weights of {part} are stored in FP8, and its plan widens them to {precision}, "
        f"which takes {format_bytes(network.weight_bytes(precision))} of GPU memory."
    )
    suggested = suggested_quantization(target)
    if suggested and network.quantized():
        narrow_bytes = network.weight_bytes(precision, suggested)
        note += f" With --precision {suggested} they stay in 8 bits, and take {format_bytes(narrow_bytes)}."
    return note
