"""Write a capture as plain data, and read it back.

Reading imports nothing and evaluates no text. It makes only the records that are listed here, sympy's expressions and
tensors, and otherwise refers by name to classes and operators that the process has already.
"""

import dataclasses
import enum
import functools
import operator
import sys
from collections.abc import Iterable
from typing import Any

import msgspec
import sympy
import torch

from engine_builder.graphs.capture.arguments import classes_in
from engine_builder.graphs.capture.attention import HostValue
from engine_builder.graphs.capture.capture import BlockCall, Capture, EagerWork, baked_into_graph, new_reads
from engine_builder.graphs.capture.fingerprint import UnportableError, class_name, module_of
from engine_builder.graphs.capture.reading import Reading, Reads
from engine_builder.graphs.capture.shape_rules import Buffer, ShapeRules
from engine_builder.graphs.capture.steps import Attention, Call, Linear, Piece, Register, Submodule
from engine_builder.graphs.capture.tracing import Effects
from engine_builder.models.networks.block import Block
from engine_builder.plans.roofline import Work

_RECORDS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (Piece, Call, Register, Submodule, Linear, Attention, Effects, ShapeRules, Buffer, EagerWork, Work)
}
_CONTAINERS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_CONSTANTS = {
    "getitem": operator.getitem,
    "reshape": torch.reshape,
    "NoneType": type(None),
    **{
        name: value
        for name, value in vars(torch).items()
        if type(value) in (torch.dtype, torch.layout, torch.memory_format)
    },
}
_CONSTANT_NAMES = {id(value): name for name, value in _CONSTANTS.items()}
_OF_THIS_PROCESS = ("baked", "reads", "values_read")
_SYMPY_MODULES = ("sympy.core.", "sympy.logic.", "sympy.functions.elementary.", "torch.utils._sympy.functions")


class _StoredReads(msgspec.Struct):
    classes: list[str]
    codes: list[str]
    globals: list[tuple[str | None, tuple[str, ...]]]
    """The name of a module, or None for ``sys.modules``, and a dotted name in it."""
    names: list[str]
    takes_all_attributes: bool


def encode_reads(reads: Reads) -> bytes:
    places = []
    for (_, dotted), namespace in reads.globals.items():
        if (module := module_of(namespace)) is None and namespace is not sys.modules:
            raise UnportableError
        places.append((module, dotted))
    classes = list(map(class_name, reads.classes))
    stored = _StoredReads(classes, sorted(reads.codes), places, sorted(reads.names), reads.takes_all_attributes)
    return msgspec.msgpack.encode(stored)


def decode_reads(data: bytes, call: BlockCall) -> Reads:
    """Raise ``LookupError`` if the run has read a module or a class that this process lacks."""
    stored = msgspec.msgpack.decode(data, type=_StoredReads)
    reads = new_reads(call)
    reads.classes = [_find_class(name, reads.classes) for name in stored.classes]
    reads.codes, reads.names = set(stored.codes), set(stored.names)
    reads.takes_all_attributes = stored.takes_all_attributes
    for module, dotted in stored.globals:
        namespace: Any = sys.modules if module is None else vars(sys.modules[module])
        reads.globals[id(namespace), dotted] = namespace
    return reads


def encode_capture(capture: Capture, call: BlockCall) -> bytes:
    """Raise ``UnportableError`` if it holds anything that could not be read back."""
    fields = {name: value for name, value in vars(capture).items() if name not in _OF_THIS_PROCESS}
    return msgspec.msgpack.encode(_Codec(call).encode(fields))


def decode_capture(data: bytes, call: BlockCall, reads: Reads, reading: Reading) -> Capture:
    fields = _Codec(call).decode(msgspec.msgpack.decode(data))
    capture = Capture(**fields, baked=baked_into_graph(call), reads=reads, values_read=reading.values)
    for structure in (capture.effects.structure, *(step.structure for step in capture.steps if type(step) is Call)):
        _check_structure(structure)
    return capture


def _check_structure(structure: Any) -> None:
    """``unflatten`` calls the class of a sequence."""
    if len(structure) == 3:
        cls, keys, children = structure
        if keys is None and not issubclass(cls, tuple | list | slice):
            raise TypeError(f"{cls} is no sequence")
        for child in children:
            _check_structure(child)


def _find_class(name: str, at_hand: Iterable[type] = ()) -> type:
    """A class that is ``at_hand`` need not be in its module."""
    for cls in at_hand:
        if class_name(cls) == name:
            return cls
    module, _, path = name.rpartition(":")
    found: Any = sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    if not isinstance(found, type):
        raise LookupError(name)
    return found


