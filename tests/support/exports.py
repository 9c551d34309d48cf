"""Export in the test's own process, where torch is imported already. A child takes ten seconds to get that far."""

import gc
import threading
from unittest import mock

from engine_builder.core.child import run_child
from engine_builder.resolve import children, ensure

_ONE_AT_A_TIME = threading.Lock()


def _run(what, log, report, function, *args):
    if function is not children.export_graph:
        return run_child(what, log, report, function, *args)
    with _ONE_AT_A_TIME:
        try:
            return function(report, *args)
        finally:
            gc.freeze()  # or every later collection would walk what tracing left behind
            gc.enable()


def exporting_here():
    return mock.patch.object(ensure, "run_child", _run)
