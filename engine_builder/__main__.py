"""The ``trt-build`` command. It imports almost nothing until Ctrl-C is taken care of."""

import json
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

_GRACE = 0.5
"""Seconds for stopping in good order. Python runs a signal's handler only once native code returns."""
_ending = threading.Lock()


def main() -> NoReturn:
    try:
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        threading.Thread(target=_watch, args=(reader, writer), daemon=True).start()
        from engine_builder.cli.main import main as run

        run()
    except KeyboardInterrupt:
        _cancel()


def _watch(reader: socket.socket, writer: socket.socket) -> None:
    while signal.SIGINT not in reader.recv(64):
        pass
    time.sleep(_GRACE)
    _cancel()


def _cancel() -> NoReturn:
    """With no shutdown of the interpreter, which takes a second once torch is loaded. Children die with us."""
    try:
        _ending.acquire()
        os.write(2, b"\x1b[?25herror: Cancelled.\n" if os.isatty(2) else b"error: Cancelled.\n")  # the cursor is back
        if "--json" in sys.argv:
            os.write(1, json.dumps({"error": {"message": "Cancelled.", "exit_status": 130}}).encode() + b"\n")
        if writing := sys.modules.get("engine_builder.core.writing"):
            for draft in list(writing.DRAFTS):
                writing.discard(draft)
    finally:
        os._exit(130)


if __name__ == "__main__":
    main()