class _Codec:
    """Anything but a plain value becomes a list that starts with its kind."""

    def __init__(self, call: BlockCall) -> None:
        self._classes = set(classes_in(call.structure))
        lender = call.tracing.lender
        host_values = (*call.tracing.attention(), *(lender.host_values if lender else ()))
        self._host_values = {(module_of(each.namespace), each.name): each for each in host_values}

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in (str, int, bool, float, bytes, type(None)):
            return value
        if isinstance(value, sympy.Basic):
            return ["sympy", _encode_expression(value)]
        if cls in _CONTAINERS.values():
            items = list(map(self.encode, value))
            return [cls.__name__, *(sorted(items, key=repr) if isinstance(value, set | frozenset) else items)]
        if cls is dict:
            return ["dict", *map(self.encode, value.items())]
        if cls in _RECORDS.values():
            fields = value if isinstance(value, tuple) else [vars(value)[f.name] for f in dataclasses.fields(value)]
            return [cls.__name__, *map(self.encode, fields)]
        if cls is Block:
            return ["Block", msgspec.msgpack.encode(value)]
        if cls is torch.Tensor:
            data = value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
            return ["tensor", self.encode(value.dtype), list(value.shape), data]
        reference = self._reference_to(value)
        try:
            found = self.decode(reference)
        except LookupError:
            raise UnportableError from None
        if not (found.namespace is value.namespace if isinstance(value, HostValue) else found == value):
            raise UnportableError
        return reference

    def _reference_to(self, value: Any) -> list[Any]:
        if id(value) in _CONSTANT_NAMES:
            return ["constant", _CONSTANT_NAMES[id(value)]]
        if isinstance(value, HostValue):
            return ["host", module_of(value.namespace), value.name]
        if isinstance(value, type):
            return ["class", class_name(value)]
        if isinstance(value, enum.Enum):
            return ["member", class_name(type(value)), value.name]
        if isinstance(value, torch._ops.OpOverload):
            return ["operator", *str(value).split(".")]
        if isinstance(value, torch.device):
            return ["device", str(value)]
        raise UnportableError

    def decode(self, data: Any) -> Any:
        if type(data) is not list:
            return data
        kind, *parts = data
        if kind == "sympy":
            return _decode_expression(parts[0])
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(self.decode, parts))
        if kind in _RECORDS:
            return _RECORDS[kind](*map(self.decode, parts))
        match data:
            case ["dict", *items]:
                return dict(map(self.decode, items))
            case ["Block", bytes(fields)]:
                return msgspec.msgpack.decode(fields, type=Block)
            case ["tensor", dtype, shape, bytes(values)]:
                with torch.inference_mode(False):
                    as_bytes = torch.tensor(list(values), dtype=torch.uint8, device="cpu")
                    return as_bytes.view(self.decode(dtype)).reshape(shape)
            case ["constant", name]:
                return _CONSTANTS[name]
            case ["host", module, name]:
                return self._host_values[module, name]
            case ["class", name]:
                return _find_class(name, self._classes)
            case ["member", name, member] if issubclass(cls := _find_class(name), enum.Enum):
                return cls[member]
            case ["operator", namespace, name, overload]:
                found = getattr(getattr(getattr(torch.ops, namespace, None), name, None), overload, None)
                if isinstance(found, torch._ops.OpOverload):
                    return found
            case ["device", name]:
                return torch.device(name)
        raise LookupError(kind)


@functools.lru_cache(1024, typed=True)
def _encode_expression(expression: Any) -> bytes:
    if expression.is_Symbol:
        parts = ["symbol", expression.name]
    elif expression.is_Rational:
        parts = ["rational", expression.p, expression.q]
    elif expression.is_Float:
        parts = ["float", float(expression)]
    else:
        parts = [class_name(type(expression)), *map(_encode_expression, expression.args)]
    data = msgspec.msgpack.encode(parts)
    try:
        if _decode_expression(data) == expression:
            return data
    except LookupError:
        pass
    raise UnportableError


@functools.lru_cache(1024)
def _decode_expression(data: bytes) -> Any:
    match msgspec.msgpack.decode(data):
        case ["symbol", str(name)]:
            return sympy.Symbol(name, integer=True, positive=True)
        case ["rational", int(numerator), int(denominator)]:
            return sympy.Rational(numerator, denominator)
        case ["float", float(number)]:
            return sympy.Float(number)
        case [str(name), *operands] if name.startswith(_SYMPY_MODULES) and issubclass(_find_class(name), sympy.Basic):
            return _find_class(name)(*map(_decode_expression, operands))
    raise LookupError("it is no expression")
