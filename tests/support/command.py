"""Running the real command."""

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

COMMAND = [sys.executable, "-m", "engine_builder"]


def start(*args, env=None, prefix=(), command=COMMAND, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        list(map(str, [*prefix, *command, *args])), env=os.environ | (env or {}), **pipes, **settings
    )


def run(*args, status=0, **settings):
    process = start(*args, **settings)
    out, err = process.communicate(timeout=600)
    assert process.returncode == status, err + out
    assert "Traceback" not in err
    return subprocess.CompletedProcess(args, status, out, err)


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
    """In this process, which has imported torch already. Returns the JSON, and raises the library's errors."""
    from engine_builder.cli.main import commands

    out = io.StringIO()
    with contextlib.redirect_stdout(out), warnings.catch_warnings(), mock.patch("logging.disable"):
        commands.main([*map(str, args), "--json"], standalone_mode=False)
    return json.loads(out.getvalue())
