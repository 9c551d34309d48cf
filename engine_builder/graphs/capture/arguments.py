"""Take a call's arguments apart into the values that a plan takes and those that are baked into it.

The *leaves* are the tensors and the integers from 2 up, since such an integer is often a length. Everything else goes
into the *structure*, which is compared on every call. torch's own pytrees are too slow for that, and they would need a
global registration for each class that hides tensors, such as a cache of keys and values.
"""

import enum
import re
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.attention import Intercepted
from engine_builder.graphs.capture.libraries import has_hidden_state

Structure = tuple[Any, ...]
"""This is ``(class, value)`` for a baked value, and ``(class, keys, children)`` for a container."""
Leaf = Any
Entries = MutableMapping[Any, Any]
"""A dictionary, a list by its indices, or the attributes of an object."""

_TENSOR: Structure = (torch.Tensor,)
_LENGTH: Structure = (int,)
_BAKED_CLASSES = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, Intercepted})
_MAX_DEPTH = 8


class _Again:
    """``(_Again, index)`` is the structure of an object that has been met before."""


class Flattened:
    """The leaves and structure of a value."""

    __slots__ = ("_indices", "_is_call", "_is_leaf", "is_spent", "leaves", "objects", "structure")

    def __init__(
        self, value: Any, is_call: bool = True, is_leaf: Callable[[Any], bool] | None = None, known: Sequence[Any] = ()
    ) -> None:
        """In a call, integers are leaves too, and a tensor that is given twice is one leaf.

        ``is_leaf`` picks further values to be leaves. ``known`` are the objects of the call whose result this is.
        """
        self._is_leaf = is_leaf
        self._is_call = is_call
        self.leaves: list[Leaf] = []
        self.objects = list(known)
        """Each tensor, list, dictionary and object with attributes. A block may change any of them."""
        self._indices = {id(each): index for index, each in enumerate(known)}
        self.structure = self._flatten(value, 0)
        self.is_spent = False

    def give_up(self, leaves: Sequence[int], places: Sequence[tuple[int, Any]]) -> None:
        """Drop every reference to these leaves, and empty the entries that held them. The call cannot be made again."""
        self.is_spent = True
        for index in leaves:
            self.objects[self._indices[id(self.leaves[index])]] = self.leaves[index] = None
        for index, key in places:
            entries_of(self.objects[index])[key] = None

    def _flatten(self, value: Any, depth: int) -> Structure:
        cls = type(value)
        is_leaf = isinstance(value, torch.Tensor) or (self._is_leaf and self._is_leaf(value))
        if cls in _BAKED_CLASSES and not is_leaf:
            if cls is int and value >= 2 and self._is_call:
                self.leaves.append(value)
                return _LENGTH
            return cls, value
        keys = None
        if depth > _MAX_DEPTH:
            raise _UnreadableError(cls)
        if is_leaf or cls is list or not isinstance(value, tuple | list | slice | enum.Enum):
            index = self._indices.setdefault(id(value), len(self.objects))
            if index < len(self.objects) and (self._is_call or not is_leaf):
                return _Again, index
            self.objects.append(value)
        if is_leaf:
            self.leaves.append(value)
            return _TENSOR
        if isinstance(value, tuple | list):
            children = value
        elif cls is slice:
            children = (value.start, value.stop, value.step)
        elif isinstance(value, enum.Enum):
            return cls, value
        else:
            mapping = entries_of(value)
            keys = tuple(mapping)
            children = list(mapping.values())
        return cls, keys, tuple([self._flatten(child, depth + 1) for child in children])


class _UnreadableError(CaptureError):
    def __init__(self, cls: type) -> None:
        super().__init__(f"a {cls.__name__}, which a plan cannot take")


def entries_of(value: Any) -> Entries:
    if isinstance(value, dict | list):
        return value  # type: ignore[return-value]
    cls: Any = type(value)
    if not callable(value) and not has_hidden_state(cls) and not isinstance(value, set | frozenset | deque):
        if hasattr(value, "__dict__"):
            attributes: Entries = vars(value)
            return attributes
        if cls.__base__ is object and getattr(value, "__slots__", None):
            return _Slots(value)
    raise _UnreadableError(cls)


class _Slots(Entries):
    """The attributes of an object that keeps them in ``__slots__``."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._owner.__slots__ if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def flatten_call(parameter_names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flattened:
    """Flatten a call's arguments, or raise an error that names the one that cannot be flattened."""
    try:
        return Flattened((args, kwargs))
    except _UnreadableError:
        for name, value in (*zip(parameter_names, args, strict=False), *kwargs.items()):
            try:
                Flattened(((value,),))
            except _UnreadableError as error:
                raise CaptureError(f"its argument {name} holds {error}") from None
        raise


def unflatten(structure: Structure, leaves: Iterator[Leaf], objects: list[Any] | None = None) -> Any:
    """Build a value from its structure and its leaves. ``objects`` is extended as ``Flattened.objects`` is."""
    objects = [] if objects is None else objects
    if len(structure) == 1:
        leaf = next(leaves)
        if structure[0] is not int:
            objects.append(leaf)
        return leaf
    if len(structure) == 2:
        return objects[structure[1]] if structure[0] is _Again else structure[1]
    cls, keys, children = structure
    if keys is None and cls is not list:
        items = [unflatten(child, leaves, objects) for child in children]
        return cls(*items) if cls is slice or hasattr(cls, "_fields") else cls(items)
    objects.append(value := cls.__new__(cls))
    if keys is None:
        value += [unflatten(child, leaves, objects) for child in children]
        return value
    mapping = entries_of(value)
    for key, child in zip(keys, children, strict=True):
        mapping[key] = unflatten(child, leaves, objects)
    return value


def classes_in(structure: Structure) -> Iterator[type]:
    """Yield the class of each container and object."""
    if len(structure) == 3:
        yield structure[0]
        for child in structure[2]:
            yield from classes_in(child)


def leaf_names(parameter_names: list[str], call: Structure) -> list[str]:
    """Name each leaf of a call after the argument that it lies in, as in ``image_rotary_emb_0``."""
    names: dict[str, None] = {}
    for path, structure in _walk_call(parameter_names, call):
        if len(structure) == 1:
            name = re.sub(r"\W", "_", path, flags=re.ASCII)
            names[f"{name}_{len(names)}_" if name in names else name] = None
    return list(names)


def differing_argument(parameter_names: list[str], first: Structure, second: Structure) -> str | None:
    """Return the name of a baked value in which two calls differ, if there is one."""
    first_values = dict(_walk_call(parameter_names, first))
    second_values = dict(_walk_call(parameter_names, second))
    for path in first_values | second_values:
        if first_values.get(path) != second_values.get(path):
            return path
    return None


def _walk_call(parameter_names: list[str], call: Structure) -> Iterator[tuple[str, Structure]]:
    (_, _, positional), (_, keywords, keyword_values) = call[2]
    for index, structure in enumerate(positional):
        yield from _walk(parameter_names[index] if index < len(parameter_names) else f"argument_{index}", structure)
    for keyword, structure in zip(keywords, keyword_values, strict=True):
        yield from _walk(keyword, structure)


def _walk(path: str, structure: Structure) -> Iterator[tuple[str, Structure]]:
    if len(structure) < 3:
        yield path, structure
        return
    _, keys, children = structure
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _walk(f"{path}_{key}", child)
