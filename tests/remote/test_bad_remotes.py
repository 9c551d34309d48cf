"""Whatever a remote does wrong is a warning and a miss, and nothing of it enters the cache."""

import dataclasses
import functools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path

import msgspec
import pytest

import engine_builder as eb
from engine_builder.cache.remote.signing import Signer
from engine_builder.cache.store import Blob, Store, digest_of
from tests.support.command import files_under, run
from tests.support.entries import flip
from tests.support.hub import serving
from tests.support.soundness import assert_recovers


def assert_refused(spec, message):
    events = []
    with pytest.raises(eb.CacheMissError):
        eb.ensure(spec, on_event=events.append, build=False)
    assert message in " ".join(event.message for event in events if event.kind == "warning")
    assert not files_under(Store().blobs) + files_under(Store().entries) + files_under(Store().scratch)


def misbehaving(folder, fault, released):
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_GET(self):
            path = Path(folder + self.path)
            if fault == "silent":
                return released.wait(60)
            if fault == "500" or not path.is_file():
                return self.send_error(500 if fault == "500" else 404)
            data = path.read_bytes()
            sent, said = data, len(data)
            if path.suffix == ".plan":
                sent = {"wrong": flip(data), "long": data * 2}.get(fault, data[:1000])
                said = len(data) if fault in ("cut", "stall") else len(sent)
            self.send_response(200)
            self.send_header("Content-Length", said)
            self.end_headers()
            self.wfile.write(sent)
            self.wfile.flush()
            return released.wait(60) if fault == "stall" and sent != data else None

    return Handler


@pytest.mark.parametrize(
    ("fault", "message"),
    [(fault, "Going on without the remote") for fault in ("silent", "stall", "500", "cut")]
    + [("long", "longer than it should be"), ("short", "does not match its digest"), ("wrong", "does not match")],
)
def test_a_server_that_misbehaves(pushed, monkeypatch, fault, message):
    monkeypatch.setenv("TRT_BUILD_REMOTE_TIMEOUT", "1")
    released = threading.Event()
    with serving(misbehaving(pushed.remote, fault, released)) as url:
        try:
            assert_refused(dataclasses.replace(pushed, remote=url, min_size=8), message)
        finally:
            released.set()
    assert_recovers(Store(), pushed)


def test_a_remote_that_is_down_is_one_warning_and_a_build(store, model):
    closed = os.environ["HF_ENDPOINT"].replace("//", "//me:secret@")
    result = run(model, "--parts", "vae_encoder,vae_decoder", "--remote", closed, "--allow-unsigned")
    assert result.stderr.count("warning:") == 1 and result.stdout.count(": built") == 2
    assert "secret" not in result.stderr


@pytest.fixture
def entry(pushed):
    remote = Store(pushed.remote)
    (manifest,) = (manifest for manifest in remote.manifests() if manifest.key.kind == "plan")
    return remote.manifest(manifest.key), manifest


def test_a_wrong_signer_and_no_signer(pushed, entry, tmp_path):
    path, manifest = entry
    stranger = run("keygen", tmp_path / "stranger").stdout.strip()
    path.write_bytes(manifest.encode(Signer(tmp_path / "stranger").sign(manifest)))
    assert_refused(pushed, f"signed by {stranger}, which --trust does not name")
    path.write_bytes(manifest.encode())
    assert_refused(pushed, "no valid signature")
    assert_recovers(Store(), dataclasses.replace(pushed, allow_unsigned=True))


def test_a_signature_does_not_carry_over_to_other_files(pushed, entry, key):
    path, manifest = entry
    forged = msgspec.structs.replace(manifest, blobs=manifest.blobs | {"plan": manifest.blobs["graph"]})
    path.write_bytes(forged.encode(Signer(key).sign(manifest)))
    assert_refused(pushed, "no valid signature")


def test_a_signed_manifest_under_another_key(pushed, entry):
    path, _ = entry
    other = dataclasses.replace(pushed, gpu="sm86")
    path.rename(path.with_stem(eb.explain(other)["vae_encoder"].key))
    assert_refused(other, "belongs to another key")


@pytest.mark.parametrize("blob", [Blob("../../../escaped", 1, ".plan"), Blob("a" * 64, 1, "/../../escaped")])
def test_a_signed_manifest_whose_paths_point_outside(pushed, entry, key, tmp_path, blob):
    path, manifest = entry
    forged = msgspec.structs.replace(manifest, blobs=manifest.blobs | {"plan": blob})
    path.write_bytes(forged.encode(Signer(key).sign(forged)))
    assert json.loads(path.read_bytes())["checksum"] == digest_of(forged)
    assert_refused(pushed, "garbled")
    assert not list(tmp_path.rglob("escaped*"))


def test_a_file_that_is_gone_is_mended_by_pushing_again(pushed, entry, shared, key):
    (Store(pushed.remote).blobs / entry[1].blobs["plan"].name).unlink()
    assert_refused(pushed, "plan file is missing")
    eb.push(pushed, shared / "cache", sign_key=key)
    assert eb.ensure(pushed, build=False)


def test_a_denial_hides_the_query_and_spares_the_other_parts(built, shared, model):
    denied, asked = built()["text_encoder"].key, []

    class Denying(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass  # it would mix with what the command prints

        def do_GET(self):
            asked.append(self.path)
            return self.send_error(403) if denied in self.path else super().do_GET()

    with serving(functools.partial(Denying, directory=shared)) as url:
        args = ["--parts", "text_encoder,vae_encoder", "--min", 8, "--batch", 2, "--gpu", "sm89", "--allow-unsigned"]
        said = run("pull", model, *args, "--remote", f"{url}/cache/?sig=secret", status=3).stderr
    assert "secret" not in said and "vae_encoder: pull done" in said and not [path for path in asked if "//" in path]
