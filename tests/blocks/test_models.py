"""The blocks of the most used transformers, against stock diffusers, at other sizes than the one that was captured."""

import pytest
import torch

from tests.support.blocks import calls_on_plans, plan_count
from tests.support.denoisers import DENOISERS, Size, predict, relative_error

SIZES = [Size(1, 4, 6, prompt=7), Size(3, 6, 6, prompt=11, frames=3), Size(1, 2, 2, prompt=5, frames=2)]
PLANS = {
    "FLUX.1": 2,
    "FLUX.2": 2,
    "FLUX 3": 2,
    "Chroma": 2,
    "SD 3.5": 3,  # The first block has a second attention, and the last drops the prompt.
    "Qwen-Image": 1,
    "Qwen-Image 2.1": 1,  # Its modulation has one row more than the batch.
    "Wan": 1,
    "Wan VACE": 3,  # Its first control block has one more layer, and the others never read their first argument.
    "ERNIE-Image": 1,  # Its tokens come before the batch.
    "Latte": 1,  # It has a row for each frame.
    "HunyuanVideo": 2,
    "Z-Image": 4,  # Its blocks come with and without modulation, and a batch of unequal prompts has a mask.
    "Krea 2": 1,
    "LTX-2": 1,
    "LTX-2 with a mask": 1,
    "MiniMax H3": 2,
    "SDXL": 2,  # One for each width.
}
QUICK = ("FLUX.1", "Qwen-Image", "SDXL")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PLANS]
)
def test_it_matches_diffusers_at_every_size(accelerate, name):
    model = DENOISERS[name].make()
    expected = [predict(name, model, size) for size in SIZES]
    handle = accelerate(model)
    for size, prediction in zip(SIZES, expected, strict=True):
        assert relative_error(predict(name, model, size), prediction) < 1e-4
    assert calls_on_plans(handle) >= 2 * len(SIZES)
    assert plan_count(handle) <= PLANS[name]


@pytest.mark.slow
def test_a_cache_of_keys_and_values_is_filled_and_read(accelerate):
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache  # Old versions lack it.

    name = "Qwen-Image 2.1"
    model = DENOISERS[name].make()

    def two_steps(size):
        cache = QwenImage21KVCache(2)
        first = predict(name, model, size, kv_cache=cache, kv_cache_mode="extract")
        second = predict(name, model, size, kv_cache=cache, kv_cache_mode="cached")
        return torch.cat([first, second, cache.get_layer(1).k.flatten()])

    sizes = [SIZES[0], SIZES[2]]
    expected = [two_steps(size) for size in sizes]
    handle = accelerate(model)
    for size, prediction in zip(sizes, expected, strict=True):
        assert relative_error(two_steps(size), prediction) < 1e-4
    assert calls_on_plans(handle) == 8
    assert plan_count(handle) == 2


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_16_bits_with_a_mask_have_fused_attention(accelerate, dtype, tolerance):
    """The builder's warning about unfused attention would fail this test. The tolerance is a few roundings."""
    model = DENOISERS["Krea 2"].make().to(dtype)
    expected = predict("Krea 2", model, SIZES[1])
    handle = accelerate(model)
    assert relative_error(predict("Krea 2", model, SIZES[1]), expected) < tolerance
    assert calls_on_plans(handle) == 2
