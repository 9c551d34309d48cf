"""Define ``trt-build inspect``, which counts what each part's plan would run, and predicts the time of a step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import click

from engine_builder.cache.store import Store
from engine_builder.cli.blocks import blocks_option
from engine_builder.cli.options import common_options, spec_options
from engine_builder.cli.output import print_json, print_table, progress
from engine_builder.core.events import Reporter
from engine_builder.core.units import format_bytes
from engine_builder.diagnostics.inspection import Inspection
from engine_builder.diagnostics.step_prediction import Inspected, StepPrediction, inspect_blocks, inspect_whole
from engine_builder.models.any_transformer import gets_block_plans
from engine_builder.models.options.precision import PRECISIONS
from engine_builder.models.options.sizes import Size, parse_size
from engine_builder.models.options.values import check_choice
from engine_builder.models.spec import RTX_GPUS, Spec
from engine_builder.pipelines.blocks.prebuild import block_target
from engine_builder.plans.cards import CARDS, Card, card_for, card_named
from engine_builder.plans.target import choose_target

_NOTE = "The counts are from the builder's list of kernels. The times are predicted from those. Nothing was run."
_SPEC_CHANGES: dict[str, dict[str, Any]] = {
    "baked": {"swappable": False, "split_weights": None},
    "swappable": {"swappable": True},
    "split": {"swappable": True, "split_weights": True},
    "unsplit": {"swappable": True, "split_weights": False},
    "static": {"static": True, "min_size": None, "max_size": None},
    "dynamic": {"static": False},
    **{name: {"precision": name} for name in PRECISIONS},
    **{name: {"gpu": name} for name in RTX_GPUS},
}
"""The changes to the spec that each word of ``--against`` stands for."""


def _format_billions(count: int) -> str:
    return f"{count / 1e9:.4g} G"


_FIELD_ROWS: dict[str, tuple[str, Callable[[int], str]]] = {
    "fused_attention": ("Fused attention", str),
    "unfused_attention": ("Unfused attention", str),
    "copies": ("Copies and reformats", str),
    "attention_copies": ("  around attention", str),
    "weight_copies": ("  of weights", str),
    "bytes_moved": ("Bytes moved", format_bytes),
    "flops": ("FLOPs", _format_billions),
    "linear_flops": ("  of linear layers", _format_billions),
    "flops_in_8_bits": ("  in 8 bits", _format_billions),
    "fp32_bytes": ("Large tensors written in fp32", format_bytes),
    "weight_bytes": ("Weights", format_bytes),
    "activation_bytes": ("Activation memory", format_bytes),
}
"""The label and the formatter of the table's row for each field of an ``Inspection``."""


