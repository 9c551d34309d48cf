"""Look up and publish the cache's entries.

An entry is a manifest, which is filed under its key, and the blobs that the manifest names by their SHA-256.
"""

import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import platformdirs

from engine_builder.cache.scratch import claim, scratch_folder
from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, absolute, as_utf8, list_folder, sha256_of
from engine_builder.core.locks import locked
from engine_builder.core.writing import commit_file, try_write_atomically

CACHE_FORMAT = 1
"""The version of the cache's layout and manifests, which remotes share."""
AUXILIARY_KINDS = ("graph", "capture", "rehearsal")
"""Entries of these kinds are small, and only save the work that comes before a build."""

MAX_MANIFEST_BYTES = 4_000_000
DIGEST_LENGTH = 64
"""The number of hexadecimal digits in a SHA-256 digest, and so in a key's id."""
MANIFEST_NAME = re.compile(r"[0-9a-f]{64}\.json")
_GROUP_NAME = re.compile(r"[0-9a-f]{64}")

T = TypeVar("T")


def digest_of(value: object) -> str:
    """Return the SHA-256 of a value's compact JSON, with its keys sorted."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


class Key(msgspec.Struct, frozen=True):
    """A key holds the inputs that an entry was made from.

    Entries with the same ``kind`` and ``identity`` form a group and share a folder. A lookup can thus compare their
    ``variant`` without reading the whole cache.
    """

    kind: str
    identity: dict[str, Any]
    variant: dict[str, Any] = {}

    @property
    def id(self) -> str:
        """The digest of the whole key, which names the manifest's file."""
        return digest_of(self)

    @property
    def group(self) -> str:
        """The digest of the key without its variant, which names the manifest's folder."""
        return digest_of([self.kind, self.identity])


class DamageError(Exception):
    """An entry cannot be used. The message says why."""


class ForeignEntryError(DamageError):
    """A later release wrote this entry, or we may not read it, so it is not ours to use or remove."""


class Blob(msgspec.Struct, frozen=True):
    """A blob is one file of an entry. It is named by its contents, so entries can share it."""

    sha256: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]
    suffix: Annotated[str, msgspec.Meta(pattern=r"\A\.[a-z]{1,8}\Z")]

    @property
    def name(self) -> str:
        return self.sha256 + self.suffix


class Manifest(msgspec.Struct, frozen=True):
    """A manifest describes one entry."""

    key: Key
    blobs: dict[str, Blob]
    """The entry's files by their roles, such as ``plan`` and ``graph``."""
    details: dict[str, Any]
    created: int

    def encode(self, signatures: dict[str, bytes] | None = None) -> bytes:
        """Return the contents of the manifest's file, which add a format, a checksum and any signatures."""
        contents: dict[str, Any] = {"format": CACHE_FORMAT, "checksum": digest_of(self), "entry": self}
        if signatures:
            contents["signatures"] = signatures
        return msgspec.json.encode(contents, order="sorted")

    @staticmethod
    def decode(data: bytes, group: str, key_id: str) -> "Manifest":
        """Parse a manifest's file, and check that it is intact and belongs under this group and key."""
        try:
            version = msgspec.json.decode(data, type=_FormatHeader).format
            if version > CACHE_FORMAT:
                raise ForeignEntryError(f"its manifest has format {version}, from a newer trt-build")
            file = msgspec.json.decode(data, type=_ManifestFile)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise DamageError(f"its manifest is {'garbled' if data else 'empty'}") from error
        manifest = file.entry
        if digest_of(manifest) != file.checksum:
            raise DamageError("its manifest does not match its checksum")
        if manifest.key.group != group or manifest.key.id != key_id:
            raise DamageError("its manifest belongs to another key")
        return manifest


class _FormatHeader(msgspec.Struct):
    """This is the one field that a manifest's file has in every format."""

    format: int


class _ManifestFile(msgspec.Struct):
    checksum: str
    entry: Manifest


