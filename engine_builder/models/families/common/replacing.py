"""Swap a part's network for that of another file or folder."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_builder.core.errors import UnsupportedModelError
from engine_builder.core.files import read_json
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.network import Network


def with_network(checkpoint: Checkpoint, part: str, network: Network, has_config: bool) -> Checkpoint:
    """Replace a part's network. With no config and the same shapes the old one stays, as it may know more than they."""
    current = checkpoint.networks.get(part)
    if current is not None and not has_config and current.weights() == network.weights():
        return checkpoint
    return replace(checkpoint, networks=checkpoint.networks | {part: network})


def read_encoder_config(config_path: Path | None) -> dict[str, Any]:
    """Return a text encoder's config, if it has one. That of a whole CLIP has a section for its text encoder."""
    config = read_json(config_path) if config_path else {}
    if config.get("model_type") == "clip" and isinstance(config.get("text_config"), dict):
        return dict(config["text_config"])
    return config


def likeliest_encoder(candidates: Mapping[str, Network], published: Mapping[str, Network]) -> str:
    """Choose among the parts that a text encoder could be. A model's two CLIPs differ in their activation."""
    for part, network in candidates.items():
        if getattr(network, "hidden_act", None) == getattr(published[part], "hidden_act", None):
            return part
    return next(iter(candidates))


def with_unused_tensors(
    checkpoint: Checkpoint, names: Collection[str], unused: Sequence[str], source: object
) -> Checkpoint:
    """Refuse a file whose networks have layers that ours lack. What merging tools leave beside them gets a warning."""
    networks = {name.partition(".")[0] for name in set(names).difference(unused)}
    for name in unused:
        if name.partition(".")[0] in networks and re.search(r"(blocks?|layers)\.\d+\..*weight$", name):
            raise UnsupportedModelError(
                f"{source} has layers that {checkpoint.family.title} lacks, such as {name}. It would run in part."
            )
    return checkpoint.with_warning(
        f"{source}: {len(unused)} of its tensors match no layer and are not used, such as {unused[0]}."
    )
