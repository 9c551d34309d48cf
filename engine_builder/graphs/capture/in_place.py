"""Say what an operator that writes in place computes, and what that makes of a tensor whose view was written."""

from typing import Any, NamedTuple

import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.operators import RESHAPING, operator_name

_ATEN = torch.ops.aten
_SAME_ORDER = (*RESHAPING, "alias", "detach", "expand", "expand_as")


class View(NamedTuple):
    """The call that has made a view of its first argument."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    position: int | None
    """Which of the call's results it is, if there are several."""


def without_writing(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the tensor that a call would write, and a new tensor with the values that it would have then."""
    name = operator_name(func)
    written = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise CaptureError(f"it draws random numbers, with the operator {func}")
    plain_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if written not in (["self"], ["out"]) or torch.Tag.inplace_view in func.tags or not hasattr(_ATEN, plain_name):
        raise CaptureError(f"it changes a tensor with the operator {func}, which a plan cannot follow")
    target = kwargs.pop("out") if written == ["out"] else args[0]
    if name == "copy_":
        value = args[1].clone()
    elif name == "zero_":
        value = torch.zeros_like(target)
    else:
        value = getattr(_ATEN, plain_name)(*args, **kwargs)
    value = value.to(target.dtype)
    return target, value.expand(target.shape) if name == "copy_" else value.view(target.shape)


def with_view_replaced(view: View, value: torch.Tensor) -> torch.Tensor:
    """Return a new tensor that is like the view's source, but has these values where the view lies."""
    source, *others = view.args
    name = operator_name(view.func)
    given = {each.name: each.default_value for each in view.func._schema.arguments[1:]}
    given |= dict(zip(given, others, strict=False)) | view.kwargs
    if value.dtype == source.dtype:
        if name in _SAME_ORDER and value.numel() == source.numel():
            return value.reshape(source.shape)
        if name in ("transpose", "swapaxes", "t"):
            return view.func(value, *others)  # type: ignore[no-any-return]
        if name == "permute":
            return value.movedim(list(range(value.ndim)), given["dims"])
        if name == "movedim":
            return value.movedim(given["destination"], given["source"])
        if name == "slice":
            return source.slice_scatter(value, *given.values())  # type: ignore[no-any-return]
        if name in ("select", "unbind"):
            return source.select_scatter(value, given["dim"], given.get("index", view.position))  # type: ignore[no-any-return]
        if name in ("chunk", "split", "split_with_sizes"):
            axis = given["dim"]
            start = sum(piece.shape[axis] for piece in view.result[: view.position])
            return source.slice_scatter(value, axis, start, start + value.shape[axis])  # type: ignore[no-any-return]
    raise CaptureError(f"it writes through a view that {view.func} has made, which a plan cannot follow")
