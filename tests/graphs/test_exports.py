"""The graphs that the other tests start from are those that an export gives today."""

import tempfile

import pytest

import engine_builder as eb
from engine_builder.cache.jobs import graph_key
from engine_builder.cache.store import Store
from tests.graphs.ship_graphs import exported
from tests.graphs.test_revision import fingerprint
from tests.support.graphs import graph_file, network_of, unpack_graphs


def stored_graphs():
    """List every stored graph. Of each kind of network, all but the smallest are slow tests."""
    with tempfile.TemporaryDirectory() as folder:
        manifests = list(unpack_graphs(folder).manifests())
    kinds = set()
    for manifest in sorted(manifests, key=lambda manifest: (manifest.blobs["graph"].size, manifest.key.id)):
        network, precision = network_of(manifest)
        kind = type(network).__name__
        marks = [pytest.mark.slow] if kind in kinds else []
        kinds.add(kind)
        yield pytest.param(manifest, id=f"{kind}-{precision}-{manifest.key.id[:8]}", marks=marks)


@pytest.mark.parametrize("manifest", list(stored_graphs()))
def test_a_stored_graph_is_what_an_export_gives(graphs, tmp_path, manifest):
    network, precision = network_of(manifest)
    assert graph_key(network, precision).id == manifest.key.id, "store the graphs again: tests/support/graphs.py"
    fresh = exported(network, precision, tmp_path)
    assert fingerprint(fresh) == fingerprint(graph_file(graphs, manifest)), "raise the graph revision"


def test_a_build_in_an_empty_cache_exports_in_a_child_and_keeps_the_graph(graphs, model, capfd):
    events = []
    engine = eb.ensure(eb.Spec(model, parts="text_encoder", gpu="sm89"), on_event=events.append)["text_encoder"]
    stages = [event.stage for event in events if event.kind == "finished" and event.stage != "hash"]
    assert stages == ["export", "clean", "compile", "publish"]
    assert capfd.readouterr() == ("", "")
    key = graph_key(engine.network, engine.precision)
    fresh, stored = (graph_file(store, store.get(key)) for store in (Store(), graphs))
    assert fingerprint(fresh) == fingerprint(stored)
