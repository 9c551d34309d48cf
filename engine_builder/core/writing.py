"""Writes that leave the old contents or the new ones, and the locks that keep two writers from doing the same work.

Where locking is unsupported or not permitted, the work goes ahead unlocked.
"""

import contextlib
import errno
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from engine_builder.core.errors import Error
from engine_builder.core.files import names_in

DRAFTS: set[Path] = set()
"""Files and folders that this process is filling now, for a forced exit to remove."""
_DRAFT = r"\.[0-9a-f]{8,16}\.partial"


@contextlib.contextmanager
def replacing(destination: Path, *, last: str = "", overwrite: bool = True) -> Iterator[Path]:
    """A path to fill, which then takes the destination's place. Every file that is kept is written through this.

    With ``last`` it is a folder, whose destination is absent or empty, and is whole once it has the file of that name.
    Without ``overwrite``, a destination that exists by then raises ``FileExistsError``.
    """
    real = Path(os.path.realpath(destination)) if overwrite else destination
    home = real if last and real.is_dir() else real.parent  # a folder that exists may be a mount, or a shell's own
    draft = home / f".{real.name[:64]}.{secrets.token_hex(8)}.partial"
    DRAFTS.add(draft)
    try:
        with contextlib.ExitStack() as stack:
            home.mkdir(parents=True, exist_ok=True)
            if last:
                stack.enter_context(locked(draft / "lock"))
            yield draft / "new" if last else draft
            if not last:
                commit(draft, real, overwrite)
            elif home == real:
                for name in sorted(os.listdir(draft / "new"), key=lambda name: name == last):
                    (draft / f"moved {name}").touch()
                    os.rename(draft / "new" / name, real / name)
            else:
                os.rename(draft / "new", real)
    except OSError as error:
        if isinstance(error, FileExistsError) and not overwrite and os.path.lexists(real):
            raise
        raise WriteError(f"Cannot write {destination}: {error.strerror or error}.") from error
    finally:
        discard(draft)


class WriteError(Error):
    """What was there is kept."""


def write_whole(destination: Path, data: bytes, *, overwrite: bool = True, mode: int = 0o666) -> None:
    with replacing(destination, overwrite=overwrite) as draft:
        draft.touch(mode)
        draft.write_bytes(data)


def replace_quietly(destination: Path, data: bytes) -> None:
    """For what only saves work."""
    with contextlib.suppress(WriteError):
        write_whole(destination, data)


def discard(draft: Path) -> None:
    """With whatever it had moved out before it was stopped."""
    with contextlib.suppress(OSError):
        if names_in(draft / "new"):
            for name in names_in(draft):
                if name.startswith("moved "):
                    discard(draft.parent / name.removeprefix("moved "))
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()
    DRAFTS.discard(draft)


def clear_drafts(destination: Path) -> None:
    """Remove what a killed writer of this folder left."""
    real = Path(os.path.realpath(destination))
    for home in (real, real.parent):
        for name in filter(re.compile(rf"\.{re.escape(real.name[:64])}{_DRAFT}").fullmatch, names_in(home)):
            if not (home / name).is_symlink() and not is_held(home / name / "lock"):
                discard(home / name)


def commit(temporary: Path, destination: Path, overwrite: bool = True) -> None:
    """Move a finished file into place, durably."""
    with temporary.open("r+b") as file:
        os.fsync(file.fileno())
    if not overwrite:
        with contextlib.suppress(OSError):  # it fails if the name is taken, or on a disk that has no links
            os.link(temporary, destination)
            return
        if os.path.lexists(destination):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    is_new = not destination.parent.is_dir()
    for last_try in (False, False, True):
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            os.replace(temporary, destination)
            break
        except (FileNotFoundError, FileExistsError):  # a collector took the folder away while it was empty
            if last_try:
                raise
    _sync_folder(destination.parent)
    if is_new:
        _sync_folder(destination.parent.parent)


def _sync_folder(folder: Path) -> None:
    if sys.platform != "win32":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
