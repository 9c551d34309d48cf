"""A part is one loaded engine, which is called with torch tensors."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from engine_builder.core.errors import Error, ShapeError
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine
from engine_builder.plans.shapes import choose_profile, read_axes
from engine_builder.runtime.runner import Call, Runner

_MAX_PREPARED_CALLS = 256


class _BatchSlice(NamedTuple):
    """Some rows of a batch, and the call that was prepared for that many rows."""

    start: int
    rows: int
    call: Call


class Part:
    """One loaded engine. Call it with the plan's inputs by name.

    It returns a tensor, or a dict of tensors if the plan has several outputs.
    """

    def __init__(self, engine: Engine, runner: Runner, spec: Spec, lock: threading.RLock) -> None:
        self.engine = engine
        self._runner: Runner | None = runner
        self._spec = spec
        self._lock = lock
        self._input_names = [tensor.name for tensor in engine.inputs]
        self._output_names = [tensor.name for tensor in engine.outputs]
        self._prepared_calls: dict[tuple[torch.Size, ...], Call] = {}
        self._last_result = threading.local()
        self._refusal: str | None = None

    def __call__(self, **tensors: torch.Tensor | float) -> Any:
        values = self._ordered_inputs(tensors)
        shapes = tuple([value.shape for value in values])
        with self._lock:
            if self._refusal:
                raise Error(f"{self.engine.part} {self._refusal}")
            call = self._prepared_calls.get(shapes) or self._prepare(shapes)
            results = call(values)
            self._last_result.result = results[0]
        return results[0] if len(results) == 1 else dict(zip(self._output_names, results, strict=True))

    def _ordered_inputs(self, tensors: dict[str, Any]) -> list[torch.Tensor]:
        """Check the names of the inputs, and return their values as tensors in the plan's order."""
        try:
            values = [tensors[name] for name in self._input_names]
        except KeyError:
            values = []
        if len(values) != len(tensors) or not values:
            received = ", ".join(tensors) or "nothing"
            raise ShapeError(f"{self.engine.part} takes {', '.join(self._input_names)}, and was given {received}.")
        for index, value in enumerate(values):
            if not isinstance(value, torch.Tensor):
                values[index] = torch.as_tensor(value, device="cpu")
            elif value.requires_grad:
                values[index] = value.detach()
        return values

    def _prepare(self, shapes: tuple[torch.Size, ...]) -> Call:
        """Check these input shapes, choose a profile for them, and remember the call that runs them."""
        runner = self._open_runner()
        axes = read_axes(self.engine, shapes)
        profile = choose_profile(self.engine.part, self.engine.network, self.engine.profiles, axes, self._spec)
        batch = axes["batch"]
        batch_range = self.engine.profiles[profile]["batch"]
        if batch in batch_range:
            call = runner.prepare(profile, axes)
        else:
            slices = []
            for start in range(0, batch, batch_range.max):
                rows = max(batch_range.min, min(batch_range.max, batch - start))
                slices.append(_BatchSlice(start, rows, runner.prepare(profile, axes | {"batch": rows})))
            call = _sliced_call(batch, slices)
        if len(self._prepared_calls) >= _MAX_PREPARED_CALLS:
            self._prepared_calls.clear()
        self._prepared_calls[shapes] = call
        return call

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise Error(f"{self.engine.part} has been closed. Load the engines again.")
        return self._runner

    # The methods below are for the loader. They have underscores because every public name of ``Part`` is a promise.

    def _set_refusal(self, reason: str | None) -> None:
        """Make every call raise an error with this reason. None allows calls again."""
        self._refusal = reason

    def _take_last_result(self) -> torch.Tensor | None:
        """Return the first output of this thread's last call, and forget it."""
        result: torch.Tensor | None = vars(self._last_result).pop("result", None)
        return result

    def _release(self) -> None:
        """Free the part's memory. A baked plan's weights are freed only by closing its runner."""
        runner = self._open_runner()
        self._last_result = threading.local()
        if self.engine.swappable or runner.gpu is None:
            runner.release()
        else:
            self._close()

    def _close(self) -> None:
        runner = self._runner
        self._runner = None
        self._prepared_calls = {}
        self._last_result = threading.local()
        if runner:
            runner.close()


def _sliced_call(batch: int, slices: Sequence[_BatchSlice]) -> Call:
    """Return a call for a batch that is outside its profile's range.

    A batch that is too large runs in several slices. A slice that is too small is padded by repeating its last row.
    """

    def call(values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs_by_slice = []
        for start, rows, call_slice in slices:
            outputs_by_slice.append(call_slice([_padded_rows(value, start, rows) for value in values]))
        return [torch.cat(pieces)[:batch] for pieces in zip(*outputs_by_slice, strict=True)]

    return call


def _padded_rows(value: torch.Tensor, start: int, rows: int) -> torch.Tensor:
    """Return so many rows of an input, repeating the last if it runs out. A single number serves every row."""
    if value.numel() == 1:
        return value
    piece = value[start : start + rows]
    if len(piece) == rows:
        return piece
    padding = piece[-1:].expand(rows - len(piece), *piece.shape[1:])
    return torch.cat([piece, padding])
