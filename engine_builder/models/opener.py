"""Open a model once, however many steps of one request need it."""

from pathlib import Path
from typing import NamedTuple

from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import Event, Reporter
from engine_builder.core.files import FileState, Memo
from engine_builder.models.checkpoints.pipeline_call import refuse_frames
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.locate import file_states
from engine_builder.models.open import ArchitectureCheck, open_checkpoint
from engine_builder.models.spec import Spec
from engine_builder.weights.in_memory import InMemory
from engine_builder.weights.weight import check_unchanged


class _Opened(NamedTuple):
    spec: Spec
    files: dict[Path, FileState]
    checkpoint: Checkpoint
    messages: list[Event]
    """The notes and warnings that opening it gave. They are given again with each reuse."""


class ModelOpener:
    """Keeps the last checkpoint that it opened, and hands that out again for as long as its files do not change.

    Choosing engines, looking them up and loading them all need the model, and share one opener.
    """

    def __init__(self, memo: Memo) -> None:
        self.memo = memo
        self._last: _Opened | None = None

    def open(
        self,
        spec: Spec,
        *,
        with_weights: bool,
        download: bool,
        report: Reporter,
        check: ArchitectureCheck | None = None,
    ) -> Checkpoint:
        """Return what ``open_checkpoint`` would."""
        refuse_frames(spec.frames, spec.model)
        if isinstance(spec.model, InMemory):  # Nothing tells whether a module in memory has been patched since.
            return open_checkpoint(
                spec, self.memo, with_weights=with_weights, download=download, report=report, check=check
            )

        files = file_states(spec.identity)
        last = self._last
        if last is not None and last.files == files and _serves(last, spec, with_weights):
            for event in last.messages:
                report.send(event)
            return last.checkpoint

        messages = []

        def record(event: Event) -> None:
            if event.kind in ("note", "warning"):
                messages.append(event)
            report.send(event)

        can_reuse = all(state.is_settled for state in files.values())
        recording = Reporter(record, report.cancel)
        checkpoint = open_checkpoint(
            spec, self.memo, with_weights=with_weights, download=download, report=recording, check=check
        )
        self._last = _Opened(spec, files, checkpoint, messages) if can_reuse else None
        return checkpoint

    def open_with_local_weights(self, spec: Spec, report: Reporter) -> Checkpoint:
        """Open the model with the weights that are on this machine. Of a Hub model, only configs are downloaded."""
        try:
            return self.open(spec, with_weights=True, download=False, report=report)
        except CacheMissError:
            return self.open(spec, with_weights=False, download=True, report=report)


def _serves(opened: _Opened, spec: Spec, with_weights: bool) -> bool:
    if (opened.spec.identity, opened.spec.parts) != (spec.identity, spec.parts):
        return False
    checkpoint = opened.checkpoint
    if with_weights and not all(part in checkpoint.weights for part in spec_parts(spec, checkpoint)):
        return False
    try:
        for weights in checkpoint.weights.values():
            check_unchanged(weights)
    except InputError:
        return False
    return True


def spec_parts(spec: Spec, checkpoint: Checkpoint) -> list[str]:
    """List the model's parts that the spec asks for."""
    return [
        part for part, network in checkpoint.networks.items() if not spec.parts or (network.KIND or part) in spec.parts
    ]
