"""Run a function in a child process that dies with its parent.

A native crash, a cancel or gigabytes of builder memory then cost the caller nothing, and whatever the libraries
print goes to a log. ``multiprocessing`` is not used because it would import the host application's main module again.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar, cast

from engine_builder.core.errors import (
    BuildError,
    BuildMemoryError,
    Error,
    explaining_missing_packages,
    is_out_of_memory,
)
from engine_builder.core.events import Event, Reporter
from engine_builder.core.files import as_utf8
from engine_builder.core.writing import WriteError, write_atomically

P = ParamSpec("P")
T = TypeVar("T")
_KILLED_STATUS = -9
"""The exit status of a process that SIGKILL ended, which is how the kernel frees memory."""
_PR_SET_PDEATHSIG = 1
_LAST_OUTPUT_LINES = 5
_BOOT_CODE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer)\n"
    "from engine_builder.core.child import serve; serve()"
)


class _Message(NamedTuple):
    """An event from the child, or the way in which it ended."""

    kind: Literal["event", "result", "error", "died"]
    value: Any
    """The ``Event``, the function's result, the ``Error`` or the exit status, according to ``kind``."""


def run_child(
    description: str,
    log: Path | None,
    report: Reporter,
    function: Callable[Concatenate[Reporter, P], T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Return ``function(report, ...)``, computed in a child. If it fails, its output is kept at ``log``."""
    with tempfile.TemporaryFile() as output:
        job = pickle.dumps(_import_path()) + pickle.dumps((os.getpid(), function, args, kwargs))
        outcome = _supervise(job, output, report)
        if outcome.kind == "result":
            return cast(T, outcome.value)
        if isinstance(outcome.value, Error) and not isinstance(outcome.value, BuildError):
            raise outcome.value
        output.seek(0)
        printed = output.read()
    message = _failure_message(description, outcome, printed)
    if log is not None:
        with contextlib.suppress(WriteError):
            write_atomically(log, as_utf8(f"{message}\n\n").encode() + printed)
            message += f"\nLog: {log}"
    if outcome.value == _KILLED_STATUS or isinstance(outcome.value, BuildMemoryError):
        raise BuildMemoryError(message)
    raise BuildError(message, outcome.value.remedy if isinstance(outcome.value, Error) else "")


def _import_path() -> list[str]:
    """Return the path on which a child finds this copy of the package, even if a host has loaded it from elsewhere."""
    folder = str(Path(__file__).parents[2])
    return sys.path if folder in sys.path else [folder, *sys.path]


def _failure_message(description: str, outcome: _Message, printed: bytes) -> str:
    """Say why the child failed. One that died could send no error, so the last lines that it printed are added."""
    if outcome.kind != "died":
        return f"{description} failed: {outcome.value.problem}"
    message = f"{description} failed: {_cause_of_death(outcome.value)}"
    if printed.strip():
        lines = printed.decode(errors="replace").strip().splitlines()
        message += "\n" + "\n".join(lines[-_LAST_OUTPUT_LINES:])
    return message


def _supervise(job: bytes, output: IO[bytes], report: Reporter) -> _Message:
    """Start a child on the pickled job, pass on its events, and return its last message."""
    messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
    command = [sys.executable, "-P", "-X", "faulthandler", "-c", _BOOT_CODE]
    # Ctrl-C must reach only the parent, which then stops its children and cleans up.
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0)
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=output,
        start_new_session=True,
        creationflags=flags,
    ) as process:
        assert process.stdin
        reader = threading.Thread(target=_read_messages, args=(process, messages), daemon=True)
        reader.start()
        try:
            with contextlib.suppress(OSError), process.stdin:  # A child that died at once is reported below.
                process.stdin.write(job)
            while True:
                report.check()
                with contextlib.suppress(queue.Empty):
                    message = messages.get(timeout=0.1)
                    if message.kind != "event":
                        return message
                    report.send(message.value)
        finally:
            process.kill()
            reader.join()


def _read_messages(process: "subprocess.Popen[bytes]", messages: "queue.SimpleQueue[_Message]") -> None:
    """Queue each message that the child sends, and then its exit status."""
    assert process.stdout
    try:
        while True:
            messages.put(_Message(*pickle.load(process.stdout)))
    except (EOFError, pickle.UnpicklingError):
        messages.put(_Message("died", process.wait()))


def _cause_of_death(status: int) -> str:
    if status == _KILLED_STATUS:
        return "its process was killed, most likely for lack of memory. Free some."
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"its process crashed ({cause})."


def serve() -> None:
    """Run the job that arrives on standard input, and exit. This is the child's main function.

    Standard output becomes the message channel, and whatever is printed goes to the log.
    """
    channel = os.fdopen(os.dup(1), "wb")
    lock = threading.Lock()
    os.dup2(2, 1)

    def send(kind: str, value: object) -> None:
        with lock:
            channel.write(pickle.dumps((kind, value)))
            channel.flush()

    def send_event(event: Event) -> None:
        send("event", event)

    parent_pid, function, args, kwargs = pickle.load(sys.stdin.buffer)
    _die_with_parent(parent_pid)
    try:
        with explaining_missing_packages():
            outcome = _Message("result", function(Reporter(send_event), *args, **kwargs))
    except Exception as error:
        traceback.print_exc()
        outcome = _Message("error", _as_library_error(error))
    sys.stdout.flush()
    sys.stderr.flush()
    send(outcome.kind, outcome.value)
    os._exit(0)


def _as_library_error(error: Exception) -> Error:
    """Turn any exception into one of this library's errors, to be sent to the parent."""
    if isinstance(error, Error):
        return error
    if is_out_of_memory(error):
        return BuildMemoryError("its process ran out of memory. Free some.")
    return BuildError(f"{type(error).__name__}: {str(error).strip()[:1500]}")


def _die_with_parent(parent_pid: int) -> None:
    """Arrange for this process to end as soon as its parent does."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:  # The parent died before the signal was asked for.
            os._exit(1)
    else:
        import psutil

        def exit_after(parent: psutil.Process) -> None:
            parent.wait()
            os._exit(1)

        threading.Thread(target=exit_after, args=(psutil.Process(parent_pid),), daemon=True).start()
