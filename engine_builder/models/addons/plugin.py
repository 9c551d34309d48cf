"""Read plugin files. Their declarations are parsed and not run, so that a cache hit imports nothing."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, Memo, no_memo, read_at_most, sha256_of
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.registry import PARTS
from engine_builder.models.spec import Spec

MAX_PLUGIN_BYTES = 1_000_000


class Library(msgspec.Struct, frozen=True):
    """A shared library that a plugin needs."""

    path: Path
    sha256: str


class Plugin(msgspec.Struct, frozen=True):
    """A plugin's source code, and what it declares in ``PARTS`` and ``LIBRARIES``."""

    path: Path
    source: bytes
    parts: tuple[str, ...]
    libraries: tuple[Library, ...]
    imports: tuple[str, ...] = ()
    """The digest of each of the user's own files that it imports, directly or not."""

    @property
    def digests(self) -> list[str]:
        """The digests of the source code, then of each library, and then of what it imports."""
        return [hashlib.sha256(self.source).hexdigest(), *(library.sha256 for library in self.libraries), *self.imports]


def read_plugin(name: str, memo: Memo) -> Plugin:
    """Read and check a plugin file without running it."""
    path = Path(name).expanduser().absolute()
    try:
        source = read_at_most(path, MAX_PLUGIN_BYTES, "Python file for --plugin")
        body = ast.parse(source).body
        parts = _read_constant(body, "PARTS", PARTS)
        library_names = _read_constant(body, "LIBRARIES", ())
        imports = tuple(map(sha256_of, sorted(_imported_files(body, path.parent, set()))))
        libraries = tuple(_hash_library(path.parent / library_name, memo) for library_name in library_names)
    except OSError as error:
        raise InputError(f"Plugin {name}: cannot read {error.filename}: {error.strerror}.") from error
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f"Plugin {name} must be Python, in which PARTS and LIBRARIES are plain lists of text: {error}"
        ) from error
    unknown_parts = set(parts) - set(PARTS)
    if unknown_parts:
        raise InputError(f"Plugin {name}: PARTS has {unknown_parts.pop()!r}, and the parts are: {', '.join(PARTS)}.")
    if not any(isinstance(node, ast.FunctionDef) and node.name == "rewrite" for node in body):
        raise InputError(f"Plugin {name} must define rewrite(graph, part).")
    return Plugin(path, source, parts, libraries, imports)


def _read_constant(body: list[ast.stmt], name: str, default: tuple[str, ...]) -> tuple[str, ...]:
    """Return the list of strings that the module last assigns to this name, or the default if it assigns none."""
    for node in reversed(body):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and target.id == name:
                return msgspec.convert(ast.literal_eval(node.value), tuple[str, ...])
    return default


def _imported_files(body: list[ast.stmt], folder: Path, found: set[Path]) -> set[Path]:
    """Add the files of the modules that this code imports to ``found``, leaving out those that pip installed."""
    installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
    names = set()
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    for name in {name.partition(".")[0] for name in names} - {"engine_builder", *sys.stdlib_module_names}:
        module = PathFinder.find_spec(name, [str(folder), *sys.path])
        if module is None:
            continue
        places = [Path(place) for place in module.submodule_search_locations or [str(module.origin)]]
        for place in places:
            if "site-packages" in place.parts or any(map(place.is_relative_to, installed)):
                continue
            for file in set(place.rglob("*.py") if place.is_dir() else [place]) - found:
                found.add(file)
                if file.suffix == ".py":
                    _imported_files(ast.parse(file.read_bytes()).body, folder, found)
    return found


def _hash_library(path: Path, memo: Memo) -> Library:
    return Library(path, memo("sha256", [FileState.of(path)], str, lambda: sha256_of(path)))


def check_plugins_have_engines(spec: Spec, checkpoint: Checkpoint, parts_in_torch: Iterable[str]) -> None:
    """Check that no plugin is for a part that runs in torch. A plugin rewrites graphs, and such a part has none."""
    for part in parts_in_torch:
        for name in spec.plugins:
            part_kind = checkpoint.networks[part].KIND or part
            if part_kind in read_plugin(str(name), no_memo).parts:
                raise InputError(f"--plugin {name} changes {part}, which has no engine. Add it to --parts.")
