"""A preview is what diffusers would draw if the step that it shows were the last."""

import functools

import diffusers
import pytest
import torch

from engine_builder.generation.draw import watching_steps
from engine_builder.generation.previews import Previews, show_previews
from engine_builder.models.options.sizes import Size
from tests.support import transformers
from tests.support.generating import stock
from tests.support.other_pipelines import other_folder
from tests.support.stock import psnr, stock_pipeline

SIZE = Size(48, 32)


def draw(pipe, **changes):
    generator = torch.Generator().manual_seed(1)
    return pipe(prompt="a red barn", **SIZE._asdict(), num_inference_steps=4, generator=generator, **changes).images[0]


def check_preview_of_second_step(pipe):
    """One step of Euler's method that ends at no noise gives the model's estimate of the image."""
    shown = []
    wish = Previews(1, lambda seed, index, image: shown.append(image), pytest.fail)
    with watching_steps(pipe, functools.partial(show_previews, pipe, SIZE, [(1, wish)])):
        final = draw(pipe)
    assert final.tobytes() == draw(pipe).tobytes()

    def end_at_second_step(pipe, step, timestep, tensors):
        pipe.scheduler.sigmas[2] = 0
        pipe._interrupt = step == 1
        return tensors

    (preview,) = shown
    assert psnr(preview, draw(pipe, callback_on_step_end=end_at_second_step)) >= 55 > psnr(preview, final)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("scheduler", [diffusers.EulerDiscreteScheduler, diffusers.EDMEulerScheduler])
def test_a_unets_preview(model, scheduler, prediction_type):
    pipe = stock_pipeline(model)
    pipe.scheduler = scheduler.from_config(pipe.scheduler.config, prediction_type=prediction_type)
    check_preview_of_second_step(pipe)


@pytest.mark.parametrize("kind", ["dev", "medium", "klein"])
def test_a_transformers_preview(shared, kind):
    check_preview_of_second_step(transformers.stock(transformers.folder_of(shared, kind)))


@pytest.mark.parametrize("kind", ["z-image", "qwen-image", "krea-2"])
def test_the_preview_of_a_model_of_no_named_family(shared, kind):
    check_preview_of_second_step(stock(other_folder(shared, kind)))
