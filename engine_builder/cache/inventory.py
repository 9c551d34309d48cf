"""List every entry in a cache in one pass, and select entries by key or by model."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from engine_builder.cache.store import (
    DIGEST_LENGTH,
    Blob,
    DamageError,
    ForeignEntryError,
    Manifest,
    Store,
    digest_of,
    model_id,
)
from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, absolute, as_utf8, list_folder

DIGEST_PATTERN = "[0-9a-f]{64}"
"""The regular expression for a SHA-256 digest in hexadecimal."""
_MIN_KEY_PREFIX_LENGTH = 6


class CacheEntry(msgspec.Struct, kw_only=True):
    """One entry as it was found on disk, whether intact or damaged."""

    path: Path
    """The path of its manifest."""
    state: FileState
    """The state of the manifest's file when the entry was listed."""
    manifest: Manifest | None = None
    damage: str | None = None
    """The reason why the entry cannot be used, if there is one."""
    is_ours: bool = True
    """This is False if the entry has a newer format or cannot be read. Such an entry is left alone."""
    pinned: bool = False
    last_used: float = 0
    users: set[str] = set()
    """The ``model_id`` of every model that the entry has served."""

    @property
    def key(self) -> str:
        return self.path.stem

    @property
    def model(self) -> str | None:
        """The name of the model that the entry was first built for."""
        return self.manifest.details.get("model") if self.manifest else None

    @property
    def blobs(self) -> list[Blob]:
        """The entry's files. The list is empty if the manifest cannot be read."""
        return list(self.manifest.blobs.values()) if self.manifest else []

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.blobs)

    def remove(self) -> bool:
        """Remove the manifest, unless a build has replaced it since it was read. Return whether it was removed.

        The entry's blobs go in the next sweep.
        """
        with contextlib.suppress(OSError):
            if FileState.of(self.path) == self.state:
                self.path.unlink()
                return True
        return False


def inventory(store: Store, deep: bool = False) -> list[CacheEntry]:
    """List the cache's entries, and check each for damage. With ``deep``, every blob's digest is checked too."""
    pinned_keys = set(list_folder(store.pins))
    model_ids_by_key = defaultdict(set)
    for name in list_folder(store.users):  # These files are named KEY.MODEL_ID.
        model_ids_by_key[name[:DIGEST_LENGTH]].add(name[DIGEST_LENGTH + 1 :])

    entries = []
    for path in store.manifest_paths():
        try:
            state = FileState.of(path)
        except OSError:
            continue
        key_id = path.stem
        entry = CacheEntry(path=path, state=state, pinned=key_id in pinned_keys, users=model_ids_by_key[key_id])
        entry.last_used = state.mtime_ns / 1e9
        with contextlib.suppress(OSError):
            entry.last_used = os.stat(store.last_used_stamps / key_id).st_mtime
        try:
            entry.manifest = store.read(path)
            if entry.manifest is None:  # Another process has just removed it.
                continue
            store.check(entry.manifest, deep)
        except DamageError as error:
            entry.damage = str(error)
            entry.is_ours = not isinstance(error, ForeignEntryError)
        entries.append(entry)
    return entries


def select_entries(entries: list[CacheEntry], names: list[str]) -> list[CacheEntry]:
    """Return the entries that these names select. A name is the start of a key, or a model that entries have served."""
    selected: dict[str, CacheEntry] = {}
    for name in names:
        model_ids = model_ids_of([name])
        matches = [entry for entry in entries if _is_key_prefix(name, entry)]
        if len(matches) > 1:
            raise InputError(f"{name} is the start of {len(matches)} keys. Give more of it.")
        if not matches:
            matches = [entry for entry in entries if entry.model == name or entry.users & model_ids]
        if not matches:
            raise InputError(f"No entry has the key or model {name!r}. See: trt-build ls")
        for entry in matches:
            selected[entry.key] = entry
    return list(selected.values())


def _is_key_prefix(name: str, entry: CacheEntry) -> bool:
    return len(name) >= _MIN_KEY_PREFIX_LENGTH and entry.key.startswith(name)


def model_ids_of(names: Iterable[str]) -> set[str]:
    """Return every ``model_id`` that these model names may stand for.

    A model may have been deleted before its plans, so a name counts as a path even if nothing is there.
    """
    model_ids = set()
    for name in names:
        model_ids.add(model_id(name))
        model_ids.add(digest_of(as_utf8(str(absolute(name)))))
    return model_ids


def is_needed_by_other_models(entry: CacheEntry, names: list[str]) -> bool:
    """Say whether a model other than those in ``names`` needs the entry. One that is named by its key never counts."""
    return not any(_is_key_prefix(name, entry) for name in names) and bool(entry.users - model_ids_of(names))


def files_matching(folder: Path, pattern: str) -> Iterator[Path]:
    """Yield the folder's regular files whose whole names match a regular expression. No symlink is followed."""
    if folder.is_symlink():
        return
    for name in list_folder(folder):
        if not re.fullmatch(pattern, name):
            continue
        path = folder / name
        if not path.is_symlink() and path.is_file():
            yield path
