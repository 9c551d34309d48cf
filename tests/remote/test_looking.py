"""Looking at a remote, and collecting it while others push."""

import dataclasses
import os
import shutil
import socket
import threading

import pytest

import engine_builder as eb
from engine_builder.cache.remote import gc
from engine_builder.cache.remote.bucket import Bucket
from engine_builder.cache.remote.notices import posted_notice
from tests.support.command import run_here
from tests.support.soundness import assert_whole


def test_why_ls_and_a_dry_run_look_at_it(pushed):
    words = (pushed.model, "--parts=vae_encoder", "--gpu=sm89", "--remote", pushed.remote, "--trust", pushed.trust[0])
    why = run_here("why", *words)["engines"]["vae_encoder"]
    assert (
        why["remote"] and not why["hit"] and run_here("build", *words, "--dry-run")["engines"]["vae_encoder"]["remote"]
    )
    assert [(each["key"], each["part"]) for each in run_here("ls", "--remote", pushed.remote)["entries"]] == [
        (why["key"], "vae_encoder")
    ]
    assert run_here("ls")["entries"] == []


def test_a_failed_pull_says_why_and_one_over_the_limit_says_so(pushed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for cause, change in {
            "unreachable": {"remote": down},
            "untrusted": {"trust": ()},
            "absent": {"gpu": "sm80"},
        }.items():
            with pytest.raises(eb.CacheMissError, match=f"At the remote it is {cause}"):
                eb.ensure(dataclasses.replace(pushed, **change), build=False, on_event=lambda event: None)
    run_here("gc", "--set-limit=1MB")
    with pytest.warns(UserWarning, match="cannot keep to its limit of 1"):
        assert_whole(eb.ensure(pushed, build=False))


def test_generate_pulls_any_plan_that_covers_its_size(built, shared, model, tmp_path):
    spec = dataclasses.replace(
        built(parts="unet", min_size=64, max_size=256, exact=True, swappable=True).spec,
        remote=tmp_path / "r",
        allow_unsigned=True,
    )
    eb.push(spec, shared / "cache")
    words = (
        "--swappable",
        "--parts=unet",
        "--gpu=sm89",
        "--remote",
        spec.remote,
        "--allow-unsigned",
        "--no-build",
        "--out",
        tmp_path,
    )
    assert run_here("generate", model, *words, "--prompt=a", "--size=128", "--steps=1", "--runtime=onnx")["images"]


@pytest.fixture(params=["folder", "s3"])
def spec(request, built, shared, model, tmp_path):
    built()
    remote = request.getfixturevalue("s3") if request.param == "s3" else tmp_path / "remote"
    spec = eb.Spec(model, parts="vae_encoder", gpu="sm89", remote=remote, allow_unsigned=True)
    eb.push(spec, shared / "cache")
    return spec


def test_a_push_that_found_its_files_there_keeps_them_from_a_collector(spec, shared, monkeypatch):
    write, results = Bucket.write, []

    def collect_first(bucket, name, data):
        if "/entries/" in name:
            results.append(run_here("gc", "--remote", spec.remote, "--max-size=0"))
        write(bucket, name, data)

    assert run_here("gc", "--remote", spec.remote, "--older-than=1d")["removed"] == []
    assert run_here("gc", "--remote", spec.remote, "--max-size=0", "--dry-run")["freed_bytes"] > 10**6
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "write", lambda *args: (collect_first if b'"plan"' in args[2] else write)(*args))
        eb.push(spec, shared / "cache")
    assert results[-1]["removed"]
    assert_whole(eb.ensure(spec, build=False))
    assert run_here("gc", "--remote", spec.remote, "--max-size=0")["freed_bytes"] > 10**6
    assert Bucket(spec.remote).objects_in("v1") == []


def test_a_push_waits_for_a_collector_that_has_already_looked(spec, shared):
    bucket = Bucket(spec.remote)
    blobs = bucket.objects_in("v1/blobs")
    pusher = threading.Thread(target=eb.push, args=(spec, shared / "cache"))
    with posted_notice(bucket, "deleting", [each.name.rpartition("/")[2][:64] for each in blobs]):
        pusher.start()
        while pusher.is_alive() and not gc.notices(bucket, "pushing"):
            pass
        pusher.join(1)
        for each in blobs:
            bucket.delete(each.name)
    pusher.join()
    assert_whole(eb.ensure(spec, build=False))


def test_a_folder_of_models_is_pushed_and_pulled_and_a_killed_push_is_cleared(built, shared, model, tmp_path):
    built(swappable=True)
    shutil.copytree(model, tmp_path / "models/one")
    remote = tmp_path / "my remote"
    words = (tmp_path / "models", "--parts=vae_encoder", "--gpu=sm89", "--remote", remote, "--allow-unsigned")
    run_here("push", *words, "--cache-dir", shared / "cache")
    for command in ("build", "pull"):
        assert run_here(command, *words, "--cache-dir", tmp_path / command)["counts"]["pulled"] == 1
    blob = next((remote / "v1/blobs").rglob("*.plan"))
    old, new = (shutil.copy(blob, f"{blob}#{number}") for number in (1, 2))
    os.utime(old, (0, 0))
    run_here("gc", "--remote", remote, "--older-than=1d")
    assert [os.path.exists(each) for each in (blob, old, new)] == [True, False, True]
