"""Whatever tracing bakes in is checked on every call, and whatever a plan cannot do is left to torch, by name."""

import copy
import importlib.metadata
import json
import re
import threading

import pytest
import torch

import engine_builder as eb
from engine_builder.pipelines.blocks import captures
from tests.support.blocks import Stack, calls_on_plans, plan_count, stack_of
from tests.support.denoisers import noise, relative_error

STATES = noise(2, 7, 32)


def residual(block, x):
    return x + block.linear(x)


def assert_same(model, twin, *args, **kwargs):
    assert relative_error(model(*args, **kwargs), twin(*args, **kwargs)) < 1e-5


@pytest.fixture
def pair(accelerate):
    """Return an accelerated model, a stock twin and the handle."""

    def make(function, **options):
        model = stack_of(function)
        return model, stack_of(function), accelerate(model, **options)

    return make


def test_a_number_or_a_flag_that_changes_gets_its_own_plan(pair):
    model, twin, handle = pair(lambda block, x, gain, negate=False: x + block.linear(-x if negate else x) * gain)
    for gain, negate in [(0.5, False), (0.25, False), (0.5, True), (0.5, False)]:
        assert_same(model, twin, STATES, gain=gain, negate=negate)
    assert (calls_on_plans(handle), plan_count(handle)) == (8, 3)


def test_an_integer_is_a_length_until_the_block_branches_on_it(pair):
    def split_at(block, x, prompt_length, layer_index):
        image = block.linear(x[:, prompt_length:])
        return torch.cat([x[:, :prompt_length], image if prompt_length < 6 else -image], 1)

    model, twin, handle = pair(split_at)
    for length, index in [(3, 2), (4, 9), (5, 30)]:
        assert_same(model, twin, noise(2, 12, 32), length, index)
    assert plan_count(handle) == 1
    assert_same(model, twin, noise(2, 12, 32), 8, 2)
    assert (calls_on_plans(handle), plan_count(handle)) == (8, 2)


def test_a_setting_counts_only_if_the_block_reads_it(pair):
    model, twin, handle = pair(lambda block, x: x + block.linear(x) * block.gains[0])
    for stack in (model, twin):
        for index, block in enumerate(stack.blocks):
            block.gains, block.index = [0.5], index
    assert_same(model, twin, STATES)
    assert plan_count(handle) == 1
    for stack in (model, twin):
        stack.blocks[1].gains[0] = 2.0
    assert_same(model, twin, STATES)
    assert (calls_on_plans(handle), plan_count(handle)) == (4, 2)


def test_weights_may_be_changed_in_place_replaced_or_removed(pair):
    model, twin, handle = pair(residual)
    changes = [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(noise(32, 32).t())),
        lambda layer: setattr(layer, "bias", None),
    ]
    assert_same(model, twin, STATES)
    for change in changes:
        for stack in (model, twin):
            change(stack.blocks[1].linear)
        assert_same(model, twin, STATES)
    assert (calls_on_plans(handle), plan_count(handle)) == (8, 2)


def test_a_change_to_an_argument_reaches_the_caller(accelerate):
    def accumulate(block, x, total, notes):
        total += x.sum(1)
        notes["last"] = block.linear(x)
        return x + notes["last"]

    def run(model):
        total, notes = torch.zeros(2, 32), {}
        return torch.cat([tensor.flatten() for tensor in (model(STATES, total, notes), total, notes["last"])])

    model = stack_of(accumulate)
    expected = run(model)
    handle = accelerate(model)
    assert relative_error(run(model), expected) < 1e-5
    assert calls_on_plans(handle) == 2


def test_a_call_beyond_a_plans_range_builds_another(pair):
    model, twin, handle = pair(residual)
    for batch in (1, 16):
        assert_same(model, twin, noise(batch, 3, 32))
    assert plan_count(handle) == 1
    largest = int(re.search(r"batch \d+\.\.(\d+)", handle.report().blocks[0].ranges)[1])
    assert_same(model, twin, noise(largest + 1, 3, 32))
    assert (calls_on_plans(handle), plan_count(handle)) == (6, 2)


def counting(block, x):
    block.calls = getattr(block, "calls", 0) + 1
    return x + block.linear(x) * block.calls


@pytest.mark.parametrize(
    ("function", "arguments", "reason"),
    [
        (lambda block, x: block.linear(x) + torch.rand_like(x) * 0, {}, "rand"),
        (lambda block, x: block.linear(x) if x.sum() > 0 else x, {}, "torch cannot trace it"),
        (lambda block, x, patch: patch(block.linear(x)), {"patch": torch.tanh}, "its argument patch holds a builtin"),
        (counting, {}, "changes its own attribute calls"),
    ],
)
def test_what_cannot_be_captured_runs_in_torch_and_is_named(pair, function, arguments, reason):
    model, twin, handle = pair(function)
    with pytest.warns(UserWarning, match=f"Computing runs in torch, because .*{reason}") as warnings:
        for _ in range(2):
            assert torch.equal(model(STATES, **arguments), twin(STATES, **arguments))
    assert len(warnings) == 1
    (row,) = handle.report().blocks
    assert (row.runs_on, row.layers, row.calls) == ("torch", 2, 4)


