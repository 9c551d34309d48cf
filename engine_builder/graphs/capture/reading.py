"""Look up, for one layer, everything outside its arguments and weights that a traced run has read.

A run leaves ``Reads``: the code that ran, and the names in its lines. Following those names from the layer and from the
code's globals reaches all that the run can have seen. A capture stands for any layer in which they reach equal values.
"""

import builtins
import collections
import contextvars
import enum
import functools
import pathlib
import re
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor

from engine_builder.graphs.capture.fingerprint import Identical, code_digest
from engine_builder.graphs.capture.libraries import builtin_only_computes, has_hidden_state, only_computes
from engine_builder.graphs.capture.module_state import TORCH_HOOKS, ModuleState
from engine_builder.graphs.capture.watch import ABSENT, Watch

_NUMBERS = (int, float, complex, np.number)
_VALUES = (
    *(type(None), str, bytes, range, enum.Enum, re.Pattern, pathlib.PurePath, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, type(...), type(NotImplemented), type(ABSENT)),
)
_CONTAINERS = (dict, list, set, collections.deque)
_CACHED = type(functools.cache(len))
_FUNCTION_HOLDERS = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    _CACHED: ("__wrapped__",),
    slice: ("start", "stop", "step"),
}
_STATEFUL_MODULES = ("builtins", "itertools", "numpy", "weakref", "collections", "operator")
_CALLED_UNNAMED = (
    *("forward", "__call__", "__getattr__", "__iter__", "__len__", "__bool__", "__float__", "__getitem__", "__neg__"),
    *(f"__{way}{name}__" for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for way in ("", "r", "i")),
)
"""Python and torch call these methods without any line that names them."""
_MAX_VALUES = 20_000
_MAX_DEPTH = 100


@dataclass(eq=False)
class Reads:
    """What the lines of one run have named."""

    classes: Collection[type]
    """The classes of the arguments."""
    looked_up_anew: Collection[tuple[int, str]]
    """The attention functions, each by the ``id`` of its namespace and by its name."""
    unwatched_functions: Collection[tuple[str, str]]
    codes: set[str] = field(default_factory=set)
    """The digest of the code of each function that has run."""
    globals: dict[tuple[int, tuple[str, ...]], dict[str, Any]] = field(default_factory=dict)
    """The namespace of each global, by its ``id`` and by a dotted name such as ``("torch", "cat")``."""
    names: set[str] = field(default_factory=lambda: set(_CALLED_UNNAMED))
    """The attributes of anything else."""
    takes_all_attributes: bool = False
    """Whether a line has used ``vars`` or ``__dict__``."""


