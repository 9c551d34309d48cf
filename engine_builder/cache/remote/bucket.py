"""Read and write a remote's objects by name, through obstore. Every wait has a time limit."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import obstore
import obstore.exceptions
import obstore.store

from engine_builder.core.errors import InputError, RemoteDeniedError, RemoteError, without_secrets

_MIN_BYTES_PER_SECOND = 250_000
"""A transfer that is slower than this overall is given up."""
_DOWNLOAD_CHUNK_BYTES = 2**20
_UPLOAD_CHUNK_BYTES = 8 * 2**20
_UPLOAD_CONCURRENCY = 4
_LISTING_PAGE_SIZE = 1000
_MAX_INDEX_BYTES = 10**6
_SCHEMES = ("s3", "gs", "az", "abfs", "abfss", "http", "https", "file")
_TRUE_VALUES = ("1", "true", "yes", "on", "y")


class ObjectInfo(NamedTuple):
    """This is what a listing says about one object."""

    name: str
    size: int
    last_modified: datetime


class Bucket:
    """A bucket is a cloud store, a local folder or a read-only HTTP server, behind one interface."""

    def __init__(self, url: str) -> None:
        scheme, separator, _ = url.partition("://")
        self.name = without_secrets(url)
        if separator and scheme not in _SCHEMES:
            raise InputError(f"--remote {self.name} must be a folder, or start with one of: {', '.join(_SCHEMES)}.")
        self._url = url if separator else Path(url).expanduser().absolute().as_uri()
        if scheme in ("http", "https"):  # obstore would double a trailing slash, so it is removed.
            self._url = re.sub(r"/+(?=\?|$)", "", url, count=1)
        self.read_only = self._url.startswith("http")
        self._timeout = _timeout_from_environment()

    @contextlib.contextmanager
    def _open(self, transfer_bytes: int = 0, create: bool = False, uploading: bool = False) -> Iterator[Any]:
        """Yield an obstore store whose time limits suit a transfer of this size, and turn its errors into ours.

        With ``create``, a local folder is made if it is missing.
        """
        transfer_time = timedelta(seconds=transfer_bytes / _MIN_BYTES_PER_SECOND)
        options = self._client_options(transfer_time, uploading)
        # The retry timeout counts from the first request, so a long transfer needs a long one to resume after a drop.
        retry: Any = {"max_retries": 2, "retry_timeout": self._timeout + transfer_time}
        try:
            if self._url.startswith("file:"):
                yield obstore.store.from_url(self._url, mkdir=create)
            elif self.read_only:
                yield obstore.store.HTTPStore.from_url(self._url, client_options=options, retry_config=retry)
            else:
                yield obstore.store.from_url(self._url, client_options=options, retry_config=retry)
        except (obstore.exceptions.BaseError, ValueError) as error:
            error_class = (
                RemoteDeniedError if isinstance(error, obstore.exceptions.PermissionDeniedError) else RemoteError
            )
            cause = without_secrets(str(error).splitlines()[0])
            raise error_class(f"{self.name}: {cause[:300]}") from error

    def _client_options(self, transfer_time: timedelta, uploading: bool) -> Any:
        options: dict[str, Any] = {"connect_timeout": self._timeout, "timeout": 2 * self._timeout + transfer_time}
        if not uploading:  # The read timeout would also run while a chunk is being sent.
            options["read_timeout"] = self._timeout
        options["allow_http"] = self.read_only or os.environ.get("AWS_ALLOW_HTTP", "").lower() in _TRUE_VALUES
        token = os.environ.get("TRT_BUILD_REMOTE_TOKEN")
        if self.read_only and token:
            options["default_headers"] = {"Authorization": f"Bearer {token}"}
        return options

    def stream(self, name: str, max_bytes: int) -> Iterator[bytes]:
        """Yield an object in chunks, never more than ``max_bytes`` in all.

        This raises ``FileNotFoundError`` if there is no such object, and ``RemoteError`` if it is too long.
        """
        is_blob = "/blobs/" in name  # Only a blob is large enough to need extra time.
        with self._open(max_bytes if is_blob else 0) as store:
            received_bytes = 0
            for chunk in obstore.get(store, name).stream(_DOWNLOAD_CHUNK_BYTES):
                received_bytes += len(chunk)
                if received_bytes > max_bytes:
                    raise RemoteError(f"{self.name}: {name} is longer than it should be.")
                yield chunk

    def read(self, name: str, max_bytes: int) -> bytes | None:
        """Return an object's contents, or None if there is no such object."""
        try:
            return b"".join(self.stream(name, max_bytes))
        except FileNotFoundError:
            return None

    def list_folder(self, folder: str) -> list[str]:
        """Return the file names on the first page of a folder's listing.

        HTTP has no listing, but a server may offer one as ``index.json``, as ``trt-build serve`` does.
        """
        if self.read_only:
            with contextlib.suppress(msgspec.DecodeError):
                index = self.read(f"{folder}/index.json", _MAX_INDEX_BYTES)
                return msgspec.json.decode(index or b"[]", type=list[str])
            return []
        with self._open() as store:
            for first_page in obstore.list(store, folder, chunk_size=_LISTING_PAGE_SIZE):
                return [metadata["path"].rpartition("/")[2] for metadata in first_page]
            return []

    def objects_in(self, folder: str) -> list[ObjectInfo]:
        """List every object under a folder, at any depth."""
        if self.read_only:
            raise InputError(f"{self.name} is an HTTP remote, which cannot be listed. A trt-build server has /engines.")
        objects = []
        with self._open() as store:
            for page in obstore.list(store, folder, chunk_size=_LISTING_PAGE_SIZE):
                for metadata in page:
                    objects.append(ObjectInfo(metadata["path"], metadata["size"], metadata["last_modified"]))
        return objects

    def delete(self, name: str) -> None:
        """Delete an object, if it exists."""
        with self._open() as store, contextlib.suppress(FileNotFoundError):
            obstore.delete(store, name)

    def delete_unfinished_uploads(self, folder: str, older_than: timedelta) -> None:
        """Delete the files, such as ``NAME#1``, that killed uploads leave in a local folder. No listing shows them."""
        with self._open() as store:
            is_local_folder = isinstance(store, obstore.store.LocalStore)
            if not is_local_folder:
                return
            for path in Path(store.prefix, folder).rglob("*#[0-9]*"):
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > older_than.total_seconds():
                        path.unlink()

    def size(self, name: str) -> int | None:
        """Return an object's size in bytes, or None if there is no such object. A missing local folder is made."""
        with self._open(create=True) as store, contextlib.suppress(FileNotFoundError):
            return int(obstore.head(store, name)["size"])
        return None

    def last_modified(self, name: str) -> datetime:
        """Return the time at which an object was written, by the remote's clock."""
        with self._open() as store:
            return obstore.head(store, name)["last_modified"]

    def write(self, name: str, data: bytes) -> None:
        with self._open(create=True) as store:
            obstore.put(store, name, data)

    def upload(self, name: str, path: Path, on_progress: Callable[[int], None]) -> None:
        """Upload a file in chunks. ``on_progress`` is given the size of every chunk, and may raise to stop."""
        bytes_in_flight = _UPLOAD_CHUNK_BYTES * _UPLOAD_CONCURRENCY
        with self._open(bytes_in_flight, create=True, uploading=True) as store, path.open("rb") as file:
            # obstore would hand back the callback's exception as one of its own, so the original is kept here.
            callback_errors: list[BaseException] = []

            def read_chunks() -> Iterator[bytes]:
                while chunk := file.read(_UPLOAD_CHUNK_BYTES):
                    try:
                        on_progress(len(chunk))
                    except BaseException as error:
                        callback_errors.append(error)
                        raise
                    yield chunk

            try:
                chunks = read_chunks()
                obstore.put(store, name, chunks, chunk_size=_UPLOAD_CHUNK_BYTES, max_concurrency=_UPLOAD_CONCURRENCY)
            finally:
                if callback_errors:
                    raise callback_errors[0]


def _timeout_from_environment() -> timedelta:
    """Return how long to wait for a remote to connect or answer."""
    try:
        timeout = timedelta(seconds=float(os.environ.get("TRT_BUILD_REMOTE_TIMEOUT", 10)))
        if timeout <= timedelta(0):
            raise ValueError
    except (ValueError, OverflowError) as error:
        raise InputError("TRT_BUILD_REMOTE_TIMEOUT must be a number of seconds above 0.") from error
    return timeout
