"""Notice, in a few microseconds, whether any of some hundred places in memory has changed."""

import collections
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
        self.places: dict[Getter, tuple[list[Any], list[Any], list[Any]]] = {}
        self.classes: dict[int, type] = {}
        self.containers: list[Any] = []
        self.contents: list[Any] = []
        self._ordered: list[Any] = []
        self._orders: list[tuple[Any, ...]] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self.namespaces: list[Mapping[str, Any]] = []
        self._namespace_sizes: list[int] = []
        self.unused_names: list[Collection[str]] = []

    def place(self, getter: Getter, owner: Any, key: Any) -> Any:
        """Return what is in a place, which must stay the very same object."""
        value = getter(owner, key, ABSENT)
        owners, keys, values = self.places.setdefault(getter, ([], [], []))
        owners.append(owner)
        keys.append(key)
        values.append(value)
        return value

    def entry(self, namespace: Mapping[str, Any], key: Any) -> Any:
        return self.place(dict.get if isinstance(namespace, dict) else types.MappingProxyType.get, namespace, key)

    def namespace_of(self, cls: type) -> Mapping[str, Any]:
        """Return a class's own attributes, in a form that a ``Snapshot`` can write to."""
        namespace = vars(cls)
        self.classes[id(namespace)] = cls
        return namespace

    def items(self, container: Any, is_ordered: bool = True) -> None:
        """Watch a dictionary, list, set or deque. An item may be replaced by an equal one."""
        self.containers.append(container)
        kind = next(kind for kind in (dict, list, set, collections.deque) if isinstance(container, kind))
        self.contents.append(kind(container))
        if kind is dict and is_ordered:
            self._ordered.append(container)
            self._orders.append(tuple(container))

    def size(self, container: Collection[Any]) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def absence(self, namespace: Mapping[str, Any], names: Collection[str]) -> None:
        """Watch for any of these names to appear. They are looked for only when the namespace has another size."""
        self.namespaces.append(namespace)
        self._namespace_sizes.append(len(namespace))
        self.unused_names.append(names)

    def is_current(self) -> bool:
        try:
            for getter, (owners, keys, values) in self.places.items():
                if not all(map(operator.is_, map(getter, owners, keys, itertools.repeat(ABSENT)), values)):
                    return False
            if self.containers != self.contents or list(map(len, self._sized)) != self._sizes:
                return False
            if list(map(tuple, self._ordered)) != self._orders:
                return False
        except (LookupError, RuntimeError, ValueError):  # A list is shorter, or holds another tensor.
            return False
        sizes = list(map(len, self.namespaces))
        if sizes != self._namespace_sizes:
            if any(each.keys() & names for each, names in zip(self.namespaces, self.unused_names, strict=True)):
                return False
            self._namespace_sizes = sizes
        return True
