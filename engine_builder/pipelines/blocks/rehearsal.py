"""Capture a model's blocks while it runs without weights, and make the jobs that serve those calls."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from engine_builder.cache.jobs import Job
from engine_builder.cache.store import Store
from engine_builder.core.errors import CaptureError
from engine_builder.core.events import Reporter
from engine_builder.graphs.capture.arguments import Flattened
from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.graphs.capture.fingerprint import module_of
from engine_builder.graphs.capture.module_state import Slot, weight_name
from engine_builder.models.networks.shapes import Range, takes_lengths
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.captures import Captures
from engine_builder.pipelines.blocks.finding import find_blocks, find_vae_blocks
from engine_builder.pipelines.blocks.forms import Form, forms_of
from engine_builder.pipelines.blocks.hooks import install_innermost
from engine_builder.pipelines.blocks.host_block import HostBlock, leaf_form
from engine_builder.pipelines.blocks.jobs import block_jobs, numbered
from engine_builder.pipelines.blocks.quantized_weight import quantizable_layers
from engine_builder.pipelines.blocks.route import deliver_zeros
from engine_builder.pipelines.blocks.stored_captures import StoredCaptures
from engine_builder.pipelines.blocks.weightless import SkippedProducts
from engine_builder.plans.cards import cards_served_by
from engine_builder.plans.target import Target, choose_target, unusable_quantizations
from engine_builder.weights.layer_format import most_demanding, own_format


@dataclass
class StepCall:
    """The calls of one kind of block in one step that have the same shapes."""

    name: str
    call: BlockCall
    capture: Capture
    axes: dict[str, int]
    layers: int = 0


class Rehearsal:
    """The block plans that some denoisers and VAEs need. Their blocks are taken over for good, and give zeros."""

    def __init__(
        self,
        denoisers: dict[str, torch.nn.Module],
        vaes: dict[str, torch.nn.Module],
        spec: Spec,
        target: Target,
        store: Store,
        report: Reporter,
    ) -> None:
        self._spec = spec
        self.stored_captures = StoredCaptures(spec, store, report)
        self.target = target
        self._report = report
        self._mode = SkippedProducts()
        self._captures: dict[type, Captures] = {}
        self.warnings: list[str] = []
        self.modules_read: set[str] = set()
        """The names of the modules whose code has run inside a block."""
        self._seen: set[tuple[Form, tuple[int, ...]]] = set()
        self._plan_counts: Counter[str] = Counter()
        self._is_first_step = True
        self.jobs: list[Job] = []
        """These cover every form that one of the target's GPUs may choose."""
        self.first_step: list[StepCall] = []
        self.vae_calls: list[StepCall] = []
        self._answers: dict[Hashable, tuple[BlockCall, Capture, dict[str, int]]] = {}
        for denoiser in denoisers.values():
            denoiser.register_forward_hook(self._end_first_step)
        unusable = unusable_quantizations(spec)
        self._vae_blocks = [block for vae in vaes.values() for block in find_vae_blocks(vae)]
        for block in (
            *(block for denoiser in denoisers.values() for block in find_blocks(denoiser)),
            *self._vae_blocks,
        ):
            self._captures.setdefault(type(block), Captures(type(block).__name__, self.stored_captures, report))
            install_innermost(block, functools.partial(self._call_block, HostBlock(block, unusable)))

    def _end_first_step(self, *_: Any) -> None:
        self._is_first_step = False

    def run(self, call: Callable[[], object]) -> None:
        """Make a call of the model or of its pipeline, and add the jobs that it needs."""
        with torch.no_grad(), self._mode:
            call()

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            self._report.warn(warning)

    def _call_block(self, block: HostBlock, *args: Any, **kwargs: Any) -> Any:
        self._mode.is_on = False
        try:
            call = block.flatten(args, kwargs)
            capture, axes = self._add_call(block, call)
        except CaptureError as error:
            self.warn(f"{type(block.module).__name__} would run in torch, because {error}.")
            capture = None
        finally:
            self._mode.is_on = True
        if capture is None:
            return block.forward(*args, **kwargs)
        return deliver_zeros(capture, axes, call)

    def _add_call(self, block: HostBlock, call: Flattened) -> tuple[Capture, dict[str, int]]:
        key = (block, call.structure, *map(leaf_form, call.leaves))
        if key not in self._answers:  # A VAE is called alike for each of hundreds of tiles.
            self._answers[key] = self._capture_with_jobs(block, call)
        described, capture, axes = self._answers[key]
        calls = self.vae_calls if block.module in self._vae_blocks else self.first_step if self._is_first_step else []
        same = (known for known in calls if known.capture is capture and known.axes == axes)
        if (step_call := next(same, None)) is None:
            calls.append(step_call := StepCall(type(block.module).__name__, described, capture, axes))
        step_call.layers += 1
        return capture, axes

    def _capture_with_jobs(self, block: HostBlock, call: Flattened) -> tuple[BlockCall, Capture, dict[str, int]]:
        block.describe()
        described = block.describe_call(call)
        quantization = split_precision(self._spec.precision).quantization
        if quantization and block.module not in self._vae_blocks:
            formats = {
                weight_name(Slot({}, "weight", path)): own_format(quantization, layer.in_features)
                for path, layer in quantizable_layers(block.module).items()
            }
            described = described._replace(formats=described.formats | formats)
        captures = self._captures[type(block.module)]
        capture, fit, _ = captures.find_or_capture(described)
        capture.shape_rules.check_fits_tensorrt(fit.axes)
        for card in cards_served_by(self.target, self._spec.device):
            for formats in (described.formats, {}):  # A LoRA takes a block out of 8 bits.
                for form in forms_of(capture, described._replace(formats=formats), fit.axes, card):
                    self._add_jobs(captures.name, form, fit.axes)
        self.modules_read.update(filter(None, map(module_of, capture.reads.globals.values())))
        return described, capture, fit.axes

    def _add_jobs(self, name: str, form: Form, axes: dict[str, int]) -> None:
        if (form, tuple(axes.values())) in self._seen:
            return
        self._seen.add((form, tuple(axes.values())))
        stored = most_demanding(form.formats.values())
        is_narrower = stored in ("fp8", "nvfp4") and self.target == choose_target(self._spec)
        target = choose_target(self._spec, stored) if is_narrower else self.target
        make_jobs = functools.cache(lambda: block_jobs(name, form, axes, self._spec, target))
        for piece, network in enumerate(form.networks):
            for index, known in enumerate(self.jobs):
                if known.network == network and takes_lengths(known.profiles[0], axes):
                    self.jobs[index] = _also_needing(known, axes)
                    break
            else:
                self.jobs.append(replace(make_jobs()[piece], part=numbered(name, self._plan_counts[name])))
                self._plan_counts[name] += 1


def _also_needing(job: Job, axes: dict[str, int]) -> Job:
    """Return the job, served only by a plan that takes these lengths too."""
    point = {axis: Range(axes[axis], axes[axis], axes[axis]) for axis in job.profiles[0]}
    return job if point in job.needed else replace(job, needed=(*job.needed, point))
