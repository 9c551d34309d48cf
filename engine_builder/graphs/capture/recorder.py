"""Record the operators that some code calls on tensors that have no values, as a graph that changes nothing in place.

``torch.export`` would do that too, but it switches off cuDNN and patches ``torch.nn.Module`` for the whole process. A
dispatch mode acts on one thread only.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.in_place import View, with_view_replaced, without_writing
from engine_builder.graphs.capture.operators import is_translatable, operator_name

_ATEN = torch.ops.aten
_decompositions = functools.cache(_core_aten_decompositions_post_autograd)


@dataclass(eq=False)
class _Traced:
    """What is known about one tensor."""

    tensor: torch.Tensor
    node: Node
    view: View | None = None
    base: "_Traced | None" = None
    """The tensor that owns its memory, if it is a view."""
    version: int = 0
    """How often that memory had been written when ``node`` was made."""


def number() -> None:
    """This is the target of a node whose value is worked out from lengths."""


class Recorder(TorchDispatchMode):
    """The graph of one run. Each node has its result in ``meta["val"]``."""

    def __init__(self, check_cancel: Callable[[], None]) -> None:
        super().__init__()
        self.graph = Graph()
        self.literals: dict[Node, torch.Tensor] = {}
        """The tensors that the code writes out."""
        self.held: dict[Node, torch.Tensor] = {}
        """The real tensors that the code has found by itself, which become further inputs."""
        self.operators_conditions: set[Any] = set()
        """What torch has assumed inside its operators, as opposed to what the code has asked."""
        self._check_cancel = check_cancel
        self._shapes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self._fake_mode = FakeTensorMode(shape_env=self._shapes)
        self._traced: dict[int, _Traced] = {}
        self._input_ids: set[int] = set()
        self._fakes: dict[int, torch.Tensor] = {}
        self._first_error: Exception | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In inference mode, an operator such as ``linear`` arrives whole."""
        with torch.inference_mode(), enable_python_dispatcher(), self._fake_mode, self:
            yield
        if self._first_error:  # The code has caught it, and gone a way that it would not go with real tensors.
            raise self._first_error

    def add_input(self, dtype: torch.dtype, shape: Sequence[int], varying_axes: Collection[int] = ()) -> torch.Tensor:
        name = f"input_{len(self._traced)}"
        lengths: list[Any] = list(shape)
        for axis in varying_axes:
            symbol = self._shapes.create_symbol(shape[axis], ConstantSource(f"{name}_{axis}"), DimDynamic.DYNAMIC)
            lengths[axis] = self._shapes.create_symintnode(symbol, hint=shape[axis])
        with torch.inference_mode():
            empty = torch.empty(lengths, dtype=dtype, device="meta")
            tensor = FakeTensor(self._fake_mode, empty, torch.device("cpu"))
        self._traced[id(tensor)] = _Traced(tensor, self._with_value(self.graph.placeholder(name), tensor))
        self._input_ids.add(id(tensor))
        return tensor

    def was_written(self, tensor: torch.Tensor) -> bool:
        return self._owner(tensor).version > 0

    def memory_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor of which this is a view, or else the tensor itself."""
        return self._owner(tensor).tensor

    def is_view_of_an_input(self, tensor: torch.Tensor) -> bool:
        return id(self.memory_of(tensor)) in self._input_ids

    def _owner(self, tensor: torch.Tensor) -> _Traced:
        traced = self._traced[id(self._as_fake(tensor))]
        return traced.base or traced

    def node_of(self, tensor: torch.Tensor) -> Node:
        """Return the node that has a tensor's present values. A view is taken again after its memory was written."""
        traced = self._traced[id(self._as_fake(tensor))]
        if traced.view and traced.base and traced.version != traced.base.version:
            func, args, kwargs, result, index = traced.view
            node = self._add_node(func, args, kwargs, result)
            traced.node = node if index is None else self._add_node(operator.getitem, (node, index), {}, tensor)
            traced.version = traced.base.version
        return traced.node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = sys.gettrace()
        sys.settrace(None)  # None of the block's own code runs in here, and torch's is much slower under a tracer.
        try:
            self._check_cancel()
            return self._record(func, args, kwargs or {})
        except Exception as error:
            self._first_error = self._first_error or error
            raise
        finally:
            sys.settrace(tracer)

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.namespace in ("prim", "profiler") or operator_name(func).startswith(("sym_", "is_", "_assert")):
            return func(*args, **kwargs)
        if func is _ATEN.lift_fresh.default:
            return self._literal(args[0])
        args, kwargs = map_aggregate((args, kwargs), self._as_fake)
        if func is _ATEN.detach_.default:
            return args[0]
        if func._schema.is_mutable:
            with self:
                target, value = without_writing(func, args, dict(kwargs))
                self._write(target, value)
            return target
        if not _stays_whole(func):
            with self:
                result = _decompositions().get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        guard_count = len(self._shapes.guards)
        # torch compares a convolution's sizes only to choose a kernel for the CPU.
        with self._shapes.suppress_guards() if operator_name(func).startswith("conv") else contextlib.nullcontext():
            result = func(*args, **kwargs)
        self.operators_conditions.update(guard.expr for guard in self._shapes.guards[guard_count:])
        if result is None:
            raise CaptureError(f"it uses the operator {func}, which gives no result")
        if not isinstance(result, torch.Tensor | tuple | list) or (args and result is args[0]):
            return result
        node = self._add_node(func, args, kwargs, result)
        if isinstance(result, torch.Tensor):
            self._add_result(result, node, View(func, args, kwargs, result, None))
            return result
        for index, item in enumerate(result):
            if isinstance(item, torch.Tensor):
                item_node = self._add_node(operator.getitem, (node, index), {}, item)
                self._add_result(item, item_node, View(func, args, kwargs, result, index))
        return result

    def _as_fake(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or id(value) in self._traced:
            return value
        if isinstance(value, FakeTensor):
            raise CaptureError("it makes a tensor in a way that cannot be recorded")
        if id(value) not in self._fakes:
            with torch.utils._python_dispatch._disable_current_modes():
                self._fakes[id(value)] = self.add_input(value.dtype, value.shape)
            self.held[self.node_of(self._fakes[id(value)])] = value
        return self._fakes[id(value)]

    def _literal(self, values: torch.Tensor) -> torch.Tensor:
        tensor: torch.Tensor = _ATEN.lift_fresh.default(values)
        source = self._with_value(self.graph.placeholder(f"literal_{len(self.literals)}"), tensor)
        self.literals[source] = values
        self._traced[id(tensor)] = _Traced(tensor, self._add_node(_ATEN.lift_fresh_copy.default, (source,), {}, tensor))
        return tensor

    def _add_result(self, tensor: torch.Tensor, node: Node, made: View) -> None:
        if id(tensor) in self._traced:  # The operator has given back one of its arguments.
            return
        source = made.args[0] if made.args else None
        if isinstance(source, torch.Tensor) and torch._C._is_alias_of(tensor, source):  # type: ignore[attr-defined]
            base = self._owner(source)
            self._traced[id(tensor)] = _Traced(tensor, node, made, base, base.version)
        else:
            self._traced[id(tensor)] = _Traced(tensor, node)

    def _add_node(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        def as_argument(value: Any) -> Any:
            if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                return self._with_value(self.graph.call_function(number), value)
            return self.node_of(value) if isinstance(value, torch.Tensor) else value

        args, kwargs = map_aggregate((tuple(args), kwargs), as_argument)
        return self._with_value(self.graph.call_function(target, args, kwargs), result)

    @staticmethod
    def _with_value(node: Node, value: Any) -> Node:
        node.meta["val"] = value
        return node

    def _write(self, target: torch.Tensor, value: torch.Tensor) -> None:
        """Give a tensor new values, and so each tensor of which it is a view."""
        changes = [(self._traced[id(target)], self.node_of(value))]
        while view := changes[-1][0].view:
            value = with_view_replaced(view, value)
            changes.append((self._traced[id(view.args[0])], self.node_of(value)))
        version = changes[-1][0].version + 1
        for traced, node in changes:
            traced.node, traced.version = node, version


def _stays_whole(func: Any) -> bool:
    """torch spells out the other operators in terms of simpler ones, if it can."""
    return operator_name(func) == "scaled_dot_product_attention" or is_translatable(func)
