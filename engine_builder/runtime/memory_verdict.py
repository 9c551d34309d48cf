"""Say how much GPU memory a model needs in each way of running it, and which of those ways fit a GPU."""

from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.units import format_bytes, parse_bytes
from engine_builder.models.spec import Spec
from engine_builder.plans.target import detect_gpus

Way = Literal["resident", "encoders_leave", "offloaded"]
"""The ways to run a model, from the fastest to the one that needs least memory.

With ``resident``, every part stays on the GPU. With ``encoders_leave``, the text encoders run in torch, and each of
their layers is on the GPU only while it runs. With ``offloaded``, the transformer also runs on block plans, and
diffusers brings each block to the GPU as it is needed.
"""
WAYS: tuple[Way, ...] = get_args(Way)
RESERVED_BYTES = 500_000_000
"""A verdict leaves this much free, for CUDA itself and the code of the kernels."""
_WAY_PHRASES: dict[Way, str] = {
    "resident": "with every part on the GPU",
    "encoders_leave": "with the text encoders leaving the GPU once they are done",
    "offloaded": "on block plans, with offloading",
}


class PartMemory(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU memory of one part of a model."""

    weight_bytes: int
    working_bytes: int
    """Its activations, inputs and outputs during one call."""
    largest_weight_bytes: int = 0
    is_text_encoder: bool = False


class MemoryEstimate(msgspec.Struct, frozen=True, kw_only=True):
    """The GPU memory that a model needs to draw an image of one size."""

    width: int
    height: int
    frames: int | None = None
    """The length of a clip. A still image has None."""
    parts: dict[str, PartMemory]
    offloaded_bytes: int | None = None
    """All that it needs when it is offloaded. This is None for a model that cannot be."""
    quantization: str | None = None
    in_8_bits: "MemoryEstimate | None" = None
    """The estimate with its denoiser in 8 bits, if it is not so already and the GPU can run it so."""
    widened_parts: tuple[str, ...] = ()
    """The parts whose files hold 8-bit weights, which take 16 bits or more on the GPU."""

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in self.parts.values())

    @property
    def working_bytes(self) -> int:
        """Parts run one at a time and share their working memory, so the largest decides."""
        return max((part.working_bytes for part in self.parts.values()), default=0)

    @property
    def needed_bytes(self) -> dict[Way, int]:
        """The memory for each way of running the model, fastest first. A way that saves nothing is left out."""
        encoders = [part for part in self.parts.values() if part.is_text_encoder]
        others = [part for part in self.parts.values() if not part.is_text_encoder]
        needed: dict[Way, int] = {"resident": self.weight_bytes + self.working_bytes}
        if encoders and others:
            visiting_bytes = max(part.largest_weight_bytes for part in encoders)
            needed["encoders_leave"] = sum(part.weight_bytes for part in others) + visiting_bytes + self.working_bytes
        if self.offloaded_bytes is not None and self.offloaded_bytes < min(needed.values()):
            needed["offloaded"] = self.offloaded_bytes
        return needed

    def fastest_way(self, available_bytes: int) -> Way | None:
        """Return the fastest way that fits in this much memory, or None if none does."""
        return next((way for way, needed in self.needed_bytes.items() if _fits(needed, available_bytes)), None)


def bytes_together(parts: Iterable[PartMemory]) -> int:
    """Return the memory that these parts need while they are all on the GPU."""
    parts = list(parts)
    return sum(part.weight_bytes for part in parts) + max((part.working_bytes for part in parts), default=0)


def _fits(needed_bytes: int, available_bytes: int) -> bool:
    return needed_bytes + RESERVED_BYTES <= available_bytes


def describe_way(way: Way) -> str:
    """Return a phrase that follows "It fits" or "It runs"."""
    return _WAY_PHRASES[way]


class Alternative(msgspec.Struct, frozen=True, kw_only=True):
    """One way to run a model, with the memory that it needs."""

    way: Way
    precision: str | None
    """The ``--precision`` that it needs, or None if it needs no change."""
    needed_bytes: int
    fits: bool | None
    """This is None if there is no GPU to compare with."""

    def __str__(self) -> str:
        if self.precision is None:
            return describe_way(self.way)
        if self.way == "resident":
            return f"with --precision {self.precision}"
        return f"with --precision {self.precision}, {describe_way(self.way)}"


class MemoryVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """A model's need for GPU memory, compared with what a GPU has. As text, it is a few sentences that say so."""

    width: int
    height: int
    frames: int | None = None
    weight_bytes: int
    working_bytes: int
    needed_bytes: int
    """The memory that it needs with every part on the GPU."""
    available_bytes: int | None
    gpu: str | None
    """The name of the GPU that it is compared with, or None if an amount of memory was given."""
    fits: bool | None
    """Whether it fits with every part on the GPU. This is None if there is no GPU to compare with."""
    way: Way | None
    """The fastest way that fits with no change of precision, or None if none does."""
    alternatives: tuple[Alternative, ...]
    widened_parts: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"At {describe_size(self)} it needs about {format_bytes(self.needed_bytes)} of GPU memory: "
            f"{format_bytes(self.weight_bytes)} of weights and {format_bytes(self.working_bytes)} of working memory."
        ]
        if self.widened_parts:
            parts = " and ".join(self.widened_parts)
            lines.append(f"The FP8 weights of {parts} are counted at the size that they are widened to.")
        return "\n".join([*lines, *self._comparison()])

    def _comparison(self) -> list[str]:
        if self.available_bytes is None:
            return ["There is no GPU here to compare that with. Name an amount of memory, as in: --vram 12GB"]
        room = format_bytes(self.available_bytes)
        if self.gpu:
            room = f"the {room} of {self.gpu}"
        if self.fits:
            return [f"It fits in {room}."]
        refusal = f"It does not fit in {room}"
        if self.needed_bytes <= self.available_bytes:
            refusal += f", of which CUDA needs about {format_bytes(RESERVED_BYTES)}"
        if fitting := self.fitting_alternatives():
            options = [f"  {option} ({format_bytes(option.needed_bytes)})" for option in fitting]
            return [f"{refusal}. It would fit:", *options]
        advice = f"Try a smaller --opt, {'fewer --frames, ' if self.frames else ''}or a smaller model."
        if not self.alternatives:
            return [f"{refusal}. {advice}"]
        least = min(self.alternatives, key=lambda option: option.needed_bytes)
        return [f"{refusal}, even {least} ({format_bytes(least.needed_bytes)}). {advice}"]

    def fitting_alternatives(self) -> list[Alternative]:
        """Return the fastest way that fits as the model is, and the fastest in 8 bits if that one is faster still."""
        fitting: dict[str | None, Alternative] = {}
        for option in self.alternatives:
            if option.fits:
                fitting.setdefault(option.precision, option)
        return [
            option
            for option in fitting.values()
            if option.precision is None or self.way is None or WAYS.index(option.way) < WAYS.index(self.way)
        ]


