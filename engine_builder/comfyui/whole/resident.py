"""Keep plans loaded between ComfyUI's runs, and share each among all the models of one architecture.

ComfyUI's memory manager counts these plans and unloads them as if they were models of its own.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from engine_builder.comfyui.settings import KEY
from engine_builder.comfyui.whole.patched import Snapshot
from engine_builder.comfyui.whole.room import Room
from engine_builder.models.networks.network import Network
from engine_builder.pipelines.engines import Engines
from engine_builder.pipelines.loaded import Loaded
from engine_builder.plans.plan import Engine

MAX_RESIDENTS = 6
"""This many residents stay open. One that ComfyUI has unloaded still holds its plan, but no weights."""
SIDES = ("width", "height")
_residents: OrderedDict[object, "Resident"] = OrderedDict()
"""The least recently used resident comes first."""


class TensorRT(torch.nn.Module):
    """An empty module that the memory manager takes for our model. The class's name appears in ComfyUI's log."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype = torch.float32
        self.call_bytes = 0

    def get_dtype(self) -> torch.dtype:
        return self.dtype

    def memory_required(self, *_: Any, **__: Any) -> int:
        return self.call_bytes

    def extra_conds_shapes(self, **_: Any) -> dict[str, Any]:
        return {}


class Resident:
    """The plan for one part of one architecture, with the patcher through which the memory manager sees it."""

    def __init__(self, part: str, network: Network, device: torch.device) -> None:
        self.part = part
        self.network = network
        self.patcher = ModelPatcher(TensorRT(), device, torch.device("cpu"), size=1)
        self.patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, self._on_detach)
        self.engines: Engines | None = None
        self.loaded: Loaded | None = None
        self.snapshot: Snapshot | None = None
        """The plan has this snapshot's weights, or will have them once it is restored."""
        self.ready = False
        """This is true while the plan and its weights are on the device."""
        self.room = Room(device)
        self.failed_builds: dict[object, str] = {}
        """Why each range of sizes could not be built. It is not tried again until ComfyUI restarts."""

    @property
    def engine(self) -> Engine:
        assert self.engines
        return self.engines[self.part]

    def _on_detach(self, patcher: Any, unloaded: bool) -> None:
        """Free the plan's memory if it is being unloaded. The manager also detaches a model that it will load again."""
        if unloaded and self.loaded is not None:
            self.ready = False
            self.loaded.release()

    def covers(self, axes: Mapping[str, int]) -> bool:
        """Say whether there is a plan, and it takes this width and height."""
        if not self.engines:
            return False
        return all(axes[axis] in self.engine.profiles[0][axis] for axis in SIDES)

    def unload(self) -> None:
        """Free the plan's memory on the device, but keep the plan open."""
        model_management.unload_model_and_clones(self.patcher, unload_additional_models=False, all_devices=True)
        self._on_detach(self.patcher, unloaded=True)

    def close(self) -> None:
        """Unload the plan and forget it."""
        self.unload()
        if self.loaded is not None:
            self.loaded.close()
        self.loaded = None
        self.engines = None
        self.snapshot = None


def resident_for(key: object, part: str, network: Network, device: torch.device) -> Resident:
    """Find or create the resident with this key. If that makes too many, close the least recently used."""
    if key not in _residents:
        _residents[key] = Resident(part, network, device)
    _residents.move_to_end(key)
    while len(_residents) > MAX_RESIDENTS:
        _, oldest = _residents.popitem(last=False)
        oldest.close()
    return _residents[key]


def unload_other_copies(resident: Resident, snapshot: Snapshot) -> None:
    """Unload other residents that hold this part of the same model, such as one with ControlNet inputs."""
    for other in _residents.values():
        if other is resident or not other.ready or other.part != resident.part:
            continue
        if other.snapshot and other.snapshot.model_id == snapshot.model_id:
            other.unload()
