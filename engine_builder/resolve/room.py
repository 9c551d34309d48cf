"""Refuse a baked build that cannot fit in this machine's memory, before its weights are downloaded or read."""

from engine_builder.cache.store import Store
from engine_builder.core.errors import TooLargeError
from engine_builder.core.units import format_bytes
from engine_builder.families.family import Checkpoint
from engine_builder.networks.network import Network
from engine_builder.resolve.jobs import graph_key
from engine_builder.resolve.pool import all_memory
from engine_builder.spec import Spec


def check_room(part: str, network: Network, precision: str, quantization: str | None) -> None:
    """Beside the mapped file, which can be paged out, the builder holds at least two copies of the weights."""
    needed = 2 * network.weight_bytes(precision, quantization)
    if needed > (there := all_memory()):
        raise TooLargeError(
            f"Baking the weights of {part} into a plan takes over {format_bytes(needed)} of RAM, and this machine has "
            f"{format_bytes(there)} with its swap. Build with --swappable, which takes a few GB."
        )


def vet_baked(store: Store, spec: Spec, checkpoint: Checkpoint) -> None:
    """Where a baked plan of the same architecture is cached, it may be the one, so the weights must tell."""
    for part, network in checkpoint.networks.items():
        if not spec.parts or (network.KIND or part) in spec.parts:
            precision = checkpoint.family.precision(checkpoint, part, spec.precision)
            try:
                check_room(part, network, precision, spec._quantization)
            except TooLargeError:
                wanted = graph_key(network, precision).identity["network"]
                plans = (each.key.identity for each in store.manifests() if each.key.kind == "plan")
                if not any(each["weights"] and each["graph"]["network"] == wanted for each in plans):
                    raise
