"""Run ``build``, ``push`` or ``pull`` on many models at once: a recipe's matrix, a list of models, or a folder."""

import contextlib
import functools
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from engine_builder.builder.pool import run_in_parallel
from engine_builder.cache.store import Store
from engine_builder.cli.memory_table import MemoryTable
from engine_builder.cli.output import print_json, print_table, printable, progress
from engine_builder.core.errors import CacheMissError, Error, InputError, explaining_missing_packages
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute
from engine_builder.core.units import format_bytes
from engine_builder.matrix.combinations import Combination, expand_matrix
from engine_builder.matrix.distinct import Actions, DistinctPart, ensure_part
from engine_builder.matrix.scan import ScannedFile, combinations_for, scan
from engine_builder.matrix.survey import local_target, prepare_to_push, survey


def run_matrix(
    options: dict[str, Any],
    actions: Actions,
    cache_dir: str | None,
    as_json: bool,
    ray_address: str | None = None,
    ray_wait: float = 0,
    names: Sequence[str] = (),
    vram_bytes: int | None = None,
) -> int:
    """Apply the actions to every distinct part, print the outcomes, and return the exit status.

    ``names`` are models and folders of models from the command line, which take the place of a recipe's matrix.
    """
    if names and "matrix" in options:
        raise InputError("Name the models in the matrix or on the command line, but not in both.")
    store = Store(cache_dir)
    files: list[ScannedFile] = []
    if names:
        with progress() as listener:
            files = scan(names, store.memo, Reporter(listener))
        files, combinations = combinations_for(files, {"swappable": True} | options, store.memo)
    else:
        combinations = expand_matrix(options)
    if files and not as_json:
        rows = [(_display_path(file.path, names), file.kind, file.detail) for file in files]
        print_table(("File", "Is", "About"), rows)
        click.echo()
    memory = MemoryTable(vram_bytes, as_json) if names or actions.dry_run else None
    if not combinations:
        raise InputError(
            f"There is no model to build in {', '.join(names)}, and no model_index.json of a diffusers folder."
        )
    if actions.push:
        if actions.sign_key:  # A worker may run in another folder.
            actions = msgspec.structs.replace(actions, sign_key=str(absolute(actions.sign_key)))
        combinations = prepare_to_push(combinations, actions)
    parts = _survey_and_ensure(combinations, store, actions, ray_address, ray_wait, memory)
    counts = _count_outcomes(parts)
    if as_json:
        result: dict[str, Any] = {"parts": [_part_json(part) for part in parts], "counts": counts}
        if names:
            result["files"] = files
        if memory:
            result["memory"] = memory.as_json()
        print_json(result)
    else:
        _print_outcomes(parts, counts)
    if counts["failed"] or any(file.kind == "bad" for file in files):
        return Error.exit_status
    if "missing" in counts and not actions.dry_run:
        return CacheMissError.exit_status
    return 0


def _count_outcomes(parts: Sequence[DistinctPart]) -> dict[str, int]:
    return {"built": 0, "cached": 0, "failed": 0} | Counter(part.outcome.status for part in parts)


def _survey_and_ensure(
    combinations: list[Combination],
    store: Store,
    actions: Actions,
    ray_address: str | None,
    ray_wait: float,
    memory: MemoryTable | None,
) -> list[DistinctPart]:
    """Find the distinct parts, and pull or build the missing ones, on this machine or on a Ray cluster."""
    with progress() as listener, contextlib.ExitStack() as stack:
        report = Reporter(listener)
        cluster = None
        if ray_address:
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints when it loses a node.
            with explaining_missing_packages("ray"):
                from engine_builder.matrix.ray_cluster import connect, for_workers
            combinations = [for_workers(combination) for combination in combinations]
            cluster = stack.enter_context(connect(ray_address, ray_wait))
        target_of = cluster.target_of if cluster else local_target
        parts = survey(combinations, store, actions, target_of, report, memory.add if memory else None)
        if memory:
            memory.show()
        missing = []
        if (actions.build or actions.pull) and not actions.dry_run:
            missing = [part for part in parts if part.combination]
        report("note", message=f"Combinations: {len(combinations)}. Distinct parts: {len(parts)}.")
        if cluster:
            outcomes = cluster.run(missing, actions)
        else:
            tasks = [functools.partial(ensure_part, part, store, actions) for part in missing]
            outcomes = run_in_parallel(tasks, report)
        stack.enter_context(contextlib.closing(outcomes))
        for finished_count, (index, outcome) in enumerate(outcomes, start=1):
            part = missing[index]
            part.outcome = outcome
            report("note", printable(part.label), message=f"{outcome.status} ({finished_count} of {len(missing)})")
    return parts


def _display_path(path: str, names: Sequence[str]) -> str:
    """Return the path relative to the folder that was scanned, if only one was named."""
    folder = absolute(names[0])
    if len(names) == 1 and Path(path).is_relative_to(folder):
        return os.path.relpath(path, folder)
    return path


def _part_json(part: DistinctPart) -> dict[str, Any]:
    fields = ("models", "part", "precision", "ranges", "target", "disk_bytes")
    return {field: getattr(part, field) for field in fields} | msgspec.structs.asdict(part.outcome)


def _describe_models(models: list[str]) -> str:
    """Name the first of the models that share a part, and count the others."""
    first, *others = models
    name = os.path.basename(first) if os.path.isabs(first) else first
    return f"{name} and {len(others)} more" if others else name


def _print_outcomes(parts: list[DistinctPart], counts: dict[str, int]) -> None:
    """Print a table of the parts, then the error of each that has one, and then the totals."""
    rows = []
    for part in parts:
        ranges = " + ".join(part.ranges)
        models = _describe_models(part.models)
        rows.append((models, part.part, part.precision, ranges, part.target, part.outcome.status))
    print_table(("Model", "Part", "Precision", "Ranges", "Target", "Status"), rows)
    for part in parts:
        if part.outcome.error:
            lines = f"{part.label}: {part.outcome.error}".splitlines()
            click.echo("\n  ".join(printable(line) for line in lines))
    summary = ", ".join(f"{count} {status}" for status, count in counts.items()) + "."
    missing_bytes = sum(part.disk_bytes for part in parts if part.outcome.status == "missing")
    if missing_bytes:
        summary += f" The missing would take about {format_bytes(missing_bytes)}."
    click.echo(summary)
