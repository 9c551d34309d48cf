"""Keep pushers and garbage collectors out of each other's way, on a store that has neither locks nor renaming.

Either side first posts a notice of the blobs that it is about to rely on or delete, and then reads the other side's
notices. So at least one of the two sees the other. A collector then spares those blobs, and a pusher waits for the
collector to end. A notice's activity, ``pushing`` or ``deleting``, names the folder that it is posted in.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from datetime import datetime, timedelta

from engine_builder.cache.remote.bucket import Bucket, ObjectInfo
from engine_builder.cache.store import CACHE_FORMAT, DIGEST_LENGTH
from engine_builder.cache.sweep import PUSH_NOTICE_SECONDS, mentioned_digests
from engine_builder.core.errors import RemoteDeniedError, RemoteError

NOTICE_LIFETIMES = {"pushing": timedelta(seconds=PUSH_NOTICE_SECONDS), "deleting": timedelta(minutes=10)}
"""A notice that is older than this is taken to be a dead process's."""
MAX_DIGESTS_PER_NOTICE = 10_000
_MAX_NOTICE_BYTES = (DIGEST_LENGTH + 1) * MAX_DIGESTS_PER_NOTICE
_POLL_SECONDS = 0.5


def notices(bucket: Bucket, activity: str) -> list[ObjectInfo]:
    """List the notices of one activity, live or dead."""
    return bucket.objects_in(f"v{CACHE_FORMAT}/{activity}")


def announced_digests(bucket: Bucket, activity: str, now: datetime) -> set[str]:
    """Return the digests in the live notices of one activity. ``now`` is the time by the remote's clock."""
    digests = set()
    for notice in notices(bucket, activity):
        if now - notice.last_modified < NOTICE_LIFETIMES[activity]:
            digests |= mentioned_digests(bucket.read(notice.name, _MAX_NOTICE_BYTES) or b"")
    return digests


@contextlib.contextmanager
def posted_notice(bucket: Bucket, activity: str, digests: Collection[str]) -> Iterator[datetime]:
    """Keep a notice posted while the block runs. Yield the time of posting, by the remote's clock."""
    name = f"v{CACHE_FORMAT}/{activity}/{secrets.token_hex(16)}"
    bucket.write(name, "\n".join(digests).encode())
    try:
        yield bucket.last_modified(name)
    finally:
        with contextlib.suppress(RemoteError, OSError):
            bucket.delete(name)


@contextlib.contextmanager
def protecting_blobs(bucket: Bucket, digests: Collection[str], check_cancel: Callable[[], None]) -> Iterator[None]:
    """Keep collectors from deleting these blobs while the block runs, after waiting for any that is deleting them.

    A pusher that may not post or list notices goes ahead anyway. A collector then spares only its new blobs.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RemoteDeniedError):
            posted_at = stack.enter_context(posted_notice(bucket, "pushing", digests))
            _wait_for_collectors(bucket, digests, posted_at, check_cancel)
        yield


def _wait_for_collectors(
    bucket: Bucket, digests: Collection[str], posted_at: datetime, check_cancel: Callable[[], None]
) -> None:
    """Wait until no live collector has announced that it is deleting any of these blobs."""
    started = time.monotonic()
    while True:
        remote_now = posted_at + timedelta(seconds=time.monotonic() - started)
        if announced_digests(bucket, "deleting", remote_now).isdisjoint(digests):
            return
        check_cancel()
        time.sleep(_POLL_SECONDS)
