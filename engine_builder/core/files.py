"""Find files, tell whether one has changed, and read the small ones such as configs."""

import difflib
import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgspec

from engine_builder.core.errors import InputError, UnsupportedModelError, explaining_missing_packages, with_context

T = TypeVar("T")
WEIGHT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
MAX_CONFIG_BYTES = 16_000_000
_MAX_YAML_BYTES = 1_000_000
_SPECIAL_FILES = {
    stat.S_IFIFO: "a named pipe",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
}
_COARSE_TICK_NS = 2e9
_FINE_TICK_NS = 5e7


def check_is_not_special(path: Path) -> None:
    """Refuse a pipe, a socket or a device, which might never open or never end. Other faults show when it is opened."""
    try:
        description = _SPECIAL_FILES.get(stat.S_IFMT(os.stat(path).st_mode))
    except (OSError, ValueError):
        return
    if description:
        raise UnsupportedModelError(f"{path} is {description}, not a file.")


def sha256_of(path: Path) -> str:
    check_is_not_special(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class FileState(msgspec.Struct, frozen=True, array_like=True):
    """What ``stat`` says of a file. While this stays the same, the contents are taken to be the same too."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "FileState":
        status = os.stat(path)
        return FileState(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def is_settled(self) -> bool:
        """Say whether the last write is old enough that another one would change the state.

        File times move in ticks of up to 2 s. Within the current tick, a second write would go unseen.
        """
        has_whole_seconds = self.mtime_ns % 1_000_000_000 == 0
        tick = _COARSE_TICK_NS if has_whole_seconds else _FINE_TICK_NS
        return abs(time.time_ns() - max(self.mtime_ns, self.ctime_ns)) > tick


class Memo(Protocol):
    """A cache of answers about files.

    A call returns ``compute()``, or the earlier answer to the same question about the same files. ``kind`` is the type
    of the answer.
    """

    def __call__(self, question: Any, files: Sequence[FileState], kind: type[T], compute: Callable[[], T]) -> T: ...


def no_memo(question: Any, files: Sequence[FileState], kind: type[T], compute: Callable[[], T]) -> T:
    """Compute the answer every time. This is the ``Memo`` that remembers nothing."""
    return compute()


def absolute(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` and make the path absolute, so that it means the same from any folder. Symlinks are not followed."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def as_utf8(name: str) -> str:
    """Escape whatever is not valid UTF-8. A file's name need not be valid, but JSON must be."""
    return name.encode(errors="backslashreplace").decode()


def list_folder(folder: Path) -> list[str]:
    """Return the sorted names in a folder, or an empty list if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def folder_fault(folder: Path) -> str | None:
    """Say why the files in a folder cannot be reached, or return None if they can."""
    try:
        os.scandir(folder).close()
        os.stat(os.path.join(folder, os.curdir))  # A folder may let its names be listed, and not let it be entered.
    except OSError as error:
        return str(error.strerror)
    return None


def walk_files(top: Path, is_leaf: Callable[[Path], bool] = lambda folder: False) -> Iterator[Path]:
    """Yield every file under ``top``, in order of name. A folder that ``is_leaf`` accepts is yielded and not entered.

    So is a folder that cannot be read. Links are followed, but no folder is entered twice. Hidden names are left out.
    """
    visited = set()
    stack = [top]
    while stack:
        path = stack.pop()
        if not os.path.isdir(path) or folder_fault(path) or is_leaf(path):
            yield path
            continue
        real_path = os.path.realpath(path)
        if real_path not in visited:
            visited.add(real_path)
            stack += [path / name for name in reversed(list_folder(path)) if not name.startswith(".")]


def nearest_path(typed: str) -> str | None:
    """Return the existing path that is spelled most like this one, or None if none is near."""
    path = Path()
    for name in Path(typed).expanduser().parts:
        if not os.path.lexists(path / name):
            entries = list_folder(path)
            by_spelling = {entry: entry for entry in entries}
            by_spelling |= {os.path.splitext(entry)[0]: entry for entry in entries}  # The suffix may be left out.
            matches = difflib.get_close_matches(name[:255], by_spelling, n=1, cutoff=0.8)
            if not matches:
                return None
            name = by_spelling[matches[0]]
        path /= name
    return str(path) if os.path.exists(path) else None


def read_at_most(path: Path, max_bytes: int, description: str) -> bytes:
    """Read a whole file, or raise ``InputError`` if it is too long to be what ``description`` says.

    A pipe or a device has no size to ask for, so the limit is applied while reading.
    """
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise InputError(f"{path} is over {max_bytes // 10**6} MB, so it is not a {description}.")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """Read a config file that must hold a JSON object."""
    check_is_not_special(path)
    try:
        config = json.loads(read_at_most(path, MAX_CONFIG_BYTES, "config"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return config


def _yaml_beside(path: Path) -> Path | None:
    """Find a model's original config, which UIs keep beside it under the same name."""
    for suffix in (".yaml", ".yml"):
        if os.path.isfile(path.with_suffix(suffix)):
            return path.with_suffix(suffix)
    return None


def read_model_params(path: Path) -> dict[str, Any]:
    """Return ``model.params`` from the YAML config beside this file, or an empty dict if there is none."""
    yaml_path = _yaml_beside(path)
    if yaml_path is None:
        return {}
    with explaining_missing_packages():
        import yaml
    try:
        config = yaml.safe_load(read_at_most(yaml_path, _MAX_YAML_BYTES, "config"))
        return dict(config["model"]["params"])
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{yaml_path} is not valid YAML: {error}") from error
    except (KeyError, TypeError):
        return {}  # The file holds some other program's notes.


def read_config(path: Path, parse: Callable[[dict[str, Any]], T]) -> T:
    """Read a JSON config and parse it, naming the file in any error."""
    return parse_config(read_json(path), parse, path)


def parse_config(config: dict[str, Any], parse: Callable[[dict[str, Any]], T], path: Path) -> T:
    """Parse a config that was read from ``path``, naming that file in any error."""
    try:
        return parse(config)
    except (InputError, msgspec.ValidationError, TypeError) as error:
        raise with_context(error, f"{path} describes an unsupported architecture: {error}.") from error


Folder = str | os.PathLike[str] | None
