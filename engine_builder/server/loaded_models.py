"""Keep loaded models in memory between requests."""

from collections.abc import Hashable
from typing import Any

from engine_builder.generation.load import load
from engine_builder.generation.model import LoadedModel, OpenedModel, Placement
from engine_builder.generation.place import GpuMemory
from engine_builder.models.spec import Spec
from engine_builder.runtime.memory_verdict import RESERVED_BYTES


class LoadedModels(GpuMemory):
    """A least-recently-used cache of loaded models, which share the GPU's memory.

    Only the worker thread loads and closes them.
    """

    def __init__(self, max_loaded: int) -> None:
        self._max_loaded = max_loaded
        self._models: dict[Hashable, LoadedModel] = {}
        """The least recently used comes first."""
        self._available_bytes: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._models)

    def available_bytes(self, index: int) -> int | None:
        """Return the most memory that the GPU has had free with no model loaded, as any model can be closed.

        What is free now would not do: a model would lose its place to its own weights, or to a build's trial.
        """
        if not self._models or index not in self._available_bytes:
            free_bytes = self.free_bytes(index)
            if free_bytes is None:
                return None
            self._available_bytes[index] = max(free_bytes, self._available_bytes.get(index, 0))
        return self._available_bytes[index]

    def load(self, model: OpenedModel, placement: Placement) -> LoadedModel:
        """Return the model in loaded form. One that is in memory with other weights or LoRAs is changed into it."""
        key = model.load_key(placement)
        if loaded := self._models.pop(key, None):
            self._models[key] = loaded  # It stays loaded even if a LoRA is refused.
            if loaded.switch_to(model, placement):
                return loaded
            self._models.pop(key).close()
        self._keep_at_most(self._max_loaded - 1)
        self._make_room(model.spec.device, placement.needed_bytes)
        self._models[key] = load(model, placement)
        return self._models[key]

    def _make_room(self, index: int, needed_bytes: int) -> None:
        """Close the GPU's least recently used models until this much of its memory is free."""
        for key in [key for key, loaded in self._models.items() if loaded.gpu == index and needed_bytes]:
            if (self.free_bytes(index) or 0) < needed_bytes + RESERVED_BYTES:
                self._models.pop(key).close()

    def _keep_at_most(self, count: int) -> None:
        while len(self._models) > count:
            self._models.pop(next(iter(self._models))).close()

    def close_all_but_latest(self) -> bool:
        """Leave the memory to the model that was used last, and say whether any other was loaded."""
        had_others = len(self._models) > 1
        self._keep_at_most(1)
        return had_others

    def tokenizers(self, spec: Spec) -> dict[str, Any] | None:
        """Return the tokenizers of the spec's model, if it is loaded and its files have not changed."""
        return next(filter(None, (loaded.tokenizers_of(spec) for loaded in list(self._models.values()))), None)

    def close(self) -> None:
        self._keep_at_most(0)
