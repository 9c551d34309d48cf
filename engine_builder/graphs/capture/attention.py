"""Find the functions through which a block calls attention, and take over their calls on one thread.

Attention stays with the host, which may have a faster one than TensorRT. A function is known by the name under which
the block's code finds it, and is looked up again on every call. Whatever the host has put there is thus what runs.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine_builder.core.diffusers_internals import active_attention_backend

Arguments = dict[str, Any]
_handlers = threading.local()
_patching = threading.RLock()


@dataclass(frozen=True, eq=False)
class HostValue:
    """An entry of one of the host's dictionaries, such as a module's globals. It is read anew on every call."""

    namespace: dict[str, Any]
    name: str

    def read(self) -> Any:
        return self.namespace[self.name]


@dataclass(frozen=True, eq=False)
class AttentionFunction(HostValue):
    """A function of the host's that computes attention. Its result has the type of its first tensor."""

    result_shape: Callable[..., Sequence[Any]]
    """This takes the function's own arguments."""
    token_axis: Callable[..., int]
    """This takes the function's keyword arguments, and returns the axis of the keys that counts them."""
    describe: Callable[[Any, Arguments], str]
    """This names the attention that would run, given the function and a call's keyword arguments."""


Handler = Callable[[AttentionFunction, tuple[Any, ...], Arguments], Any]


class Intercepted:
    """This stands in for an attention function. On a thread that has no handler, it only passes the call on."""

    def __init__(self, function: AttentionFunction, original: Callable[..., Any]) -> None:
        self._function = function
        self._original = original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = getattr(_handlers, "current", None)
        if handler is None:
            return self._original(*args, **kwargs)
        with _handled_by(None):  # The handler may call the host's function, which may call another.
            return handler(self._function, args, kwargs)


@contextlib.contextmanager
def _handled_by(handler: Handler | None) -> Iterator[None]:
    before, _handlers.current = getattr(_handlers, "current", None), handler
    try:
        yield
    finally:
        _handlers.current = before


@contextlib.contextmanager
def intercepting(functions: Iterable[AttentionFunction], handler: Handler) -> Iterator[None]:
    """Send this thread's calls of these functions to the handler."""
    with _patching, _handled_by(handler), contextlib.ExitStack() as restoring:
        for function in functions:
            original = function.read()
            function.namespace[function.name] = stand_in = Intercepted(function, original)
            restoring.callback(_restore, function, stand_in, original)
        yield


def _restore(function: AttentionFunction, stand_in: Intercepted, original: Any) -> None:
    if function.namespace.get(function.name) is stand_in:  # Otherwise another thread has put its own there.
        function.namespace[function.name] = original


def modules_with(name: str) -> list[dict[str, Any]]:
    """Return the globals of every module that has defined or imported a function of this name."""
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return list({id(namespace): namespace for namespace in namespaces if callable(namespace.get(name))}.values())


def shape_of_query(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> Sequence[Any]:
    """Return the shape of a result that is laid out as the query is."""
    return (*query.shape[:-1], value.shape[-1])


def _shape_of_sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any) -> Any:
    if options.get("enable_gqa"):
        return shape_of_query(query, key, value)
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    return (*leading, query.shape[-2], value.shape[-1])


def function_name(function: Any) -> str:
    """Return what a user would call a function, a partial function or a callable object."""
    function = getattr(function, "func", function)
    name = str(getattr(function, "__qualname__", type(function).__name__)).partition(".")[0]
    return "SDPA" if name == "scaled_dot_product_attention" else name


def sdpa_in(namespace: dict[str, Any]) -> AttentionFunction:
    name = "scaled_dot_product_attention"
    return AttentionFunction(
        namespace, name, _shape_of_sdpa, lambda **_: -2, lambda function, _: function_name(function)
    )


def _describe_backend(function: Any, arguments: Arguments) -> str:
    if function_name(function) != "dispatch_attention_fn":
        return function_name(function)
    backend = arguments.get("backend") or active_attention_backend()
    name = str(getattr(backend, "value", backend))
    return function_name(torch.nn.functional.scaled_dot_product_attention) if name == "native" else name


def usual_attention() -> list[AttentionFunction]:
    """Return torch's own attention, and the function by which diffusers chooses a back end."""
    name = "dispatch_attention_fn"
    dispatchers = [
        AttentionFunction(each, name, shape_of_query, lambda **_: 1, _describe_backend) for each in modules_with(name)
    ]
    return [sdpa_in(vars(torch.nn.functional)), *dispatchers]
