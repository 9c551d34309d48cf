"""Files: which one this is, reading one as JSON, and writing one whole or not at all."""

import contextlib
import hashlib
import json
import os
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from engine_builder.core.errors import InputError

T = TypeVar("T")
LARGEST_CONFIG = 16_000_000


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileState(msgspec.Struct, frozen=True, array_like=True):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "FileState":
        status = os.stat(path)
        return FileState(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def settled(self) -> bool:
        """File times move in ticks, of up to 2 s. Within the current tick, a second write would go unseen."""
        tick = 2e9 if self.mtime_ns % 1_000_000_000 == 0 else 5e7
        return abs(time.time_ns() - max(self.mtime_ns, self.ctime_ns)) > tick


class Remember(Protocol):
    """Returns ``compute()``, or what it gave before for the same question about the same files."""

    def __call__(self, question: Any, files: Sequence[FileState], kind: type[T], compute: Callable[[], T]) -> T: ...


def forget(question: Any, files: Sequence[FileState], kind: type[T], compute: Callable[[], T]) -> T:
    return compute()


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path as it was typed, made to mean the same from any folder. Symlinks are not followed."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_CONFIG:
            raise InputError(f"{path} is over {LARGEST_CONFIG} bytes, so it is not a config.")
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return config


def read_config(path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    config = read_json(path)
    try:
        return parse(config)
    except (InputError, msgspec.ValidationError, TypeError) as error:
        raise InputError(f"{path} describes an unsupported architecture: {error}.") from error


def commit(temporary: Path, destination: Path) -> None:
    """Move a finished file into place, durably."""
    with temporary.open("r+b") as file:
        os.fsync(file.fileno())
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


def replace_quietly(destination: Path, data: bytes) -> None:
    """For what only saves work: written whole if it can be, and otherwise not at all."""
    temporary = destination.with_name(f"{destination.name}.{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(data)
            os.replace(temporary, destination)
        finally:
            temporary.unlink(missing_ok=True)
