"""The objects through which TensorRT's builder reports its progress and writes its plan."""

from collections.abc import Callable
from typing import IO, Any


def make_monitor(trt: Any, on_progress: Callable[[str, float], None]) -> Any:
    """Make a monitor that reports the name of TensorRT's innermost phase, and one fraction that never falls."""
    phases: dict[str, list[int]] = {}

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.shown = ("", 0.0)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = [0, max(1, num_steps)]
            self.show(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in phases:
                phases[phase_name][0] = step + 1
                self.show(phase_name)
            return True

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

        def show(self, name: str) -> None:
            fraction = 0.0
            for done, steps in reversed(list(phases.values())):
                fraction = (done + fraction) / steps
            state = (name, max(self.shown[1], round(min(1.0, fraction), 2)))
            if state != self.shown:
                self.shown = state
                on_progress(*state)

    return Monitor()


def make_writer(trt: Any, file: IO[bytes]) -> Any:
    """Make a stream writer. Its ``error`` holds a failed write, as an exception must not cross TensorRT's stack."""

    class Writer(trt.IStreamWriter):
        def __init__(self) -> None:
            trt.IStreamWriter.__init__(self)
            self.error: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:
                self.error = error
                return -1

    return Writer()