@click.command()
@click.option(
    "--size",
    metavar="SIZE",
    help="Count bytes, FLOPs and memory at this image size. The default is the size that the plans are tuned for.",
)
@click.option(
    "--against",
    metavar="A,B",
    help=f"Also inspect a variant that has these changes, and compare the two. Choose from {', '.join(_SPEC_CHANGES)}.",
)
@click.option(
    "--card",
    metavar="NAME",
    help=f"Predict the time of a step on this card. The default is this machine's. Choose from {', '.join(CARDS)}.",
)
@blocks_option
@spec_options
@common_options
def inspect(
    options: dict[str, Any],
    size: str | None,
    against: str | None,
    card: str | None,
    blocks: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    """Count each part's kernels, and predict the time of a step. It needs no weights, and with rtx it needs no GPU."""
    spec = Spec(**options)
    named_card = None if card is None else card_named(card)
    if named_card and not spec.gpu and spec.backend != "tensorrt":
        # TensorRT-RTX does not build for an H100. It has the types of sm89, so those kernels stand in.
        spec = dataclasses.replace(spec, gpu=named_card.capability if named_card.capability in RTX_GPUS else "sm89")
    specs = [spec] if against is None else [spec, _changed_spec(spec, against)]
    image_size = None if size is None else parse_size(size, "--size")
    with progress() as listener:
        report = Reporter(listener)
        if spec.loras:
            report("note", message="--lora changes no kernel.")
        if spec.remote:
            report("note", message="--remote changes no kernel.")
        variants = [_inspect(each, blocks, Store(cache_dir), image_size, named_card, report) for each in specs]
    if as_json:
        result: dict[str, Any] = {"note": _NOTE}
        for keys, variant in zip((("parts", "predicted"), ("against", "predicted_against")), variants, strict=False):
            result |= zip(keys, ({part.part: part for part in variant.parts}, variant.step), strict=True)
        print_json(result)
        return
    header = ("", "As given", against, "Ratio") if against else ("", "As given")
    for columns in zip(*(variant.parts for variant in variants), strict=True):
        shape = ", ".join(f"{axis} {length}" for axis, length in columns[0].shape.items())
        layers = f", for each of {columns[0].layers} layers," if columns[0].layers > 1 else ""
        click.echo(f"{columns[0].part}{layers} at {shape}")
        print_table(header, _table_rows(columns))
        click.echo()
    for variant, label in zip(variants, ("", f" with {against}"), strict=False):
        if variant.step:
            _print_step(variant.step, label)
    click.echo(_NOTE)


def _inspect(
    spec: Spec, blocks: bool, store: Store, size: Size | None, card: Card | None, report: Reporter
) -> Inspected:
    chosen_card = card or card_for(choose_target(spec), spec.device)
    if not gets_block_plans(spec, blocks, store.memo, report):
        return inspect_whole(spec, store, size, chosen_card, report)
    from engine_builder.pipelines.blocks.ahead import rehearse

    target = block_target(spec)
    report("note", message=f"Target: {target}")
    rehearsal, _ = rehearse(
        dataclasses.replace(spec, opt_size=size) if size else spec, store, target, report, with_vae=False
    )
    return inspect_blocks(rehearsal.first_step, spec, rehearsal.target, store, chosen_card, report, "SDPA")


def _print_step(step: StepPrediction, label: str) -> None:
    click.echo(f"Predicted time of one step on the {step.card}{label}, in {step.arithmetic}")
    rows = [
        [name.capitalize(), *(f"{getattr(time, f'{name}_ms'):.1f} ms" for time in (step.plans, step.host))]
        for name in ("products", "attention", "glue", "total")
    ]
    print_table(("", "On plans", "In eager torch"), rows)
    caveat = f", or {step.speedup_with_fp32_sums:.2f}x if TensorRT sums in fp32"
    click.echo(
        f"Predicted speedup: {step.speedup:.2f}x{caveat if step.speedup_with_fp32_sums < step.speedup else ''}.\n"
    )


def _changed_spec(spec: Spec, against: str) -> Spec:
    """Return the spec with the changes that ``--against`` lists."""
    words = against.lower().replace(",", " ").split() or [""]  # An empty list is refused as an unknown word is.
    changes: dict[str, Any] = {}
    for word in words:
        check_choice(word, "--against", tuple(_SPEC_CHANGES))
        changes |= _SPEC_CHANGES[word]
    return dataclasses.replace(spec, **changes)


def _table_rows(inspections: Sequence[Inspection]) -> list[list[str]]:
    """Return the rows of one part's table, which has a column for each of its inspections."""
    rows = [_table_row("Kernels", [inspection.kernels for inspection in inspections], str)]
    kinds = dict.fromkeys(kind for inspection in inspections for kind in inspection.kinds)
    for kind in kinds:
        rows.append(_table_row(f"  {kind}", [inspection.kinds.get(kind, 0) for inspection in inspections], str))
    for field, (label, format_value) in _FIELD_ROWS.items():
        rows.append(_table_row(label, [getattr(inspection, field) for inspection in inspections], format_value))
    return rows


def _table_row(label: str, values: Sequence[int | None], format_value: Callable[[int], str]) -> list[str]:
    """Return a row of the label, the values, and the ratio of the second value, if there is one, to the first."""
    row = [label]
    for value in values:
        row.append("unknown" if value is None else format_value(value))
    baseline, *others = values
    for value in others:
        row.append(f"{value / baseline:.2f}" if baseline and value is not None else "")
    return row
