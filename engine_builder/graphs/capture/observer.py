"""Follow a block's code line by line while it is traced, to learn what it reads and to undo what it writes."""

import contextlib
import dis
import functools
import gc
import importlib
import importlib.util
import logging
import math
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.fingerprint import code_digest
from engine_builder.graphs.capture.libraries import is_muted, only_computes
from engine_builder.graphs.capture.module_state import TORCH_HOOKS, ModuleState
from engine_builder.graphs.capture.reading import Reading, Reads
from engine_builder.graphs.capture.snapshot import Snapshot

_ALL_ATTRIBUTES = frozenset({"vars", "__dict__", "asdict", "astuple", "__match_args__"})
_BY_NAME = _ALL_ATTRIBUTES | {
    "getattr",
    "hasattr",
    "setattr",
    "delattr",
    "attrgetter",
    "__getattribute__",
    "__setattr__",
}
_WRITING = frozenset(
    {
        *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear"),
        *("update", "setdefault", "add", "discard", "sort", "reverse", "rotate", "move_to_end", "heappush", "heappop"),
        *("set", "setattr", "delattr", "setitem", "__setattr__", "__setitem__", "__delitem__"),
    }
)
"""These may write to a place that their line does not name."""
_READING_VALUES = frozenset({"tolist", "numpy", "asarray", "array", "data_ptr"})
"""These get at a real tensor's values with no operator that could be recorded."""
_CALL_OF_A_MODULE = torch.nn.Module._call_impl.__code__
_LOGGING = logging.Logger._log.__code__
_SYMBOL_AS_TEXT = torch.SymInt.__repr__.__code__


class DisturbedError(CaptureError):
    """Another thread has changed something that the run has read."""


@dataclass
class _Line:
    """What one line of code names."""

    globals: list[list[str]] = field(default_factory=list)
    """Each global, followed by the attributes that are read from it at once."""
    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    """The attributes and variables that it sets or deletes."""
    imports: list[str] = field(default_factory=list)
    joins_texts: bool = False
    assigns: bool = False
    """Whether it has an operator such as ``+=``."""
    enters_at: float = math.inf
    """The offset at which it enters its last context manager."""

    @functools.cached_property
    def names(self) -> set[str]:
        return self.attributes | {dotted[0] for dotted in self.globals}


@functools.lru_cache(4096)
def _lines_of(code: types.CodeType) -> Mapping[int | None, _Line]:
    lines: dict[int | None, _Line] = defaultdict(_Line)
    instructions = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    dotted: list[str] = []
    for index, instruction in enumerate(instructions):
        line = lines[instruction.positions and instruction.positions.lineno]
        kind, value = instruction.opname, instruction.argval
        if kind.startswith(("STORE_", "DELETE_")) and not kind.startswith(("STORE_FAST", "DELETE_FAST")):
            line.stores.add("cell_contents" if kind.endswith("DEREF") else value or "__setitem__")
        if kind.endswith(("_ATTR", "LOAD_METHOD", "IMPORT_FROM")):
            line.attributes.add(value)
            dotted.append(value)
            continue
        dotted = []
        if kind.endswith(("_GLOBAL", "LOAD_NAME")):
            line.globals.append(dotted := [value])
        elif kind.startswith(("LOAD_FAST", "LOAD_DEREF")):
            line.variables.update(value if isinstance(value, tuple) else [value])
        elif kind == "LOAD_CONST" and isinstance(value, str):
            line.texts.add(value)
        elif kind == "IMPORT_NAME":
            line.imports.append("." * instructions[index - 2].argval + value)
        elif kind in ("BEFORE_WITH", "LOAD_SPECIAL"):
            line.enters_at = instruction.offset
        elif kind == "MATCH_CLASS":
            line.attributes.update(("__match_args__", *instructions[index - 1].argval))
        line.assigns |= kind == "BINARY_OP" and instruction.argrepr.endswith("=")
        line.joins_texts |= kind == "BUILD_STRING" or (kind == "BINARY_OP" and instruction.argrepr in "+%")
    return lines


def _has_tensors(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))


def _logs_every_time(frame: types.FrameType) -> bool:
    """Say whether the block has called a logger here, other than through a method such as ``warning_once``."""
    return frame.f_globals is vars(logging) and not (frame.f_back and frame.f_back.f_code.co_name.endswith("_once"))


