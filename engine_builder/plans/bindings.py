"""Import the right TensorRT module, give it a logger, and load plugin libraries into it."""

import contextlib
import ctypes
import functools
import importlib
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.errors import Error, UnsupportedSystemError, install_with
from engine_builder.plans.target import (
    BACKEND_MODULES,
    Target,
    cuda_result,
    install_command,
    installed_builder,
    normalize_version,
)

_loaded_libraries: dict[str, Any] = {}
"""This holds the plugin libraries that have been loaded, by their SHA-256.

TensorRT refuses to register a plugin twice, and a library must stay loaded while any engine uses it.
"""


class _LoggedError(NamedTuple):
    thread_id: int
    message: str


@functools.cache
def tensorrt_logger(trt: Any) -> Any:
    """Return a TensorRT module's one logger. It is never freed, as TensorRT keeps using the first that it was given.

    The logger keeps errors, since most calls report failure with only ``False`` or ``None``, and some not at all.
    """

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[_LoggedError] = deque(maxlen=32)
            self.on_line: Callable[[str, bool], None] | None = None
            """If this is set, it is called with every message, and with whether that message is a verbose one."""

        def log(self, severity: Any, message: str) -> None:
            # The graver a severity is, the smaller its number.
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(_LoggedError(threading.get_ident(), message[:1000]))
            if self.on_line:
                is_verbose = int(severity) > int(trt.ILogger.INFO)
                self.on_line(message, is_verbose)

        def take_errors(self) -> str:
            """Remove the errors of this thread and of TensorRT's own threads, and return the last few as text.

            The errors of other Python threads are left for those threads to take.
            """
            other_threads = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
            errors = [error for error in list(self.errors) if error.thread_id not in other_threads]
            for error in errors:
                with contextlib.suppress(ValueError):
                    self.errors.remove(error)
            return "\n".join(error.message for error in errors[-8:])

        def reason(self) -> str:
            """Take the logged errors as the reason for a failure, or say that there were none."""
            return self.take_errors() or "TensorRT gave no reason."

        def check(self, part: str, result: Any, action: str) -> Any:
            """Return a TensorRT call's result, or raise if the call failed or logged an error."""
            logged = self.take_errors() if self.errors else ""
            if logged or result is None or result is False:
                raise Error(f"{part}: TensorRT failed to {action}. {logged or self.reason()}")
            return result

    return Logger()


def load_library(trt: Any, path: Path, sha256: str) -> None:
    """Load a plugin library and register its plugins, unless one with the same digest is loaded already."""
    if sha256 in _loaded_libraries:
        return
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Error(f"Cannot load a plugin library: {error}") from error
    # A library either registers its plugins as it loads, or offers them through getCreators.
    if hasattr(library, "getCreators") and trt.get_plugin_registry().load_library(str(path)) is None:
        raise Error(f"TensorRT refused the plugin library {path}. Another may have registered the same plugins.")
    _loaded_libraries[sha256] = library


def import_builder(target: Target) -> Any:
    """Import the target's TensorRT, and refuse any other version that the process has picked up."""
    name = BACKEND_MODULES[target.backend]
    try:
        module = _import_bindings(name)
        version = normalize_version(module.__version__)
    except (ImportError, OSError, AttributeError) as error:
        builder = installed_builder(target.backend)
        command = install_command(target.backend, reinstall=True, cuda=builder.cuda if builder else None)
        raise UnsupportedSystemError(
            f"{target.product} cannot be imported ({error}).", install_with(command)
        ) from error
    if version != target.version:
        raise UnsupportedSystemError(
            f"The plan is for {target.product} {target.version}, but {version} was imported from {module.__file__}. "
            f"Remove the other copy, or install this one: pip install {name}=={target.version}"
        )
    return module


def _import_bindings(name: str) -> Any:
    """Import a TensorRT module. That only re-exports its bindings, which serve as well if just the wheels are there."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
    return importlib.import_module(f"{name}_bindings")


def use_device(index: int) -> None:
    """Make a device current on this thread. TensorRT builds for the current device."""
    from cuda.bindings import driver as cuda

    cuda_result(cuda.cuInit(0))
    device = cuda_result(cuda.cuDeviceGet(index))
    context = cuda_result(cuda.cuDevicePrimaryCtxRetain(device))
    cuda_result(cuda.cuCtxSetCurrent(context))
