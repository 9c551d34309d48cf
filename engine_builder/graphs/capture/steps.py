"""The steps of a captured block: pieces that run on plans, and the calls that torch and the host make between them.

Steps pass tensors through numbered registers. A call's leaves are in the first, and its weights in the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engine_builder.graphs.capture.arguments import Structure
from engine_builder.graphs.capture.attention import AttentionFunction
from engine_builder.graphs.capture.lengths import Length, SymbolicShape
from engine_builder.models.networks.block import Block


@dataclass(frozen=True)
class Register:
    index: int


@dataclass(frozen=True)
class Submodule:
    """One of the block's own modules, as an argument. Each layer has its own."""

    path: str


@dataclass(frozen=True)
class Piece:
    """A part of a block that one plan computes."""

    network: Block
    graph: bytes
    precision: str
    """The type that most of its weights have."""
    axes: list[str]
    """The axes of its inputs."""
    inputs: list[int | str]
    """The register of each input. The name of an axis stands for a tensor that only has that length."""
    weights: dict[str, int]
    outputs: list[int]
    output_shapes: list[SymbolicShape]
    """The shape that torch gives each output. The plan may have the same elements in another shape."""
    in_fp64: frozenset[int]
    """The registers that torch has in fp64, and the plan in fp32."""


class Linear(NamedTuple):
    """A linear layer of a piece."""

    rows: Length
    """The number of tokens that it multiplies."""
    source: str
    """This is the same for layers that read the same tensor."""


class Attention(NamedTuple):
    """What is known about a call of attention."""

    function: AttentionFunction
    position: int
    """The number of such calls that the block's code makes before this one."""
    dtype: torch.dtype
    shape: SymbolicShape
    keys: Length


@dataclass(frozen=True)
class Call:
    """A call of one of torch's operators, or of the host's attention."""

    callee: Callable[..., Any] | Attention
    structure: Structure
    """The structure of its positional and keyword arguments."""
    leaves: list[Any]
    """Each is a ``Register``, a ``Submodule``, a ``HostValue``, a length, a device or a constant tensor."""
    output: int

    @property
    def inputs(self) -> list[int]:
        return [leaf.index for leaf in self.leaves if isinstance(leaf, Register)]


Step = Piece | Call
