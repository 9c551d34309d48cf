"""List a whole remote, and collect its garbage while others push to it."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from engine_builder.cache.collect import CollectionResult
from engine_builder.cache.inventory import DIGEST_PATTERN
from engine_builder.cache.remote.bucket import Bucket, ObjectInfo
from engine_builder.cache.remote.notices import (
    MAX_DIGESTS_PER_NOTICE,
    NOTICE_LIFETIMES,
    announced_digests,
    notices,
    posted_notice,
)
from engine_builder.cache.store import CACHE_FORMAT, DIGEST_LENGTH, MAX_MANIFEST_BYTES, DamageError, Manifest
from engine_builder.cache.sweep import BLOB_NAME_PATTERN, mentioned_digests

_MANIFEST_PATH = re.compile(rf"v\d+/entries/(?P<group>{DIGEST_PATTERN})/(?P<key_id>{DIGEST_PATTERN})\.json")
_BLOBS_FOLDER = f"v{CACHE_FORMAT}/blobs"
_GRACE_PERIOD = timedelta(hours=1)
"""The first release posts no notice as it pushes, so a new blob that no entry has ever named is left this long."""


class _RemoteEntry(NamedTuple):
    """This is an entry's place in the remote, as the listing gave it."""

    name: str
    group: str
    key_id: str
    pushed_at: datetime


def _read_entries(bucket: Bucket) -> Iterator[tuple[_RemoteEntry, bytes]]:
    """Yield every entry with the contents of its manifest, skipping any that is deleted meanwhile."""
    for info in bucket.objects_in(f"v{CACHE_FORMAT}/entries"):
        match = _MANIFEST_PATH.fullmatch(info.name)
        if not match:
            continue
        data = bucket.read(info.name, MAX_MANIFEST_BYTES)
        if data is not None:
            yield _RemoteEntry(info.name, match["group"], match["key_id"], info.last_modified), data


def remote_manifests(bucket: Bucket) -> Iterator[tuple[Manifest, datetime]]:
    """Yield every readable manifest with the time of its last push. No signature is checked, as nothing here is run."""
    for entry, data in _read_entries(bucket):
        with contextlib.suppress(DamageError):
            yield Manifest.decode(data, entry.group, entry.key_id), entry.pushed_at


def collect_remote(bucket: Bucket, max_bytes: int | None, older_than: float | None, dry_run: bool) -> CollectionResult:
    """Remove old entries, then the least recently pushed, and then the blobs that no entry names."""
    now = datetime.now(UTC)
    blobs = _list_blobs(bucket)
    digests_by_entry = {entry: mentioned_digests(data) & blobs.keys() for entry, data in _read_entries(bucket)}
    reference_counts = Counter(digest for digests in digests_by_entry.values() for digest in digests)
    kept_bytes = sum(blobs[digest].size for digest in reference_counts)

    removed_keys = []
    for entry in sorted(digests_by_entry, key=lambda entry: entry.pushed_at):
        is_expired = older_than is not None and (now - entry.pushed_at).total_seconds() > older_than
        is_over_limit = max_bytes is not None and kept_bytes > max_bytes
        if not (is_expired or is_over_limit):
            continue
        if not dry_run:
            if _was_pushed_again(bucket, entry):
                continue
            bucket.delete(entry.name)
        removed_keys.append(entry.key_id)
        for digest in digests_by_entry[entry]:
            reference_counts[digest] -= 1
            if reference_counts[digest] == 0:
                kept_bytes -= blobs[digest].size

    orphans = []
    for digest, blob in blobs.items():
        had_an_entry = digest in reference_counts
        if reference_counts[digest] == 0 and (had_an_entry or now - blob.last_modified > _GRACE_PERIOD):
            orphans.append(digest)
    if dry_run:
        return CollectionResult(removed_keys, sum(blobs[digest].size for digest in orphans), kept_bytes)

    freed_bytes = 0
    for start in range(0, len(orphans), MAX_DIGESTS_PER_NOTICE):
        batch = orphans[start : start + MAX_DIGESTS_PER_NOTICE]
        freed_bytes += _delete_orphans(bucket, {digest: blobs[digest] for digest in batch})
    _delete_dead_notices(bucket, now)
    bucket.delete_unfinished_uploads(_BLOBS_FOLDER, older_than=NOTICE_LIFETIMES["pushing"])
    return CollectionResult(removed_keys, freed_bytes, kept_bytes)


def _list_blobs(bucket: Bucket) -> dict[str, ObjectInfo]:
    """Return the remote's blobs by their digests."""
    blobs = {}
    for info in bucket.objects_in(_BLOBS_FOLDER):
        file_name = info.name.rpartition("/")[2]
        if re.fullmatch(BLOB_NAME_PATTERN, file_name):
            blobs[file_name[:DIGEST_LENGTH]] = info
    return blobs


def _was_pushed_again(bucket: Bucket, entry: _RemoteEntry) -> bool:
    """Say whether an entry's manifest has been written again since it was listed."""
    try:
        return abs(bucket.last_modified(entry.name) - entry.pushed_at) > timedelta(seconds=1)
    except FileNotFoundError:
        return False


def _delete_orphans(bucket: Bucket, orphans: dict[str, ObjectInfo]) -> int:
    """Delete those of these blobs that no push has come to need, and return the number of bytes freed.

    Notices are read before entries. A pusher drops its notice only after writing its entry, so none is missed.
    """
    # Deleting stops well before pushers would take our notice for a dead process's.
    deadline = time.monotonic() + NOTICE_LIFETIMES["deleting"].total_seconds() / 2
    freed_bytes = 0
    with posted_notice(bucket, "deleting", orphans) as posted_at:
        wanted = announced_digests(bucket, "pushing", posted_at)
        for _, data in _read_entries(bucket):
            wanted |= mentioned_digests(data)
        for digest in orphans.keys() - wanted:
            if time.monotonic() < deadline:
                bucket.delete(orphans[digest].name)
                freed_bytes += orphans[digest].size
    return freed_bytes


def _delete_dead_notices(bucket: Bucket, now: datetime) -> None:
    for activity, lifetime in NOTICE_LIFETIMES.items():
        for notice in notices(bucket, activity):
            if now - notice.last_modified > lifetime + _GRACE_PERIOD:
                bucket.delete(notice.name)
