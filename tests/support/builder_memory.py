"""Ask the builder how much activation memory a plan needs."""

import tempfile
from pathlib import Path

from engine_builder.builder.build import stage_graph
from engine_builder.builder.steps import GRAPH_FILE, PLAN_FILE, prepare_graph
from engine_builder.core.child import run_child
from engine_builder.core.events import DISCARD
from engine_builder.diagnostics.inspection import _stand_in_weights


def reported_activation_bytes(store, job):
    """Compile the job's plan, with stand-ins for any baked weights, and return the figure in the builder's log."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        stage_graph(store, job, scratch, scratch / "log", DISCARD)
        return run_child("compile", scratch / "log", DISCARD, _compile, job, scratch)


def _compile(report, job, scratch):
    from engine_builder.builder.compile import Compilation, compile_plan

    plan = prepare_graph(job, scratch, {})
    weights = {} if job.swappable else _stand_in_weights(job)
    compilation = Compilation(plan, scratch / GRAPH_FILE, weights, job.optimization_level, job.workspace_limit, True)
    return compile_plan(compilation, scratch / PLAN_FILE, report).activation_bytes
