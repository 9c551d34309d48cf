"""The function that takes the place of one block's ``forward``. It sends each call to plans, or else to torch."""

import contextlib
import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from engine_builder.core.errors import (
    CacheMissError,
    CancelledError,
    CaptureError,
    Error,
    in_one_line,
    is_out_of_memory,
)
from engine_builder.graphs.capture.arguments import Flattened
from engine_builder.graphs.capture.watch import Watch
from engine_builder.pipelines.blocks.captures import NoCaptureError
from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.kinds import Kind, Outcome
from engine_builder.pipelines.blocks.loading import RETRY_SECONDS
from engine_builder.pipelines.blocks.modes import check_modes, note_compiling
from engine_builder.pipelines.blocks.plans import Choice, Plans
from engine_builder.pipelines.blocks.route import Route, deliver, deliver_zeros, device_of
from engine_builder.pipelines.blocks.trial import run_on_trial

_MAX_ROUTES = 32
_NO_RESULT = object()
_PREPARING: ContextVar[Plans | None] = ContextVar("preparing", default=None)


@contextlib.contextmanager
def preparing(plans: Plans) -> Iterator[None]:
    """Have this thread's calls of one model's blocks get their plans, and give zeros without running them."""
    token = _PREPARING.set(plans)
    try:
        yield
    finally:
        _PREPARING.reset(token)


class Decision(NamedTuple):
    """Where the calls of one layer go that have the same shapes."""

    route: Route | None
    outcome: Outcome
    retry_at: float
    watch: Watch
    """All that the block's code has read. The decision holds only while that is as it was."""

    @property
    def is_out_of_date(self) -> bool:
        return not self.watch.is_current() or self.has_lost or (not self.route and time.monotonic() > self.retry_at)

    @property
    def has_lost(self) -> bool:
        return self.route is not None and bool(self.route.plan.fault or self.route.timing.loss)


