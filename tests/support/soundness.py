"""What must hold after any fault."""

import engine_builder as eb
from engine_builder.cache.collect import collect
from engine_builder.cache.inventory import inventory
from engine_builder.core.files import sha256_of
from tests.support.command import files_under


def assert_whole(engines):
    assert all(sha256_of(path) == digest for engine in engines.values() for path, digest in engine.files())


def assert_no_debris(store):
    collect(store)
    items = inventory(store, deep=True)
    assert [item.damage for item in items if item.damage] == []
    assert set(files_under(store.blobs)) == {blob.name for item in items for blob in item.manifest.blobs.values()}
    assert not list(store.scratch.glob("*")) and not files_under(store.logs)
    assert not [name for name in files_under(store.root) if name.endswith((".tmp", ".trash"))]
    assert all(any(group.iterdir()) for group in store.entries.glob("*"))


def assert_recovers(store, spec):
    """A lookup gives a whole entry or a miss, a retry needs no cleaning first, and gc leaves no debris."""
    assert_whole(eb.find(spec, store.folder) or {})
    assert_whole(eb.ensure(spec, store.folder))
    assert_no_debris(store)
    assert eb.find(spec, store.folder)
