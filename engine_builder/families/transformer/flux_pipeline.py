"""FLUX.1 in diffusers."""

from engine_builder.families.transformer.pipeline import Pipeline


class FluxPipeline(Pipeline):
    TASKS = {"text2img": "FluxPipeline", "img2img": "FluxImg2ImgPipeline", "inpaint": "FluxInpaintPipeline"}


PIPELINE = FluxPipeline()
