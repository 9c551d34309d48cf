"""Running the command, in the test's own process or in a new one."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
import warnings
from unittest import mock

import psutil
import pytest

from engine_builder.cli.main import commands, main

COMMAND = [sys.executable, "-m", "engine_builder"]


def start(*args, env=None, prefix=(), command=COMMAND, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        list(map(str, [*prefix, *command, *args])), env=os.environ | (env or {}), **pipes, **settings
    )


def run_process(*args, status=0, **settings):
    """Run the command in a new process. This is for tests of start-up, signals, limits and other users."""
    process = start(*args, **settings)
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err + out
    assert "Traceback" not in err
    return subprocess.CompletedProcess(args, status, out, err)


@contextlib.contextmanager
def keeping_our_settings():
    """Stop a command from changing the signal handlers of the test's process, and give it a user's warning filters."""
    with warnings.catch_warnings(action="default"), mock.patch("signal.signal"):
        warnings.simplefilter("ignore", ResourceWarning)  # Python does, and they come from earlier tests' garbage.
        yield


def run(*args, status=0, cwd=".", env=()):
    """Run the command in this process, which has imported torch and diffusers already."""
    out = io.StringIO()
    err = io.StringIO()
    with (
        keeping_our_settings(),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", ["trt-build", *map(str, args)]),
        mock.patch.object(sys, "path", [os.getcwd(), *sys.path]),  # as with python -m
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert (ending.value.code or 0) == status, err.getvalue() + out.getvalue()
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def run_json(*args, **settings):
    return json.loads(run(*args, "--json", **settings).stdout)


def statuses(result):
    return {part: engine["status"] for part, engine in result["engines"].items()}


def read_until(process, text):
    """Wait for a line on standard error, and return the command's children at that moment."""
    assert any(text in line for line in process.stderr), f"the command ended before printing {text!r}"
    return psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, processes))


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def run_here(*args):
    """Run the command in this process. Return its JSON, or raise the library's error."""
    out = io.StringIO()
    with keeping_our_settings(), contextlib.redirect_stdout(out):
        commands.main([*map(str, args), "--json"], standalone_mode=False)
    return json.loads(out.getvalue())
