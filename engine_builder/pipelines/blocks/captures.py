"""Keep the captures of one class of block, so that all its layers share them."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from engine_builder.core.errors import CaptureError
from engine_builder.core.events import Reporter
from engine_builder.graphs.capture.arguments import differing_argument
from engine_builder.graphs.capture.capture import BlockCall, Capture, baked_into_graph, capture, new_reads
from engine_builder.graphs.capture.eager_work import with_eager_work
from engine_builder.graphs.capture.observer import DisturbedError
from engine_builder.graphs.capture.reading import Reading, Reads
from engine_builder.graphs.capture.shape_rules import Fit
from engine_builder.graphs.capture.watch import Watch
from engine_builder.pipelines.blocks.stored_captures import StoredCaptures

MAX_CAPTURES = 16
"""The most graphs that are captured for one set of layers and weights, and the most attempts that may fail."""
MAX_REMEMBERED_SHAPES = 64
_ONE_AT_A_TIME = threading.RLock()


class Found(NamedTuple):
    """A capture that is right for a call of one layer, for as long as ``reading.watch`` is current."""

    capture: Capture
    fit: Fit
    reading: Reading


class NoCaptureError(CaptureError):
    """A layer has no capture, and another attempt is useless for as long as ``watch`` is current."""

    def __init__(self, reason: str, watch: Watch) -> None:
        super().__init__(reason)
        self.watch = watch


class _Failure(NamedTuple):
    kind_of_call: Hashable
    reads: Reads
    values_read: list[tuple[Any, Hashable]]
    reason: str


class Captures:
    """The graphs that have been captured from one class of block, and the attempts that have failed."""

    def __init__(self, name: str, stored: StoredCaptures, report: Reporter) -> None:
        self.name = name
        self._stored = stored
        self._report = report
        self._captures: list[tuple[BlockCall, Capture]] = []
        self._failures: list[_Failure] = []
        self._fits: dict[Hashable, Fit | None] = {}

    def find_or_capture(self, call: BlockCall) -> Found:
        """Return a graph that is right for the call. Raise ``CaptureError`` if none can be had."""
        if found := self._find(call, [known for _, known in self._captures]):
            return found
        failures = [failure for failure in self._failures if failure.kind_of_call == _kind_of(call)]
        for failure in failures:
            reading = Reading(call.state, failure.reads, is_rough=True)
            if reading.values == failure.values_read or len(failures) >= MAX_CAPTURES:
                raise NoCaptureError(failure.reason, reading.watch)
        if found := self._find_stored(call):
            return found
        self._check_limit(call)
        if self._stored.pull(self.name, call) and (found := self._find_stored(call)):
            return found
        reads = new_reads(call)
        with self._capturing(call):
            try:
                try:
                    new = capture(call, reads, self._report.check)
                except DisturbedError:
                    new = capture(call, reads, self._report.check)
            except CaptureError as error:
                reading = Reading(call.state, reads, is_rough=True)
                self._failures.append(_Failure(_kind_of(call), reads, reading.values, str(error)))
                self._report("finished", self.name, "export")
                raise NoCaptureError(str(error), reading.watch) from error
            fit = new.shape_rules.fit(call.leaves)
            assert fit is not None
            new = with_eager_work(call, new, fit.axes)
        self._keep(call, [new])
        self._stored.save(self.name, call, new)
        self._report("finished", self.name, "export")
        return self.find_or_capture(call)

    def _find(self, call: BlockCall, captures: list[Capture]) -> Found | None:
        baked = baked_into_graph(call)
        for known in captures:
            if known.baked == baked and (fit := self._fit(known, call)):
                reading = Reading(call.state, known.reads)
                if reading.values == known.values_read and not reading.obstacle:
                    return Found(known, fit, reading)
        return None

    def _find_stored(self, call: BlockCall) -> Found | None:
        """All are taken at once, so that each later call gets the same one as in the process that made them."""
        stored = self._stored.find(call, [known for _, known in self._captures])
        self._keep(call, stored)
        return self._find(call, stored)

    def _keep(self, call: BlockCall, captures: list[Capture]) -> None:
        """Only the call's description is kept. Its state would keep the model's layers alive."""
        self._captures += [(call._replace(state=None), each) for each in captures]  # type: ignore[arg-type]

    def forget_failure(self, reason: str) -> None:
        self._failures = [failure for failure in self._failures if failure.reason != reason]

    @contextlib.contextmanager
    def _capturing(self, call: BlockCall) -> Iterator[None]:
        while not _ONE_AT_A_TIME.acquire(timeout=0.1):
            self._report.check()
        try:
            shape = next((leaf.shape for leaf in call.leaves if not isinstance(leaf, int)), ())
            self._report("started", self.name, "export", f"tracing a call of shape {list(shape)}")
            yield
        finally:
            _ONE_AT_A_TIME.release()

    def _fit(self, known: Capture, call: BlockCall) -> Fit | None:
        key = (id(known), tuple(call.leaves))
        if key not in self._fits:
            if len(self._fits) >= MAX_REMEMBERED_SHAPES:
                self._fits.clear()
            self._fits[key] = known.shape_rules.fit(call.leaves)
        return self._fits[key]

    def _check_limit(self, call: BlockCall) -> None:
        earlier = [(known, captured) for known, captured in self._captures if known.weights == call.weights]
        if len(earlier) < MAX_CAPTURES:
            return
        last_call, last = earlier[-1]
        reading = Reading(call.state, last.reads)
        changed = (now[0] for now, then in zip(reading.values, last.values_read, strict=False) if now != then)
        argument = differing_argument(call.parameter_names, last_call.structure, call.structure)
        subject = f"its argument {argument}" if argument else next(changed, "one of its shapes")
        raise NoCaptureError(f"{subject} keeps changing, and each value needs a plan of its own", reading.watch)


def _kind_of(call: BlockCall) -> Hashable:
    """A capture that has failed would fail at other lengths too."""
    leaf_types = [None if isinstance(leaf, int) else (leaf.dtype, len(leaf.shape)) for leaf in call.leaves]
    return baked_into_graph(call), tuple(leaf_types)
