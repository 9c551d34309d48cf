"""One sampling run of a transformer whose blocks are on plans, or one call of a VAE whose blocks are."""

import dataclasses
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from engine_builder.cache.store import Store
from engine_builder.comfyui.blocks.block import ComfyBlock, Hardware
from engine_builder.comfyui.blocks.formats import usable_quantizations
from engine_builder.comfyui.blocks.options import OptionFilter, OptionWasLeftOut
from engine_builder.comfyui.blocks.prefetch import check_names
from engine_builder.comfyui.blocks.summary import summarize
from engine_builder.comfyui.progress import BuildProgress
from engine_builder.comfyui.settings import CannotRunError, NodeSettings, runtime_for
from engine_builder.comfyui.status import describe_remedy
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.graphs.capture.arguments import Flattened
from engine_builder.graphs.capture.attention import function_name
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.captures import Captures
from engine_builder.pipelines.blocks.finding import find_blocks
from engine_builder.pipelines.blocks.hooks import install_innermost, uninstall
from engine_builder.pipelines.blocks.kinds import Kind, Outcome
from engine_builder.pipelines.blocks.layer import Decision, Layer
from engine_builder.pipelines.blocks.plans import Choice, Plans

_CAPTURE_LOCK = threading.RLock()


class _ModelPlans:
    """The captures and plans of one loaded model. All its clones share them, for as long as ComfyUI keeps it."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.progress = BuildProgress()
        self._report = Reporter(self.progress, self.progress)
        spec = Spec(name, device=device.index or 0)
        self.plans = Plans(spec, Store(None), runtime_for(device), "build", self._report)
        self.option_filters: dict[type, OptionFilter] = defaultdict(OptionFilter)
        self._captures: dict[type, Captures] = {}

    def captures_of(self, block_class: type) -> Captures:
        new = Captures(block_class.__name__, self.plans.stored_captures, self._report)
        return self._captures.setdefault(block_class, new)


_plans_by_model: weakref.WeakKeyDictionary[Any, dict[torch.device, _ModelPlans]] = weakref.WeakKeyDictionary()


def _plans_of(patcher: Any) -> _ModelPlans:
    by_device = _plans_by_model.setdefault(patcher.model, {})
    device = patcher.load_device
    if device not in by_device:
        by_device[device] = _ModelPlans(type(patcher.model).__name__, device)
        weakref.finalize(patcher.model, by_device[device].plans.loader.close).atexit = False
    return by_device[device]


def start_sampling(patcher: Any, node_settings: NodeSettings) -> "BlockRun":
    """ComfyUI has loaded the model by now."""
    if patcher.get_additional_models_with_key("multigpu") or getattr(patcher, "is_multigpu_base_clone", False):
        raise CannotRunError("it has copies on other GPUs")
    if patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"):
        raise CannotRunError("a compile node has taken it over. Use only one of the two nodes")
    blocks = find_blocks(patcher.model.diffusion_model)
    run = BlockRun(patcher, blocks, patcher.model.get_dtype_inference(), node_settings)
    # ComfyUI may load the weights in another way than in the last run. A VAE is spared this: it is one call.
    run.shared.plans.loader.check_again()
    return run


class BlockRun:
    """Creating this puts the blocks on plans, and ``finish`` gives them back."""

    def __init__(
        self,
        patcher: Any,
        blocks: list[torch.nn.Module],
        dtype: torch.dtype,
        node_settings: NodeSettings,
        subject: str = "",
    ) -> None:
        """``subject`` names the blocks in the node's status. Without it they are counted."""
        check_names()
        if not blocks:
            raise CannotRunError("it has no repeated blocks that a plan could run")
        self._subject = subject
        self.node_settings = node_settings
        self.shared = _plans_of(patcher)
        plans = self.shared.plans
        plans.loader.forget_passing_failures()
        device = patcher.load_device
        usable = usable_quantizations(plans.target, device)
        self._allows_int8 = node_settings.precision == "int8" and "int8" in usable
        hardware = Hardware(device, dtype, usable, self._allows_int8)
        classes = dict.fromkeys(map(type, blocks))
        self._kinds = {cls: Kind("", self.shared.captures_of(cls), plans, _CAPTURE_LOCK, DISCARD) for cls in classes}
        self._layers = [
            _ComfyLayer(
                ComfyBlock(block, hardware, self.shared.option_filters[type(block)]), self._kinds[type(block)], self
            )
            for block in blocks
        ]
        for layer in self._layers:
            layer.kind.layer_count += 1
        replaced = [layer for layer in self._layers if not install_innermost(layer.block.module, layer)]
        try:
            for layer in replaced:
                reason = f"{function_name(vars(layer.block.module)['forward'])} has replaced it"
                layer.kind.outcome_of(layer, Choice(reason=reason)).calls += 1
                node_settings.stop_if_chosen(layer.kind.name, reason)
        except BaseException:
            self._uninstall()
            raise

    def show_progress(self) -> None:
        lines = summarize(self._kinds.values(), self.shared.plans.runtime, self._subject, has_ended=False)
        self.node_settings.status.show_for_now("\n".join(text for text, _ in lines))

    def check_finite(self, latents: torch.Tensor) -> None:
        """Only a plan's first call is compared with torch, so a later overflow is reported here."""
        if not latents.isfinite().all():
            warning = "The result has NaN or infinity. Bypass this node to see whether TensorRT is the cause."
            self.node_settings.status.add_result(warning, logging.WARNING)

    def finish(self) -> None:
        self._uninstall()
        status = self.node_settings.status
        for text, level in summarize(self._kinds.values(), self.shared.plans.runtime, self._subject, has_ended=True):
            status.add_result(text, level)
        if unused := _unused_settings(self.node_settings, self._allows_int8):
            status.add_result(unused, logging.WARNING)

    def _uninstall(self) -> None:
        for layer in self._layers:
            layer.is_active = False
            uninstall(layer.block.module, layer)
        self._layers.clear()  # They would keep the model alive until the next garbage collection.
        for option_filter in self.shared.option_filters.values():
            option_filter.forget_call()


