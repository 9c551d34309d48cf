"""Choose the form in which a call of a block runs: the one predicted fastest that has not proved wrong or slow."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engine_builder.builder.resolution import check_target_supports
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, CaptureError, Error, Remedy, in_one_line
from engine_builder.core.events import Reporter
from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.graphs.capture.lengths import evaluate
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.forms import Form, forms_of
from engine_builder.pipelines.blocks.loading import BlockPlan, Failure, OnMiss, PlanLoader
from engine_builder.pipelines.blocks.prediction import BlockWork
from engine_builder.pipelines.blocks.stored_captures import StoredCaptures
from engine_builder.pipelines.blocks.verdicts import Times, VerdictFile
from engine_builder.plans.cards import card_for
from engine_builder.plans.fit import gpu_to_run_on
from engine_builder.plans.target import choose_target

_CLEAR_LOSS = 0.9
"""A form whose predicted speed is below this share of the host's is not built."""


@dataclass(eq=False)
class Timing:
    """The times of one form on one device, with one attention, for calls whose tokens have one power of two."""

    attention: str
    predicted: Times
    card: str
    """The card that the prediction is for."""
    device: int | None
    """The GPU's index. It is None with the ``onnx`` runtime, which is never timed."""
    file: VerdictFile | None
    is_insisted_on: bool
    measured: Times | None = None

    @property
    def is_due(self) -> bool:
        return self.device is not None and self.measured is None

    @property
    def loss(self) -> str:
        """Why the form should not run. It is empty if the form is not known to be slower than torch."""
        if self.is_insisted_on:
            return ""
        if self.measured:
            return self.measured.describe_loss() if self.measured.torch_is_faster else ""
        speedup = self.predicted.torch_ms / self.predicted.plan_ms
        return f"its plan is predicted to run at {speedup:.2f}x torch's speed" if speedup < _CLEAR_LOSS else ""


class Choice(NamedTuple):
    """Where some calls run. If that is in torch, ``plan`` and ``timing`` are those of the last form that was tried."""

    plan: BlockPlan | None = None
    timing: Timing | None = None
    reason: str = ""
    """Why they run in torch. It is empty if they run on the plan."""
    is_only_slower: bool = False
    passed_over: tuple[str, ...] = ()
    """The forms that came earlier, each with what was wrong with it."""
    retry_at: float = math.inf
    """When the reason may have passed, by ``time.monotonic``."""
    error: Error | None = None
    """The error that kept a plan from being loaded."""

    @property
    def remedy(self) -> Remedy:
        return self.error.remedy if self.error else Remedy()


class Plans:
    """The plans of one accelerated model. Making this checks that the machine can run them."""

    def __init__(
        self, spec: Spec, store: Store, runtime: str, on_miss: OnMiss, report: Reporter, insist: bool = False
    ) -> None:
        """With ``insist``, a plan that is right runs even if torch is faster. The ``onnx`` runtime always insists."""
        self._insists = insist or runtime == "onnx"
        self._spec = spec
        self._store = store
        self.runtime = runtime
        self.loader = PlanLoader(spec, store, runtime, on_miss, report)
        self.stored_captures = StoredCaptures(spec, store, report)
        self._on_miss = on_miss
        self._timings: dict[Hashable, Timing] = {}
        if runtime == "tensorrt":
            self.loader.device_at(spec.device)
        self.target = choose_target(spec)
        check_target_supports(split_precision(spec.precision), self.target)

    def choose(
        self, name: str, call: BlockCall, capture: Capture, axes: Mapping[str, int], where: torch.device, attention: str
    ) -> Choice:
        """Return the best form that is left, with its plans loaded. Raise ``CaptureError`` if none can apply."""
        index = self._spec.device if self.runtime == "onnx" or where.index is None else where.index
        if self.runtime == "tensorrt" and where != self.loader.device_at(index).torch:
            raise CaptureError(f"its tensors are on the device {where}, and not on an NVIDIA GPU")
        capture.shape_rules.check_fits_tensorrt(axes)
        timings = self._timings_of(call, capture, axes, index, attention)
        forms = list(timings)
        if self.runtime == "tensorrt":  # The onnx runtime is there to check the arithmetic of a full-size model.
            forms.sort(key=lambda form: timings[form].predicted.plan_ms)
        lost: dict[Form, Choice] = {}
        for form in forms:
            choice = self._try(name, form, axes, index, timings[form])
            if not choice.reason:
                return choice._replace(passed_over=_describe(lost))
            lost[form] = choice
        is_optional = capture.is_convolutional  # A VAE's ranges are narrow, and torch decodes any other size.
        for choice in lost.values():
            if self._on_miss == "raise" and isinstance(choice.error, CacheMissError) and not is_optional:
                raise CacheMissError(f"{name} has no plan: {choice.error.problem}", choice.remedy)
        # A fault matters more to the user than a loss on time, and a measured loss more than a predicted one.
        form = min(reversed(lost), key=lambda form: (lost[form].is_only_slower, timings[form].measured is None))
        retry_at = min(choice.retry_at for choice in lost.values())
        return lost.pop(form)._replace(passed_over=_describe(lost), retry_at=retry_at)

    def _try(self, name: str, form: Form, axes: Mapping[str, int], index: int, timing: Timing) -> Choice:
        if timing.loss:
            return Choice(self.loader.loaded(form, axes, index), timing, timing.loss, is_only_slower=True)
        plan = self.loader.load(name, form, axes, index)
        if isinstance(plan, Failure):
            return Choice(
                reason=f"it has no plan: {in_one_line(plan.error.problem)}", retry_at=plan.retry_at, error=plan.error
            )
        return Choice(plan, timing, plan.fault)

    def _timings_of(
        self, call: BlockCall, capture: Capture, axes: Mapping[str, int], index: int, attention: str
    ) -> dict[Form, Timing]:
        card = card_for(self.target, index)
        device = index if self.runtime == "tensorrt" else None
        tokens = max((int(evaluate(linear.rows, axes)) for linear in capture.linears.values()), default=0)
        size = 0 if device is None else (tokens or math.prod(axes.values())).bit_length()
        timings = {}
        work = None
        for form in forms_of(capture, call, axes, card):
            key = (form, *call.formats.items(), device, size, attention, bool(call.lora_ranks), bool(call.widened))
            if key not in self._timings:
                work = work or BlockWork(call, capture, axes, attention)
                predicted = Times(work.on_plans(form, card).total_ms, work.in_the_host(card).total_ms)
                file = None if device is None else self._verdict_file(call, form, device, size, attention)
                verdict = file and file.read()
                measured = verdict.times if verdict else None
                self._timings[key] = Timing(attention, predicted, card.name, device, file, self._insists, measured)
            timings[form] = self._timings[key]
        return timings

    def _verdict_file(self, call: BlockCall, form: Form, device: int, size: int, attention: str) -> VerdictFile:
        """The file does not depend on the plans' ranges, so a form that has lost is not even built again."""
        networks = [network.key() for network in form.networks]
        subject = {"networks": networks, "target": str(self.target), "size": size, "attention": attention}
        subject |= {"merges": bool(call.lora_ranks), "widens": bool(call.widened)}
        return VerdictFile(self._store, gpu_to_run_on(device), subject)


def _describe(lost: Mapping[Form, Choice]) -> tuple[str, ...]:
    return tuple(f"{form}, because {choice.reason}" for form, choice in lost.items())
