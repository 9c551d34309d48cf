"""Running ``generate`` on a small transformer, and drawing the same image with stock diffusers."""

import json
from typing import NamedTuple

import diffusers
import torch
from PIL import Image

from engine_builder.api import EngineCache
from engine_builder.core.events import DISCARD
from engine_builder.generation.context import Context
from engine_builder.generation.open import open_model, with_defaults
from engine_builder.generation.parameters import Parameters
from tests.support.command import run
from tests.support.stages import stages_here

PROMPT = "a red fox"
SMALL = ("--size=96x64", "--steps=3")
ON_CPU = ("--runtime=onnx", "--precision=fp32")


class Generated(NamedTuple):
    images: list
    messages: str
    """What the command printed on standard error."""

    @property
    def image(self):
        (image,) = self.images
        return image

    @property
    def settings(self):
        return json.loads(self.image.info["trt-build"])


def generate(model, cache, folder, *options, status=0):
    """Run the command in ``folder``, with the same prompt and seed as ``stock_image``."""
    words = ["generate", model, "--prompt", PROMPT, "--seed=5", "--cache-dir", cache, "--json", *options]
    with stages_here():  # The builder then writes its log to standard output, ahead of the result.
        result = run(*words, status=status, cwd=folder)
    saved = json.loads(result.stdout.splitlines()[-1]).get("images", ())
    return Generated([Image.open(folder / image["path"]).copy() for image in saved], result.stderr + result.stdout)


def opened(model, cache=None, runtime="onnx", report=DISCARD, build=True, has_image=False, **options):
    context = Context(EngineCache(cache), runtime, report, build)
    return open_model({"model": str(model), **options}, context, has_image=has_image)


def request(model=None, **fields):
    """Return parameters in which these fields are the user's own, and the others the model's."""
    params = Parameters(given=frozenset(fields), **fields)
    return with_defaults(model, params) if model else params


def stock(folder, cls=diffusers.DiffusionPipeline, dtype=torch.float32):
    pipe = cls.from_pretrained(folder, dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock_image(pipe, seed=5, **changes):
    arguments = {"prompt": PROMPT, "width": 96, "height": 64, "num_inference_steps": 3} | changes
    return pipe(**arguments, generator=torch.Generator().manual_seed(seed)).images[0]
