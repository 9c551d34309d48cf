"""A stock pipeline in memory, with its denoisers and its VAE on block plans."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.generation.block_plans import BlockPlans
from engine_builder.generation.model import Blocks, LoadedModel, OpenedModel, Placement, Prompt
from engine_builder.generation.offloading import place_components
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.stock import StockModel
from engine_builder.generation.stock_loading import load_pipeline
from engine_builder.generation.stock_loras import PipelineLoras
from engine_builder.generation.watching import watching
from engine_builder.models.families.identity import Model
from engine_builder.models.spec import with_bare_file_names
from engine_builder.pipelines.blocks.finding import find_denoisers, find_vaes
from engine_builder.plans.target import stock_float_type
from engine_builder.runtime.memory_verdict import WAYS
from engine_builder.runtime.timeline import Timeline


class LoadedStock(LoadedModel):
    model: StockModel
    block_plans: BlockPlans

    def __init__(self, model: OpenedModel, placement: Placement, blocks: Blocks) -> None:
        assert isinstance(model, StockModel)
        super().__init__(model, placement)
        context = model.context
        self.block_plans = BlockPlans(model.spec, context, model.store)
        model.read_ahead()
        self.pipe, stored = load_pipeline(model.index, stock_float_type(model.spec), context.report)
        self._loras: PipelineLoras | None = PipelineLoras(self.pipe, stored, str(model.spec.model))
        try:
            if blocks != "never":  # Weights must be put in 8 bits before they are offloaded.
                with self.block_plans.reporting_to([context.report], context.report):
                    self.block_plans.accelerate(
                        find_denoisers(self.pipe), find_vaes(self.pipe), insist=blocks == "always"
                    )
            self._loras.use(model.spec.loras, context.cache.store.memo, context.report)
            place_components(self.pipe.components, placement.way, self.block_plans.device)
        except BaseException:
            self.close()
            raise

    def batch_for(self, params: Parameters) -> int:
        """A batch encodes its starting image once, with the first seed, which would change the other seeds' images."""
        has_images = params.image is not None or params.control_images or params.upscale > 1 or params.frames
        return self.batch if self.model.signature_for(params).takes("num_images_per_prompt") and not has_images else 1

    @contextlib.contextmanager
    def pipeline(self, params: Parameters, timeline: Timeline) -> Iterator[Any]:
        """The pipeline shares the loaded components. ``from_pipe`` would cast them to fp32."""
        cls, pipe = self.model.signature_for(params).pipeline_class, self.pipe
        sampler = self.model.make_sampler(params)
        if sampler or not isinstance(pipe, cls):
            known = {**pipe.config, **pipe.components} | ({"scheduler": sampler} if sampler else {})
            pipe = cls(**{name: known[name] for name in inspect.signature(cls).parameters if name in known})
        pipe.set_progress_bar_config(disable=True)
        with watching(pipe, timeline) as calls:
            yield pipe
        # No pipeline says how many references it takes, and one that takes a single image may drop the others.
        if params.more_images and calls["vae_encoder"] < len(params.images):
            raise InputError(f"{cls.__name__} reads one image, and was given {len(params.images)}.")

    def prompt_warnings(self, params: Parameters) -> Iterator[str]:
        signature, components = self.model.signature_for(params), self.pipe.components
        limit = signature.defaults.get("max_sequence_length")
        names = [name for name, value in components.items() if name.startswith("tokenizer") and value is not None]
        texts = (*params.prompts, params.negative_prompt)
        if limit and names and any(len(components[max(names)].tokenize(text)) > limit for text in texts):
            yield f"A prompt is longer than the {limit} tokens that {signature.name} reads, so its end is cut off."

    def prompt_group(self, params: Parameters, prompt: str) -> int:
        """Two prompts never share a call, because padding one to the length of the other may change its image."""
        return params.prompts.index(prompt)

    def prompt_arguments(self, batch: Sequence[Prompt], timeline: Timeline) -> dict[str, Any]:
        """A bracket that was escaped for a UI loses its backslash."""
        params = batch[0].params
        texts = {"prompt": batch[0].text}
        if self.model.passes("negative_prompt", params) and "negative_prompt" in params.given:
            texts["negative_prompt"] = params.negative_prompt
        elif params.true_cfg_scale > 1:
            texts["negative_prompt"] = ""  # diffusers ignores the scale unless there is a negative prompt.
        arguments: dict[str, Any] = {
            name: text if params.literal else self.model.prompt_syntax.unescape(text) for name, text in texts.items()
        }
        if len(batch) > 1:
            arguments["num_images_per_prompt"] = len(batch)
        return arguments | ({"clip_skip": params.clip_skip} if params.clip_skip else {})

    def made_from(self) -> Model:
        return with_bare_file_names(self.model.spec).identity

    def switch_to(self, model: OpenedModel, placement: Placement) -> bool:
        """It is loaded anew only for an image so large that more of it must leave the GPU."""
        assert isinstance(model, StockModel) and self._loras
        if WAYS.index(placement.way) > WAYS.index(self.placement.way):
            return False
        if placement.way != self.placement.way:
            self.placement.explain(model.context.report)
        self._loras.use(model.spec.loras, model.context.cache.store.memo, model.context.report)
        self.model = model
        return True

    def close(self) -> None:
        self.pipe = self._loras = None
        self.block_plans.close()