def _unused_settings(node_settings: NodeSettings, uses_precision: bool) -> str:
    """Name the settings that have been changed, though only a whole plan has them."""
    used = ("if_unsupported", "node", *(["precision"] if uses_precision else []))
    names = [
        field.name
        for field in dataclasses.fields(node_settings)
        if field.name not in used and getattr(node_settings, field.name) != field.default
    ]
    if not names:
        return ""
    advice = " The only other precision is int8, on an RTX 30 or later." if "precision" in names else ""
    return (
        f"Not used: {', '.join(names)}. This model's plans take any size, in the types that it was loaded in.{advice}"
    )


class _ComfyLayer(Layer):
    """A ``Layer`` that keeps the node's status true, and stops if the node says to."""

    def __init__(self, block: ComfyBlock, kind: Kind, run: BlockRun) -> None:
        super().__init__(block, kind)
        self._sampling_run = run
        self._has_news = True

    def _serve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        while True:
            try:
                result = super()._serve(args, kwargs)
                break
            except OptionWasLeftOut:
                continue
        if self._has_news:
            self._has_news = False
            self._sampling_run.show_progress()
        return result

    def _decide(self, key: Hashable, call: Flattened) -> Decision:
        self._has_news = True
        run = self._sampling_run
        with run.shared.progress.following(run.node_settings.status):
            return super()._decide(key, call)

    def _stop_if_chosen(self, outcome: Outcome) -> None:
        if outcome.obstacle:
            self._sampling_run.node_settings.stop_if_chosen(
                self.kind.name, outcome.obstacle + describe_remedy(outcome.choice.remedy)
            )

    def _run_in_torch(self, outcome: Outcome, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stop_if_chosen(outcome)
        return super()._run_in_torch(outcome, args, kwargs)

    def _count_in_torch(self, outcome: Outcome) -> None:
        self._stop_if_chosen(outcome)
        self._has_news |= not outcome.calls
        super()._count_in_torch(outcome)
