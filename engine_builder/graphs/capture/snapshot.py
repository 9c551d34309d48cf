"""Put back whatever a traced run has written to the user's objects."""

import contextvars
import operator
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from engine_builder.graphs.capture.watch import ABSENT, Getter, Watch


class Snapshot:
    """The places of several watches, each with what was in it when it was first seen."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], tuple[Getter, Any, Any]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._absences: dict[int, tuple[Any, set[str]]] = {}
        self.was_disturbed = False

    def add(self, watch: Watch) -> None:
        for getter, places in watch.places.items():
            for owner, key, value in zip(*places, strict=True):
                owner = watch.classes.get(id(owner), owner)
                was_absent = id(owner) in self._absences and key in self._absences[id(owner)][1]
                if not was_absent and id(owner) not in self._containers:
                    self._places.setdefault((id(owner), key), (getter, owner, value))
        for container, contents in zip(watch.containers, watch.contents, strict=True):
            self._containers.setdefault(id(container), (container, contents))
        for namespace, names in zip(watch.namespaces, watch.unused_names, strict=True):
            owner = watch.classes.get(id(namespace), namespace)
            unseen = (name for name in names if (id(owner), name) not in self._places)
            self._absences.setdefault(id(owner), (owner, set()))[1].update(unseen)

    def restore(self, written_names: Collection[str], may_have_written_items: bool) -> list[Any]:
        """Put back what the run may have written, and return the key of each such place.

        Any other change is the work of another thread. That is left as it is, and sets ``was_disturbed``.
        """
        changed: list[Any] = []

        def is_ours(key: Any, values: Any, may_be_ours: bool) -> bool:
            is_ours = may_be_ours or any(isinstance(leaf, FakeTensor | torch.SymInt) for leaf in tree_leaves(values))
            changed.extend([key] * is_ours)
            self.was_disturbed |= not is_ours
            return is_ours

        for container, contents in self._containers.values():
            items = list(container.values() if isinstance(container, dict) else container)
            if not _holds_the_same(container, contents) and is_ours(None, items, may_have_written_items):
                kind: Any = OrderedDict if isinstance(container, OrderedDict) else type(contents)
                kind.clear(container)
                (kind.extend if hasattr(kind, "extend") else kind.update)(container, contents)
        places = [(key, *place) for (_, key), place in self._places.items()]
        for owner, names in self._absences.values():
            places += [(name, type(_namespace(owner)).get, owner, ABSENT) for name in names]
        for key, getter, owner, value in places:
            now = getter(_namespace(owner), key, ABSENT)
            if now is not value and is_ours(key, now, key in written_names or may_have_written_items):
                _put(owner, key, value)
        return changed


def _namespace(owner: Any) -> Any:
    return vars(owner) if isinstance(owner, type) else owner


def _put(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, contextvars.ContextVar):
        owner.set(None if value is ABSENT else value)
    elif isinstance(owner, dict):
        owner.pop(key) if value is ABSENT else dict.__setitem__(owner, key, value)
    elif key is not None:
        delattr(owner, key) if value is ABSENT else setattr(owner, key, value)


def _holds_the_same(container: Any, contents: Any) -> bool:
    if isinstance(contents, set):
        return bool(container == contents)
    if isinstance(contents, dict):
        container, contents = ([*each, *each.values()] for each in (container, contents))
    return len(container) == len(contents) and all(map(operator.is_, container, contents))
