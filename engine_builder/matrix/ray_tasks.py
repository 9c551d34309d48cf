"""These are the tasks that run on Ray's workers. Each node uses its own cache."""

import contextlib
import dataclasses
import os

from engine_builder.builder.build import ensure_graph
from engine_builder.builder.resolution import resolve
from engine_builder.cache.remote.sharing import Puller, Pusher
from engine_builder.cache.store import Store
from engine_builder.core.errors import Error
from engine_builder.core.events import SILENT
from engine_builder.matrix.distinct import Actions, DistinctPart, Outcome, ensure_part
from engine_builder.models.opener import ModelOpener
from engine_builder.models.spec import Spec
from engine_builder.plans.target import Target, choose_target


def find_target(spec: Spec) -> Target | str:
    """Return the worker's target, or the message that says why it has none."""
    try:
        return choose_target(spec)
    except Error as error:
        return str(error)


def export_part(part: DistinctPart, actions: Actions) -> None:
    """Export the part's graph and push it to the remote, for the build tasks that share it.

    This only saves work. If it fails, each build task tries again and reports the cause.
    """
    assert part.combination
    # A graph depends on neither weights nor target, so use a spec that needs no digest and no GPU.
    spec = dataclasses.replace(part.combination.spec, swappable=True, backend="rtx", gpu="sm89", plugins=())
    store = Store()
    with contextlib.suppress(Exception):
        job = resolve(spec, ModelOpener(store.memo), download=True).jobs[part.part]
        if not Puller(spec, store, SILENT).pull_entry(job.graph_key, job.part):
            ensure_graph(store, job, SILENT)
        Pusher(spec, actions.sign_key).push_entry(store, job.graph_key, SILENT, part.part)


def build_part(part: DistinctPart, actions: Actions, exported: None) -> Outcome:
    """Build a part. ``exported`` is the result of its export task, so Ray starts this only after that has ended."""
    if part.combination and part.combination.spec.backend == "rtx":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The task has reserved no GPU, so it must not try its plan on one.
    return ensure_part(part, Store(), actions, SILENT)
