"""Translate a traced graph into a sketch, one operator at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.dtypes import plan_type
from engine_builder.graphs.capture.lengths import Lengths, SymbolicShape
from engine_builder.graphs.capture.operators import (
    COMPLEX_OPERATORS,
    ELEMENTWISE,
    OPERATORS,
    REARRANGING_OPERATORS,
    operator_name,
)
from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value


class UntranslatedError(Exception):
    """A node uses its operator in a way that has no translation, so torch must run it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Translation:
    """The operands of one piece's nodes."""

    def __init__(self, writer: Writer, inputs: Mapping[Node, Value], literals: Mapping[Node, torch.Tensor]) -> None:
        self._writer = writer
        self._literals = literals
        self._operands: dict[Node, Any] = {
            node: Operand(value, writer.lengths.shape_of(node.meta["val"])) for node, value in inputs.items()
        }

    def translate(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Operand]:
        """Add the nodes' steps to the sketch, and return the outputs."""
        for node in nodes:
            try:
                self._operands[node] = self._translate_node(node)
            except NotImplementedError:
                raise UntranslatedError(node) from None
        return [self._operands[node] for node in outputs]

    def _operand(self, node: Node) -> Any:
        if node in self._operands:
            return self._operands[node]
        return self._literal(node) if node in self._literals else number_of(node, self._writer.lengths)

    def _translate_node(self, node: Node) -> Any:
        traced: Any = node.meta["val"]
        name = operator_name(node.target)
        if name == "getitem":
            pieces, index = node.args
            return self._operands[pieces][index]  # type: ignore[index]
        arguments = torch.fx.node.map_arg(_in_schema_order(node), self._operand)
        tensors = list(traced) if isinstance(traced, tuple | list) else [traced]
        results = [Result(self._writer.lengths.shape_of(tensor), plan_type(tensor.dtype)) for tensor in tensors]
        shapes = [result.shape for result in results]
        if name in ELEMENTWISE and (unshaped_arguments := _before_reshapes(arguments)):
            arguments = unshaped_arguments
            results = [results[0]._replace(shape=_operands_in(arguments)[0].shape)]
        parts = self._apply(name, results, arguments, tensors[0].is_complex())
        operands = list(map(self._in_shape, map(_as_operand, parts, results), shapes))
        return operands if isinstance(traced, tuple | list) else operands[0]

    def _in_shape(self, operand: Operand, shape: SymbolicShape) -> Operand:
        if operand.shape == shape:
            return operand
        imaginary = operand.imaginary and self._writer.reshape(operand.imaginary, shape)
        return Operand(self._writer.reshape(operand.value, shape), shape, imaginary, None if imaginary else operand)

    def _apply(self, name: str, results: list[Result], arguments: Any, is_complex: bool) -> list[tuple[Any, ...]]:
        """Apply an operator. Return the real part of each result, with its imaginary part if it has one."""

        def apply(operator: Callable[..., Any], arguments: Any) -> list[Any]:
            values = operator(self._writer, results[0], *arguments)
            return values if isinstance(values, list) else [values]

        has_complex_operand = any(operand.imaginary for operand in _operands_in(arguments))
        if not is_complex and not has_complex_operand and name in OPERATORS:
            return [(value,) for value in apply(OPERATORS[name], arguments)]
        if name in COMPLEX_OPERATORS:
            return apply(COMPLEX_OPERATORS[name], arguments)
        if name not in REARRANGING_OPERATORS or not is_complex or not has_complex_operand:
            raise NotImplementedError("on complex numbers")
        imaginary_arguments = torch.fx.node.map_aggregate(arguments, _imaginary_part)
        return list(zip(apply(OPERATORS[name], arguments), apply(OPERATORS[name], imaginary_arguments), strict=True))

    def _literal(self, node: Node) -> Operand:
        """Translate a tensor that the block's code writes out."""
        tensor = self._literals[node]
        numbers = tuple((tensor if tensor.is_floating_point() else tensor.long()).flatten().tolist())
        shape = self._writer.lengths.shape_of(tensor)
        return Operand(
            self._writer.reshape(self._writer.sketch.constant(numbers, plan_type(tensor.dtype)), shape), shape
        )


def _before_reshapes(arguments: list[Any]) -> list[Any] | None:
    """Return the arguments with each tensor as it was before its reshape, if they all had one shape then as now."""
    operands = _operands_in(arguments)
    shapes = {(operand.shape, operand.unshaped and operand.unshaped.shape) for operand in operands}
    if len(shapes) > 1 or not operands[0].unshaped:
        return None
    return [argument.unshaped if isinstance(argument, Operand) else argument for argument in arguments]


def _as_operand(parts: tuple[Value | Operand, ...], result: Result) -> Operand:
    shape = parts[0].shape if isinstance(parts[0], Operand) else result.shape
    real, *imaginary = (part.value if isinstance(part, Operand) else part for part in parts)
    unpadded = parts[0].unpadded if isinstance(parts[0], Operand) and not imaginary else None
    return Operand(real.to(result.dtype), shape, next(iter(imaginary), None), unpadded=unpadded)


def number_of(node: Node, lengths: Lengths) -> Any:
    """Return a length, or a number that is worked out from lengths, as Python's own type if it is fixed."""
    number = lengths.of(node.meta["val"])
    if not number.free_symbols <= set(lengths.axes):
        raise CaptureError(f"it reads a number from a tensor, with the operator {node.target}")
    if number.free_symbols:
        return number
    return int(number) if number.is_Integer else float(number)


def _in_schema_order(node: Node) -> list[Any]:
    """Return every argument of an operator by position, with the defaults filled in."""
    arguments = list(node.args)
    for parameter in node.target._schema.arguments[len(arguments) :]:  # type: ignore[union-attr]
        arguments.append(node.kwargs.get(parameter.name, parameter.default_value))
    return arguments


def _operands_in(arguments: Sequence[Any]) -> list[Operand]:
    nested = [argument if isinstance(argument, list | tuple) else [argument] for argument in arguments]
    return [item for items in nested for item in items if isinstance(item, Operand)]


def _imaginary_part(argument: Any) -> Any:
    if isinstance(argument, Operand) and argument.imaginary:
        return Operand(argument.imaginary, argument.shape)
    return argument
