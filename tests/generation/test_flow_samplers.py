"""Samplers on flow-matching models, against diffusers' own schedulers and against an exact solution."""

import diffusers
import numpy as np
import pytest
import torch

from engine_builder.models.families.registry import FAMILIES
from engine_builder.pipelines.schedulers import make_scheduler

SDE = {"algorithm_type": "sde-dpmsolver++", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
MEAN, STD = 0.7, 0.5
NOISE = torch.randn(1, 250, 64, generator=torch.Generator().manual_seed(0))


def sample(scheduler, latents=NOISE, begin=0, **options):
    """Sample with the exact velocity for images whose values are normally distributed."""
    scheduler.set_begin_index(begin)
    for index, timestep in enumerate(scheduler.timesteps[begin:], begin):
        sigma = scheduler.sigmas[index]
        slope = (sigma - (1 - sigma) * STD**2) / (sigma**2 + (1 - sigma) ** 2 * STD**2)
        velocity = slope * (latents - (1 - sigma) * MEAN) - MEAN
        (latents,) = scheduler.step(velocity, timestep, latents, return_dict=False, **options)
    return latents


def for_flux(name, steps=20):
    """Return the scheduler after the call that FLUX's pipelines make."""
    scheduler = make_scheduler(FAMILIES["flux-dev"].settings, name)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=0.6)
    return scheduler


@pytest.mark.parametrize("name", ["heun", "DPM++ 2M", "uni_pc simple", "deis"])
def test_a_second_order_sampler_is_nearer_the_exact_image_than_euler(name):
    def error(sampler):
        return (sample(for_flux(sampler)) - (MEAN + STD * NOISE)).norm()

    assert error(name) < error("euler") / 2
    scheduler = for_flux(name)  # img2img starts part of the way through.
    begin = 8 * scheduler.order
    sigma = scheduler.sigmas[begin]
    start = (1 - sigma) * MEAN + (sigma**2 + (1 - sigma) ** 2 * STD**2).sqrt() * NOISE
    assert (sample(scheduler, start, begin) - (MEAN + STD * NOISE)).norm() < error("euler") / 2


@pytest.mark.parametrize(
    ("name", "class_name", "settings"),
    [
        ("DPM++ 2M SDE", "DPMSolverMultistepScheduler", SDE),
        ("DPM++ 3M SDE", "DPMSolverMultistepScheduler", SDE | {"solver_order": 3}),
        ("DPM++ SDE", "DPMSolverSinglestepScheduler", SDE | {"lower_order_final": True}),
        ("lcm", "FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
    ],
)
def test_a_sampler_that_adds_noise_is_diffusers_own_with_the_same_seed(name, class_name, settings):
    theirs = getattr(diffusers, class_name)(**settings)
    theirs.set_timesteps(8)
    ours = make_scheduler(FAMILIES["flux-schnell"].settings, name)  # Its shift of 1 leaves these levels as they are.
    ours.set_timesteps(sigmas=theirs.sigmas[:-1].tolist())
    ours.generator = [torch.Generator().manual_seed(1)]
    assert torch.allclose(sample(ours), sample(theirs, generator=torch.Generator().manual_seed(1)), atol=1e-4)


def test_heun_on_sd3_is_diffusers_own():
    ours = make_scheduler(FAMILIES["sd35-medium"].settings, "heun")
    theirs = diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0)
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(6)
    assert torch.allclose(ours.timesteps, theirs.timesteps) and torch.allclose(sample(ours), sample(theirs), atol=1e-5)


@pytest.mark.parametrize("spacing", ["Simple", "karras", "exponential", "beta"])
def test_a_spacing_on_flux_is_diffusers_own(spacing):
    if spacing == "beta":
        pytest.importorskip("scipy")
    flags = {} if spacing == "Simple" else {f"use_{spacing}_sigmas": True}
    theirs = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **flags)
    theirs.set_timesteps(sigmas=np.linspace(1, 1 / 20, 20), mu=0.6)
    assert sample(for_flux(f"Euler {spacing}")).equal(sample(theirs))
    assert for_flux(f"dpmpp_2m {spacing}").sigmas.equal(theirs.sigmas)


def test_simple_on_sd3_shifts_even_steps_once():
    scheduler = make_scheduler(FAMILIES["sd35-medium"].settings, "euler simple")
    scheduler.set_timesteps(4)
    assert scheduler.sigmas.tolist() == pytest.approx([1, 0.9, 0.75, 0.5, 0])
