"""Keep the captures of one class of block, so that all its layers share them."""

from collections.abc import Hashable

from engine_builder.capture.arguments import differing_argument
from engine_builder.capture.capture import BlockCall, Capture, baked_into_graph, capture
from engine_builder.capture.shape_rules import Fit
from engine_builder.core.errors import CaptureError
from engine_builder.core.events import Reporter

MAX_CAPTURES = 16
"""The most graphs that are captured for one set of layers and weights, since each takes seconds."""
MAX_REMEMBERED_SHAPES = 64


class Captures:
    """The graphs that have been captured from one class of block, and the attempts that have failed."""

    def __init__(self, name: str, report: Reporter) -> None:
        self.name = name
        self._report = report
        self._captures: list[tuple[BlockCall, Capture]] = []
        self._failures: dict[Hashable, str] = {}
        self._fits: dict[Hashable, Fit | None] = {}

    def find_or_capture(self, call: BlockCall) -> tuple[Capture, Fit]:
        """Return a graph that is right for the call. Raise ``CaptureError`` if none can be had."""
        for _, known in self._captures:
            if known.was_made_for(call) and (fit := self._fit(known, call)):
                return known, fit
        failure_key = _failure_key(call)
        if failure_key in self._failures:
            raise CaptureError(self._failures[failure_key])
        self._check_limit(call)
        self._report("started", self.name, "export")
        try:
            new = capture(call)
        except CaptureError as error:
            self._failures[failure_key] = str(error)
            self._report("finished", self.name, "export")
            raise
        # Only the call's description is kept. Its state would keep the layers of an unloaded LoRA alive.
        self._captures.append((call._replace(state=None), new))  # type: ignore[arg-type]
        self._report("finished", self.name, "export")
        fit = self._fit(new, call)
        assert fit is not None
        return new, fit

    def _fit(self, known: Capture, call: BlockCall) -> Fit | None:
        key = (id(known), tuple(call.leaves))
        if key not in self._fits:
            if len(self._fits) >= MAX_REMEMBERED_SHAPES:
                self._fits.clear()
            self._fits[key] = known.shape_rules.fit(call.leaves)
        return self._fits[key]

    def _check_limit(self, call: BlockCall) -> None:
        earlier = [known for known, _ in self._captures if known.weights == call.weights]
        if len(earlier) >= MAX_CAPTURES:
            argument = differing_argument(call.parameter_names, earlier[-1].structure, call.structure)
            subject = f"its argument {argument}" if argument else "one of its settings or shapes"
            raise CaptureError(f"{subject} keeps changing, and each value needs a plan of its own")


def _failure_key(call: BlockCall) -> Hashable:
    """Return what decides whether a capture fails. Whole numbers are left out, since one may be the layer's index."""
    settings = [item for item in call.state.settings.items() if not (isinstance(item[1], tuple) and int in item[1][:1])]
    leaf_types = [None if isinstance(leaf, int) else (leaf.dtype, len(leaf.shape)) for leaf in call.leaves]
    return baked_into_graph(call), tuple(settings), tuple(leaf_types)