class _Stop(BaseException):
    """This carries an error past any ``except Exception`` in the block's code."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Observer:
    """One run of a block's stand-in. ``reads`` grows as it goes, and holds all that was read if it fails."""

    def __init__(self, state: ModuleState, reads: Reads, check_cancel: Callable[[], None]) -> None:
        self.reads = reads
        self.called_paths: dict[str, None] = {}
        """The submodules that have run, in order."""
        self._state = state
        self._check_cancel = check_cancel
        self._reading = Reading(state, reads)
        self._before = Snapshot()
        self._before.add(self._reading.watch)
        self._is_out_of_date = False
        self._codes: dict[int, types.CodeType] = {}
        self._stores: set[str] = set()
        self._muting_frame: types.FrameType | None = None
        self._paths: Mapping[int, str] = {}
        self._integers: list[Any] = []

    @contextlib.contextmanager
    def observing(self, paths: Mapping[int, str], integers: list[Any]) -> Iterator[None]:
        """``paths`` has the stand-in's modules. ``integers`` are the symbols that stand for arguments of that type."""
        self._paths, self._integers = paths, integers
        earlier, was_collecting = sys.gettrace(), gc.isenabled()
        gc.disable()  # A collection runs finalizers and callbacks on this thread, as if they were the block's.
        sys.settrace(self._on_call)
        try:
            yield
        except _Stop as stop:
            raise stop.error from None
        finally:
            sys.settrace(earlier)
            if was_collecting:
                gc.enable()
            writes_items = not _WRITING.isdisjoint(self._stores | self.reads.names | self._reading.builtin_names)
            changed = self._before.restore(self._stores, writes_items)
        if changed:
            names = (name for name in changed if isinstance(name, str) and name != "cell_contents")
            raise CaptureError(f"it changes {next(names, 'something outside itself')} as it runs")
        if self._before.was_disturbed:
            raise DisturbedError("something that it reads kept changing while it was captured")

    def reading(self) -> Reading:
        """Return what the run has read. Raise ``CaptureError`` if a plan cannot stand for that."""
        reading = Reading(self._state, self.reads)
        if reading.obstacle:
            raise CaptureError(reading.obstacle)
        if reading.tensors and self.reads.names & _READING_VALUES:
            raise CaptureError("it reads the values of a tensor as numbers")
        return reading

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code, module_name = frame.f_code, str(frame.f_globals.get("__name__"))
        if self._muting_frame:
            if code is _LOGGING and _logs_every_time(self._muting_frame):
                raise _Stop(CaptureError("it writes to a log as it runs"))
            return None
        if module_name == "torch.random":
            raise _Stop(CaptureError("it uses torch's generator of random numbers"))
        if code is _SYMBOL_AS_TEXT:
            int(frame.f_locals["self"])  # This fixes the length, so that the text is that of a number.
        if is_muted(module_name) or (module_name, code.co_name) in self.reads.unwatched_functions:
            self._muting_frame, frame.f_trace_lines = frame, False
            return self._on_muted_event
        is_followed = not only_computes(module_name)
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            self.reads.codes.add(code_digest(code))
            self._is_out_of_date |= is_followed
            if is_followed:
                self.reads.names.add(code.co_name)
        if code is _CALL_OF_A_MODULE or (is_followed and code.co_name in ("forward", "__call__") and code.co_argcount):
            self._note_module_call(frame.f_locals[code.co_varnames[0]], is_hooked=code is _CALL_OF_A_MODULE)
        return self._on_event if is_followed else None

    def _note_module_call(self, module: Any, is_hooked: bool) -> None:
        if id(module) in self._paths:
            self.called_paths[self._paths[id(module)]] = None
        elif is_hooked and any(vars(module).get(name) for name in ("forward", *TORCH_HOOKS)):
            raise _Stop(CaptureError(f"it calls a {type(module).__name__} that has a hook and is not its own layer"))

    def _on_muted_event(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._muting_frame = None
        return self._on_muted_event

    def _on_event(self, frame: types.FrameType, event: str, result: Any) -> Any:
        try:
            if event == "line":
                line = _lines_of(frame.f_code)[frame.f_lineno]
                if frame.f_lasti > line.enters_at:  # An error at the end of a ``with`` would skip its ``__exit__``.
                    return self._on_event
                self._check_cancel()
                self._read_line(frame, line)
            elif event == "return" and id(frame.f_code) in self._reading.cached_codes and _has_tensors(result):
                raise CaptureError(f"it keeps the results of {frame.f_code.co_name} from one call to the next")
        except Exception as error:
            raise _Stop(error) from None
        return self._on_event

    def _read_line(self, frame: types.FrameType, line: _Line) -> None:
        """Widen the watch to all that the line may touch, before it runs."""
        reads = self.reads
        global_count = len(reads.globals)
        self._stores |= line.stores
        if any(type(frame.f_locals.get(name)) in (list, set, dict) for name in line.variables if line.assigns):
            self._stores.add("extend")
        for dotted in line.globals:
            reads.globals.setdefault((id(frame.f_globals), tuple(dotted)), frame.f_globals)
        for name in line.imports:
            name = importlib.util.resolve_name(name, frame.f_globals.get("__package__"))
            with contextlib.suppress(ImportError), _disable_current_modes(), torch.inference_mode(False):
                importlib.import_module(name)  # Otherwise a first import would make its tensors fake.
                reads.globals.setdefault((id(sys.modules), (name,)), sys.modules)
        if line.names & _ALL_ATTRIBUTES and not reads.takes_all_attributes:
            reads.takes_all_attributes = self._is_out_of_date = True
        if "type" in line.names or {"isinstance", "int"} <= line.names:
            values = tree_leaves([frame.f_locals.get(name) for name in line.variables])
            if any(value is integer for value in values for integer in self._integers):
                raise TypeError("it asks for the type of an integer")  # It is traced again with the integer itself.
        self._is_out_of_date |= len(reads.globals) > global_count
        self._add_names(line.attributes)
        if not _BY_NAME.isdisjoint(frame.f_code.co_names):
            self._add_names(self._names_as_text(frame, line))

    def _add_names(self, names: set[str]) -> None:
        if self._is_out_of_date or not names <= self.reads.names:
            self.reads.names |= names
            self._reading, self._is_out_of_date = Reading(self._state, self.reads), False
            self._before.add(self._reading.watch)
            if self._reading.obstacle:
                raise CaptureError(self._reading.obstacle)

    def _names_as_text(self, frame: types.FrameType, line: _Line) -> set[str]:
        """Return every name that a line may have worked out for ``getattr`` or the like."""
        values = [frame.f_locals.get(name) for name in line.variables]
        values += [token[1] for name, token in self._reading.values if name in line.names and isinstance(token, tuple)]
        texts = line.texts | {value for value in values if isinstance(value, str)}
        if line.joins_texts or "format" in line.attributes:
            pieces = tuple(piece for text in texts for piece in re.split(r"%\w|\{\w*\}", text) if piece)
            names = (str(name) for name in self._reading.unread_names if not str(name).startswith("__"))
            texts |= {name for name in names if name.startswith(pieces) or name.endswith(pieces)}
        return texts
