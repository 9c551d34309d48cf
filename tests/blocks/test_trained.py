"""Trained transformers in each arithmetic, with every intermediate rounded as a GPU would round it.

Their activations have outliers that random weights lack. The right result is that of transformers in fp32.
"""

import copy
import functools

import pytest
import torch
import transformers

from engine_builder.pipelines.blocks import plans, trial
from engine_builder.plans.cards import card_named
from engine_builder.runtime import onnx_runner
from tests.support.blocks import calls_on_plans
from tests.support.denoisers import relative_error
from tests.support.downloads import trained_model
from tests.support.true_fp16 import rounding_session

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trained blocks")]
PROMPT = 'A red barn in the fog at dawn, with a sign that reads "Fresh eggs", shot on 35 mm film. '
T5, LLAMA = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def trained(name):
    """Return the model in fp32 with weights that 16 bits can hold, a function that runs one, and its result."""
    folder = trained_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if name == T5:  # FLUX pads its prompt, and has no mask.
        model = transformers.T5EncoderModel.from_pretrained(folder)
        ids = tokenizer(PROMPT, padding="max_length", max_length=256, return_tensors="pt").input_ids
    else:
        model = transformers.AutoModel.from_pretrained(folder, use_cache=False)
        ids = tokenizer(PROMPT * 2, return_tensors="pt").input_ids
    model = model.bfloat16().float()

    @torch.no_grad()
    def run(model):
        return model(ids).last_hidden_state.float()

    return model, run, run(model)


@pytest.fixture
def on_card(accelerate, monkeypatch):
    monkeypatch.setattr(onnx_runner, "make_onnx_session", rounding_session)

    def error_of(name, dtype, card, precision=None):
        model, run, exact = trained(name)
        model = copy.deepcopy(model).to(dtype)
        monkeypatch.setattr(plans, "card_for", lambda *_: card_named(card))
        with accelerate(model, precision=precision) as handle:
            error = relative_error(run(model), exact)
        assert calls_on_plans(handle) == model.config.num_hidden_layers
        (arithmetic,) = {row.arithmetic for row in handle.report().blocks}
        print(f"{name} in {arithmetic}: {error:.4f}")
        return arithmetic, error

    return error_of


def hosts_error(name, dtype, change=lambda layer: None):
    model, run, exact = trained(name)
    model = copy.deepcopy(model).to(dtype)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            change(layer)
    error = relative_error(run(model), exact)
    print(f"{name} in torch: {error:.4f}")
    return error


@pytest.mark.parametrize(
    ("name", "dtype", "card", "arithmetic"),
    [
        (T5, torch.bfloat16, "rtx4090", "fp16 sums"),
        (T5, torch.bfloat16, "a100", "bf16"),
        (LLAMA, torch.bfloat16, "rtx4090", "fp16 sums"),
        (LLAMA, torch.bfloat16, "a100", "bf16"),
        (LLAMA, torch.float16, "rtx4090", "fp16"),
    ],
)
def test_by_default_the_error_is_at_most_twice_the_hosts(on_card, name, dtype, card, arithmetic):
    ran, error = on_card(name, dtype, card)
    assert ran == arithmetic and error <= 2 * hosts_error(name, dtype)


def multiply_in_fp8(layer):
    """Give a layer what a scaled FP8 file has: one scale for its weight, and one for its input."""

    def through_fp8(tensor):
        scale = tensor.abs().max().float() / 448
        return ((tensor / scale).to(torch.float8_e4m3fn).float() * scale).to(tensor.dtype)

    layer.weight.data = through_fp8(layer.weight.data)
    layer.register_forward_pre_hook(lambda _, inputs: through_fp8(*inputs))


@pytest.mark.parametrize(("card", "arithmetic"), [("rtx4090", "int8"), ("l40s", "fp8")])
@pytest.mark.parametrize("name", [T5, LLAMA])
def test_fp8_weights_are_as_exact_as_in_a_host_that_multiplies_in_fp8(on_card, name, card, arithmetic):
    ran, error = on_card(name, torch.bfloat16, card, "fp8")
    assert ran == arithmetic and error <= 2 * hosts_error(name, torch.bfloat16, multiply_in_fp8)


MISSED = pytest.mark.xfail(reason="unmasked padding magnifies every rounding, and bf16 alone costs 0.07", strict=True)


@pytest.mark.parametrize("name", [pytest.param(T5, marks=MISSED), LLAMA])
def test_rotated_int8_is_within_its_limit(on_card, name):
    ran, error = on_card(name, torch.bfloat16, "rtx4090", "int8")
    assert ran == "int8" and error <= 0.08


def with_rope_reversed(run, leaves, attend):
    *_, sin = (index for index, leaf in enumerate(leaves) if getattr(leaf, "ndim", 0) == 3)
    return run([-leaf if index == sin else leaf for index, leaf in enumerate(leaves)], attend)


def with_attention_dropped(run, leaves, attend):
    return run(leaves, lambda *call: torch.zeros_like(attend(*call)))


def with_its_input_returned(run, leaves, attend):
    run(leaves, attend)
    return [leaves[0]]


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, None), (torch.float16, None), *((torch.bfloat16, each) for each in (None, "fp8", "int8"))],
)
def test_the_check_passes_right_plans_and_fails_wrong_ones_in_every_layer(on_card, monkeypatch, dtype, precision):
    compare, passed = trial._run_and_compare, []

    def compare_wrong_plans_first(block, route, call):
        for fault in (with_rope_reversed, with_attention_dropped, with_its_input_returned):
            wrong = copy.copy(route)
            wrong.plan, wrong.run = copy.copy(route.plan), functools.partial(fault, route.run)
            compare(block, wrong, call)
            passed.extend([] if wrong.plan.fault else [(block.module.self_attn.layer_idx, fault.__name__)])
        compared.append(block.module)
        return compare(block, route, call)

    compared = []
    monkeypatch.setattr(trial, "_run_and_compare", compare_wrong_plans_first)
    on_card(LLAMA, dtype, "rtx4090", precision)
    assert passed == [] and len(set(compared)) == 30
