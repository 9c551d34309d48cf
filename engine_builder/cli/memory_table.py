"""Show the GPU memory that each of many models needs, and whether it fits."""

import os
from typing import Any

import click
import msgspec

from engine_builder.cli.output import print_table
from engine_builder.core.units import format_bytes
from engine_builder.models.spec import Spec
from engine_builder.runtime.memory_verdict import MemoryEstimate, MemoryVerdict, describe_size, judge_for_spec


class MemoryTable:
    """The verdicts on the models of a folder or a matrix, gathered as each is resolved."""

    def __init__(self, vram_bytes: int | None, as_json: bool) -> None:
        self._vram_bytes = vram_bytes
        self._is_shown = not as_json
        self._verdicts: list[tuple[Spec, MemoryVerdict]] = []

    def add(self, spec: Spec, estimate: MemoryEstimate) -> None:
        self._verdicts.append((spec, judge_for_spec(estimate, spec, self._vram_bytes)))

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {"model": spec.model, "controlnets": spec.controlnets, "precision": spec.precision}
            | msgspec.structs.asdict(verdict)
            for spec, verdict in self._verdicts
        ]

    def show(self) -> None:
        """Print a row for each model, unless the command's output is JSON."""
        if not self._is_shown or not self._verdicts:
            return
        first = self._verdicts[0][1]
        header = ["Model", "Size", "Weights", "Working", "GPU memory"]
        if first.available_bytes is not None:
            header.append(f"Fits in {format_bytes(first.available_bytes)}")
        rows = dict.fromkeys(_row(spec, verdict)[: len(header)] for spec, verdict in self._verdicts)
        print_table(header, rows)
        if any(verdict.widened_parts for _, verdict in self._verdicts):
            click.echo("* FP8 weights are widened to 16 bits. With --precision fp8, a denoiser's stay in 8.")
        if first.available_bytes is None:
            click.echo("There is no GPU here to compare with. Name an amount of memory, as in: --vram 12GB")
        click.echo()


def _row(spec: Spec, verdict: MemoryVerdict) -> tuple[str, ...]:
    names = [
        os.path.basename(name) if os.path.isabs(name) else name for name in map(str, (spec.model, *spec.controlnets))
    ]
    return (
        " + ".join(names) + (f" in {spec.precision}" if spec.precision else ""),
        describe_size(verdict),
        format_bytes(verdict.weight_bytes) + ("*" if verdict.widened_parts else ""),
        format_bytes(verdict.working_bytes),
        format_bytes(verdict.needed_bytes),
        _answer(verdict),
    )


def _answer(verdict: MemoryVerdict) -> str:
    if verdict.fits:
        return "yes"
    options = "; or ".join(str(option) for option in verdict.fitting_alternatives())
    return f"only {options}" if options else "no"
