"""The translations of torch's operators, by name.

Each is a function of a ``Writer``, the ``Result`` that torch gives, and the operator's own arguments in order. It
returns a value, or an ``Operand`` that still has to be reshaped. It
raises ``NotImplementedError`` for a use that it does not cover, which torch then runs between two plans. torch spells
out many other operators in terms of these.
"""

from collections.abc import Callable
from typing import Any

import torch

from engine_builder.graphs.capture.operators import arithmetic, complex_numbers, creation, layers, rearranging

REARRANGING_OPERATORS = rearranging.OPERATORS
"""These only move elements, so they apply to each part of a complex tensor by itself."""
OPERATORS: dict[str, Callable[..., Any]] = {
    **arithmetic.OPERATORS,
    **creation.OPERATORS,
    **layers.OPERATORS,
    **rearranging.OPERATORS,
}
COMPLEX_OPERATORS = complex_numbers.OPERATORS
PRODUCTS = frozenset(layers.PRODUCTS)
RESHAPING = rearranging.RESHAPING
VIEWS = frozenset({*rearranging.VIEWS, "getitem", "view_as_complex", "view_as_real", "dropout"})
"""A plan does these as part of whichever kernel reads their result."""
ELEMENTWISE = frozenset({*arithmetic.ELEMENTWISE, *rearranging.UNCHANGING, "dropout"})
_BOOKKEEPING = ("sym_", "_assert", "_local_scalar_dense", "item")


def operator_name(target: Any) -> str:
    """Return an operator's name without its overload, such as ``add`` for ``aten.add.Tensor``."""
    if getattr(target, "namespace", None) == "aten":
        return str(target.overloadpacket.__name__)
    return "getitem" if getattr(target, "__name__", "") == "getitem" else str(target)


def is_translatable(target: Any) -> bool:
    name = operator_name(target)
    if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
        return False
    return name in OPERATORS or name in COMPLEX_OPERATORS or name.startswith(_BOOKKEEPING)
