"""Refuse a baked build that cannot fit in this machine's memory, before its weights are downloaded or read."""

from engine_builder.builder.pool import total_memory
from engine_builder.cache.store import Store, digest_of
from engine_builder.core.errors import TooLargeError
from engine_builder.core.units import format_bytes
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.network import Network
from engine_builder.models.opener import spec_parts
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec


def check_build_ram(part: str, network: Network, precision: str, quantization: str | None) -> None:
    """Check that this machine has the RAM and swap to bake a network's weights into a plan.

    The builder holds at least two copies of the weights, beside the mapped file, which can be paged out.
    """
    needed_bytes = 2 * network.weight_bytes(precision, quantization)
    total_bytes = total_memory()
    if needed_bytes > total_bytes:
        raise TooLargeError(
            f"Baking the weights of {part} into a plan takes over {format_bytes(needed_bytes)} of RAM, "
            f"and this machine has {format_bytes(total_bytes)} with its swap. "
            "Build with --swappable, which takes a few GB."
        )


def check_baked_build_fits(store: Store, spec: Spec, checkpoint: Checkpoint) -> None:
    """Check that a model with large networks can be baked on this machine, knowing only its architecture.

    A part passes if a baked plan of its architecture is cached. That plan may serve, and only the weights can tell.
    """
    if not any(network.LARGE for network in checkpoint.networks.values()):
        return
    requested = split_precision(spec.precision)
    for part in spec_parts(spec, checkpoint):
        network = checkpoint.networks[part]
        precision = checkpoint.family.precision(checkpoint, part, requested.float_type)
        try:
            check_build_ram(part, network, precision, requested.quantization)
        except TooLargeError:
            if not has_baked_plan(store, network):
                raise


def has_baked_plan(store: Store, network: Network) -> bool:
    """Say whether the cache has a baked plan of this architecture, with any weights."""
    wanted = digest_of(network.key())  # A manifest has lists where the key has tuples.
    for manifest in store.manifests():
        if manifest.key.kind != "plan":
            continue
        identity = manifest.key.identity
        if identity["weights"] and digest_of(identity["graph"]["network"]) == wanted:
            return True
    return False
