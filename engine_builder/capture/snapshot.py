"""Put back whatever a traced run has written to the user's objects."""

import collections
import contextvars
import operator
from typing import Any

from engine_builder.capture.watch import ABSENT, Getter, Watch


class Snapshot:
    """The places of several watches, each with what was in it when it was first seen."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], tuple[Getter, Any, Any]] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._absences: dict[int, tuple[Any, set[str]]] = {}

    def add(self, watch: Watch) -> None:
        for getter, places in watch.places.items():
            for owner, key, value in zip(*places, strict=True):
                owner = watch.classes.get(id(owner), owner)
                if id(owner) not in self._absences or key not in self._absences[id(owner)][1]:
                    self._places.setdefault((id(owner), key), (getter, owner, value))
        for container, contents in zip(watch.containers, watch.contents, strict=True):
            self._containers.setdefault(id(container), (container, contents))
        for namespace, names in zip(watch.namespaces, watch.unused_names, strict=True):
            owner = watch.classes.get(id(namespace), namespace)
            unseen = (name for name in names if (id(owner), name) not in self._places)
            self._absences.setdefault(id(owner), (owner, set()))[1].update(unseen)

    def restore(self) -> list[Any]:
        """Put back what was there, and return the key of each place that had changed."""
        changed: list[Any] = []
        for container, contents in self._containers.values():
            if not _holds_the_same(container, contents):
                changed.append(None)
                kind: Any = (
                    collections.OrderedDict if isinstance(container, collections.OrderedDict) else type(contents)
                )
                kind.clear(container)
                (kind.extend if hasattr(kind, "extend") else kind.update)(container, contents)
        for (_, key), (getter, owner, value) in self._places.items():
            if getter(vars(owner) if isinstance(owner, type) else owner, key, ABSENT) is not value:
                changed.append(key)
                _put(owner, key, value)
        for owner, names in self._absences.values():
            for name in names.intersection(vars(owner) if isinstance(owner, type) else owner):
                changed.append(name)
                _put(owner, name, ABSENT)
        return changed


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
