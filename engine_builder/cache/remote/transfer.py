"""Pull entries from a remote into the cache, and push them the other way."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from engine_builder.cache.remote.bucket import Bucket
from engine_builder.cache.remote.notices import protecting_blobs
from engine_builder.cache.remote.signing import Signer, trusted_keys, valid_signatures
from engine_builder.cache.scratch import scratch_folder
from engine_builder.cache.store import (
    CACHE_FORMAT,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    Blob,
    DamageError,
    Key,
    Manifest,
    Store,
)
from engine_builder.core.errors import DamagedEngineError, RemoteDeniedError, RemoteError, without_secrets
from engine_builder.core.events import Reporter
from engine_builder.core.units import format_bytes

_MAX_VARIANTS = 1000


class UntrustedError(DamageError):
    """No trusted key has signed the entry."""


class Remote:
    """A remote is a bucket of entries, together with the keys whose signatures are trusted."""

    def __init__(self, url: str, trust: Iterable[str], allow_unsigned: bool) -> None:
        self.bucket = Bucket(url)
        self._trusted_keys = trusted_keys(trust)
        self._allow_unsigned = allow_unsigned

    def read_manifest(self, group: str, key_id: str) -> Manifest | None:
        """Return an entry's manifest, or None if the remote has no such entry.

        This raises ``DamageError`` for one that is garbled, filed under another key, or not signed by a trusted key.
        """
        data = self.bucket.read(_manifest_name(group, key_id), MAX_MANIFEST_BYTES)
        if data is None:
            return None
        manifest = Manifest.decode(data, group, key_id)
        if self._allow_unsigned or valid_signatures(data, manifest, self._trusted_keys):
            return manifest
        signers = ", ".join(valid_signatures(data, manifest))
        if signers:
            raise UntrustedError(f"it is signed by {signers}, which --trust does not name")
        raise UntrustedError("it has no valid signature, and --allow-unsigned was not given")

    def other_variants(self, key: Key) -> list[str]:
        """Return the ids of the other keys in this key's group."""
        names = self.bucket.list_folder(f"v{CACHE_FORMAT}/entries/{key.group}")[:_MAX_VARIANTS]
        key_ids = [name.removesuffix(".json") for name in names if MANIFEST_NAME.fullmatch(name)]
        return [key_id for key_id in key_ids if key_id != key.id]

    def pull(self, store: Store, manifest: Manifest, report: Reporter, part: str) -> None:
        """Download an entry. Its blobs are checked as they arrive, and none enters the cache unless all pass."""
        total_bytes = sum(blob.size for blob in manifest.blobs.values())
        if total_bytes > shutil.disk_usage(store.existing_ancestor()).free:
            raise DamageError(f"its {format_bytes(total_bytes)} do not fit on the cache's disk")
        on_progress = _progress_callback(report, part, "pull", total_bytes)
        report("started", part, "pull", format_bytes(total_bytes))
        with scratch_folder(store.scratch) as scratch:
            files = {}
            for index, (role, blob) in enumerate(manifest.blobs.items()):
                files[role] = scratch / f"pulled{index}"
                self._download_blob(role, blob, files[role], on_progress)
            store.install(manifest, files, scratch)
        report("finished", part, "pull")

    def _download_blob(self, role: str, blob: Blob, path: Path, on_progress: Callable[[int], None]) -> None:
        digest = hashlib.sha256()
        with path.open("wb") as file:
            try:
                for chunk in self.bucket.stream(_blob_name(blob), blob.size):
                    digest.update(chunk)
                    written_bytes = file.write(chunk)
                    on_progress(written_bytes)
            except FileNotFoundError as error:
                raise DamageError(f"its {role} file is missing") from error
        if digest.hexdigest() != blob.sha256:
            raise DamageError(f"its {role} file does not match its digest")

    def push(
        self, store: Store, manifest: Manifest, signer: Signer | None, report: Reporter, part: str, force: bool = False
    ) -> bool:
        """Upload an entry. Return False if the remote had all of it already.

        The blobs go first and the manifest last, so a reader never finds half an entry.
        """
        blobs = list(manifest.blobs.values())
        with protecting_blobs(self.bucket, [blob.sha256 for blob in blobs], report.check):
            blobs_to_upload = [blob for blob in blobs if force or self.bucket.size(_blob_name(blob)) != blob.size]
            if blobs_to_upload:
                self._upload_blobs(store, manifest, blobs_to_upload, report, part)
            manifest_changed = self._write_manifest(manifest, signer)
            return bool(blobs_to_upload) or manifest_changed

    def _upload_blobs(self, store: Store, manifest: Manifest, blobs: list[Blob], report: Reporter, part: str) -> None:
        total_bytes = sum(blob.size for blob in blobs)
        on_progress = _progress_callback(report, part, "push", total_bytes)
        report("started", part, "push", format_bytes(total_bytes))
        try:
            store.check(manifest, deep=True)
            for blob in blobs:
                self.bucket.upload(_blob_name(blob), store.blobs / blob.name, on_progress)
        except DamageError as damage:
            raise DamagedEngineError(
                f"{part} was not pushed: {damage}. Mend the cache: trt-build verify --repair"
            ) from damage
        except OSError as error:
            raise RemoteError(f"{self.bucket.name}: {without_secrets(str(error).splitlines()[0])}") from error
        report("finished", part, "push")

    def _write_manifest(self, manifest: Manifest, signer: Signer | None) -> bool:
        """Write a manifest, keeping the valid signatures that the remote has for it. Return whether it changed."""
        name = _manifest_name(manifest.key.group, manifest.key.id)
        old_data = self.bucket.read(name, MAX_MANIFEST_BYTES) or b""
        signatures = valid_signatures(old_data, manifest)
        if signer:
            signatures |= signer.sign(manifest)
        new_data = manifest.encode(signatures)
        has_changed = new_data != old_data
        try:
            self.bucket.write(name, new_data)
        except RemoteDeniedError:
            # An unchanged manifest is written only to mark it as still wanted, so that write may be refused.
            if has_changed:
                raise
        return has_changed


def _progress_callback(report: Reporter, part: str, stage: str, total_bytes: int) -> Callable[[int], None]:
    """Return a function that takes the size of every chunk, and reports the fraction of the transfer that is done."""
    done_bytes = 0

    def on_progress(chunk_bytes: int) -> None:
        nonlocal done_bytes
        done_bytes += chunk_bytes
        report("progress", part, stage, fraction=done_bytes / total_bytes)

    return on_progress


def _manifest_name(group: str, key_id: str) -> str:
    return f"v{CACHE_FORMAT}/entries/{group}/{key_id}.json"


def _blob_name(blob: Blob) -> str:
    return f"v{CACHE_FORMAT}/blobs/{blob.name}"
