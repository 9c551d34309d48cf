"""Running the stages of a build in the test's own process, which saves a child's imports."""

import contextlib
import gc
import os
import sys
import threading
from unittest import mock

import engine_builder as eb
from engine_builder.builder import build
from engine_builder.builder import steps as build_steps
from engine_builder.builder.resolution import resolve
from engine_builder.builder.trial import try_plan
from engine_builder.cache.store import Store
from engine_builder.core.child import run_child
from engine_builder.core.events import SILENT
from engine_builder.models.opener import ModelOpener

_ONE_AT_A_TIME = threading.Lock()


def _run_here(what, log, report, function, *args):
    # TensorRT keeps the first logger that it is given, so a double's short-lived one must not be made here.
    if function is try_plan or "PRETEND_MACHINE" in os.environ:
        return run_child(what, log, report, function, *args)
    with _ONE_AT_A_TIME, contextlib.redirect_stdout(sys.stderr):  # A child's output goes to its log.
        try:
            return function(report, *args)
        finally:
            if not gc.isenabled():  # an export turns it off
                gc.freeze()  # or every later collection would walk what tracing left behind
                gc.enable()


def stages_here():
    """Export and compile in this process, with the real exporter and the real builder."""
    return mock.patch.object(build, "run_child", _run_here)


def tuned_graphs(spec, cache_dir, work):
    """Yield the file of each part's graph as it was exported and as it is tuned, and its weight inputs.

    Nothing is compiled.
    """
    store = Store(cache_dir)
    for part, job in resolve(spec, ModelOpener(store.memo), download=False).jobs.items():
        scratch = work / part
        scratch.mkdir(parents=True)
        with stages_here():
            build.stage_graph(store, job, scratch, work / "log", SILENT)
        exported = scratch / "exported.onnx"
        exported.write_bytes((scratch / build_steps.GRAPH_FILE).read_bytes())
        plan = build_steps.prepare_graph(job, scratch, {})
        yield exported, scratch / build_steps.GRAPH_FILE, plan.weight_inputs


def small_spec(model, **options):
    """Make the request that most tests share, so that they share its plans."""
    return eb.Spec(model, **{"min_size": 8, "max_size": 1024, "batch": 2, "gpu": "sm89", **options})
