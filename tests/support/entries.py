"""Small cache entries, and the ways in which one gets damaged."""

import shutil
import time

from engine_builder.cache.scratch import scratch_folder
from engine_builder.cache.store import Key

KEY = Key("test", {"name": "a"}, {"size": 1})


def publish(store, key=KEY, data=b"plan" * 100):
    with scratch_folder(store.scratch) as scratch:
        (scratch / "engine.plan").write_bytes(data)
        return store.publish(key, {"plan": scratch / "engine.plan"}, {"label": "first"}, scratch)


def edit(path, change):
    time.sleep(0.02)  # past the tick of the clock that stamps files
    path.write_bytes(change(path.read_bytes()))


def flip(data):
    return data[:200] + bytes([data[200] ^ 1]) + data[201:]


def blob(store, manifest):
    return store.blobs / manifest.blobs["plan"].name


DAMAGE = {
    "file is missing": lambda store, m: blob(store, m).unlink(),
    "file has 10 bytes": lambda store, m: edit(blob(store, m), lambda data: data[:10]),
    "does not match its digest": lambda store, m: edit(blob(store, m), flip),
    "manifest is empty": lambda store, m: edit(store.manifest(m.key), lambda data: b""),
    "manifest is garbled": lambda store, m: edit(store.manifest(m.key), lambda data: data[:50] + b"\xff\0"),
    "does not match its checksum": lambda store, m: edit(
        store.manifest(m.key), lambda data: data.replace(b'"created":1', b'"created":2')
    ),
    "belongs to another key": lambda store, m: shutil.copy(
        store.manifest(publish(store, Key("test", {}), b"other").key), store.manifest(m.key)
    ),
    "from a newer trt-build": lambda store, m: edit(
        store.manifest(m.key), lambda data: data.replace(b'"format":1', b'"format":2')
    ),
}
