"""Export the graphs that the package ships: python -m tests.graphs.ship_graphs

Those that it has already are kept, and any of another revision are removed.
"""

import itertools
import json
import lzma
import tempfile
from pathlib import Path

from msgspec.structs import replace

from engine_builder.builder.steps import exporter_versions
from engine_builder.cache.jobs import SHIPPED_GRAPHS, graph_key, shipped_graph_path
from engine_builder.core.writing import write_atomically
from engine_builder.graphs.export import export
from engine_builder.graphs.passes.clean import clean
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.controlnet import ControlNet


def stock():
    """Each family's traced parts, its ControlNet, each form of its UNet, and what selftest builds."""
    found = []
    for family in FAMILIES.values():
        found += [(family.networks[part], precision) for part in family.AUTOENCODER for precision in ("bf16", "fp32")]
        found += [(network, "fp16") for network in family.networks.values() if not network.SKETCHED]
        if not (unet := family.networks.get("unet")):
            continue
        if family.refines:
            found.append((replace(unet, embedded_conditions=True), "fp16"))
            continue
        choices = itertools.product((4, 9), (False, True), {False, bool(unet.addition_embed_type)})
        relatives = [replace(unet, in_channels=c, residuals=r, embedded_conditions=e) for c, r, e in choices]
        relatives.append(ControlNet.like(unet))
        found += [(network, "fp16") for network in (*relatives, *family.miniature.values())]
    return list(dict.fromkeys(found))


def exported(network, precision, folder):
    export(network, precision, folder / "raw.onnx")
    clean(folder / "raw.onnx", folder / "graph.onnx")
    return folder / "graph.onnx"


def main():
    wanted = {shipped_graph_path(graph_key(*pair)): pair for pair in stock()}
    for path in set(SHIPPED_GRAPHS.glob("*.xz")) - wanted.keys():
        path.unlink()
    write_atomically(SHIPPED_GRAPHS / "versions.json", json.dumps(exporter_versions(), indent=2).encode() + b"\n")
    for path, (network, precision) in wanted.items():
        if not path.exists():
            with tempfile.TemporaryDirectory() as folder:
                write_atomically(path, lzma.compress(exported(network, precision, Path(folder)).read_bytes()))
            print(path.name, type(network).__name__, precision, path.stat().st_size, flush=True)


if __name__ == "__main__":
    main()