@pytest.mark.parametrize(
    "operator",
    [
        pytest.param(
            lambda x: torch.fft.fft(x).real,
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot trace an FFT"),
        ),
        lambda x: torch.sort(x).values,
    ],
)
def test_an_operator_with_no_translation_costs_one_torch_call(pair, operator):
    model, twin, handle = pair(lambda block, x: x + block.linear(operator(block.linear(x))))
    for states in (STATES, noise(3, 5, 32)):
        assert_same(model, twin, states)
    (row,) = handle.report().blocks
    assert (row.runs_on, row.calls, len(row.keys)) == ("onnx", 4, 2)


def test_a_branch_that_tracing_cannot_see_is_caught_by_the_comparison(pair):
    def differs_for_one_row(block, x):
        is_single = isinstance(x.shape[0], int) and x.shape[0] == 1
        return x + block.linear(x) * (0.011 if is_single else 0.01)

    model, twin, handle = pair(differs_for_one_row)
    assert_same(model, twin, STATES)
    with pytest.warns(UserWarning, match=r"does not match it \(the relative error is 0.000\d+\)"):
        assert torch.equal(model(STATES[:1]), twin(STATES[:1]))
    (row,) = handle.report().blocks
    assert row.runs_on == "torch" and row.error > 1e-4


def test_an_argument_that_never_settles_stops_being_captured(pair, monkeypatch):
    monkeypatch.setattr(captures, "MAX_CAPTURES", 2)
    model, twin, _ = pair(lambda block, x, gain, negate=False: x + block.linear(-x if negate else x) * gain)
    for gain in (0.5, 0.25):
        assert_same(model, twin, STATES, gain=gain, negate=False)
    with pytest.warns(UserWarning, match="its argument gain keeps changing"):
        assert_same(model, twin, STATES, gain=0.125, negate=False)


def test_hooks_gradients_and_autocast_get_torch_for_as_long_as_they_last(pair):
    model, twin, handle = pair(residual)
    hooks = [stack.blocks[0].linear.register_forward_hook(lambda *call: call[-1] * 3) for stack in (model, twin)]
    with pytest.warns(UserWarning, match="its layer linear has a torch hook"):
        assert_same(model, twin, STATES)
    for hook in hooks:
        hook.remove()
    with pytest.warns(UserWarning, match="no gradients"):
        assert model.blocks[0](STATES).grad_fn is not None
    with pytest.warns(UserWarning, match="autocast"), torch.autocast("cpu"):
        assert torch.equal(model(STATES), twin(STATES))
    with torch.inference_mode():
        assert_same(model, twin, STATES)
    assert [row.calls for row in handle.report().blocks if row.runs_on == "onnx"] == [3]


def test_removing_and_copying_give_the_blocks_back(pair):
    model, twin, handle = pair(residual)
    model(STATES)
    duplicate = copy.deepcopy(model)
    duplicate.blocks[0].linear.weight.data.zero_()
    assert not torch.allclose(duplicate(STATES), twin(STATES))
    with pytest.raises(eb.InputError, match="already accelerated"):
        eb.accelerate(model, runtime="onnx")
    handle.remove()
    assert torch.equal(model(STATES), twin(STATES))
    assert calls_on_plans(handle) == 2
    assert all("forward" not in vars(block) for block in model.blocks)


def test_the_report_has_a_text_and_a_json_form(pair):
    model, _, handle = pair(residual)
    assert str(handle.report()) == "Stack: Computing, 2 layers: it has not been called yet"
    model(STATES)
    assert "Stack: Computing, 2 layers: on onnx, because its plan matches it" in str(handle.report())
    report = json.loads(handle.report().to_json())
    (row,) = report["blocks"]
    assert row["error"] < 1e-6 and row["plan_ms"] is None and row["torch_ms"] is None
    assert report["versions"]["torch"] == importlib.metadata.version("torch") and "sm89" in report["target"]


def test_a_cancel_stops_the_call_and_the_next_one_builds(pair, tmp_path):
    cancel = threading.Event()
    stages = []

    def listen(event):
        stages.append(event.stage)
        if event.stage == "compile" and stages.count("compile") == 1:
            cancel.set()

    model, twin, handle = pair(residual, cache_dir=tmp_path, cancel=cancel, on_event=listen)
    with pytest.raises(eb.CancelledError):
        model(STATES)
    cancel.clear()
    assert_same(model, twin, STATES)
    assert [row.status for row in handle.report().blocks] == ["built"]


def test_bad_requests_are_refused_before_anything_changes():
    model = stack_of(residual)
    for host, options, error, message in [
        ("model.safetensors", {}, eb.InputError, "a diffusers pipeline or a torch module"),
        (Stack(torch.nn.ReLU), {"runtime": "onnx"}, eb.InputError, "no repeated blocks"),
        (model, {"runtime": "cuda"}, eb.InputError, "tensorrt"),
        (model, {}, eb.UnsupportedSystemError, "no GPU"),
        (model, {"runtime": "onnx", "precision": "bf16"}, eb.InputError, "Load the model in torch.bfloat16"),
        (model, {"runtime": "onnx", "precision": "fp8", "gpu": "sm86"}, eb.UnsupportedSystemError, "sm89 or later"),
    ]:
        with pytest.raises(error, match=message):
            eb.accelerate(host, **options)
    assert all("forward" not in vars(block) for block in model.blocks)
