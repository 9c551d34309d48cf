"""What every kind of network says about itself: its weights, its inputs and outputs, and its axes."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec

from engine_builder.core.errors import UnsupportedModelError
from engine_builder.models.networks.axes import Axis, PromptAxis, ShapeRequest
from engine_builder.models.networks.layers import Shapes
from engine_builder.models.networks.shapes import BATCH, Profile, Range, Tensor, shape_at
from engine_builder.weights.dtypes import ITEM_BYTES
from engine_builder.weights.layer_format import KERNEL_ALIGNMENT, LayerFormat, own_format

MAX_TENSOR_ELEMENTS = 2**31 - 1
"""TensorRT's kernels index tensors with 32 bits."""

Count = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=64)]
NetworkT = TypeVar("NetworkT", bound="Network")


class Network(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """An architecture. Its fields are the settings that decide a graph, so equal networks share one export."""

    KEY_FIELDS: ClassVar[tuple[str, ...]]
    """The fields that this kind of network was released with. Never add to them: see ``key``."""
    LIBRARY: ClassVar[str] = "diffusers"
    """The package that defines its torch module."""
    CLASS: ClassVar[str]
    """The name of its class in that package. Read it through ``class_name``, which some networks override."""
    SKETCHED: ClassVar[bool] = False
    """Whether its graph is written with ``sketch.py``, and not traced from torch."""
    HOST_WEIGHTS: ClassVar[bool] = False
    """Whether its weights stay with the host, so that a plan must take them in torch's own layout."""
    LARGE: ClassVar[bool] = False
    """Whether it is too large to hold in fp32 beside its engine."""
    COMPONENT: ClassVar[str | None] = None
    """Its name in a diffusers pipeline and folder, where that differs from the part's name."""
    KIND: ClassVar[str | None] = None
    """What ``--parts`` calls it, if a model may have several, as it may have ControlNets."""
    ROWS_PER_IMAGE: ClassVar[int] = 2
    """The rows of a batch that one image takes. Guidance needs two. It is zero if a call takes just one image."""
    SHARED_INPUTS: ClassVar[tuple[str, ...]] = ()
    """The inputs for which a caller may give one number for the whole batch."""
    EMBEDDING_WEIGHT: ClassVar[str] = ""
    """The name of its token embedding, if it takes textual inversions."""
    HAS_GEGLU: ClassVar[bool] = False
    """Whether it has layers that multiply one half of their result by the other, as GEGLU does."""
    BLOCKS: ClassVar[tuple[str, ...]] = ()
    """The classes of block that its module repeats. Each distinct block is traced only once."""

    def weights(self) -> Shapes:
        """Return the shape of each weight, under the name that diffusers or transformers gives it."""
        raise NotImplementedError

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        """Return the inputs of its plan in order, apart from any weights."""
        raise NotImplementedError

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        """Return the outputs of its plan in order."""
        raise NotImplementedError

    def head_sizes(self) -> set[int]:
        """Return the sizes of its attention heads, which decide whether TensorRT can fuse attention."""
        raise NotImplementedError

    def module(self) -> Any:
        """Make the torch module, whose parameters have the names in ``weights``."""
        raise NotImplementedError

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Call the module with the inputs by name, and return the outputs in order."""
        raise NotImplementedError

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a diffusers or transformers config. Raise ``InputError`` for a setting that no graph honours."""
        raise NotImplementedError

    @property
    def class_name(self) -> str:
        """The name of its class in diffusers or transformers."""
        return self.CLASS

    def config(self) -> dict[str, Any]:
        """Return its config, as diffusers or transformers takes it."""
        return msgspec.structs.asdict(self)

    def key(self) -> dict[str, Any]:
        """Return the fields that go into a cache key.

        A field that was added after a release counts only once it leaves its default, so every released key stands.
        """
        defaults = type(self)()
        changed_later_fields = [
            name
            for name in self.__struct_fields__
            if name not in self.KEY_FIELDS and getattr(self, name) != getattr(defaults, name)
        ]
        fields = msgspec.to_builtins(self)
        return {name: fields[name] for name in ("kind", *self.KEY_FIELDS, *changed_later_fields)}

    @property
    def needs_fp32_attention(self) -> bool:
        """Whether its attention must sum in fp32, even in an fp16 plan."""
        return False

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Its dynamic axes, apart from the batch."""
        return ()

    @property
    def prompt_axis(self) -> PromptAxis | None:
        """The axis that counts a prompt's tokens, if it has one."""
        return next((axis for axis in self.axes if isinstance(axis, PromptAxis)), None)

    def max_rows(self, images: int, largest: Mapping[str, int]) -> int:
        """Return the most rows that one call should take, given the largest length of each other axis."""
        return max(1, self.ROWS_PER_IMAGE * images)

    def profile(self, request: ShapeRequest) -> Profile:
        """Return the range of every axis for this request."""
        ranges = {axis.name: axis.range_for(request) for axis in self.axes}
        rows = self.max_rows(request.images, shape_at(ranges, "max"))
        if request.static:
            return {BATCH: Range(rows, rows, rows), **ranges}
        rows_of_one_image = min(max(1, self.ROWS_PER_IMAGE), rows)
        return {BATCH: Range(1, rows_of_one_image, rows), **ranges}

    def quantized(self) -> list[str]:
        """Return the names of the weights that ``fp8`` and ``int8`` plans hold in 8 bits."""
        return []

    def layer_formats(self, quantization: str | None) -> dict[str, LayerFormat]:
        """Return the format of each weight that a plan of this quantization holds in fewer than 16 bits."""
        shapes = self.weights()
        return {name: own_format(quantization, shapes[name][1]) for name in self.quantized()} if quantization else {}

    def _quantizable_matrices(self) -> list[str]:
        """Return the weights that 8-bit kernels can take."""
        matrices = {name: shape for name, shape in self.weights().items() if len(shape) == 2}
        return [name for name, shape in matrices.items() if math.gcd(*shape) % KERNEL_ALIGNMENT == 0]

    def weight_bytes(self, precision: str, quantization: str | None = None) -> int:
        """Return the size of its weights. An 8-bit weight also has a scale in fp32 for each row."""
        quantized = set(self.quantized() if quantization else ())
        total = 0
        for name, shape in self.weights().items():
            if name in quantized:
                total += math.prod(shape) + ITEM_BYTES["fp32"] * shape[0]
            else:
                total += math.prod(shape) * ITEM_BYTES[precision]
        return total

    def check_values(self, inputs: Mapping[str, Any]) -> None:
        """Raise ``InputError`` for values that the graph cannot take. Only the CPU runtime calls this.

        On a GPU, reading the values would make the caller wait.
        """

    def example(self, name: str, noise: Any) -> Any:
        """Turn standard normal noise into a value for the named input that is on the scale of real ones."""
        return noise


def network_from_config(network_class: type[NetworkT], config: Mapping[str, Any], fixed: Mapping[str, Any]) -> NetworkT:
    """Take a network's fields from a config, refusing any setting in ``fixed`` that has another value there."""
    for name, supported in fixed.items():
        if config.get(name) not in (None, supported):
            raise UnsupportedModelError(f"{name} = {config[name]!r} is not supported, only {supported!r}")
    fields = {name: config[name] for name in network_class.__struct_fields__ if config.get(name) is not None}
    return msgspec.convert(fields, network_class)
