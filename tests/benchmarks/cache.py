"""A large cache and a large plan: python -m tests.benchmarks.cache [REMOTE]

The remote is a temporary folder unless one is named. It needs 6 GB of disk.
"""

import hashlib
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec

import engine_builder as eb
from engine_builder.cache.inventory import inventory
from engine_builder.cache.scratch import scratch_folder
from engine_builder.cache.store import Blob, Store
from tests.benchmarks.measure import Table, trt_build
from tests.support.command import statuses

REQUEST = ("sd15", "--swappable", "--parts", "vae_encoder", "--gpu", "sm89")
SPEC = eb.Spec("sd15", swappable=True, parts="vae_encoder", gpu="sm89")


def grow(store, like, count):
    """Entries as other fine-tunes would leave them, each with a file and a stamp of its own."""
    for number in range(count):
        data = b"%d" % number
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data), ".plan")
        key = msgspec.structs.replace(like.key, identity=like.key.identity | {"weights": blob.sha256})
        (store.blobs / blob.name).write_bytes(data)
        store.manifest(key).parent.mkdir()
        details = like.details | {"weights_digest": blob.sha256, "weight_inputs": []}
        entry = msgspec.structs.replace(like, key=key, blobs=like.blobs | {"plan": blob}, details=details)
        store.manifest(key).write_bytes(entry.encode())
        store.record_use(key.id)


def medians(function, folders, times):
    """The caches take turns, so that a drift in the machine's speed falls on all alike."""
    samples = {folder: [] for folder in folders}
    for folder in folders * times:
        started = time.perf_counter()
        function(folder)
        samples[folder].append(time.perf_counter() - started)
    return [statistics.median(seconds) for seconds in samples.values()]


def many_entries(table, store, like, work):
    def command(*args):
        return lambda folder: trt_build(*args, "--cache-dir", folder, sample=False)

    caches = {count: shutil.copytree(store.folder, work / f"of{count}") for count in (10, 1000, 10_000)}
    for count, folder in caches.items():
        grow(Store(folder), like, count - 2)
    os.sync()
    for name, function, times, fewer, target in (
        ("A hit, the command", command(*REQUEST, "--no-build"), 9, 10, 1.5),
        ("A hit, `find`", lambda folder: eb.find(SPEC, folder)["vae_encoder"], 200, 10, 1.5),
        ("`ls`", command("ls"), 3, 1000, 10),
        ("`gc`", command("gc"), 3, 1000, 10),
    ):
        seconds = medians(function, [caches[10_000], caches[fewer]], times)
        table.row(f"{name}: 10,000 entries against {fewer:,}", *seconds, "ms" if fewer == 10 else "s", target)


def large_plan(table, store, like, work, remote):
    """Nothing reads a plan on its way, so random bytes stand in for one."""
    with scratch_folder(store.scratch) as scratch:
        with (scratch / "engine.plan").open("wb") as file:
            file.writelines(os.urandom(10_000_000) for _ in range(170))
        (scratch / "graph.onnx").write_bytes((store.blobs / like.blobs["graph"].name).read_bytes())
        store.publish(
            like.key, {"plan": scratch / "engine.plan", "graph": scratch / "graph.onnx"}, like.details, scratch
        )
    trt_build("keygen", work / "key")
    sharing = (*REQUEST, "--remote", remote, "--trust", work / "key.pub")
    push = trt_build("push", *sharing, "--sign-key", work / "key", "--cache-dir", store.folder)
    pull = trt_build("pull", *sharing, "--cache-dir", work / "second")
    for name, result in (("pushed", push), ("pulled", pull)):
        assert statuses(result) == {"vae_encoder": name}
        table.row(
            f"1.7 GB {name} in {result['seconds']:.0f} s: peak RAM, against its limit", result["memory"], 3e8, "MB", 1
        )


def main(work, remote):
    store, table = Store(work / "cache"), Table()
    eb.ensure(SPEC, store.folder)
    (like,) = (item.manifest for item in inventory(store) if item.manifest.key.kind == "plan")
    many_entries(table, store, like, work)
    large_plan(table, store, like, work, remote or work / "remote")
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), sys.argv[1] if sys.argv[1:] else None))
