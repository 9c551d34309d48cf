"""FLUX's timestep and guidance reach a plan as the host would have embedded them."""

import pytest
import torch

from tests.support.transformers import folder_of, stock
from tests.transformers.test_images import RANGES, draw

FP32_ROUNDING = 2e-7
"""The guidance is divided by 1000 and multiplied again, in fp32."""


def embedded_by_diffusers(pipe, **options):
    """Return the timestep and the guidance that diffusers' transformer embeds at each step."""
    seen = []
    hook = pipe.transformer.time_text_embed.register_forward_pre_hook(lambda _, args: seen.append(torch.cat(args[:2])))
    draw(pipe, **options)
    hook.remove()
    return torch.stack(seen).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_plan_is_given_what_diffusers_embeds(built, shared, monkeypatch, dtype):
    folder = folder_of(shared, "dev")
    pipe = stock(folder).to(dtype)
    options = {"width": 16, "height": 16, "max_sequence_length": 80, "output_type": "latent", "guidance_scale": 3.5}
    expected = embedded_by_diffusers(pipe, **options)
    assert expected[0, 1] == (3504 if dtype == torch.bfloat16 else 3500)
    seen = []

    def record(part, tensors):
        seen.append(torch.cat([tensors["timestep"], tensors["guidance"] * 1000]))
        return tensors["sample"]

    with built(folder, **RANGES, swappable=True, parts="transformer").load("onnx") as loaded:
        monkeypatch.setattr(loaded.loader, "call_part", record)
        with loaded.attach(pipe):
            draw(pipe, **options)
    torch.testing.assert_close(torch.stack(seen), expected, rtol=FP32_ROUNDING, atol=0)
