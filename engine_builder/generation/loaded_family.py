"""A model of a named family in memory. Its pipelines are diffusers' own, with components that call its plans."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from engine_builder.core.events import DISCARD
from engine_builder.generation.block_plans import BlockPlans
from engine_builder.generation.family import FamilyModel, make_sampler
from engine_builder.generation.model import LoadedModel, OpenedModel, Placement, Prompt
from engine_builder.generation.offloading import OffloadedDenoiser
from engine_builder.generation.parameters import Parameters
from engine_builder.models.families.adapter import PipelineParts
from engine_builder.models.families.identity import Model
from engine_builder.models.locate import file_states
from engine_builder.models.networks.shapes import Range
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.bundles.read import BundleSource
from engine_builder.pipelines.loaded import Loaded
from engine_builder.pipelines.stock import stock_pipeline
from engine_builder.runtime.timeline import Timeline


class LoadedFamily(LoadedModel):
    model: FamilyModel

    def __init__(self, model: FamilyModel, placement: Placement, engines: Loaded) -> None:
        super().__init__(model, placement)
        self.engines = engines
        self.parts = engines.pipeline_parts()
        self.file_states = file_states(engines.spec.identity)
        """The state that the model's files had when they were read."""
        family = model.family
        axis = family.prompt_axis
        self.tokens = Range(axis.shortest, axis.usual, max(axis.usual, engines.spec.tokens))
        if denoiser := engines.get(family.DENOISER):
            profile = denoiser.engine.profiles[0]
            self.batch = max(1, profile["batch"].max // denoiser.engine.network.ROWS_PER_IMAGE)
            self.tokens = profile["tokens"]

    def offload(self) -> None:
        """Provide for the parts that the GPU has no room for."""
        model, denoiser = self.model, None
        if self.placement.way == "offloaded":
            part = model.family.DENOISER
            precision = model.family.precision(model.checkpoint, part, split_precision(model.spec.precision).float_type)
            self.block_plans = BlockPlans(model.spec, model.context)
            network = model.checkpoint.networks[part]
            denoiser = OffloadedDenoiser(part, network, precision, self.block_plans, model.context.report)
        self.engines.loader.save_gpu_memory(denoiser)
        self.parts = self.engines.pipeline_parts()

    def _timed_parts(self, params: Parameters, timeline: Timeline) -> PipelineParts:
        def call(part: str, tensors: Mapping[str, Any]) -> Any:
            with timeline.span(part):
                return self.parts.call(part, tensors)

        checkpoint = self.parts.checkpoint
        checkpoint = replace(checkpoint, settings=self.model.settings_for(params, checkpoint.settings))
        return dataclasses.replace(self.parts, call=call, checkpoint=checkpoint)

    @contextlib.contextmanager
    def pipeline(self, params: Parameters, timeline: Timeline) -> Iterator[Any]:
        parts = self._timed_parts(params, timeline)
        sampler = make_sampler(parts.checkpoint.settings, params)
        yield stock_pipeline(parts, params.task, self.engines.tokenizers(), bool(params.control_images), sampler)

    def _tokens_needed(self, params: Parameters, prompt: str) -> int:
        texts = [prompt, params.negative_prompt] if self.model.reads_negative_prompt(params) else [prompt]
        texts = [params.escape_if_literal(text, self.model.prompt_syntax) for text in texts]
        return self.model.family.pipeline().tokens_needed(self.parts.checkpoint, self.engines.tokenizers(), texts)

    def prompt_warnings(self, params: Parameters) -> Iterator[str]:
        family = self.model.family
        support = family.pipeline()
        texts = params.all_prompts(support.prompt_syntax)
        yield from support.prompt_warnings(self.parts.checkpoint, self.engines.tokenizers(), texts)
        needed = max(self._tokens_needed(params, prompt) for prompt in params.prompts)
        if needed > self.tokens.max:
            longest = family.prompt_axis.longest
            advice = f"To use all of it, build with --tokens {needed}."
            if needed > longest:
                advice = f"No engine reads more than {support.prompt_capacity(longest)}, so shorten it."
            yield f"A prompt was cut to its first {support.prompt_capacity(self.tokens.max)} tokens. {advice}"

    def prompt_group(self, params: Parameters, prompt: str) -> int:
        """Return the length at which the prompt is encoded. Padding it with empty chunks would change its image."""
        return max(min(self._tokens_needed(params, prompt), self.tokens.max), self.tokens.min)

    def prompt_arguments(self, batch: Sequence[Prompt], timeline: Timeline) -> dict[str, Any]:
        """Each request is encoded with its own negative prompt."""
        support = self.model.family.pipeline()
        per_request = []
        for _, grouped in itertools.groupby(batch, key=lambda prompt: prompt.request_index):
            prompts = list(grouped)
            params = prompts[0].params
            *texts, negative = (
                params.escape_if_literal(text, support.prompt_syntax)
                for text in (*(prompt.text for prompt in prompts), params.negative_prompt)
            )
            negative_prompt = negative if self.model.reads_negative_prompt(params) else None
            parts, tokenizers = self._timed_parts(params, timeline), self.engines.tokenizers()
            per_request.append(
                support.prompt_arguments(parts, tokenizers, texts, negative_prompt, batch[0].group, params.clip_skip)
            )
        return _concatenated(per_request)

    def made_from(self) -> Model:
        assert self.placement.engines is not None
        return self.placement.engines.source.made_from()

    def tokenizers_of(self, spec: Spec) -> dict[str, Any] | None:
        is_same = self.engines.spec.identity == spec.identity and self.file_states == file_states(spec.identity)
        return self.engines.tokenizers() if is_same else None

    def switch_to(self, model: OpenedModel, placement: Placement) -> bool:
        assert isinstance(model, FamilyModel) and placement.engines is not None
        spec, source = placement.engines.spec, placement.engines.source
        states = file_states(spec.identity)
        # After a model was replaced under its own name, its tokenizer or a part that runs in torch may be new too.
        if self.engines.spec.identity == spec.identity and states != self.file_states:
            return False
        if any(states.get(path, state) != state for path, state in self.file_states.items()):
            return False
        if spec.swappable and not isinstance(source, BundleSource):
            self.engines.swap_to(spec, source.open_with_weights(spec, DISCARD), DISCARD)
        elif spec.swappable and self.engines.spec != spec:
            # The source that was loaded has checked the digests of the bundle's weights. This one would do so again.
            self.engines.swap_to(spec, None, DISCARD)
        self.model, self.placement, self.file_states = model, placement, states
        self.parts = self.engines.pipeline_parts()
        return True

    def close(self) -> None:
        self.engines.close()


def load_family(model: OpenedModel, placement: Placement) -> LoadedFamily:
    assert isinstance(model, FamilyModel) and placement.engines is not None
    context = model.context
    with contextlib.ExitStack() as on_failure:
        engines = placement.engines.load(context.runtime, on_event=context.report.listener, eager=context.stays_loaded)
        on_failure.callback(engines.close)
        loaded = LoadedFamily(model, placement, engines)
        if placement.way != "resident":
            loaded.offload()
        on_failure.pop_all()
    return loaded


def _concatenated(per_request: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join several requests' prompt arguments along the batch axis. Any other value is taken from the first."""
    joined = dict(per_request[0])
    for name, first_value in joined.items():
        if isinstance(first_value, torch.Tensor):
            joined[name] = torch.cat([arguments[name] for arguments in per_request])
        elif isinstance(first_value, list):
            joined[name] = [item for arguments in per_request for item in arguments[name]]
    return joined
