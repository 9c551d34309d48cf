"""The modes of torch in which a block does more than its plan, and so runs in torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_modules
from torch.utils._device import DeviceContext

from engine_builder.core.errors import CaptureError
from engine_builder.pipelines.blocks.kinds import KINDS
from engine_builder.pipelines.blocks.plans import Choice

COMPILED = "torch.compile has taken it over. Use one of the two"


def check_modes(leaves: list[Any], weights: Callable[[], list[Any]]) -> None:
    """Raise ``CaptureError`` if this call is made in such a mode."""
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (*leaves, *weights())):
        raise CaptureError("a plan computes no gradients, and this call is not under torch.no_grad()")
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        raise CaptureError("it is called under torch.autocast, which chooses other types than a plan has")
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        raise CaptureError("a hook has been registered for every module")
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        raise CaptureError("torch is tracing, counting or transforming its operators")
    if torch._C._len_torch_function_stack():
        for mode in torch.overrides._get_current_function_mode_stack():
            if not isinstance(mode, DeviceContext):
                raise CaptureError(f"it is called under a {type(mode).__name__}, which may change any operator")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def note_compiling(kind_number: int) -> None:
    """``torch.compile`` runs this while it compiles, and leaves it out of its graph. It passes only constants."""
    kind = KINDS[kind_number]
    outcome = kind.outcome_of(kind, Choice(reason=COMPILED))
    outcome.layer_ids, outcome.calls = set(range(kind.layer_count)), 1  # Compiled calls cannot be counted.
    kind.tell(outcome)
