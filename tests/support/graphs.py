"""The exported graphs of the tests' small architectures, stored as a cache that holds nothing else.

An export takes ten seconds or more, so tests start from these. ``tests/graphs/test_exports.py`` checks that each one
is what an export gives. A graph that is not here is exported as usual. To store the graphs that a run has used:

    pytest -n 2 --slow --basetemp RUN
    python -m tests.support.graphs RUN
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import msgspec

from engine_builder.cache.jobs import graph_key, shipped_graph_path
from engine_builder.cache.store import Store
from engine_builder.models.families.registry import AnyNetwork

ARCHIVE = Path(__file__).with_name("graphs.tar.xz")


def unpack_graphs(cache_dir):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(cache_dir, filter="data")
    return Store(cache_dir)


def network_of(manifest):
    """Return the network and the precision that a graph was exported for."""
    identity = manifest.key.identity
    return msgspec.convert(identity["network"], AnyNetwork), identity["precision"]


def graph_file(store, manifest):
    return store.blobs / manifest.blobs["graph"].name


def needs_export(manifest):
    """Tell whether this is a traced graph of the current revision that the package does not ship."""
    if manifest.key.kind != "graph":
        return False
    network, precision = network_of(manifest)
    is_current = manifest.key.id == graph_key(network, precision).id
    return is_current and not network.SKETCHED and not shipped_graph_path(manifest.key).exists()


def anonymous(member):
    """Leave the owner and the time out of an archive's member."""
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def store_graphs(caches, work):
    for store in map(Store, caches):
        for manifest in filter(needs_export, store.manifests()):
            for path in (graph_file(store, manifest), store.manifest(manifest.key)):
                copy = work / path.relative_to(store.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
    with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
        archive.add(work / "v1", "v1", filter=anonymous)


if __name__ == "__main__":
    runs = [Path(run) for run in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        store_graphs([cache for run in runs for cache in (run / "cache", *run.glob("**/comfyui0/cache"))], Path(folder))
