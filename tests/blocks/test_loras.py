"""No LoRA needs a capture or a plan of its own. The right result is PEFT's."""

import peft
import pytest
import torch

from tests.support.blocks import Work, calls_on_plans, plan_count
from tests.support.denoisers import DENOISERS, Size, predict, relative_error

SIZE = Size(1, 4, 6, prompt=7)


def make():
    return DENOISERS["FLUX.1"].make(num_layers=0)


def adding(name, rank, layers, **options):
    def add(model):
        torch.manual_seed(rank)
        model.add_adapter(peft.LoraConfig(r=rank, target_modules=layers, init_lora_weights=False, **options), name)
        model.eval()

    return add


EVENING = [
    adding("ink", 4, ["to_q", "to_v"]),
    adding("oil", 7, ["proj_mlp", "to_v", "norm.linear"], lora_alpha=20, lora_dropout=0.1),
    lambda model: model.set_adapters(["ink", "oil"], [0.6, -0.8]),
    adding("chalk", 3, ["to_v", "to_k"], use_dora=True, use_rslora=True),
    lambda model: model.set_adapters(["oil", "chalk", "ink"], [1.0, 0.5, 1.5]),
    lambda model: model.disable_lora(),
    lambda model: model.enable_lora(),
    lambda model: model.delete_adapters("chalk"),
    lambda model: model.fuse_lora(adapter_names=["oil"]),
    lambda model: model.unfuse_lora(),
    adding("one layer", 16, "single_transformer_blocks.1.proj_out"),
    lambda model: model.unload_lora(),
]


@pytest.mark.filterwarnings(
    "ignore:Already found a `peft_config`", "ignore:Adapter .* was active", "ignore:Already unmerged"
)
@pytest.mark.parametrize(("precision", "plans"), [(None, 1), ("fp8", 2)])
def test_any_rank_stack_or_switch_runs_on_at_most_one_more_plan(accelerate, precision, plans):
    twin, model, work = make(), make(), Work()
    accelerate(twin, precision=precision).remove()  # Its weights keep the same rounding.
    handle = accelerate(model, precision=precision, on_event=work)
    predict("FLUX.1", model, SIZE)
    work.clear()
    results = []
    for change in EVENING:
        change(twin)
        change(model)
        results.append(predict("FLUX.1", twin, SIZE))
        is_all_in_floats = precision is None or change in EVENING[:5]
        assert relative_error(predict("FLUX.1", model, SIZE), results[-1]) < (1e-5 if is_all_in_floats else 0.05)
    assert all(relative_error(results[index], results[index + 1]) > 1e-3 for index in range(8))
    assert calls_on_plans(handle) == 2 * (1 + len(EVENING))
    assert plan_count(handle) == plans and "export" not in work


def test_a_patch_of_pefts_layer_is_what_runs(accelerate, monkeypatch):
    twin, model = make(), make()
    handle = accelerate(model)
    for each in (twin, model):
        adding("ink", 4, ["to_q", "to_v"])(each)
    unpatched = predict("FLUX.1", model, SIZE)
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda layer, states: 3 * forward(layer, states))
    expected = predict("FLUX.1", twin, SIZE)
    assert relative_error(predict("FLUX.1", model, SIZE), expected) < 1e-5 < 1e-3 < relative_error(unpatched, expected)
    assert calls_on_plans(handle) == 4
