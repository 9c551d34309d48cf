"""The engines that stay in memory between requests. One thread uses it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_builder.api import Engines
from engine_builder.bundle.read import Bundle
from engine_builder.checkpoints.download import Needs
from engine_builder.checkpoints.hub import Repository
from engine_builder.core.files import FileState, absolute
from engine_builder.model import locate
from engine_builder.spec import Spec, map_paths

if TYPE_CHECKING:
    from engine_builder.pipelines.loaded import Loaded


class LoadedSets:
    def __init__(self, runtime: str, most: int) -> None:
        self._runtime = runtime
        self._most = most
        self._loaded: dict[object, tuple[Loaded, object]] = {}
        """Each with the state of its model's files."""

    def __len__(self) -> int:
        return len(self._loaded)

    def load(self, engines: Engines) -> "Loaded":
        """Swappable plans that are here already get the new weights. The least recently used make room first."""
        spec = engines.spec
        swaps = spec.swappable and not isinstance(engines, Bundle)
        place = (tuple(engine.key for engine in engines.values()), spec.device, None if swaps else spec.identity)
        files = _files_of(spec)
        loaded, before = self._loaded.pop(place, (None, None))
        if loaded is not None and loaded.spec.identity == spec.identity and files != before:
            loaded.close()  # it was replaced under its own name, and its tokenizer or a part in torch may have been too
            loaded = None
        if loaded is None:
            while len(self._loaded) >= self._most:
                self._loaded.pop(next(iter(self._loaded)))[0].close()
            loaded = engines.load(self._runtime, eager=True)
        elif swaps:
            self._loaded[place] = loaded, before
            loaded._swap_to(spec)
        self._loaded[place] = loaded, files
        return loaded

    def tokenizers(self, spec: Spec) -> dict[str, Any] | None:
        for loaded, files in self._loaded.values():
            if loaded.spec.identity == spec.identity and files == _files_of(spec):
                return loaded.tokenizers()
        return None

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1][0].close()


def _files_of(spec: Spec) -> dict[Path, FileState]:
    """Every file that opening this model may read: a folder's, two levels deep, and a file's configs beside it."""
    paths: list[Path] = []

    def note(name: str, text: str) -> str:
        source = locate(spec.identity) if name == "model" else absolute(text)
        path = source.snapshot(Needs()) if isinstance(source, Repository) else source
        if path and path.is_dir():
            paths.extend((*path.glob("*"), *path.glob("*/*")))
        elif path:
            paths.extend((path, *map(path.with_suffix, (".yaml", ".yml")), *path.parent.glob("*config.json")))
        return text

    map_paths(spec, note)
    return {path: FileState.of(path) for path in paths if os.path.isfile(path)}
