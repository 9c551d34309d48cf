"""Images as PNG files, and the time that they took."""

from collections.abc import Iterator
from typing import Any

import msgspec

from engine_builder.core.events import Reporter
from engine_builder.generation.generator import ImageGenerator, Picture, generate
from engine_builder.generation.images import png_bytes
from engine_builder.generation.parameters import Parameters
from engine_builder.pipelines.loaded import Loaded
from engine_builder.runtime.timeline import Timeline
from engine_builder.spec import without_folders


class Run:
    def __init__(self, loaded: Loaded, params: Parameters) -> None:
        self._loaded = loaded
        self._parameters = params
        self.timeline = Timeline(loaded._runtime.gpu)

    def pngs(self, report: Reporter) -> Iterator[tuple[Picture, bytes]]:
        loaded = self._loaded
        model = without_folders(loaded.spec).identity
        origin = {
            **msgspec.structs.asdict(model),
            "loras": list(map(str, model.loras)),
            "runtime": loaded.runtime,
            "engines": {name: part.engine.key for name, part in loaded.items()},
        }
        for picture in generate(ImageGenerator.of(loaded), self._parameters, self.timeline, report):
            yield picture, png_bytes(picture, self._parameters, origin)

    def figures(self) -> dict[str, Any]:
        """Once all are made. ``total`` is the span that ``bench`` reports as end to end."""
        seconds = {stage: sum(times) for stage, times in self.timeline.samples().items()}
        rate = len(self._parameters.prompts) * self._parameters.count / seconds["total"]
        return {"runtime": self._loaded.runtime, "seconds": seconds, "images_per_second": rate}
