"""The errors that the library raises. Each one carries the exit status that the command gives for it."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple, Self


class Remedy(NamedTuple):
    """What would mend an error. A front end that has no command line words this itself, from the values."""

    text: str = ""
    """The advice for someone who has the command or the library."""
    precision: str = ""
    """A precision in which it would work."""
    install: str = ""
    """A command that installs what is missing."""


def use_precision(precision: str) -> Remedy:
    return Remedy(f"Use --precision {precision}.", precision=precision)


def install_with(command: str, otherwise: str = "") -> Remedy:
    return Remedy(f"Run: {command}\n{otherwise}".strip(), install=command)


class Error(Exception):
    """The base class of all trt-build errors. Its text is the problem and then the remedy, for the end user."""

    exit_status = 1

    def __init__(self, problem: str, remedy: Remedy | str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = Remedy(remedy) if isinstance(remedy, str) else remedy

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy.text}" if self.remedy.text else self.problem

    def without_traceback(self) -> Self:
        """Return a copy that keeps no frames, and so no tensors, alive."""
        return type(self)(self.problem, self.remedy)


class InputError(Error):
    """The request, or a file that it names, is wrong."""

    exit_status = 2


class UnsupportedModelError(InputError):
    """A file is whole, but holds a kind of model or a format that trt-build does not take."""


class PickledObjectsError(InputError):
    """A pickle holds Python objects besides weights, so loading it could run code."""


class CacheMissError(Error):
    """Engines are missing and building was not allowed."""

    exit_status = 3


class UnsupportedSystemError(Error):
    """This machine lacks the GPU, driver, package or space that the request needs."""

    exit_status = 4


class TooLargeError(UnsupportedSystemError):
    """A baked build would not fit in memory."""


class BuildError(Error):
    """A stage failed. Nothing was published for its part."""


class BuildMemoryError(BuildError):
    """A stage ran out of memory."""


class UnfusedAttentionError(BuildError):
    """TensorRT has no fused kernel for one of a graph's attention layers."""


class CaptureError(Error):
    """A block does something that a plan cannot. The message names the operator, argument or hook."""


class CancelledError(Error):
    """The caller's ``cancel`` flag was set."""

    exit_status = 130


class ShapeError(InputError):
    """A call's tensors do not fit the engine."""


class DamagedEngineError(Error):
    """A plan or graph is missing, or is not the file that was built."""


class NumericsError(Error):
    """A part returned NaN or infinity."""


class RemoteError(Error):
    """A remote cannot be reached, or refused a request."""


class RemoteDeniedError(RemoteError):
    """A remote denied access. S3 also answers this way for an absent object, to anyone who may not list the bucket."""


def with_context(error: Exception, message: str) -> InputError:
    """Return an ``InputError`` with a fuller message. If the cause is an unsupported model, its class still says so."""
    return UnsupportedModelError(message) if isinstance(error, UnsupportedModelError) else InputError(message)


_PIP_NAMES = {"PIL": "pillow", "cuda": "cuda-bindings", "pynvml": "nvidia-ml-py", "yaml": "pyyaml"}
"""The package to install for each module whose package has a different name."""


@contextlib.contextmanager
def explaining_missing_packages(extra: str = "") -> Iterator[None]:
    """Turn a failed import into an error that says what to install.

    Heavy packages are imported on use, so any of them may be absent. ``extra`` is trt-build's extra that has it.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        package = _PIP_NAMES.get(module, module.replace("_", "-"))
        remedy = install_with(f"pip install {package}")
        if extra:
            remedy = remedy._replace(text=f'In a checkout of trt-build, run: pip install ".[{extra}]"')
        raise UnsupportedSystemError(f"This needs {package}.", remedy) from error


OUT_OF_MEMORY_MESSAGE = "This machine ran out of memory. Use a smaller size or batch, or free some."


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether the error means that memory ran out. Each native library words that differently."""
    phrases = (
        "bad_alloc",
        "bad allocation",
        "can't allocate memory",
        "Cannot allocate memory",
        "Failed to allocate",
        "out of memory",
        "OUT_OF_MEMORY",
        "OutOfMemory",
        "VRAM grow failed",
    )
    return isinstance(error, MemoryError | BuildMemoryError) or any(phrase in str(error) for phrase in phrases)


def in_one_line(message: object) -> str:
    """Return a message as a clause. The middle of a long one is left to the log, which its last line names."""
    lines = [line.strip() for line in str(message).strip().splitlines()]
    return " ".join(lines if len(lines) <= 3 else [*lines[:2], lines[-1]]).rstrip(".")


def without_secrets(text: str) -> str:
    """Remove the credentials and the query from every URL in the text, since they may be secret.

    In an ``abfs`` URL, what comes before the @ is a container, so it is kept.
    """
    return re.sub(r"(?<!abfs:)(?<!abfss:)(//)[^/\s]*@|\?\S+", r"\1", text)
