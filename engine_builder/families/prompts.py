"""Weights in a prompt, as UIs write them: ``(word)``, ``[word]``, ``(word:1.3)`` and ``BREAK``.

compel has a syntax of its own, and the libraries that read this one bring their own text encoders.
"""

import re

STATED_WEIGHT = re.compile(r"\([^()]*:\s*[-+]?[\d.]+\s*\)")
BREAK = "BREAK"
_STEP = 1.1
_PIECE = re.compile(r"\\[][()\\]|:\s*([-+]?(?:\d{1,3}\.?\d{0,9}|\.\d{1,9}))\s*\)|[][()]|\bBREAK\b|\w+|.", re.DOTALL)
_SCHEDULED = re.compile(r"(?<!\\)\[([^][|]*\|[^][]*|[^][]*:\s*[\d.]+\s*)\]")


def escaped(text: str) -> str:
    """What ``weighted`` reads as just this text. CLIP does not read case."""
    return re.sub(r"[][()\\]", r"\\\g<0>", text).replace(BREAK, BREAK.lower())


def weighted(prompt: str) -> list[tuple[str, float]]:
    """Runs of text, each with its weight, and each ``BREAK``. A bracket that has no partner is text."""
    pieces: list[tuple[str, float]] = []
    opened: list[int] = []
    for match in _PIECE.finditer(_SCHEDULED.sub(lambda match: escaped(match[0]), prompt)):
        text = match[0]
        if opened and text[0] != "\\" and pieces[opened[-1]][0] + text[-1] in ("()", "[]"):
            factor = float(match[1]) if match[1] else _STEP if text == ")" else 1 / _STEP
            start = opened.pop()
            pieces[start:] = [(each, weight * factor) for each, weight in pieces[start + 1 :]]
        else:
            opened += [len(pieces)] * (text in ("(", "["))
            pieces.append((text[-1] if text[0] == "\\" else text, 1.0))
    runs: list[tuple[str, float]] = []
    for text, weight in pieces:
        if runs and runs[-1][1] == weight and BREAK not in (text, runs[-1][0]):
            text = runs.pop()[0] + text
        runs.append((text, weight))
    return runs
