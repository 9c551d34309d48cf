"""The symbolic lengths of a traced call: which axes may vary, and under what conditions the graph is right."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch

from engine_builder.core.errors import CaptureError
from engine_builder.models.networks.shapes import BATCH

Length = Any
"""A sympy expression of the axes. It is a sympy integer if the length is fixed."""
SymbolicShape = tuple[Length, ...]
_DIVISIONS = ("FloorDiv", "CleanDiv")
_SMALLEST_SYMBOL = 2
"""torch takes every symbol to be at least this, without recording a condition."""


class VaryingLengthError(Exception):
    """A translation needs a fixed number where these axes appear."""

    def __init__(self, axes: set[sympy.Symbol]) -> None:
        self.axes = axes


def fixed(number: Any) -> Any:
    """Return a length or a scale as a plain number. If it has axes, the graph is translated again with those fixed."""
    number = sympy.sympify(number)
    if number.free_symbols:
        raise VaryingLengthError(number.free_symbols)
    return int(number) if number.is_Integer else float(number)


class Lengths:
    """Turns the tracer's symbols into axes that are named after the arguments, so that equal graphs get equal names."""

    def __init__(
        self,
        leaves: Mapping[str, torch.Tensor],
        real_ranks: Sequence[int],
        attention_rows: Sequence[Any],
        has_images: bool,
        idle_conditions: Collection[Any],
    ) -> None:
        """``leaves`` are the tracer's tensors by name. A complex one has a last axis beyond its ``real_ranks``."""
        self._leaves = leaves
        self._attention_rows = attention_rows
        self._shape_env = next(iter(leaves.values())).fake_mode.shape_env  # type: ignore[attr-defined]
        self._replacements: dict[sympy.Symbol, Length] = {}
        self._conditions = self._traced_conditions(idle_conditions)
        symbolic: list[Any] = [
            each for leaf in leaves.values() for each in leaf.shape if isinstance(each, torch.SymInt)
        ]
        self._traced = {self._shape_env.replace(each.node.expr): each.node.hint for each in symbolic if has_images}
        self._tie_equal_lengths()
        self._tie_equal_factors()
        self._tie_batches()
        if has_images:
            self._tie_halved_lengths()
        else:
            self.fix(self._channels(real_ranks))
        self._name_axes()
        for expression in (*self.conditions, *(length for shape in self.shapes for length in shape)):
            if not expression.free_symbols <= set(self.axes):
                raise CaptureError("the shapes of its tensors depend on their values")

    @property
    def shapes(self) -> list[SymbolicShape]:
        """The shape of each leaf."""
        return [self.shape_of(tensor) for tensor in self._leaves.values()]

    @property
    def axes(self) -> list[sympy.Symbol]:
        return list(dict.fromkeys(length for shape in self.shapes for length in shape if length.is_Symbol))

    @property
    def conditions(self) -> set[Any]:
        """The graph is right only for lengths that meet all of these."""
        return {condition.xreplace(self._replacements) for condition in self._conditions} - {sympy.true}

    def fix(self, axes: Collection[sympy.Symbol]) -> None:
        """Fix these axes at the lengths that they were traced with."""
        for tensor in self._leaves.values():
            for length in tensor.shape:
                if self.of(length) in axes:
                    self._replace(self.of(length), sympy.Integer(length.node.hint))  # type: ignore[attr-defined]

    def of(self, length: Any) -> Length:
        """Return the expression for a number, which may be one of the tracer's symbolic ones."""
        if isinstance(length, torch.SymInt | torch.SymFloat | torch.SymBool):
            expression = sympy.sympify(self._shape_env.replace(length.node.expr))
            return sympy.sympify(self._with_fixed_patches(expression).xreplace(self._replacements))
        return sympy.sympify(length)

    def _with_fixed_patches(self, length: Length) -> Length:
        """torch writes the side of a patch as ``height // (height // 2)``, and TensorRT needs a fixed channel count."""
        for part in sympy.preorder_traversal(length) if self._traced else ():
            if type(part).__name__ in _DIVISIONS and part.args[1].free_symbols:
                value = sympy.sympify(part.xreplace({old: sympy.Integer(new) for old, new in self._traced.items()}))
                if value.is_Integer:
                    if (condition := sympy.Eq(part, value)) not in self._conditions:
                        self._conditions.append(condition)
                    return self._with_fixed_patches(length.xreplace({part: value}))
        return length

    def shape_of(self, tensor: torch.Tensor) -> SymbolicShape:
        return tuple(self.of(length) for length in tensor.shape)

    def _traced_conditions(self, left_out: Collection[Any]) -> list[Any]:
        env = self._shape_env
        conditions = [guard.expr for guard in env.guards if guard.expr not in left_out]
        conditions += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        for symbol, bounds in env.var_to_range.items():
            if bounds.lower.is_Integer and bounds.lower > _SMALLEST_SYMBOL:
                conditions.append(symbol >= bounds.lower)
            if bounds.upper.is_Integer:
                conditions.append(symbol <= bounds.upper)
        return [env.replace(condition) for condition in conditions]

    def _replace(self, symbol: sympy.Symbol, length: Length) -> None:
        self._replacements = {old: new.xreplace({symbol: length}) for old, new in self._replacements.items()}
        self._replacements[symbol] = length

    def _tie_equal_lengths(self) -> None:
        """Where the tracer has only asserted that a symbol equals a sum of others, put that sum in its place."""
        for condition in self._conditions:
            condition = condition.xreplace(self._replacements)
            if not isinstance(condition, sympy.Eq):
                continue
            difference = sympy.factor(condition.lhs - condition.rhs)
            sums = [factor for factor in sympy.Mul.make_args(difference) if factor.is_Add]
            if len(sums) != 1 or not difference.is_polynomial():
                continue
            for symbol in sorted(sums[0].free_symbols, key=str):
                formula = sympy.expand(symbol - sums[0] * sums[0].coeff(symbol))
                if symbol not in formula.free_symbols and formula.is_positive:
                    self._replace(symbol, formula)
                    break

    def _tie_halved_lengths(self) -> None:
        """An encoder's frame cache has sides such as ``height // 2``, which must grow and shrink with the image's."""
        of_image = {symbol for length in self.shapes[0] for symbol in length.free_symbols}
        for condition in self._conditions * 2:  # One side may be known only from a later condition.
            condition = condition.xreplace(self._replacements)
            if isinstance(condition, sympy.Eq):
                difference = condition.lhs - condition.rhs
                for symbol in difference.free_symbols - of_image:
                    formula = sympy.expand(symbol - difference * difference.coeff(symbol))
                    if formula.free_symbols <= of_image:
                        self._replace(symbol, formula)

    def _tie_equal_factors(self) -> None:
        """Where two products are equal factor by factor, as frames times patches may be, take them to stay so.

        Otherwise no factor could grow without the others, and a plan would take only one size.
        """
        for condition in self._conditions:
            condition = condition.xreplace(self._replacements)
            if not isinstance(condition, sympy.Eq) or not (condition.lhs.is_Mul and condition.rhs.is_Mul):
                continue
            lengths: list[Any] = [length for tensor in self._leaves.values() for length in tensor.shape]
            hints = {self.of(each): each.node.hint for each in lengths if isinstance(each, torch.SymInt)}
            by_length = sorted(hints, key=hints.__getitem__)
            left, right = ([each for each in by_length if each in side.args] for side in condition.args)
            if [hints[each] for each in left] == [hints[each] for each in right]:
                for pair in zip(left, right, strict=True):
                    kept, replaced = sorted(pair, key=by_length.index)
                    if replaced.is_Symbol and replaced != kept:
                        self._replace(replaced, kept)

    def _batch(self) -> Any:
        """Return the tracer's length of the batch, which is what attention takes it to be.

        Failing that, it is the first axis of the first tensor that holds tokens.
        """
        of_attention = (rows for rows in self._attention_rows if self.of(rows).is_Atom)
        of_leaves = (tensor.shape[0] for tensor in self._leaves.values() if tensor.ndim >= 3)
        return next(itertools.chain(of_attention, of_leaves), 1)

    def _tie_batches(self) -> None:
        """Take a first axis to be the batch if it is as long, and if some condition concerns them both."""
        batch = self.of(self._batch())
        for tensor in self._leaves.values():
            rows = self.of(tensor.shape[0]) if tensor.ndim else batch
            if rows == batch or not (rows.is_Symbol and batch.is_Symbol):
                continue
            are_related = any({rows, batch} <= condition.free_symbols for condition in self.conditions)
            if are_related and tensor.shape[0].node.hint == self._batch().node.hint:  # type: ignore[attr-defined]
                self._replace(rows, batch)

    def _channels(self, real_ranks: Sequence[int]) -> set[sympy.Symbol]:
        """Return each symbol that only ever counts channels, such as the width of rotary embeddings.

        No weight ties such a length down, but it never changes, and TensorRT fuses less if it might.
        """
        channels = set()
        others = set()
        for tensor, rank in zip(self._leaves.values(), real_ranks, strict=True):
            for axis, length in enumerate(self.shape_of(tensor)):
                if tensor.is_floating_point() and axis == rank - 1 > 0 and length.is_Symbol:
                    channels.add(length)
                else:
                    others |= length.free_symbols
        return channels - others

    def _name_axes(self) -> None:
        names: dict[sympy.Symbol, str] = {}
        if self.of(self._batch()).is_Symbol:
            names[self.of(self._batch())] = BATCH
        for name, tensor in self._leaves.items():
            for axis, length in enumerate(self.shape_of(tensor)):
                if length.is_Symbol:
                    names.setdefault(length, f"{name}_axis{axis}")
        for symbol, name in names.items():
            self._replace(symbol, sympy.Symbol(name, integer=True, positive=True))


def evaluate(expression: Any, axes: Mapping[str, int]) -> Any:
    """Return the value of a length or of a condition when the axes have these lengths."""
    return expression.xreplace({symbol: sympy.Integer(axes[symbol.name]) for symbol in expression.free_symbols})


def as_dims(shape: SymbolicShape) -> tuple[int | str, ...]:
    """Write a shape as a plan's ``Tensor`` has it."""
    return tuple(int(length) if length.is_Integer else _formula(length) for length in shape)


def _formula(length: Length) -> str:
    if length.is_Symbol or length.is_Integer:
        return str(length)
    operands = sorted(length.args, key=str) if length.is_Add or length.is_Mul else length.args
    texts = [_formula(operand) if operand.is_Atom else f"({_formula(operand)})" for operand in operands]
    if length.is_Add or length.is_Mul:
        return (" + " if length.is_Add else " * ").join(texts)
    if length.is_Pow and length.exp.is_Integer and length.exp > 0:
        return " * ".join(texts[:1] * int(length.exp))
    if type(length).__name__ in _DIVISIONS:
        return " // ".join(texts)
    raise CaptureError(f"one of its tensors has the length {length}, which a plan cannot declare")
