"""Parse the weights in a prompt as ComfyUI does, with ``(word)`` and ``(word:1.3)``.

compel has a syntax of its own, and the libraries that read this one bring their own text encoders.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine_builder.core.errors import InputError

BREAK = "BREAK"
MAX_WEIGHT = 100
"""Larger weights draw nothing useful, and overflow a denoiser that runs in fp16."""
_BRACKET_FACTOR = 1.1
_ROUND_BRACKET = re.compile(r"(?<!\\)[()]")
_SQUARE_BRACKET = re.compile(r"(?<!\\)[][]")
_SQUARE_BRACKET_OR_BREAK = re.compile(rf"[][]|\b{BREAK}\b")
_LAST_FIELD = re.compile(r":([^():]*)\)")
"""Matches what lies between a ``)`` and the colon before it. That is a weight if it is a number."""
_STATED_WEIGHT = re.compile(r"(?<!\\)\([^()]+:\s*[-+]?[\d.]+\s*\)")
_SCHEDULED = re.compile(r"(?<!\\)\[([^][|]*\|[^][]*|[^][]*:\s*[\d.]+\s*)\]")
"""Matches the prompt editing of A1111, such as ``[cat|dog]`` and ``[cat:dog:0.5]``, which is read as plain text."""


class _Span(NamedTuple):
    """A stretch of a prompt, with its weight."""

    start: int
    end: int
    weight: float


@dataclass(frozen=True)
class PromptSyntax:
    """The marks that have a meaning in a family's prompts. A backslash makes any such bracket plain text."""

    weights: bool
    """Whether round brackets give weights."""
    a1111_marks: bool
    """Whether ``[word]`` and ``BREAK`` mean what they do in A1111. ComfyUI has no use for either."""

    @property
    def _brackets(self) -> str:
        return "[][()]" if self.a1111_marks else "[()]"

    def escape(self, text: str) -> str:
        """Escape text so that it is read literally. A ``BREAK`` is put in lower case, as CLIP ignores case."""
        escaped = re.sub(self._brackets, r"\\\g<0>", text)
        return escaped.replace(BREAK, BREAK.lower()) if self.a1111_marks else escaped

    def unescape(self, text: str) -> str:
        """Remove the backslash from every escaped bracket."""
        return re.sub(rf"\\({self._brackets})", r"\1", text)

    def parse(self, prompt: str) -> list[tuple[str, float]]:
        """Split a prompt into the runs of text that are tokenized separately, and give their weights.

        A ``BREAK`` that counts is a run of its own.
        """
        return [(self.unescape(text), weight) for text, weight in self._escaped_runs(prompt)]

    def check_weights(self, prompt: str) -> None:
        """Raise ``InputError`` for a weight that is too large, or is not a number."""
        for text, weight in self.parse(prompt):
            if not abs(weight) <= MAX_WEIGHT:
                raise InputError(
                    f"A prompt gives {text[:80]!r} a weight of {weight:.8g}, and weights are from -{MAX_WEIGHT} to "
                    f"{MAX_WEIGHT}. If the brackets are plain text, write them as \\( and \\), or add --literal."
                )

    def warnings(self, prompt: str) -> Iterator[str]:
        """Yield a warning for a weight or a ``BREAK`` that is read as plain text."""
        reason = "a bracket before it has no partner" if self.weights else "this model takes no weights"
        for text, _ in self._escaped_runs(prompt):
            if match := _STATED_WEIGHT.search(text):
                yield f"{match[0][:80]!r} in a prompt is read as plain text, as {reason}."
                break
        if not self.a1111_marks and re.search(rf"\b{BREAK}\b", prompt):
            yield f"{BREAK!r} in a prompt is read as plain text, as this model does not read prompts in chunks."

    def _escaped_runs(self, prompt: str) -> list[tuple[str, float]]:
        if self.a1111_marks:
            prompt = _SCHEDULED.sub(lambda match: re.sub(r"[][]", r"\\\g<0>", match[0]), prompt)
        spans = _weighted_spans(prompt) if self.weights else [_Span(0, len(prompt), 1.0)]
        if self.a1111_marks:
            spans = list(_split_at_a1111_marks(prompt, spans))
        return [(prompt[start:end], weight) for start, end, weight in spans if start < end]


