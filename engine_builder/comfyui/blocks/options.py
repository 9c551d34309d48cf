"""Cut ``transformer_options`` down to what a kind of block reads.

That dictionary holds ids, sigmas and callbacks, which change on every call and cannot go into a plan. A block reads few
of them. Tracing shows which: reading an entry that has been left out starts the call again, with that entry in.
"""

from typing import Any, ClassVar

from engine_builder.comfyui.blocks.attention import ARGUMENT, attention_argument
from engine_builder.comfyui.settings import KEY
from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.attention import HostValue, Intercepted, function_name
from engine_builder.graphs.capture.tracing import Lent

_PATCHES = "patches"
OPTIONS = "transformer_options"


class OptionWasLeftOut(BaseException):
    """Tracing has read an entry that the call has and the trace lacks. This must pass through a model's own code."""


class OptionFilter:
    """The entries and patch points that one class of block has been seen to read."""

    def __init__(self) -> None:
        self.lent: dict[str, Any] = {OPTIONS: {}, ARGUMENT: None}
        """The options of the call that is under way, and its attention if it is given one."""
        self.reduced: dict[str, Any] = {}
        attention = attention_argument(self.lent)
        self.host_values = (attention, HostValue(self.lent, OPTIONS))
        self.attention = Intercepted(attention, lambda *args, **kwargs: attention.read()(*args, **kwargs))
        """A block is traced with this in place of the attention that it is given."""
        self._reads_value: dict[str, bool] = {}
        """For each entry, whether its value is read, or only whether it is there."""
        self._patch_points: set[str] = set()
        self._class = type("Options", (TracedOptions,), {"filter": self})

    @property
    def real_options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.lent[OPTIONS]
        return options

    def forget_call(self) -> None:
        self.lent |= {OPTIONS: {}, ARGUMENT: None}
        self.reduced = {}

    def lend_attention(self, function: Any) -> Intercepted:
        self.lent[ARGUMENT] = function
        return self.attention

    def reduce(self, options: dict[str, Any]) -> "TracedOptions":
        """Return the options that a plan depends on. Raise ``CaptureError`` if a patch acts inside the block."""
        self.lent[OPTIONS] = options
        for point, patches in options.get(_PATCHES, {}).items():
            if patches and point in self._patch_points:
                raise CaptureError(f"{function_name(patches[0])} has a patch inside it ({point})")
        reads = self._reads_value.items()
        # Our own key keeps the options from being empty, so that a plain copy of them can be told from no options.
        self.reduced = {KEY: True} | {
            key: options[key] if is_read else True for key, is_read in reads if key in options
        }
        reduced: TracedOptions = self._class(self.reduced)
        return reduced

    def learned(self) -> Any:
        return self._reads_value, sorted(self._patch_points)

    def recall(self, learned: Any) -> None:
        reads_value, patch_points = learned
        for key, is_read in reads_value.items():
            self.note_read(key, is_read)
        for point in patch_points:
            if point not in self._patch_points:
                self.note_patch_point(point)

    def note_read(self, key: str, reads_value: bool) -> None:
        if key not in self._reads_value or reads_value > self._reads_value[key]:
            # The order is part of a call's structure, and must not depend on that of learning.
            self._reads_value = dict(sorted((self._reads_value | {key: reads_value}).items()))
            if key in self.real_options:
                raise OptionWasLeftOut

    def note_patch_point(self, point: str) -> None:
        self._patch_points.add(point)
        if self.real_options.get(_PATCHES, {}).get(point):
            raise OptionWasLeftOut


class TracedOptions(dict[str, Any], Lent):
    """What a block is traced with. It has no patches. Attention is given the call's real options in its place."""

    filter: ClassVar[OptionFilter]

    @property
    def source(self) -> HostValue:
        given = self.filter.reduced
        plain_values = ((key, value) for key, value in self.items() if type(value) in (bool, int, float, str))
        if self.keys() != given.keys() or any(value != given[key] for key, value in plain_values):
            raise CaptureError("it gives its attention options of its own")
        return HostValue(self.filter.lent, OPTIONS)

    def __contains__(self, key: object) -> bool:
        if key == _PATCHES:
            return True
        self.filter.note_read(str(key), reads_value=False)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        if key == _PATCHES:
            return _NoPatches(self.filter)
        self.filter.note_read(key, reads_value=True)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def copy(self) -> "TracedOptions":
        return type(self)(self.items())


class _NoPatches(dict[str, Any]):
    """An empty set of patches, which notes where the block looks for one."""

    def __init__(self, option_filter: OptionFilter) -> None:
        self._filter = option_filter

    def __contains__(self, point: object) -> bool:
        self._filter.note_patch_point(str(point))
        return False

    def get(self, point: str, default: Any = None) -> Any:
        self._filter.note_patch_point(point)
        return default
