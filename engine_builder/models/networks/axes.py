"""The kinds of dynamic axis that a network can have. Each one turns what a user asks for into a range."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.models.networks.shapes import Range


class RequestedRange(NamedTuple):
    """What a user asked of one axis. An end that is None is left to the default."""

    min: int | None
    opt: int | None
    max: int | None


class ShapeRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The shapes that one profile must serve. Each network takes from it what concerns its own axes."""

    ranges: Mapping[str, RequestedRange]
    default_range: Range
    """The family's default for each axis in ``ranges``."""
    images: int
    tokens: int
    static: bool


class Axis(msgspec.Struct, frozen=True, kw_only=True):
    """A dynamic axis other than the batch."""

    name: str
    traced_length: int
    """The length at which the network is exported. No two axes may share one, or the tracer would tie them together."""
    step: int = 1
    """In every call, the axis's length must be a multiple of this."""

    def range_for(self, request: ShapeRequest) -> Range:
        """Return the axis's range in the profile for this request. Raise ``InputError`` if it cannot have one."""
        raise NotImplementedError


class SideAxis(Axis, frozen=True, kw_only=True):
    """One side of an image, in pixels."""

    longest: int | None = None
    """The longest side that the network has learned positions for, if it has such a limit."""

    def range_for(self, request: ShapeRequest) -> Range:
        asked = request.ranges[self.name]
        for side in asked:
            if side and side % self.step:
                nearest = max(self.step, side // self.step * self.step)
                raise InputError(
                    f"This model takes sides in multiples of {self.step}, and {side} is not one. Use {nearest}."
                )
        defaults = request.default_range
        if self.longest:
            if any(side and side > self.longest for side in asked):
                raise InputError(f"This model knows positions up to {self.longest} pixels, so no side may be longer.")
            defaults = Range(*(min(side, self.longest) for side in defaults.ends))
        if request.static:
            side = asked.opt or asked.min or asked.max or defaults.opt
            return Range(side, side, side)
        return _with_defaults(asked, defaults)


def _with_defaults(asked: RequestedRange, defaults: Range) -> Range:
    """Fill in the ends that were left out, moving each default just enough to keep the three in order."""
    opt = asked.opt
    if opt is None:
        opt = max(defaults.opt, asked.min or 0)
        opt = min(opt, asked.max or opt)
    return Range(asked.min or min(defaults.min, opt), opt, asked.max or max(defaults.max, opt))


def image_axes(step: int, longest: int | None = None) -> tuple[SideAxis, SideAxis]:
    """Return the width and height of a network that works on images whose sides are multiples of ``step``.

    They are traced at a latent of 43x33. At a multiple of 8, diffusers takes a branch that freezes a 2x upsample into
    the graph.
    """
    return (
        SideAxis(name="width", traced_length=43 * step, step=step, longest=longest),
        SideAxis(name="height", traced_length=33 * step, step=step, longest=longest),
    )


class PromptAxis(Axis, frozen=True, kw_only=True):
    """The length of a prompt, in tokens."""

    name: str = "tokens"
    traced_length: int = 91
    shortest: int
    """The smallest value of ``--tokens``. Unless ``takes_any_length`` is set, no call may have fewer tokens."""
    usual: int
    """The length that the model's own pipeline pads a prompt to. Plans are tuned for it, and always take it."""
    longest: int
    chunk: int = 1
    """Prompts grow by this many tokens at a time, so ``--tokens`` must be a multiple of it."""
    takes_any_length: bool = False
    """Whether a call may have as few tokens as it likes, as a pipeline's ``max_sequence_length`` allows."""

    @property
    def _min_length(self) -> int:
        return 1 if self.takes_any_length else self.shortest

    def range_for(self, request: ShapeRequest) -> Range:
        longest = max(request.tokens, self.usual)
        if request.static:
            return Range(longest, longest, longest)
        return Range(self._min_length, self.usual, longest)

    def rounded_up(self, tokens: int) -> int:
        """Return the smallest value of ``--tokens`` that holds so many."""
        return math.ceil(tokens / self.chunk) * self.chunk

    def check_option(self, tokens: int) -> None:
        """Raise ``InputError`` if this is no value of ``--tokens`` for the network."""
        if tokens % self.chunk:
            raise InputError(f"--tokens {tokens} is not a multiple of {self.chunk}. Use {self.rounded_up(tokens)}.")


class FixedPromptAxis(PromptAxis, frozen=True, kw_only=True):
    """The prompt of a text encoder that runs once for each image, so that one plan can serve every request."""

    def range_for(self, request: ShapeRequest) -> Range:
        return Range(self._min_length, self.usual, self.longest)
