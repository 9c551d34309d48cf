"""Images as PNG files, and the time that they took."""

from collections.abc import Iterator
from typing import Any

from engine_builder.core.events import Reporter
from engine_builder.generation.generator import ImageGenerator, Picture, generate
from engine_builder.generation.metadata import Origin, png_bytes
from engine_builder.generation.parameters import Parameters
from engine_builder.pipelines.loaded import Loaded
from engine_builder.runtime.timeline import Timeline


class Run:
    def __init__(self, loaded: Loaded, params: Parameters) -> None:
        self._loaded = loaded
        self._parameters = params
        self.timeline = Timeline(loaded._runtime.gpu)

    def pngs(self, origin: Origin, report: Reporter) -> Iterator[tuple[Picture, bytes]]:
        for picture in generate(ImageGenerator.of(self._loaded), self._parameters, self.timeline, report):
            yield picture, png_bytes(picture, self._parameters, origin, self._loaded)

    def figures(self) -> dict[str, Any]:
        """Once all are made. ``total`` is the span that ``bench`` reports as end to end."""
        seconds = {stage: sum(times) for stage, times in self.timeline.samples().items()}
        rate = len(self._parameters.prompts) * self._parameters.count / seconds["total"]
        return {"runtime": self._loaded.runtime, "seconds": seconds, "images_per_second": rate}
