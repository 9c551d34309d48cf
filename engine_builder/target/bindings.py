"""TensorRT's Python module: importing the right one, its logger, and plugin libraries."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine_builder.core.errors import Error, UnsupportedSystemError
from engine_builder.target.machine import MODULES, Target, checked, four_parts, install_command

_loaded: dict[str, Any] = {}
"""By digest. TensorRT refuses to register a plugin twice, and a library must stay loaded while any engine uses it."""


@functools.cache
def logger_of(trt: Any) -> Any:
    """The module's one logger, which is never freed: TensorRT keeps using the first that it was given.

    It keeps errors, since most calls report failure with only ``False`` or ``None``, and some not at all.
    """

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[tuple[int, str]] = deque(maxlen=32)
            self.on_line: Callable[[str, bool], None] | None = None
            """Takes each message, and whether it is a verbose one."""

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append((threading.get_ident(), message[:1000]))
            if self.on_line:
                self.on_line(message, int(severity) > int(trt.ILogger.INFO))

        def take(self) -> str:
            """The errors of this thread and of TensorRT's own. Another caller's are left for it."""
            others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
            ours = [error for error in list(self.errors) if error[0] not in others]
            for error in ours:
                with contextlib.suppress(ValueError):
                    self.errors.remove(error)
            return "\n".join(message for _, message in ours[-8:])

        def reason(self) -> str:
            return self.take() or "TensorRT gave no reason."

        def check(self, part: str, result: Any, action: str) -> Any:
            """An error that was logged is a failure too, whatever the call returned."""
            logged = self.take() if self.errors else ""
            if logged or result is None or result is False:
                raise Error(f"{part}: TensorRT failed to {action}. {logged or self.reason()}")
            return result

    return Logger()


def load_library(trt: Any, path: Path, sha256: str) -> None:
    if sha256 in _loaded:
        return
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Error(f"Cannot load a plugin library: {error}") from error
    # A library either registers its plugins as it loads, or offers them through getCreators.
    if hasattr(library, "getCreators") and trt.get_plugin_registry().load_library(str(path)) is None:
        raise Error(f"TensorRT refused the plugin library {path}. Another may have registered the same plugins.")
    _loaded[sha256] = library


def import_builder(target: Target) -> Any:
    """Import the target's TensorRT, and refuse any other version that the process has picked up."""
    name = MODULES[target.backend]
    try:
        module = importlib.import_module(name)
        version = four_parts(module.__version__)
    except (ImportError, OSError, AttributeError) as error:
        mend = install_command(target.backend, again=True)
        raise UnsupportedSystemError(f"{target.product} cannot be imported ({error}). Install it: {mend}") from error
    if version != target.version:
        raise UnsupportedSystemError(
            f"The plan is for {target.product} {target.version}, but {version} was imported from {module.__file__}. "
            f"Remove the other copy, or install this one: pip install {name}=={target.version}"
        )
    return module


def use_device(index: int) -> None:
    """Make a device current on this thread. TensorRT builds for the current device."""
    from cuda.bindings import driver as cuda

    checked(cuda.cuInit(0))
    checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(index))))))
