"""Hide the progress bars of diffusers and transformers while a pipeline loads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import diffusers
import transformers


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """Keep the libraries from drawing bars of their own, since progress is reported through events."""
    libraries: list[Any] = [diffusers.utils.logging, transformers.utils.logging]
    showing_bars = [library for library in libraries if library.is_progress_bar_enabled()]
    for library in showing_bars:
        library.disable_progress_bar()
    try:
        yield
    finally:
        for library in showing_bars:
            library.enable_progress_bar()
