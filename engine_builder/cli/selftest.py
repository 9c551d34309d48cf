"""Define ``trt-build selftest``, which checks that engines build and run correctly on this machine."""

import os
import tempfile
from pathlib import Path

import click
import msgspec

from engine_builder.cli.bench import print_records
from engine_builder.cli.options import json_option, runtime_option
from engine_builder.cli.output import print_json, print_table, progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.units import describe_times
from engine_builder.core.writing import DRAFTS, write_atomically
from engine_builder.diagnostics.selftest import self_test
from engine_builder.models.spec import BACKENDS
from engine_builder.plans.fit import gpu_to_run_on


@click.command()
@click.option("--full", is_flag=True, help="Also time a full-size SD 1.5 beside PyTorch. This needs 8 GB of disk.")
@click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    default="auto",
    help="Test this builder. The default, auto, chooses as a build does. With rtx, the plans are portable ones.",
)
@click.option(
    "--device",
    type=click.IntRange(0, 1023),
    default=0,
    help="Use the GPU that has this index in CUDA's order. The default is 0.",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path, dir_okay=False),
    default="selftest.json",
    show_default=True,
    help="Write the report to this file.",
)
@runtime_option
@json_option
def selftest(full: bool, backend: str, device: int, out: Path, runtime: str, as_json: bool) -> int:
    """Test that engines build and run correctly on this machine.

    It uses a small SD 1 model with random weights, and writes a report that you can attach to a bug.
    """
    if not os.access(out.parent, os.W_OK):
        raise InputError(f"--out {out} must be in a folder that you can write to.")
    if runtime == "tensorrt":
        gpu_to_run_on(device)  # Fail before building anything if there is no such GPU.
    with progress() as listener, tempfile.TemporaryDirectory(prefix="trt-build-selftest-") as work:
        DRAFTS.add(Path(work))  # This has the folder removed even if Ctrl-C ends the process at once.
        report = self_test(Path(work), runtime, {"backend": backend, "device": device}, full, Reporter(listener))
    write_atomically(out, msgspec.json.format(msgspec.json.encode(report)))
    failed = sum(not check.ok for check in report.checks)
    if as_json:
        print_json(report)
    else:
        rows = [("ok" if check.ok else "FAILED", check.variant, check.name, check.detail) for check in report.checks]
        print_table(("", "Plans", "Check", ""), rows)
        for block in report.blocks:
            times = {name: block[name] for name in ("plan_ms", "torch_ms", "predicted_plan_ms", "predicted_torch_ms")}
            click.echo(f"{block['block']}: {describe_times(**times, card=block['predicted_for'])}")
        if report.records:
            print_records(report.records)
        cpu_note = "The graphs ran on the CPU; the plans did not run. " if runtime == "onnx" else ""
        click.echo(f"{len(report.checks) - failed} passed, {failed} failed. {cpu_note}Wrote {out}.")
    return 1 if failed else 0