CHUNKED_SYNTAX = PromptSyntax(weights=True, a1111_marks=True)
"""SD 1, SD 2 and SDXL have this syntax."""
WEIGHTED_SYNTAX = PromptSyntax(weights=True, a1111_marks=False)
"""FLUX.1 and SD 3.5 have this syntax."""
PLAIN_SYNTAX = PromptSyntax(weights=False, a1111_marks=False)
"""FLUX.2 has this syntax. ComfyUI gives its language model the brackets and numbers as text."""


def _partners(prompt: str, brackets: re.Pattern[str]) -> dict[int, int]:
    """Return the position of the closing bracket for every opening bracket that has one."""
    partners = {}
    unclosed = []
    for match in brackets.finditer(prompt):
        if match[0] in "([":
            unclosed.append(match.start())
        elif unclosed:
            partners[unclosed.pop()] = match.start()
    return partners


def _stated_weights(prompt: str) -> dict[int, tuple[int, float]]:
    """Return the position of the colon and the number after it, for every ``)`` that follows such a number."""
    weights = {}
    for match in _LAST_FIELD.finditer(prompt):
        try:
            weights[match.end() - 1] = (match.start(), float(match[1]))
        except ValueError:
            continue
    return weights


def _weighted_spans(prompt: str) -> list[_Span]:
    """Return the prompt's text in order, without the round brackets and numbers that give it weights.

    Plain brackets multiply the weight around them, and a stated weight replaces it. This takes linear time.
    """
    partners = _partners(prompt, _ROUND_BRACKET)
    stated_weights = _stated_weights(prompt)
    spans = []
    unread = [_Span(0, len(prompt), 1.0)]
    while unread:
        start, end, weight = unread.pop()
        opening = _first_group_start(prompt, start, end)
        spans.append(_Span(start, opening, weight))
        if opening == end:
            continue
        # A bracket that is never closed takes all the rest. That is a group only if it happens to end with a bracket.
        closing = min(partners.get(opening, end), end - 1)
        if prompt[closing] != ")" or prompt[closing - 1] == "\\":
            spans.append(_Span(opening, end, weight))
            continue
        unread.append(_Span(closing + 1, end, weight))
        colon, stated_weight = stated_weights.get(closing, (0, 0.0))
        if colon > opening + 1:
            unread.append(_Span(opening + 1, colon, stated_weight))
        else:
            unread.append(_Span(opening + 1, closing, weight * _BRACKET_FACTOR))
    return spans


def _first_group_start(prompt: str, start: int, end: int) -> int:
    """Return the position of the first ``(`` that opens a group, or ``end``. A stray ``)`` cancels the next ``(``."""
    stray_count = 0
    for match in _ROUND_BRACKET.finditer(prompt, start, end):
        if match[0] == ")":
            stray_count += 1
        elif stray_count:
            stray_count -= 1
        else:
            return match.start()
    return end


def _split_at_a1111_marks(prompt: str, spans: list[_Span]) -> Iterator[_Span]:
    """Give every ``BREAK`` a span of its own, and lower the weight of what lies in a pair of square brackets."""
    partners = _partners(prompt, _SQUARE_BRACKET)
    depth_changes = dict.fromkeys(partners, 1) | dict.fromkeys(partners.values(), -1)
    depth = 0
    for start, end, weight in spans:
        for match in _SQUARE_BRACKET_OR_BREAK.finditer(prompt, start, end):
            if match[0] != BREAK and match.start() not in depth_changes:
                continue
            yield _Span(start, match.start(), weight * _BRACKET_FACTOR**-depth)
            if match[0] == BREAK:
                yield _Span(match.start(), match.end(), 1.0)
            depth += depth_changes.get(match.start(), 0)
            start = match.end()
        yield _Span(start, end, weight * _BRACKET_FACTOR**-depth)
