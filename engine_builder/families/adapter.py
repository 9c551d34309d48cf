"""What a family's pipeline is made from: modules that look like diffusers' own, hold no weights, and call parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from diffusers.configuration_utils import FrozenDict

from engine_builder.core.errors import InputError
from engine_builder.families.family import Checkpoint


@dataclass(frozen=True)
class Parts:
    """A model's parts, whether engines or torch run them."""

    call: Callable[[str, Mapping[str, Any]], Any]
    check_finite: Callable[[], None]
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype


class Adapter(torch.nn.Module):
    def __init__(self, parts: Parts, part: str, **config: Any) -> None:
        torch.nn.Module.__init__(self)
        self._parts = parts
        self._part = part
        self._internal_dict = FrozenDict(msgspec.structs.asdict(parts.checkpoint.networks[part]) | config)

    @property
    def config(self) -> Any:
        return self._internal_dict

    @property
    def device(self) -> torch.device:
        return self._parts.device

    @property
    def dtype(self) -> torch.dtype:
        return self._parts.dtype

    def _refuse(self, options: Mapping[str, Any]) -> None:
        """Anything that the engine would ignore is an error."""
        for name, value in options.items():
            if value is not None and not (isinstance(value, dict) and not value):
                advice = " Build it with --controlnet." if "residual" in name else ""
                raise InputError(f"The {self._part} engine does not take {name}.{advice}")
