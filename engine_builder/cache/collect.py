"""Collect garbage: choose the entries to remove, so that a cache stays within its limits."""

import os
import time
from collections import Counter

import msgspec

from engine_builder.cache import sweep
from engine_builder.cache.inventory import CacheEntry, inventory
from engine_builder.cache.store import AUXILIARY_KINDS, Store


class CollectionResult(msgspec.Struct, frozen=True):
    """The result of a garbage collection. After a dry run, it says what would have happened."""

    removed: list[str]
    """The keys of the entries that were removed."""
    freed_bytes: int
    kept_bytes: int
    read_only: list[str] = []
    """The keys of the entries that should have been removed, but are in folders that we may not write to."""


def collect(
    store: Store, max_bytes: int | None = None, older_than: float | None = None, dry_run: bool = False
) -> CollectionResult:
    """Remove damaged entries, then those unused for ``older_than`` seconds, then the least recently used.

    A pinned entry is spared unless it is damaged. An entry that a live build has claimed is always spared.
    """
    freed_bytes = 0
    if not dry_run:
        # A sweep that was killed may have left a wanted blob in the trash. This puts it back.
        freed_bytes += sweep.empty_trash(store)
    removed_keys, read_only_keys, kept_bytes = _remove_entries(store, max_bytes, older_than, dry_run)
    if dry_run:
        garbage = sweep.unwanted_blobs(store, frozenset(removed_keys)) + sweep.find_debris(store, older_than)
        return CollectionResult(removed_keys, sum(sweep.disk_size(path) for path in garbage), kept_bytes)
    for path in sweep.find_debris(store, older_than):
        freed_bytes += sweep.remove(path)
    freed_bytes += sweep.sweep_blobs(store)
    sweep.remove_empty_groups(store)
    return CollectionResult(removed_keys, freed_bytes, kept_bytes, read_only_keys)


def _remove_entries(
    store: Store, max_bytes: int | None, older_than: float | None, dry_run: bool
) -> tuple[list[str], list[str], int]:
    """Remove the manifests of unwanted entries.

    Return the keys that were removed, the keys that are read-only, and the size of the blobs that are still needed.
    """
    entries = inventory(store)
    claimed = sweep.live_claims(store)
    now = time.time()
    blobs = [blob for entry in entries for blob in entry.blobs]
    reference_counts = Counter(blob.name for blob in blobs)
    blob_sizes = {blob.name: blob.size for blob in blobs}
    kept_bytes = sum(blob_sizes.values())
    if store.entries.is_symlink():  # Nothing is removed through a link.
        return [], [], kept_bytes

    removed_keys = []
    read_only_keys = []
    for entry in sorted(entries, key=_removal_order):
        is_expired = older_than is not None and now - entry.last_used > older_than
        is_over_limit = max_bytes is not None and kept_bytes > max_bytes
        is_evictable = not entry.pinned and (is_expired or is_over_limit)
        if not (entry.damage or is_evictable):
            continue
        if not entry.is_ours or entry.key in claimed:
            continue
        if not dry_run and not entry.remove():
            if os.path.exists(entry.path) and not os.access(entry.path.parent, os.W_OK):
                read_only_keys.append(entry.key)
            continue
        removed_keys.append(entry.key)
        for blob in entry.blobs:
            reference_counts[blob.name] -= 1
            if reference_counts[blob.name] == 0:
                kept_bytes -= blob.size
    return removed_keys, read_only_keys, kept_bytes


def _removal_order(entry: CacheEntry) -> tuple[bool, bool, float]:
    """Sort damaged entries first, then plans, then the rest, with the least recently used first in each group.

    Graphs and captures go last because each is under a megabyte and saves an export.
    """
    is_intact = not entry.damage
    is_auxiliary = entry.manifest is not None and entry.manifest.key.kind in AUXILIARY_KINDS
    return is_intact, is_auxiliary, entry.last_used