class DiskMemo:
    """Remember slow answers about files, such as their digests, for as long as the files stay the same.

    New answers are kept in memory until ``save``, so that a refused request or a dry run writes nothing.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unsaved: dict[str, bytes] = {}

    def __call__(self, question: Any, files: Sequence[FileState], kind: type[T], compute: Callable[[], T]) -> T:
        """Return the remembered answer to this question about these files, or else ``compute()``."""
        name = digest_of([question, files])
        with contextlib.suppress(OSError, ValueError, TypeError, msgspec.DecodeError):
            record = self._unsaved.get(name) or (self._folder / name).read_bytes()
            checksum, plain_answer = msgspec.json.decode(record)
            if checksum == digest_of([name, plain_answer]):
                return msgspec.convert(plain_answer, kind)
        can_remember = all(file.is_settled for file in files)
        answer = compute()
        if can_remember:
            plain_answer = msgspec.to_builtins(answer)
            checksum = digest_of([name, plain_answer])
            self._unsaved[name] = msgspec.json.encode([checksum, plain_answer])
        return answer

    def save(self) -> None:
        """Write the new answers to disk, ignoring any that cannot be written."""
        for name in list(self._unsaved):
            record = self._unsaved.pop(name, None)  # Another thread may have taken it.
            if record:
                try_write_atomically(self._folder / name, record)


class Store:
    """A store is one cache folder. Making a ``Store`` writes nothing."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, beneath: Sequence["Store"] = ()) -> None:
        """Block plans and captures are also looked for in the stores ``beneath``, which are never written to."""
        self._beneath = beneath
        if not folder:
            folder = os.environ.get("TRT_BUILD_CACHE") or platformdirs.user_cache_dir("trt-build", appauthor=False)
        self.folder = absolute(folder)
        if os.path.isfile(self.folder):
            raise InputError(f"The cache folder {self.folder} is a file.", "Name a folder with --cache-dir.")
        self.root = self.folder / f"v{CACHE_FORMAT}"
        self.entries = self.root / "entries"
        self.blobs = self.root / "blobs"
        self.scratch = self.root / "tmp"
        self.locks = self.root / "locks"
        self.last_used_stamps = self.root / "used"
        self.pins = self.root / "pins"
        self.users = self.root / "users"
        self.built_here = self.root / "built"
        self.memos = self.root / "memo"
        self.hints = self.root / "hints"
        self.logs = self.root / "logs"
        self.limit = self.root / "limit"
        self.memo = DiskMemo(self.memos)

    @property
    def layers(self) -> list["Store"]:
        return [self, *(layer for store in self._beneath for layer in store.layers)]

    def manifest(self, key: Key) -> Path:
        """Return the path of the key's manifest, whether or not it exists."""
        return self.entries / key.group / f"{key.id}.json"

    def existing_ancestor(self) -> Path:
        """Return the cache's root or its nearest parent that exists, so that its disk can be measured."""
        return next(path for path in (self.root, *self.root.parents) if os.path.exists(path))

    def standing_limit(self) -> int | None:
        """Return the size in bytes that this cache has been told to keep to, if there is one."""
        with contextlib.suppress(OSError, ValueError):
            return int(self.limit.read_text())
        return None

    def get(self, key: Key) -> Manifest | None:
        """Return the key's manifest after checking its blobs, or None if the cache has no such entry.

        This raises ``DamageError`` for an entry that cannot be used.
        """
        manifest = self.read(self.manifest(key))
        if manifest:
            self.check(manifest)
        return manifest

    def find(self, key: Key) -> tuple["Store", Manifest] | None:
        """Return the first layer in which the key's entry is intact, with its manifest."""
        for layer in self.layers:
            with contextlib.suppress(DamageError):
                if manifest := layer.get(key):
                    return layer, manifest
        return None

    def read(self, path: Path) -> Manifest | None:
        """Read a manifest without checking its blobs. Return None if there is no such file."""
        try:
            with path.open("rb") as file:
                return Manifest.decode(file.read(MAX_MANIFEST_BYTES), group=path.parent.name, key_id=path.stem)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise ForeignEntryError(f"its manifest cannot be read ({error.strerror})") from error

    def check(self, manifest: Manifest, deep: bool = False) -> None:
        """Check the size of every blob. Check its digest too if ``deep``, or if it was written after the manifest."""
        for role, blob in manifest.blobs.items():
            try:
                self._check_blob(manifest, role, blob, deep)
            except FileNotFoundError as error:
                raise DamageError(f"its {role} file is missing") from error
            except OSError as error:
                raise ForeignEntryError(f"its {role} file cannot be read ({error.strerror})") from error

    def _check_blob(self, manifest: Manifest, role: str, blob: Blob, deep: bool) -> None:
        path = self.blobs / blob.name
        state = FileState.of(path)
        if state.size != blob.size:
            raise DamageError(f"its {role} file has {state.size} bytes, not {blob.size}")
        if deep:
            digest = sha256_of(path)
        elif state.mtime_ns > self.manifest(manifest.key).stat().st_mtime_ns:
            digest = self.memo("sha256", [state], str, functools.partial(sha256_of, path))
        else:
            return
        if digest != blob.sha256:
            raise DamageError(f"its {role} file does not match its digest")

    def read_blob(self, manifest: Manifest, role: str) -> bytes:
        """Return the contents of a small file, after checking its digest."""
        data = (self.blobs / manifest.blobs[role].name).read_bytes()
        if hashlib.sha256(data).hexdigest() != manifest.blobs[role].sha256:
            raise DamageError(f"its {role} file does not match its digest")
        return data

    def manifest_paths(self, group: str | None = None) -> Iterator[Path]:
        """Yield the path of every manifest in the cache, or in one group. Other files and symlinks are skipped."""
        groups = [group] if group else [name for name in list_folder(self.entries) if _GROUP_NAME.fullmatch(name)]
        for group_name in groups:
            folder = self.entries / group_name
            if folder.is_symlink():
                continue
            for name in list_folder(folder):
                if MANIFEST_NAME.fullmatch(name) and not (folder / name).is_symlink():
                    yield folder / name

    def manifests(self, group: str | None = None) -> Iterator[Manifest]:
        """Yield every readable manifest in the cache, or in one group. Their blobs are not checked."""
        for path in self.manifest_paths(group):
            with contextlib.suppress(DamageError):
                if manifest := self.read(path):
                    yield manifest

    def lock(
        self, key: Key, while_waiting: Callable[[], None] = lambda: None
    ) -> contextlib.AbstractContextManager[None]:
        """Return the lock that keeps two processes from making this key's entry at once."""
        return locked(self.locks / f"{key.id}.lock", while_waiting)

    def publish(self, key: Key, files: Mapping[str, Path], details: dict[str, Any], scratch: Path) -> Manifest:
        """Make an entry of files that lie in a scratch folder, and return its manifest. ``files`` are by role."""
        blobs = {role: Blob(sha256_of(path), path.stat().st_size, path.suffix) for role, path in files.items()}
        manifest = Manifest(key, blobs, details, created=int(time.time()))
        self.install(manifest, files, scratch)
        with contextlib.suppress(OSError):
            self.built_here.mkdir(exist_ok=True)
            (self.built_here / key.id).write_bytes(digest_of(manifest).encode())
        return manifest

    def publish_data(self, key: Key, contents: Mapping[str, bytes], details: dict[str, Any]) -> Manifest:
        """Make an entry of some MessagePack files that are in memory."""
        with scratch_folder(self.scratch) as scratch:
            files = {role: scratch / f"{role}.msgpack" for role in contents}
            for role, path in files.items():
                path.write_bytes(contents[role])
            return self.publish(key, files, details, scratch)

    def was_built_here(self, manifest: Manifest) -> bool:
        """Say whether this very entry was built into this cache, and not pulled."""
        with contextlib.suppress(OSError):
            return (self.built_here / manifest.key.id).read_bytes() == digest_of(manifest).encode()
        return False

    def install(self, manifest: Manifest, files: Mapping[str, Path], scratch: Path) -> None:
        """Move files into the cache, and then write their manifest. The caller must have checked their digests.

        The manifest comes last, because the entry exists as soon as it does. Until then, claims protect the blobs.
        """
        for role, path in files.items():
            blob = manifest.blobs[role]
            claim(scratch, blob.sha256)
            if not self._has_intact_blob(blob):
                commit_file(path, self.blobs / blob.name)
        draft = scratch / "manifest.json"
        draft.write_bytes(manifest.encode())
        commit_file(draft, self.manifest(manifest.key))

    def _has_intact_blob(self, blob: Blob) -> bool:
        try:
            return sha256_of(self.blobs / blob.name) == blob.sha256
        except OSError:
            return False

    def record_use(self, key_id: str, model: str | None = None) -> None:
        """Record that an entry has just been used, and by which model. A cache that is read-only records nothing.

        The time goes on an empty stamp file, because on overlayfs touching the plan would copy all of it.
        """
        stamp = self.last_used_stamps / key_id
        with contextlib.suppress(OSError):
            self.last_used_stamps.mkdir(exist_ok=True)
            try:
                stamp.touch()
            except PermissionError:  # The stamp belongs to another user.
                stamp.unlink()
                stamp.touch()
            if model:
                self.users.mkdir(exist_ok=True)
                (self.users / f"{key_id}.{model_id(model)}").touch()


def model_id(model: str) -> str:
    """Return an id for a model on this machine, which is the same however its path was typed."""
    path = absolute(model)
    name = str(path) if os.path.exists(path) else model
    return digest_of(as_utf8(name))
