"""Run generation requests, and return their images as PNG files along with the time that they took."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine_builder.core.events import Reporter
from engine_builder.generation.any_model.loaded import LoadedPipeline
from engine_builder.generation.any_model.metadata import pipeline_png_bytes
from engine_builder.generation.generator import ImageGenerator, Picture, generate_together
from engine_builder.generation.metadata import png_bytes
from engine_builder.generation.offloaded_denoiser import block_plans_of
from engine_builder.generation.origin import Origin
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.previews import Previews
from engine_builder.pipelines.loaded import Loaded
from engine_builder.runtime.timeline import Timeline


class GenerationRun:
    """One timed run of generation requests on a loaded model of either kind.

    Each request is its parameters and the reporter that gets its warnings.
    """

    def __init__(self, loaded: Loaded | LoadedPipeline, requests: Sequence[tuple[Parameters, Reporter]]) -> None:
        self._loaded = loaded
        self._requests = requests
        self.timeline = Timeline(loaded.gpu if isinstance(loaded, Loaded) else loaded.plans.gpu)

    def generate_pngs(
        self, origin: Origin, report: Reporter, previews: Mapping[int, Previews] | None = None
    ) -> Iterator[tuple[int, Picture, bytes]]:
        """Make the images. For each one, yield the index of its request, the picture and the bytes of its PNG.

        ``previews`` is keyed by the index of each request that wants them. A stock pipeline gives none.
        """
        if isinstance(self._loaded, LoadedPipeline):
            for request_index, (params, warnings) in enumerate(self._requests):
                for picture in self._loaded.draw(params, self.timeline, warnings, report):
                    yield request_index, picture, pipeline_png_bytes(picture, params, origin, self._loaded)
            return
        generator = ImageGenerator.from_loaded(self._loaded)
        plans = block_plans_of(self._loaded)
        warned = [warnings for _, warnings in self._requests]
        with plans.reporting_to(warned, report) if plans else contextlib.nullcontext():
            pictures = generate_together(generator, self._requests, self.timeline, report, previews)
            for request_index, picture in pictures:
                params, _ = self._requests[request_index]
                yield request_index, picture, png_bytes(picture, params, origin, self._loaded)

    def timing_summary(self) -> dict[str, Any]:
        """Return the runtime, the seconds for each part and the images per second. Call it once all images are made.

        ``total`` is the span that ``bench`` reports as end to end.
        """
        seconds = {stage: sum(times) for stage, times in self.timeline.samples().items()}
        image_count = sum(params.image_count for params, _ in self._requests)
        images_per_second = image_count / seconds["total"]
        return {"runtime": self._loaded.runtime, "seconds": seconds, "images_per_second": images_per_second}
