"""Keep loaded engines in memory between requests."""

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from engine_builder.bundle.read import BundleSource
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.core.files import FileState
from engine_builder.engines import Engines, EngineSource
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.placement import GpuMemory
from engine_builder.generation.selection import Selection
from engine_builder.model.locate import file_states
from engine_builder.resolve.memory_verdict import RESERVED_BYTES, WAYS
from engine_builder.spec import Spec

if TYPE_CHECKING:
    from engine_builder.generation.any_model.loaded import LoadedPipeline
    from engine_builder.generation.any_model.selection import PipelineSelection
    from engine_builder.pipelines.loaded import Loaded


class _Entry(NamedTuple):
    loaded: "Loaded"
    file_states: Mapping[Path, FileState]
    """This is the state that the model's files had when they were loaded."""


class _PipelineEntry(NamedTuple):
    loaded: "LoadedPipeline"
    pixels: int
    """The model is known to have room for this many pixels in one call."""


class LoadedModels(GpuMemory):
    """A least-recently-used cache of loaded engines and pipelines, which share the GPU's memory.

    Only the worker thread loads and closes them.
    """

    def __init__(self, runtime: str, max_loaded: int) -> None:
        self._runtime = runtime
        self._max_loaded = max_loaded
        self._entries: dict[object, _Entry | _PipelineEntry] = {}
        """The least recently used entry comes first."""
        self._available_bytes: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def available_bytes(self, index: int) -> int | None:
        """Return the most memory that the GPU has had free with no model loaded, as any model can be closed.

        What is free now would not do: a model would lose its place to its own weights, or to a build's trial.
        """
        if not self._entries or index not in self._available_bytes:
            free_bytes = self.free_bytes(index)
            if free_bytes is None:
                return None
            self._available_bytes[index] = max(free_bytes, self._available_bytes.get(index, 0))
        return self._available_bytes[index]

    def make_room(self, index: int, needed_bytes: int) -> None:
        """Close the GPU's least recently used models until this much of its memory is free."""
        for key in self._keys_on(index) if needed_bytes else ():
            if (self.free_bytes(index) or 0) >= needed_bytes + RESERVED_BYTES:
                return
            self._entries.pop(key).loaded.close()

    def _keys_on(self, index: int) -> list[object]:
        return [
            key
            for key, entry in self._entries.items()
            if (entry.loaded if isinstance(entry, _Entry) else entry.loaded.plans).spec.device == index
        ]

    def close_all_but_latest(self) -> bool:
        """Leave the memory to the model that was used last, and say whether any other was loaded."""
        had_others = len(self._entries) > 1
        self._keep_at_most(1)
        return had_others

    def load(self, engines: Engines, selection: Selection | None = None) -> "Loaded":
        """Return the engines in loaded form. Swappable plans that are loaded already are given this model's weights.

        Give the ``selection`` that returned the engines, if it may have left out parts that the GPU has no room for.
        """
        spec = engines.spec
        source = engines.source
        plan_keys = tuple(engine.key for engine in engines.values())
        bundle_folder = source.folder if isinstance(source, BundleSource) else None
        key = (plan_keys, spec.device, bundle_folder, None if spec.swappable else spec.identity, _stand_ins(selection))
        current_states = file_states(spec.identity)

        entry = self._entries.pop(key, None)
        assert not isinstance(entry, _PipelineEntry)
        if entry is not None and _is_stale(entry, spec, current_states):
            entry.loaded.close()
            entry = None
        if entry is None:
            self._keep_at_most(self._max_loaded - 1)
            if selection:
                self.make_room(spec.device, selection.placement.needed_bytes)
            loaded = engines.load(self._runtime, eager=True)
            if selection:
                loaded = selection.with_stand_ins(loaded)
        else:
            loaded = entry.loaded
            if spec.swappable:
                self._entries[key] = entry  # The plans stay in the cache even if the swap fails.
                _swap(loaded, spec, source)
        self._entries[key] = _Entry(loaded, current_states)
        return loaded

    def load_pipeline(self, selection: "PipelineSelection", params: Parameters, report: Reporter) -> "LoadedPipeline":
        """Return a model that runs in its stock pipeline. It is loaded once, whatever LoRAs its requests name.

        It is loaded again only if an image is so large that more of the model must leave the GPU.
        """
        key = selection.load_key
        pixels = math.prod(params.size) * min(selection.spec.batch, params.count)
        entry = self._entries.pop(key, None)
        if isinstance(entry, _PipelineEntry):
            loaded = entry.loaded
            self._entries[key] = entry  # It stays loaded even if a LoRA is refused.
            needed = selection.placement_for(loaded.pipe, params, self) if pixels > entry.pixels else loaded.placement
            if WAYS.index(needed.way) <= WAYS.index(loaded.placement.way):
                self._entries[key] = _PipelineEntry(loaded, max(pixels, entry.pixels))
                loaded.placement.explain(report)
                loaded.use_loras(selection.spec.loras, report)
                return loaded
            self._entries.pop(key).loaded.close()
        self._keep_at_most(self._max_loaded - 1)
        loaded = selection.load(params, self)
        self._entries[key] = _PipelineEntry(loaded, pixels)
        return loaded

    def _keep_at_most(self, count: int) -> None:
        """Close the least recently used entries until no more than this many are left."""
        while len(self._entries) > count:
            oldest_key = next(iter(self._entries))
            self._entries.pop(oldest_key).loaded.close()

    def tokenizers(self, spec: Spec) -> dict[str, Any] | None:
        """Return the tokenizers of the spec's model, if it is loaded and its files have not changed."""
        for entry in list(self._entries.values()):
            if isinstance(entry, _PipelineEntry):
                continue
            if entry.loaded.spec.identity == spec.identity and entry.file_states == file_states(spec.identity):
                return entry.loaded.tokenizers()
        return None

    def close(self) -> None:
        while self._entries:
            _, entry = self._entries.popitem()
            entry.loaded.close()


def _stand_ins(selection: Selection | None) -> Hashable:
    """Describe the parts that run without an engine, since no plan's key tells them from those of another model."""
    if selection is None or selection.placement.way == "resident":
        return None
    return selection.spec.precision, tuple(selection.checkpoint.networks.items())


def _is_stale(entry: _Entry, spec: Spec, current_states: Mapping[Path, FileState]) -> bool:
    """Say whether a loaded model or bundle was replaced under its own name.

    A swap would not be enough then, as its tokenizer or a part that runs in torch may be new too.
    """
    if entry.loaded.spec.identity == spec.identity:
        return entry.file_states != current_states
    return any(current_states.get(path, state) != state for path, state in entry.file_states.items())


def _swap(loaded: "Loaded", spec: Spec, source: EngineSource) -> None:
    """Give loaded swappable plans the weights that a request names."""
    if not isinstance(source, BundleSource):
        loaded.swap_to(spec, source.open_with_weights(spec, DISCARD), DISCARD)
    elif loaded.spec != spec:
        # The source that was loaded has checked the digests of the bundle's weights. This one would read them again.
        loaded.swap_to(spec, None, DISCARD)
