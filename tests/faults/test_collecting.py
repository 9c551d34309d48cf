"""gc beside builds, loads, other collectors and things that are not ours."""

import os
import subprocess
import sys
import time

import pytest

import engine_builder as eb
from engine_builder.cache import sweep
from engine_builder.cache.collect import collect
from engine_builder.cache.scratch import claim, scratch_folder
from engine_builder.cache.store import Key, Store
from tests.support.command import files_under, run, run_process, start
from tests.support.entries import DAMAGE, KEY, blob, publish
from tests.support.soundness import assert_no_debris, assert_recovers, assert_whole

COLLECTOR = """
import time
from engine_builder.cache.collect import collect
from engine_builder.cache.store import Store
print(flush=True)
while True:
    collect(Store())
    time.sleep(0.002)
"""


def test_gc_spares_a_blob_that_a_pusher_has_announced():
    store = Store()
    manifest = publish(store, KEY, b"plan")
    (stored,) = manifest.blobs.values()
    for path in store.manifest_paths():
        path.unlink()
    os.utime(store.blobs / stored.name, (0, 0))
    (store.root / "pushing").mkdir()
    (store.root / "pushing/notice").write_text(stored.sha256)
    collect(store)
    assert (store.blobs / stored.name).exists()
    (store.root / "pushing/notice").unlink()
    collect(store)
    assert not (store.blobs / stored.name).exists()


def test_gc_at_every_stage_of_a_build_spares_it(store, spec):
    def empty_the_cache(event):
        if event.stage in ("compile", "publish") and event.kind != "progress":
            run_process("gc", "--max-size", 0)

    assert_whole(eb.ensure(spec, on_event=empty_the_cache))
    assert_recovers(store, spec)


def test_publishing_under_two_busy_collectors_loses_nothing():
    store = Store()
    collectors = [subprocess.Popen([sys.executable, "-c", COLLECTOR], stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for collector in collectors:
            collector.stdout.readline()
        for index in range(150):
            key, data = Key("test", {"n": index}), b"%d" % (index % 3)
            with scratch_folder(store.scratch) as scratch:
                claim(scratch, key.id)
                manifest = publish(store, key, data)
                assert blob(store, manifest).read_bytes() == data
                assert store.get(key) == manifest
            store.manifest(key).unlink()  # its file is now an orphan that a later round takes up again
        assert [collector.poll() for collector in collectors] == [None, None]
    finally:
        for collector in collectors:
            collector.kill()
            collector.communicate()
    assert_no_debris(store)


def test_an_orphan_that_a_build_takes_up_during_the_sweep_is_put_back(monkeypatch):
    store = Store()
    manifest = publish(store)
    store.manifest(KEY).unlink()
    real = sweep.unwanted_blobs
    monkeypatch.setattr(sweep, "unwanted_blobs", lambda store: (real(store), publish(store))[0])
    collect(store)
    assert store.get(KEY) == manifest


def test_a_collector_killed_part_way_loses_nothing_that_is_wanted():
    store = Store()
    manifest = publish(store)
    blob(store, manifest).rename(f"{blob(store, manifest)}.{'0' * 16}.trash")
    assert collect(store).removed == []
    assert store.get(KEY) == manifest
    assert_no_debris(store)


def test_collectors_side_by_side():
    store = Store()
    for index in range(200):
        publish(store, Key("test", {"n": index}), b"%d" % index)
    processes = [start("gc", "--max-size", 0) for _ in range(3)]
    assert [(process.communicate()[1], process.returncode) for process in processes] == [("", 0)] * 3
    assert_no_debris(store)
    assert not files_under(store.root)


def test_gc_racing_a_load(store, spec):
    import torch

    engines, found = eb.ensure(spec), eb.find(spec)
    with engines.load("onnx") as loaded:
        run("rm", engines["vae_encoder"].key)
        assert not engines["vae_encoder"].path.exists()
        assert loaded["vae_encoder"](image=torch.zeros(1, 3, 256, 256)).isfinite().all()
    with pytest.raises(eb.DamagedEngineError, match=r"removed since it was found\. Build it again"):
        found.load("onnx")
    engines.load("onnx").close()
    assert engines["vae_encoder"].status == "built"
    assert_recovers(store, spec)


def test_foreign_files_symlinks_and_newer_formats_are_left_alone(tmp_path):
    store, outside, name = Store(), tmp_path / "outside", "a" * 64
    newer = publish(store, Key("test", {"newer": True}), b"newer")
    DAMAGE["from a newer trt-build"](store, newer)
    (outside / name).mkdir(parents=True)
    for path in (outside / f"{name}.json", outside / f"{name}.plan"):
        path.write_text("mine")
    for folder in (store.folder / "v2", store.root, store.entries, store.blobs, store.scratch, store.logs, store.hints):
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("mine")
    (store.entries / name).symlink_to(outside)
    (store.blobs / f"{name}.plan").symlink_to(outside / f"{name}.plan")
    (store.scratch / f"{'0' * 8}-1-{'0' * 16}").symlink_to(outside)
    store.memos.symlink_to(outside)
    before = files_under(tmp_path)
    publish(store)
    for command in (["ls"], ["verify", "--repair"], ["gc", "--max-size", 0, "--older-than", 0]):
        run(*command)
    assert files_under(tmp_path) == before


def test_scratch_of_another_machine_goes_only_after_a_long_silence():
    store = Store()
    folder = store.scratch / f"{'0' * 8}-1-{'0' * 16}"
    folder.mkdir(parents=True)
    collect(store)
    assert folder.exists()
    os.utime(folder, (time.time() - 7 * 3600,) * 2)
    assert_no_debris(store)
