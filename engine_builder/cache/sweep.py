"""Remove the files that no entry needs.

A sweep takes no lock and waits for nobody, so every step here must be safe beside builds and other sweeps.
"""

import contextlib
import os
import re
import secrets
import shutil
import time
from pathlib import Path

from engine_builder.cache.inventory import DIGEST_PATTERN, files_matching
from engine_builder.cache.scratch import is_live, scratch_folders
from engine_builder.cache.store import DIGEST_LENGTH, MAX_MANIFEST_BYTES, Store
from engine_builder.core.files import list_folder

BLOB_NAME_PATTERN = rf"{DIGEST_PATTERN}\.[a-z]{{1,8}}"
"""The regular expression for a blob's file name."""
_TRASH_PATTERN = rf"{BLOB_NAME_PATTERN}\.[0-9a-f]{{16}}\.trash"
_DRAFT_PATTERN = rf"\.?{DIGEST_PATTERN}\.[0-9a-f]{{16}}\.(tmp|partial)"
PUSH_NOTICE_SECONDS = 86400
_DEFAULT_HINT_LIFETIME_SECONDS = 90 * 86400


def live_claims(store: Store) -> set[str]:
    """Return the keys and blob digests that live builds have claimed."""
    claimed = set()
    for folder in scratch_folders(store.scratch):
        if not is_live(folder):
            continue
        for name in list_folder(folder):
            if name.endswith(".claim"):
                claimed.add(name[:DIGEST_LENGTH])
    return claimed


def mentioned_digests(data: bytes) -> set[str]:
    """Return every digest in a file's text. Nothing is parsed, so a manifest of a later format keeps its blobs too."""
    return set(re.findall(DIGEST_PATTERN, data.decode("latin-1")))


def _digests_being_pushed(store: Store) -> set[str]:
    """A cache's folder may also be a remote, to which a pusher posts a notice before it sends any blob."""
    digests: set[str] = set()
    folder = store.root / "pushing"
    for path in (folder / name for name in list_folder(folder)):
        with contextlib.suppress(OSError):
            if path.is_file() and time.time() - path.stat().st_mtime < PUSH_NOTICE_SECONDS:
                digests |= mentioned_digests(path.read_bytes())
    return digests


def _wanted_digests(store: Store, ignored_keys: frozenset[str] = frozenset()) -> set[str] | None:
    """Return every digest that is claimed or that a manifest mentions, or None if some manifest cannot be read.

    Claims are read first. A build drops its claims only after writing its manifest, so nothing falls between the two.
    """
    wanted = live_claims(store) | _digests_being_pushed(store)
    for path in store.manifest_paths():
        try:
            with path.open("rb") as file:
                if path.stem not in ignored_keys:
                    wanted |= mentioned_digests(file.read(MAX_MANIFEST_BYTES))
        except (FileNotFoundError, IsADirectoryError):
            continue
        except OSError:
            return None
    return wanted


def unwanted_blobs(store: Store, ignored_keys: frozenset[str] = frozenset()) -> list[Path]:
    """List the blobs that no entry or build needs, as if the entries with ``ignored_keys`` had been removed."""
    blobs = list(files_matching(store.blobs, BLOB_NAME_PATTERN))
    wanted = _wanted_digests(store, ignored_keys)
    if wanted is None:
        return []
    return [path for path in blobs if path.name[:DIGEST_LENGTH] not in wanted]


def sweep_blobs(store: Store) -> int:
    """Remove the blobs that nothing needs, and return the number of bytes freed.

    They are first renamed as trash. Emptying the trash looks again, and puts back any that a build has since claimed.
    """
    for path in unwanted_blobs(store):
        with contextlib.suppress(OSError):  # On Windows, a plan that is open stays until the next sweep.
            path.rename(path.with_name(f"{path.name}.{secrets.token_hex(8)}.trash"))
    return empty_trash(store)


def empty_trash(store: Store) -> int:
    """Put back the trashed blobs that may be wanted, and remove the others. Return the number of bytes freed."""
    trash = list(files_matching(store.blobs, _TRASH_PATTERN))
    if not trash:
        return 0
    wanted = _wanted_digests(store)
    freed_bytes = 0
    for path in trash:
        blob_name = path.name.rsplit(".", 2)[0]
        blob_path = path.with_name(blob_name)
        may_be_wanted = wanted is None or blob_name[:DIGEST_LENGTH] in wanted
        with contextlib.suppress(OSError):
            if may_be_wanted and not blob_path.exists():
                path.rename(blob_path)
            else:
                freed_bytes += remove(path)
    return freed_bytes


def find_debris(store: Store, older_than: float | None) -> list[Path]:
    """List what can be removed apart from blobs.

    That is the scratch folders of dead builds, failure logs, the records of use of entries that are gone, and the
    hints and memos that are unfinished or more than ``older_than`` seconds old.
    """
    keys = {path.stem for path in store.manifest_paths()}
    now = time.time()
    max_age = _DEFAULT_HINT_LIFETIME_SECONDS if older_than is None else older_than
    paths = [folder for folder in scratch_folders(store.scratch) if not is_live(folder)]
    paths += files_matching(store.logs, rf"{DIGEST_PATTERN}\.log")
    for folder in (store.last_used_stamps, store.built_here):
        paths += [path for path in files_matching(folder, DIGEST_PATTERN) if path.name not in keys]
    paths += [
        path for path in files_matching(store.users, rf"{DIGEST_PATTERN}\.{DIGEST_PATTERN}") if path.stem not in keys
    ]
    for folder in (store.memos, store.hints):
        paths += files_matching(folder, _DRAFT_PATTERN)
        for path in files_matching(folder, DIGEST_PATTERN):
            with contextlib.suppress(OSError):
                if now - path.stat().st_mtime > max_age:
                    paths.append(path)
    return paths


def remove_empty_groups(store: Store) -> None:
    """Remove the group folders that have no manifest left in them."""
    if store.entries.is_symlink():
        return
    for name in list_folder(store.entries):
        if re.fullmatch(DIGEST_PATTERN, name):
            with contextlib.suppress(OSError):  # A folder that is not empty refuses to go.
                os.rmdir(store.entries / name)


def disk_size(path: Path) -> int:
    """Return the size in bytes of a file or a whole folder, or 0 if it cannot be read. No symlink is followed."""
    try:
        if path.is_dir() and not path.is_symlink():
            return sum(disk_size(child) for child in path.iterdir())
        return path.lstat().st_size
    except OSError:
        return 0


def remove(path: Path) -> int:
    """Remove a file or a whole folder. Return the number of bytes freed, or 0 if it cannot be removed."""
    size = disk_size(path)
    try:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    except OSError:
        return 0
    return size
