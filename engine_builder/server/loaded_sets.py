"""The engines that stay in memory between requests. One thread uses it."""

from typing import TYPE_CHECKING, Any

from engine_builder.api import Engines
from engine_builder.bundle.read import Bundle
from engine_builder.spec import Spec

if TYPE_CHECKING:
    from engine_builder.pipelines.loaded import Loaded


class LoadedSets:
    def __init__(self, runtime: str, most: int) -> None:
        self._runtime = runtime
        self._most = most
        self._loaded: dict[object, Loaded] = {}

    def __len__(self) -> int:
        return len(self._loaded)

    def load(self, engines: Engines) -> "Loaded":
        """Swappable plans that are here already get the new weights. The least recently used make room first."""
        spec = engines.spec
        swaps = engines.spec.swappable and not isinstance(engines, Bundle)
        place = (tuple(engine.key for engine in engines.values()), spec.device, None if swaps else spec.identity)
        if place not in self._loaded:
            while len(self._loaded) >= self._most:
                self._loaded.pop(next(iter(self._loaded))).close()
            self._loaded[place] = engines.load(self._runtime)
            return self._loaded[place]
        loaded = self._loaded[place] = self._loaded.pop(place)
        if swaps:  # with the same names too, as a file may have been replaced
            loaded._swap_to(spec)
        return loaded

    def tokenizers(self, spec: Spec) -> dict[str, Any] | None:
        for loaded in self._loaded.values():
            if loaded.spec.identity == spec.identity:
                return loaded.tokenizers()
        return None

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()
