"""The function that takes the place of one block's ``forward``. It sends each call to plans, or else to torch."""

import contextlib
import copy
import time
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch

from engine_builder.blocks.host_block import HostBlock
from engine_builder.blocks.kinds import Kind, Outcome
from engine_builder.blocks.loading import RETRY_SECONDS, in_one_line
from engine_builder.blocks.plans import Choice
from engine_builder.blocks.route import Route, deliver, device_of
from engine_builder.blocks.trial import run_on_trial
from engine_builder.capture.arguments import Flattened
from engine_builder.core.errors import CancelledError, CaptureError, Error, is_out_of_memory

_MAX_ROUTES = 32
_NO_RESULT = object()


class Decision(NamedTuple):
    """Where the calls of one layer go that have the same shapes."""

    route: Route | None
    outcome: Outcome
    retry_at: float

    @property
    def has_lost(self) -> bool:
        return self.route is not None and bool(self.route.plan.fault or self.route.timing.loss)


def _reason_of(error: Exception) -> str:
    if isinstance(error, CaptureError):
        return str(error)
    return f"its host works in a way that trt-build does not know ({type(error).__name__}: {in_one_line(error)})"


@contextlib.contextmanager
def _reading_the_host() -> Iterator[None]:
    """A host may change any of its private names, and torch can run the block all the same."""
    try:
        yield
    except Exception as error:
        raise CaptureError(_reason_of(error)) from error


class Layer:
    """One block of the host's model. Every call checks that its plans still stand for the block and its arguments."""

    def __init__(self, block: HostBlock, kind: Kind) -> None:
        self.block = block
        self.kind = kind
        self.is_active = True
        self.__wrapped__ = block.own_forward  # This gives ``inspect.signature`` the block's own parameters.
        self._decisions: dict[Hashable, Decision] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self.block
        if not self.is_active or torch.compiler.is_compiling():
            return block.forward(*args, **kwargs)
        try:
            call = block.flatten(args, kwargs)
            if block.refresh():
                self._decisions.clear()
            self._check_modes(call)
        except Exception as error:
            self._count_in_torch(self.kind.outcome_of(self, Choice(reason=_reason_of(error))))
            return block.forward(*args, **kwargs)

        forms = [leaf if type(leaf) is int else (leaf.dtype, leaf.shape, leaf.device) for leaf in call.leaves]
        key = (call.structure, block.attention_settings(), *forms)
        decision = self._decisions.get(key)
        if decision is None or decision.has_lost or (decision.route is None and time.monotonic() > decision.retry_at):
            decision = self._decide(key, call)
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
                decision.outcome.calls += 1
                return result
            if decision.route is route:
                break
        if failure is None:
            self._count_in_torch(decision.outcome)
            return block.forward(*args, **kwargs)
        result = block.forward(*args, **kwargs)  # If this fails too, then the call is at fault and not the plan.
        self._count_in_torch(self._blame(key, call, decision, failure).outcome)
        return result

    def _count_in_torch(self, outcome: Outcome) -> None:
        outcome.calls += 1

    def _check_modes(self, call: Flattened) -> None:
        """Raise ``CaptureError`` if torch is in a mode in which the block does more than its plan."""
        if torch.is_grad_enabled():
            tensors = [tensor for tensor in (*call.leaves, *self.block.weights()) if isinstance(tensor, torch.Tensor)]
            if any(tensor.requires_grad for tensor in tensors):
                raise CaptureError("a plan computes no gradients, and this call is not under torch.no_grad()")
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise CaptureError("it is called under torch.autocast, which chooses other types than a plan has")

    def _decide(self, key: Hashable, call: Flattened) -> Decision:
        block, kind = self.block, self.kind
        earlier = self._decisions.get(key)
        if len(self._decisions) >= _MAX_ROUTES:
            self._decisions.clear()
        route = None
        with kind.lock, block.setting_up():
            try:
                with _reading_the_host():
                    described = block.describe_call(call)
                capture, fit = kind.captures.find_or_capture(described)
                with _reading_the_host():
                    attention = block.describe_attention(capture)
                choice = kind.plans.choose(kind.name, described, capture, fit.axes, device_of(call), attention)
                if choice.plan and choice.timing and not choice.reason:
                    with _reading_the_host():
                        route = Route(block, fit, choice.plan, choice.timing, call)
            except CaptureError as error:
                choice = Choice(reason=str(error))
            outcome = kind.outcome_of(self, choice, earlier.outcome if earlier and earlier.has_lost else None)
            self._decisions[key] = Decision(route, outcome, choice.retry_at)
            return self._decisions[key]

    def _run(self, route: Route, call: Flattened) -> Any:
        """Return the block's result, or ``_NO_RESULT`` if the plans' result cannot be trusted."""
        if route.is_settled:
            return deliver(route.capture.effects, call, route.run(call.leaves))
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
            return self._decide(key, call)
        reason = str(error) if isinstance(error, CaptureError) else "its plan needs more memory than is free"
        outcome = self.kind.outcome_of(
            self, Choice(reason=reason), None if decision.outcome.calls else decision.outcome
        )
        self._decisions[key] = Decision(None, outcome, time.monotonic() + RETRY_SECONDS)
        return self._decisions[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the model gets its own ``forward`` back, since a plan is bound to the original's weights."""
        module = copy.deepcopy(self.block.module, memo)
        return type(module).forward.__get__(module)
