"""Gather what the layers of one class of block have in common: their captures, and what has become of their calls."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from engine_builder.core.events import Reporter
from engine_builder.pipelines.blocks.captures import Captures
from engine_builder.pipelines.blocks.plans import Choice, Plans

KINDS: "weakref.WeakValueDictionary[int, Kind]" = weakref.WeakValueDictionary()
"""Each kind by its number."""


@dataclass(eq=False)
class Outcome:
    """The calls that have gone to one plan, or that have gone to torch for one reason."""

    choice: Choice
    layer_ids: set[int] = field(default_factory=set)
    calls: int = 0
    is_told: bool = False

    @property
    def why_in_torch(self) -> str:
        """Why these calls run in torch. It is empty if they run on the plan."""
        plan = self.choice.plan
        if self.choice.reason or (plan and plan.error is not None):
            return self.choice.reason
        return "no call has yet allowed its plan to be compared with it"

    @property
    def obstacle(self) -> str:
        """What keeps a plan from serving these calls. Being slower than torch is no obstacle."""
        return "" if self.choice.is_only_slower else self.choice.reason


class Kind:
    """One class of block in one denoiser."""

    def __init__(
        self, denoiser: str, captures: Captures, plans: Plans, lock: threading.RLock, report: Reporter
    ) -> None:
        """``captures`` may be shared with another denoiser. ``lock`` is held while anything new is tried."""
        self.denoiser = denoiser
        self.name = captures.name
        self.captures = captures
        self.plans = plans
        self.lock = lock
        self.layer_count = 0
        self.outcomes: dict[Hashable, Outcome] = {}
        self.last_outcomes: dict[int, Outcome] = {}
        """Where each layer's latest call went, by the layer's ``id``."""
        self._report = report
        self.number = id(self)
        KINDS[self.number] = self

    def outcome_of(self, layer: object, choice: Choice, replacing: Outcome | None = None) -> Outcome:
        """Return the outcome of a choice. It takes over the calls of one whose plan has lost."""
        outcome = self.outcomes.setdefault(_key_of(choice), Outcome(choice))
        outcome.layer_ids.add(id(layer))
        if replacing and replacing is not outcome and self.forget(replacing):
            outcome.layer_ids |= replacing.layer_ids
            outcome.calls += replacing.calls
        return outcome

    def forget(self, outcome: Outcome) -> bool:
        return self.outcomes.pop(_key_of(outcome.choice), None) is not None

    def count(self, layer: object, outcome: Outcome) -> None:
        outcome.calls += 1
        self.last_outcomes[id(layer)] = outcome
        self.tell(outcome)

    def tell(self, outcome: Outcome) -> None:
        """Say so the first time that a block runs in torch for some reason. Being slower is only worth a note."""
        choice = outcome.choice
        if choice.reason and not outcome.is_told:
            outcome.is_told = True
            message = f"{self.name} runs in torch, because {choice.reason}. {choice.remedy.text}".strip()
            if choice.is_only_slower:
                self._report("note", self.name, message=message)
            else:
                self._report.warn(message, self.name)


def _key_of(choice: Choice) -> Hashable:
    return choice.reason or (choice.plan, choice.timing)