def _reason_of(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    return f"its host works in a way that trt-build does not know ({type(error).__name__}: {in_one_line(error)})"


def _form_of(leaf: Any) -> object:
    if type(leaf) is int:
        return leaf
    return type(leaf), leaf.layout, leaf.dtype, leaf.shape, leaf.device, leaf.is_contiguous(), *vars(leaf)


class Layer:
    """One block of the host's model. Every call checks that its plans still stand for the block and its arguments."""

    def __init__(self, block: HostBlock, kind: Kind) -> None:
        self.block = block
        self.kind = kind
        self.is_active = True
        self.__wrapped__ = type(block.module).forward.__get__(block.module)  # ``inspect.signature`` reads this.
        self._decisions: dict[Hashable, Decision] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active:
            return type(self.block.module).forward(self.block.module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            note_compiling(self.kind.number)
            return type(self.block.module).forward(self.block.module, *args, **kwargs)
        return self._serve_uncompiled(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _serve_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._serve(args, kwargs)

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self.block
        try:
            if not block.is_as_described():
                block.describe()
                self._decisions.clear()
            call = block.flatten(args, kwargs)
            check_modes(call.leaves, block.all_weights)
            modes = (torch.get_default_dtype(), torch.is_grad_enabled())
            key = (call.structure, block.attention_settings(), modes, *map(_form_of, call.leaves))
            decision = self._decisions.get(key)
        except Exception as error:
            return self._run_in_torch(self.kind.outcome_of(self, Choice(reason=_reason_of(error))), args, kwargs)

        if decision is None or decision.is_out_of_date:
            decision = self._decide(key, call)
        if decision.route and _PREPARING.get() is self.kind.plans:
            return deliver_zeros(decision.route.capture, decision.route.axes, call)
        failure = None
        while route := decision.route:
            try:
                result = self._run(route, call)
            except CancelledError:
                raise
            except Exception as error:  # The host's attention runs in there too, and may raise anything.
                failure = error.with_traceback(None)
                break
            if decision.has_lost:
                decision = self._decide(key, call)
            if result is not _NO_RESULT:
                self.kind.count(self, decision.outcome)
                return result
            if decision.route is route:
                break
        if failure is None:
            return self._run_in_torch(decision.outcome, args, kwargs)
        if call.is_spent:  # Without its frame caches, torch would give a wrong result.
            self._blame(key, call, decision, failure)
            raise failure
        result = block.forward(*args, **kwargs)  # If this fails too, then the call is at fault and not the plan.
        self._count_in_torch(self._blame(key, call, decision, failure).outcome)
        return result

    def _run_in_torch(self, outcome: Outcome, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            result = self.block.forward(*args, **kwargs)
        except Exception:
            if not outcome.calls:  # The call is at fault, so it says nothing about later ones.
                self.kind.forget(outcome)
                self.kind.captures.forget_failure(outcome.choice.reason)
                self._decisions.clear()
            raise
        self._count_in_torch(outcome)
        return result

    def _count_in_torch(self, outcome: Outcome) -> None:
        self.kind.count(self, outcome)

    def _decide(self, key: Hashable, call: Flattened) -> Decision:
        block, kind = self.block, self.kind
        earlier = self._decisions.get(key)
        if len(self._decisions) >= _MAX_ROUTES:
            self._decisions.clear()
        route = None
        watch = Watch()
        with kind.lock, block.setting_up():
            try:
                if earlier and not earlier.watch.is_current():  # A setting may have become a weight.
                    block.describe()
                    self._decisions.clear()
                described = block.describe_call(call)
                found = kind.captures.find_or_capture(described)
                watch = found.reading.watch
                attention = block.describe_attention(found.capture)
                choice = kind.plans.choose(
                    kind.name, described, found.capture, found.fit.axes, device_of(call), attention
                )
                if choice.plan and choice.timing and not choice.reason:
                    route = Route(block, found, choice.plan, choice.timing, call)
            except (CancelledError, CacheMissError, Warning):
                raise
            except Exception as error:  # A host may change any of its private names, and torch can run it all the same.
                choice = Choice(reason=_reason_of(error))
                watch = error.watch if isinstance(error, NoCaptureError) else watch
            outcome = kind.outcome_of(self, choice, earlier.outcome if earlier and earlier.has_lost else None)
            self._decisions[key] = Decision(route, outcome, choice.retry_at, watch)
            return self._decisions[key]

    def _run(self, route: Route, call: Flattened) -> Any:
        """Return the block's result, or ``_NO_RESULT`` if the plans' result cannot be trusted."""
        if route.is_settled:
            return deliver(route.capture.effects, call, route.run_for_good(call))
        with self.kind.lock, self.block.setting_up():
            outputs = run_on_trial(self.block, route, call)
            route.calls += 1
            return _NO_RESULT if outputs is None else deliver(route.capture.effects, call, outputs)

    def _blame(self, key: Hashable, call: Flattened, decision: Decision, error: Exception) -> Decision:
        """Decide anew after a run has failed. Only a fault of the plan's own keeps it from other calls."""
        assert decision.route is not None
        if not isinstance(error, CaptureError) and not is_out_of_memory(error):
            cause = in_one_line(error) if isinstance(error, Error) else f"{type(error).__name__}: {in_one_line(error)}"
            decision.route.plan.fault = f"its plan failed: {cause}"
            return decision if call.is_spent else self._decide(key, call)
        reason = str(error) if isinstance(error, CaptureError) else "its plan needs more memory than is free"
        outcome = self.kind.outcome_of(
            self, Choice(reason=reason), None if decision.outcome.calls else decision.outcome
        )
        self._decisions[key] = Decision(None, outcome, time.monotonic() + RETRY_SECONDS, decision.watch)
        return self._decisions[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickled one, gets its own ``forward`` back. A plan is bound to the original."""
        return getattr, (self.block.module, "forward")
