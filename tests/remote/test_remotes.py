import dataclasses
import functools
import os
import stat
from http.server import SimpleHTTPRequestHandler

import pytest

import engine_builder as eb
from engine_builder.cache.remote.bucket import Bucket
from engine_builder.cache.store import Store
from tests.support.command import files_under, run, run_json, statuses
from tests.support.hub import serving
from tests.support.soundness import assert_whole


def test_push_and_pull_through_s3(built, shared, model, key, s3):
    built()
    request = [model, "--gpu", "sm89", "--remote", s3]
    push = ["push", *request, "--sign-key", key, "--cache-dir", shared / "cache"]
    assert "not built yet" in run("pull", *request, "--trust", f"{key}.pub", status=3).stderr
    assert set(statuses(run_json(*push)).values()) == {"pushed"}
    assert set(statuses(run_json(*push)).values()) == {"present"}
    assert "which --trust does not name" in run("pull", *request, status=3).stderr
    assert set(statuses(run_json("pull", *request, "--trust", f"{key}.pub")).values()) == {"pulled"}
    assert_whole(eb.find(eb.Spec(model, gpu="sm89")))


def test_a_large_file_goes_to_s3_in_parts(s3, tmp_path):
    data, bucket = os.urandom(20_000_000), Bucket(s3)
    (tmp_path / "file").write_bytes(data)
    bucket.upload("v1/blobs/file", tmp_path / "file", lambda count: None)
    assert bucket.read("v1/blobs/file", len(data)) == data


def test_any_web_server_is_a_read_only_remote(pushed, shared):
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=pushed.remote)) as url:
        spec = dataclasses.replace(pushed, remote=url, min_size=8)  # with no listing, only the exact key is found
        assert eb.ensure(spec, build=False)["vae_encoder"].status == "pulled"
        with pytest.raises(eb.InputError, match="read-only"):
            eb.push(spec, shared / "cache")


def test_a_miss_takes_the_graph_from_the_remote_and_builds(pushed):
    events = []
    assert eb.ensure(dataclasses.replace(pushed, gpu="sm86"), on_event=events.append)["vae_encoder"].status == "built"
    assert [event.stage for event in events if event.kind == "started" and event.stage in ("pull", "export")] == [
        "pull"
    ]


def test_files_are_pushed_before_manifests(pushed, shared, key, tmp_path, monkeypatch):
    def fail(*args):
        raise eb.RemoteError("down")

    monkeypatch.setattr(Bucket, "upload", fail)
    with pytest.raises(eb.RemoteError):
        eb.push(dataclasses.replace(pushed, remote=tmp_path / "second"), shared / "cache", sign_key=key)
    assert not files_under(tmp_path / "second")


def test_a_damaged_plan_is_not_pushed(pushed, key, tmp_path):
    path = eb.ensure(pushed)["vae_encoder"].path
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(eb.DamagedEngineError, match="was not pushed"):
        eb.push(dataclasses.replace(pushed, remote=tmp_path / "second"), sign_key=key)


def test_a_second_signer_adds_to_the_first(pushed, shared, tmp_path):
    public = run("keygen", tmp_path / "other").stdout
    eb.push(pushed, shared / "cache", sign_key=tmp_path / "other")
    (tmp_path / "keys.txt").write_bytes(f"\ufeff# the team\r\n\r\n{public.strip()} builder\r\n".encode())
    for index, trust in enumerate([pushed.trust, [public], [tmp_path / "keys.txt"]]):
        assert eb.ensure(dataclasses.replace(pushed, trust=trust), tmp_path / str(index), build=False)


def test_keys_are_private_and_mistakes_are_found_before_a_build(key, model, tmp_path):
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert "never overwritten" in run("keygen", key, status=2).stderr
    for options, message in [
        ([], "--remote URL"),
        (["--remote", "ftp://user:secret@host"], "--remote ftp://host must be"),
        (["--remote", tmp_path / "remote"], "--sign-key"),
        (["--remote", tmp_path / "remote", "--sign-key", f"{key}.pub"], "not an unencrypted Ed25519 private key"),
        (["--remote", tmp_path / "remote", "--trust", key], "neither a public key"),
    ]:
        assert message in run("push", model, *options, status=2).stderr
    assert not Store().folder.exists() and not (tmp_path / "remote").exists()
