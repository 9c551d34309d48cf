"""A stock pipeline in memory, with its denoisers on block plans."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch

from engine_builder.blocks.finding import find_denoisers
from engine_builder.core.errors import Error, InputError, is_out_of_memory
from engine_builder.core.events import Reporter
from engine_builder.families.identity import Lora
from engine_builder.generation.any_model.arguments import call_arguments, plain_text
from engine_builder.generation.any_model.ignored_options import prompt_warnings, warnings_after_call
from engine_builder.generation.any_model.loras import PipelineLoras
from engine_builder.generation.any_model.signature import Signature, signature_for_task
from engine_builder.generation.any_model.watching import watching
from engine_builder.generation.block_plans import BlockPlans
from engine_builder.generation.generator import Picture, restore_unmasked_pixels
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.placement import Placement
from engine_builder.runtime.timeline import Timeline


class LoadedPipeline:
    """One loaded model, which serves every task, LoRA and strength. Only one thread may use it at a time."""

    def __init__(self, pipe: Any, signature: Signature, plans: BlockPlans, batch: int) -> None:
        """``batch`` is the most images of one prompt that are drawn in one call."""
        self.pipe = pipe
        self.signature = signature
        self.plans = plans
        self.runtime = plans.runtime
        self.batch = batch
        self.placement = Placement()
        self._loras = PipelineLoras(pipe)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the plans and the weights."""
        self.pipe = None
        self._loras = PipelineLoras(None)
        self.plans.close()

    @property
    def denoisers(self) -> dict[str, torch.nn.Module]:
        return find_denoisers(self.pipe)

    def use_loras(self, loras: Sequence[Lora], report: Reporter) -> None:
        """Draw with exactly these LoRAs from now on. An empty list removes them all."""
        self._loras.use(loras, report)

    def draw(self, params: Parameters, timeline: Timeline, warnings: Reporter, progress: Reporter) -> Iterator[Picture]:
        """Yield a request's pictures as they are finished. Its parameters must have come from ``with_model_defaults``.

        Two prompts never share a call, because padding one to the length of the other may change its image.
        """
        signature = signature_for_task(self.signature, params.task)
        pipe = self._pipeline_of(signature)
        for warning in prompt_warnings(pipe, signature, params):
            warnings.warn(warning)
        arguments = call_arguments(signature, params)
        # A batch encodes its starting image once, with the first seed, which would change the other seeds' images.
        has_images = params.image is not None or params.control_images
        batch = self.batch if signature.takes("num_images_per_prompt") and not has_images else 1
        for position, prompt in enumerate(params.prompts):
            first_seed = params.seed + position * params.count
            prompt_seeds = range(first_seed, first_seed + params.count)
            for start in range(0, params.count, batch):
                seeds = prompt_seeds[start : start + batch]
                progress("started", stage="generate", message=f"{len(seeds)} of {params.image_count} images")
                with self.plans.reporting_to([warnings], progress), timeline.span("total"):
                    own_arguments = arguments | _prompt_and_seeds(plain_text(prompt, params), seeds)
                    images = _call(pipe, signature, own_arguments, params.steps, timeline, progress)
                progress("finished", stage="generate")
                if len(images) != len(seeds) or not all(hasattr(image, "save") for image in images):
                    raise InputError(f"{signature.name} does not give one image for a prompt. Call it from Python.")
                if seeds[0] == params.seed:
                    for warning in warnings_after_call(pipe, signature, params, images[0]):
                        warnings.warn(warning)
                if params.mask is not None and images[0].size == params.size:
                    originals = [arguments["image"]] * len(images)
                    images = restore_unmasked_pixels(images, originals, arguments["mask_image"])
                for image, seed in zip(images, seeds, strict=True):
                    yield Picture(image, prompt, seed, getattr(pipe, "scheduler", None))

    def _pipeline_of(self, signature: Signature) -> Any:
        """Return a pipeline of this class that shares the components. ``from_pipe`` would cast them to fp32."""
        pipe = self.pipe
        if not isinstance(pipe, signature.pipeline_class):
            known = {**pipe.config, **pipe.components}
            wanted = inspect.signature(signature.pipeline_class).parameters
            pipe = signature.pipeline_class(**{name: known[name] for name in wanted if name in known})
        pipe.set_progress_bar_config(disable=True)
        return pipe


def _prompt_and_seeds(prompt: str, seeds: Sequence[int]) -> dict[str, Any]:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    if len(seeds) == 1:
        return {"prompt": prompt, "generator": generators[0]}
    return {"prompt": prompt, "generator": generators, "num_images_per_prompt": len(seeds)}


def _call(
    pipe: Any, signature: Signature, arguments: dict[str, Any], steps: int, timeline: Timeline, report: Reporter
) -> list[Any]:
    """Run the pipeline once, reporting each step, and return its images."""
    has_callback = signature.takes("callback_on_step_end")

    def report_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        total = getattr(pipe, "_num_timesteps", None) or steps
        report("progress", stage="generate", fraction=min(1, (step + 1) / total))
        return tensors

    def before_denoiser() -> None:
        report.check()
        steps_taken = getattr(getattr(pipe, "scheduler", None), "step_index", None)
        if steps_taken and not has_callback:
            report("progress", stage="generate", fraction=min(1, steps_taken / len(pipe.scheduler.timesteps)))

    if has_callback:
        arguments = arguments | {"callback_on_step_end": report_step}
    try:
        with watching(pipe, timeline, before_denoiser):
            return list(pipe(**arguments, output="images") if signature.is_modular else pipe(**arguments)[0])
    except Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:500]
        if isinstance(error, ValueError):  # This is how a pipeline refuses its arguments.
            raise InputError(f"{signature.name} refused the request: {cause}") from error
        if is_out_of_memory(error):
            raise
        missing = [name for name in ("image", "mask_image", "control_image") if name not in arguments]
        if needed := next(filter(signature.takes, missing), None):
            option = f"--{needed.replace('mask_image', 'mask').replace('_', '-')}"
            raise InputError(f"{signature.name} failed, perhaps because it needs {option}: {cause}") from error
        raise Error(f"{signature.name} failed with {type(error).__name__}: {cause}") from error
