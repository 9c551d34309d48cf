"""Work in progress: locks, and private folders on the cache's filesystem, from which publishing is a rename.

Locks only save work. Where locking is unsupported or not permitted, the work goes ahead unlocked.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from engine_builder.core.files import names_in

_NAME = re.compile(r"[0-9a-f]{8}-[0-9]{1,9}-[0-9a-f]{16}")
_SILENCE = 6 * 3600
"""How long another machine's folder counts as live with no change in it, since its lock may not reach us."""


@contextlib.contextmanager
def locked(path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock. ``waiting`` is called many times a second until it is free, and may raise to give up.

    filelock is not used: the releases that UIs have delete the file, ignore the umask, or take locks that go stale.
    """
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = stack.enter_context(path.open("ab")).fileno()
        except OSError:
            descriptor = None
        while descriptor is not None and _is_taken(descriptor):
            time.sleep(0.05)
            waiting()
        yield


def _is_taken(descriptor: int) -> bool:
    """If it is not, it is ours until the file is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EAGAIN, errno.EACCES)
    return False


def is_held(path: Path) -> bool:
    def give_up() -> None:
        raise TimeoutError

    try:
        with locked(path, give_up) if path.is_file() else contextlib.nullcontext():
            return False
    except TimeoutError:
        return True


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """The name and the lock both show that the owner lives, as either may be useless on a shared filesystem."""
    folder = root / f"{host_id()}-{os.getpid()}-{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True)
        with locked(folder / "owner.lock"):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def host_id() -> str:
    """Processes with one host id can see each other. Containers may share a host name and not their process ids."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def claim(scratch: Path, name: str) -> None:
    """Keep collectors away from a key or a blob, for as long as this scratch folder is live."""
    (scratch / f"{name}.claim").touch()


def scratch_folders(root: Path) -> list[Path]:
    names = () if root.is_symlink() else filter(_NAME.fullmatch, names_in(root))
    return [folder for name in names if (folder := root / name).is_dir() and not folder.is_symlink()]


def is_live(folder: Path) -> bool:
    import psutil

    host, pid, _ = folder.name.split("-")
    try:
        changed = folder.stat().st_mtime
    except OSError:
        return False
    if host != host_id():
        return time.time() - changed < _SILENCE or is_held(folder / "owner.lock")
    with contextlib.suppress(psutil.Error):
        owner = psutil.Process(int(pid))
        # A process that is younger than the folder only has the same id as its owner had.
        if owner.status() != psutil.STATUS_ZOMBIE and owner.create_time() < changed + 5:
            return True
    return is_held(folder / "owner.lock")
