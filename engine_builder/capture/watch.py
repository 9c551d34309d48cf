"""Notice, in a few microseconds, whether any of some hundred places in memory has changed."""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

ABSENT: Any = type("Absent", (), {})()
"""This stands for the value of a place that does not exist."""
Getter = Callable[[Any, Any, Any], Any]
"""This takes an owner, a key and a default, as ``getattr`` does."""


class Watch:
    """Some places and what was in them. Each kind is checked by a loop that runs in C."""

    def __init__(self) -> None:
        self._places: dict[Getter, tuple[list[Any], list[Any], list[Any]]] = {}
        self._classes: dict[int, type] = {}
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._namespaces: list[Mapping[str, Any]] = []
        self._namespace_sizes: list[int] = []
        self._unused_names: list[Collection[str]] = []

    def place(self, getter: Getter, owner: Any, key: Any) -> Any:
        """Return what is in a place, which must stay the very same object."""
        value = getter(owner, key, ABSENT)
        owners, keys, values = self._places.setdefault(getter, ([], [], []))
        owners.append(owner)
        keys.append(key)
        values.append(value)
        return value

    def entry(self, namespace: Mapping[str, Any], key: Any) -> Any:
        return self.place(dict.get if isinstance(namespace, dict) else types.MappingProxyType.get, namespace, key)

    def namespace_of(self, cls: type) -> Mapping[str, Any]:
        """Return a class's own attributes, in a form that ``undo`` can write to."""
        namespace = vars(cls)
        self._classes[id(namespace)] = cls
        return namespace

    def contents(self, container: Any) -> None:
        """Watch a dictionary, list, set or deque. An item may be replaced by an equal one."""
        self._containers.append(container)
        kind = next(kind for kind in (dict, list, set, collections.deque) if isinstance(container, kind))
        self._contents.append(kind(container))

    def size(self, container: Collection[Any]) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def absence(self, namespace: Mapping[str, Any], names: Collection[str]) -> None:
        """Watch for any of these names to appear. They are looked for only when the namespace has another size."""
        self._namespaces.append(namespace)
        self._namespace_sizes.append(len(namespace))
        self._unused_names.append(names)

    def is_current(self) -> bool:
        try:
            for getter, (owners, keys, values) in self._places.items():
                if not all(map(operator.is_, map(getter, owners, keys, itertools.repeat(ABSENT)), values)):
                    return False
            if self._containers != self._contents or list(map(len, self._sized)) != self._sizes:
                return False
        except (LookupError, RuntimeError, ValueError):  # A list is shorter, or holds another tensor.
            return False
        sizes = list(map(len, self._namespaces))
        if sizes != self._namespace_sizes:
            if any(each.keys() & names for each, names in zip(self._namespaces, self._unused_names, strict=True)):
                return False
            self._namespace_sizes = sizes
        return True

    def undo(self) -> str:
        """Put back what was there. Return the name of an attribute or a variable that had changed, if any had."""
        changed = []
        for container, contents in zip(self._containers, self._contents, strict=True):
            if not _holds_the_same(container, contents):
                kind = type(contents)
                kind = collections.OrderedDict if isinstance(container, collections.OrderedDict) else kind
                kind.clear(container)
                (kind.extend if hasattr(kind, "extend") else kind.update)(container, contents)
        for getter, places in self._places.items():
            for owner, key, value in zip(*places, strict=True):
                if getter(owner, key, ABSENT) is not value:
                    changed.append(key)
                    self._put(owner, key, value, is_attribute=getter is getattr)
        for namespace, names in zip(self._namespaces, self._unused_names, strict=True):
            for name in namespace.keys() & names:
                changed.append(name)
                self._put(namespace, name, ABSENT, is_attribute=False)
        return next((name for name in changed if isinstance(name, str) and name != "cell_contents"), "")

    def _put(self, owner: Any, key: Any, value: Any, is_attribute: bool) -> None:
        if is_attribute or id(owner) in self._classes:
            target = self._classes.get(id(owner), owner)
            with contextlib.suppress(AttributeError):
                delattr(target, key) if value is ABSENT else setattr(target, key, value)
        elif value is ABSENT:
            del owner[key]
        elif isinstance(owner, dict):
            owner[key] = value


def _holds_the_same(container: Any, contents: Any) -> bool:
    if isinstance(contents, set):
        return bool(container == contents)
    if isinstance(contents, dict):
        container, contents = ([*each, *each.values()] for each in (container, contents))
    return len(container) == len(contents) and all(map(operator.is_, container, contents))
