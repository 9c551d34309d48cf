"""Predict the time of some kernels on a card.

Each takes the longer of two times: its operations at the card's peak for their type, and its bytes at the card's
bandwidth. Launches, caches and streamed weights are left out.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

import msgspec

from engine_builder.plans.cards import Card

INT8_ATTENTION = "int8 attention"


class Work(NamedTuple):
    """What one kernel does. Glue is every kernel that is neither a layer's product nor attention."""

    kind: Literal["products", "attention", "glue"]
    bytes: int
    operations: int = 0
    arithmetic: str = "bf16"


class PredictedTime(msgspec.Struct, frozen=True):
    """A predicted time in milliseconds, by the kind of work."""

    products_ms: float = 0.0
    attention_ms: float = 0.0
    glue_ms: float = 0.0

    @property
    def total_ms(self) -> float:
        return self.products_ms + self.attention_ms + self.glue_ms

    def __add__(self, other: Self) -> Self:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return type(self)(*map(sum, pairs))

    def __mul__(self, count: int) -> Self:
        return type(self)(*(count * time for time in msgspec.structs.astuple(self)))


def predict(kernels: Iterable[Work], card: Card) -> PredictedTime:
    seconds = {"products": 0.0, "attention": 0.0, "glue": 0.0}
    for work in kernels:
        peak = card.peak(work.arithmetic) * (card.int8_attention if work.arithmetic == INT8_ATTENTION else 1)
        seconds[work.kind] += max(work.operations / peak, work.bytes / (card.bandwidth * 1e9))
    return PredictedTime(*(1e3 * time for time in seconds.values()))