class Reading:
    """The values that some reads reach from one layer, at one moment."""

    def __init__(self, state: ModuleState, reads: Reads, is_rough: bool = False) -> None:
        """A rough reading leaves out numbers, tensors and items, which a block with side effects keeps changing."""
        self.watch = Watch()
        self.values: list[tuple[Any, Any]] = []
        """Each place's name and something that stands for its value, in an order that all layers share."""
        self.tensors: list[torch.Tensor] = []
        """The tensors that are not among the layer's weights."""
        self.obstacle = ""
        """Why a plan cannot stand for code that has read these."""
        self.cached_codes: set[int] = set()
        """The ``id`` of the code of each function whose results are remembered."""
        self.unread_names: set[str] = set()
        self.builtin_names: set[str] = set()
        self._reads = reads
        self._is_rough = is_rough
        self._hidden = state.hidden_attributes
        self._inputs = {(id(slot.holder), slot.key) for slot in state.weights} | set(reads.looked_up_anew)
        self._inputs |= {(id(vars(state.modules[slot.path])), "scaling") for slot in state.lora_scales}
        self._paths = {id(module): path for path, module in state.modules.items()}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._globals: dict[tuple[int, str], Any] = {}
        self._depth = 0
        for path, module in state.modules.items():
            self.values.append((path, None))
            self._add("class", type(module))
            self._add_entries(vars(module), left_out=self._hidden)
        for cls in (torch.Tensor, *reads.classes):
            self._add("class", cls)
        self._add_globals()
        for slot in state.weights:
            self._add_weight(slot.key, slot.holder.get(slot.key))

    def _add_weight(self, name: str, weight: Any) -> None:
        """The stand-in for a weight has none of the attributes that a program may have given it."""
        if type(weight) in (torch.Tensor, torch.nn.Parameter):
            if attributes := self._reads.names.intersection(vars(weight)):
                self.values.append((name, attributes))
                self.obstacle = f"it reads the attribute {min(attributes)} of its {name}"
            self.watch.absence(vars(weight), self._reads.names - attributes)

    def _add_globals(self) -> None:
        missing: dict[int, tuple[dict[str, Any], set[str]]] = {}
        for (_, (name, *attributes)), namespace in self._reads.globals.items():
            if name not in namespace:
                missing.setdefault(id(namespace), (namespace, set()))[1].add(name)
                self._add(name, getattr(builtins, name, None))
                continue
            value = self._global(namespace, name)
            while attributes and isinstance(value, types.ModuleType):
                name = attributes.pop(0)
                is_computed = name not in vars(value) and hasattr(value, name) and name not in vars(value)
                value = self._computed(value, name) if is_computed else self._global(vars(value), name)
            self._add(name, value)
        for namespace, names in missing.values():
            self.watch.absence(namespace, names)

    def _global(self, namespace: dict[str, Any], name: str) -> Any:
        key = (id(namespace), name)
        if key not in self._globals:
            is_skipped = key in self._inputs or self._is_left_out(namespace.get(name))
            self._globals[key] = None if is_skipped else self.watch.entry(namespace, name)
        return self._globals[key]

    def _computed(self, module: types.ModuleType, name: str) -> Any:
        """A flag of ``torch.backends`` is such an attribute."""
        is_stable = getattr(module, name) is getattr(module, name)
        return self.watch.place(getattr, module, name) if is_stable else getattr(module, name)

    def _is_left_out(self, value: Any) -> bool:
        return self._is_rough and isinstance(value, (*_NUMBERS, torch.Tensor, *_CONTAINERS)) and type(value) is not bool

    def _add_entries(
        self,
        namespace: Mapping[str, Any],
        left_out: Collection[str] = (),
        matters: Callable[[Any], bool] | None = None,
    ) -> None:
        names = self._reads.names
        self.unread_names.update(namespace)
        for name in sorted(names.intersection(namespace).difference(left_out)):
            value = namespace[name]
            if matters and not matters(value):
                self.values.append((name, None))  # It may hide a base class's member.
            elif (id(namespace), name) not in self._inputs:
                self._add(name, value if self._is_left_out(value) else self.watch.entry(namespace, name))
        self.watch.absence(namespace, names.difference(namespace, left_out))

    def _add(self, name: Any, value: Any) -> None:
        if self._is_left_out(value):
            if isinstance(value, _CONTAINERS):  # A cache may be written only once.
                self.values.append((name, self.watch.place(_is_empty, value, None)))
            return
        if isinstance(value, _NUMBERS) and not isinstance(value, enum.Enum):
            self.values.append((name, (type(value), repr(value))))  # NaN is then equal to itself.
        elif isinstance(value, _VALUES):
            self.values.append((name, (type(value), value)))
            if isinstance(value, enum.Enum):
                self._add_class(type(value))
        elif id(value) in self._seen and not isinstance(value, tuple):
            self.values.append((name, self._seen[id(value)][0]))
        elif len(self.values) > _MAX_VALUES or self._depth > _MAX_DEPTH:
            self.obstacle = "it reads more than can be watched"
        else:
            self._seen[id(value)] = (len(self.values), value)
            self._depth += 1
            self._add_object(name, value)
            self._depth -= 1

    def _add_object(self, name: Any, value: Any) -> None:
        cls = type(value)
        if isinstance(value, FakeTensor):  # The run has put it there.
            self.values.append((name, cls))
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self.values.append((name, self.watch.place(_form_of, value, None)))
        elif isinstance(value, type):
            self.values.append((name, value))
            self._add_class(value)
        elif isinstance(value, types.ModuleType):
            self.values.append((name, value))
            self._add_entries(vars(value), matters=lambda member: not isinstance(member, types.ModuleType))
        elif cls is types.FunctionType:
            self._add_function(name, value)
        elif cls is types.MethodType and id(value.__self__) in self._paths:
            self.values.append((name, self._paths[id(value.__self__)]))
            self._add(name, value.__func__)
        elif cls in _FUNCTION_HOLDERS:
            self.values.append((name, cls))
            if cls is _CACHED and hasattr(value.__wrapped__, "__code__"):
                self.cached_codes.add(id(value.__wrapped__.__code__))
            for attribute in _FUNCTION_HOLDERS[cls]:
                self._add(name, getattr(value, attribute))
        elif cls in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._add_builtin(name, value)
        elif cls is contextvars.ContextVar:
            self._add(name, self.watch.place(_value_in_context, value, None))
        elif cls is threading.local:
            for attribute in sorted(self._reads.names.difference(dir(cls))):
                self._add(attribute, self.watch.place(getattr, value, attribute))
        elif cls is weakref.ref:
            self._add(name, value())
        elif isinstance(value, (*_CONTAINERS, tuple, frozenset, types.SimpleNamespace, torch.nn.Module)):
            self._add_instance(name, value)
        elif _is_inert(value):
            self.values.append((name, Identical(value)))
        else:
            self._add_instance(name, value)

    def _add_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if not base.__flags__ & (1 << 8) and base is not object:  # It is not immutable.
                if (key := id(base) + 1) in self._seen:
                    continue
                self._seen[key] = (0, base)
                self._add_entries(self.watch.namespace_of(base), matters=self._matters_in_a_class)

    def _matters_in_a_class(self, member: Any) -> bool:
        """A method that has not run makes no difference. Nor does a slot's descriptor."""
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if type(function) is types.FunctionType:
            return code_digest(function.__code__) in self._reads.codes
        return not isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)

    def _add_function(self, name: Any, function: types.FunctionType) -> None:
        """Each layer may have its own copy of one lambda, so a function is known by its code and what that reads."""
        code = function.__code__
        self.values.append((name, (code, Identical(function.__globals__))))
        if hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable"):
            self.obstacle = f"it calls {function.__name__}, which torch.compile has taken over"
        if code_digest(code) not in self._reads.codes:
            return
        if not only_computes(function.__globals__.get("__name__", "")):
            self.watch.place(getattr, function, "__code__")
            for attribute in ("__defaults__", "__kwdefaults__"):
                if getattr(function, attribute):
                    self._add(f"the defaults of {function.__name__}", self.watch.place(getattr, function, attribute))
            if vars(function).keys() - {"__wrapped__"} or function.__name__ in self._reads.names:
                self._add_entries(vars(function))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
                self._add(
                    variable, value if self._is_left_out(value) else self.watch.place(getattr, cell, "cell_contents")
                )
            except ValueError:  # The variable has no value, so it has not been read.
                continue

    def _add_builtin(self, name: Any, function: Any) -> None:
        owner = function.__self__
        self.values.append((name, function.__qualname__))
        self.builtin_names.add(function.__name__)
        if not isinstance(owner, types.ModuleType | type | None) and type(owner).__name__ != "PyCapsule":
            self._add(name, owner)
        elif builtin_only_computes(function):
            self.values.append((name, function))
        else:
            self.obstacle = f"it calls {function.__name__}, which a plan would not"

    def _add_instance(self, name: Any, value: Any) -> None:
        cls: Any = type(value)
        self.values.append((name, cls))
        if has_hidden_state(cls):
            self.obstacle = f"it uses {name}, which is a {cls.__name__} and may change unseen"
            return
        if isinstance(value, (*_CONTAINERS, tuple, frozenset)):
            self._add_items(name, value)
        if cls.__flags__ & (1 << 8) and cls is not types.SimpleNamespace:
            return
        self._add("class", self.watch.place(_class_of, value, None))
        for slot in sorted(self._reads.names.intersection(dir(cls))):
            is_slot = isinstance(getattr(cls, slot, None), types.MemberDescriptorType)
            if is_slot and not self._is_left_out(getattr(value, slot, None)):
                self._add(slot, self.watch.place(getattr, value, slot))
        self.unread_names.update(dir(cls))
        if isinstance(value, torch.nn.Module):
            self._add_module(value)
        elif hasattr(value, "__dict__"):
            is_a_librarys_container = isinstance(value, Collection) and not isinstance(value, _CONTAINERS)
            if self._reads.takes_all_attributes or is_a_librarys_container:
                self._add(name, vars(value))
            self._add_entries(vars(value))

    def _add_module(self, module: torch.nn.Module) -> None:
        """Add a module that is reached by a way of its own, so that its real weights and hooks are what a run sees."""
        self._add_entries(vars(module), left_out=("forward",) if id(module) in self._paths else ())
        for holder in (module._parameters, module._buffers, module._modules):
            for name in sorted(self._reads.names.intersection(holder)):
                self._add(name, self.watch.entry(holder, name))
            self.unread_names.update(holder)
        for name in TORCH_HOOKS:
            self.watch.size(vars(module)[name])
            self.values.append((name, len(vars(module)[name])))

    def _add_items(self, name: Any, container: Any) -> None:
        items: Iterable[tuple[Any, Any]] = enumerate(container)
        self.values.append((name, len(container)))
        if isinstance(container, _CONTAINERS):
            self.watch.items(container)
        if isinstance(container, dict):
            items = container.items() if isinstance(container, collections.OrderedDict) else dict.items(container)
        elif isinstance(container, set | frozenset):
            items = enumerate(sorted(container, key=repr))
        for key, item in list(items):
            if isinstance(container, dict):
                self._add(name, key)
            # An equal object could take this one's place, and then change.
            if isinstance(container, dict | list) and not isinstance(item, (*_NUMBERS, *_VALUES)):
                self.watch.place(dict.get if isinstance(container, dict) else _item_at, container, key)
            self._add(name, item)


def _is_inert(value: Any) -> bool:
    """Say whether this is one of a library's own objects that holds nothing of the user's, such as an operator."""
    cls = type(value)
    if cls is object or isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType | np.ufunc):
        return True
    return only_computes(cls.__module__) and not cls.__module__.lstrip("_").startswith(_STATEFUL_MODULES)


def _class_of(value: Any, *_: Any) -> type:
    return type(value)


def _value_in_context(variable: contextvars.ContextVar[Any], *_: Any) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def _is_empty(container: Collection[Any], *_: Any) -> bool:
    return not container


def _item_at(items: list[Any], index: int, _: Any) -> Any:
    return items[index]


def _form_of(tensor: torch.Tensor, *_: Any) -> Hashable:
    return _one_of((type(tensor), tensor.dtype, tuple(tensor.shape), tensor.requires_grad))


@functools.lru_cache(4096)
def _one_of(form: Hashable) -> Hashable:
    """Return the same object for equal forms, since a watch compares by identity."""
    return form