def describe_size(subject: MemoryEstimate | MemoryVerdict) -> str:
    return f"{subject.width}x{subject.height}" + (f" and {subject.frames} frames" if subject.frames else "")


def judge(estimate: MemoryEstimate, available_bytes: int | None, gpu: str | None = None) -> MemoryVerdict:
    """Compare an estimate with this much memory, which is the named GPU's if a name is given."""

    def fits(needed_bytes: int) -> bool | None:
        return None if available_bytes is None else _fits(needed_bytes, available_bytes)

    needs: list[tuple[str | None, Way, int]] = [(None, way, needed) for way, needed in estimate.needed_bytes.items()]
    if narrow := estimate.in_8_bits:
        needs += [(narrow.quantization, way, needed) for way, needed in narrow.needed_bytes.items()]
    resident, *alternatives = [
        Alternative(way=way, precision=precision, needed_bytes=needed, fits=fits(needed))
        for precision, way, needed in needs
    ]
    return MemoryVerdict(
        width=estimate.width,
        height=estimate.height,
        frames=estimate.frames,
        weight_bytes=estimate.weight_bytes,
        working_bytes=estimate.working_bytes,
        needed_bytes=resident.needed_bytes,
        available_bytes=available_bytes,
        gpu=gpu,
        fits=resident.fits,
        way=None if available_bytes is None else estimate.fastest_way(available_bytes),
        alternatives=tuple(alternatives),
        widened_parts=estimate.widened_parts,
    )


def parse_vram(vram: str | int | None) -> int | None:
    """Read an amount of GPU memory, which is a number of bytes or a text such as ``12GB``."""
    if vram is None:
        return None
    amount = parse_bytes(vram, "--vram") if isinstance(vram, str) else vram
    if type(amount) is not int or amount <= 0:
        raise InputError(f"--vram {vram!r} is not an amount of memory. Write it as 12GB.")
    return amount


def judge_for_spec(estimate: MemoryEstimate, spec: Spec, vram_bytes: int | None) -> MemoryVerdict:
    """Compare an estimate with ``vram_bytes``, or else with all the memory of the spec's GPU, if there is one."""
    gpus = detect_gpus().devices if vram_bytes is None else ()
    if spec.device >= len(gpus):
        return judge(estimate, vram_bytes)
    return judge(estimate, gpus[spec.device].memory, gpus[spec.device].name)
