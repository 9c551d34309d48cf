"""Set a whole plan beside ComfyUI's own model, once for each plan and GPU, for its numbers and for its time."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch

from engine_builder.cache.store import Store
from engine_builder.comfyui.settings import CannotRunError, TorchIsFasterError
from engine_builder.core.errors import is_out_of_memory
from engine_builder.pipelines.blocks.verdicts import Times, Verdict, VerdictFile, best_time
from engine_builder.plans.fit import gpu_to_run_on
from engine_builder.plans.plan import Engine
from engine_builder.runtime.comparison import PART_TOLERANCES, compare

_TYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_passed: dict[tuple[str, torch.device], Times | None] = {}
"""The plans that have matched in this process, by their keys. They are never timed on the CPU."""
_mismatches: dict[tuple[str, Hashable], float] = {}
"""A mismatch may be the fault of one model's weights, so it is held against the plan only for that model."""


class PlanCheck:
    """What is known about one plan on one device."""

    def __init__(self, engine: Engine, device: torch.device, model_id: Hashable) -> None:
        self._engine = engine
        self._device = device
        self._key = (engine.key, device)
        self._model_key = (engine.key, model_id)
        self._file = (
            None
            if device.type == "cpu"
            else VerdictFile(Store(None), gpu_to_run_on(device.index or 0), {"plan": engine.key})
        )
        if self._key not in _passed and self._file and (verdict := self._file.read()):
            _passed[self._key] = verdict.times
        self.is_due = self._key not in _passed
        self.was_skipped = False

    @property
    def times(self) -> Times | None:
        return _passed.get(self._key)

    def raise_if_lost(self) -> None:
        """Raise ``CannotRunError`` if the plan has been found wrong, or slower than torch."""
        if (error := _mismatches.get(self._model_key)) is not None:
            raise CannotRunError(
                f"its plan does not match it (the relative error is {error:.2g}). Another precision may"
            )
        if self.times and self.times.torch_is_faster:
            raise TorchIsFasterError(self.times.describe_loss())

    def run(
        self,
        run_plan: Callable[[], torch.Tensor],
        run_torch: Callable[[], torch.Tensor],
        torch_model_loaded: AbstractContextManager[None],
    ) -> torch.Tensor:
        """Run both, one after the other, as they may not fit on the GPU together. Return the plan's result."""
        self.is_due = False
        index = self._device.index or 0
        expected = None
        try:
            with torch_model_loaded:
                expected = run_torch()
                torch_ms = best_time(run_torch, index) if self._file else 0.0
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            expected = None
        result = run_plan()
        if expected is None or not expected.isfinite().all():  # Nothing can be learned, so the next run is compared.
            self.was_skipped = True
            return result
        types = (self._engine.quantization or self._engine.precision, _TYPE_NAMES.get(expected.dtype, "fp32"))
        tolerance = max(PART_TOLERANCES["tensorrt"][name] for name in types)
        comparison = compare([result.float().flatten(1)], [expected.float().flatten(1)], [], tolerance)
        if not comparison.matches:
            _mismatches[self._model_key] = comparison.error
        elif self._file:
            times = _passed[self._key] = Times(best_time(run_plan, index), torch_ms)
            self._file.write(Verdict(comparison.error, times))
        else:
            _passed[self._key] = None
        self.raise_if_lost()
        return result
