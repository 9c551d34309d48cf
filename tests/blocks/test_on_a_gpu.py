"""Block plans on the strict doubles, which check addresses, streams and lifetimes, and under ``-m gpu`` on hardware."""

import gc
import time
import weakref

import pytest
import torch

import engine_builder as eb
from engine_builder.cache.store import Store
from engine_builder.core.events import SILENT
from engine_builder.graphs.capture import shape_rules
from engine_builder.graphs.capture.capture import capture
from engine_builder.pipelines.blocks.forms import forms_of
from engine_builder.pipelines.blocks.jobs import block_jobs, ensure_blocks
from engine_builder.pipelines.blocks.prediction import BlockWork
from engine_builder.plans.cards import card_named
from engine_builder.plans.target import choose_target, detect_gpus
from tests.benchmarks.full_width import diffusers_call
from tests.doubles import running, torch_cuda
from tests.doubles.machine import ADA
from tests.support.blocks import Computing, Stack, calls_on_plans, stack_of
from tests.support.denoisers import DENOISERS, Size, noise, predict, relative_error
from tests.support.stages import stages_here
from tests.support.vaes import VAES

STATES = noise(2, 7, 32)


def residual(block, x):
    return x + block.linear(x)


@pytest.fixture
def on_gpu(machine, accelerate, tmp_path):
    machine.set(milliseconds={"plan": 1.0, "torch": 2.0})
    return lambda model, **options: accelerate(
        model, runtime="tensorrt", gpu=(), cache_dir=tmp_path / "cache", **options
    )


def row_after(handle, model, *calls):
    for states in calls:
        model(states)
    return handle.report().blocks[-1]


@pytest.mark.parametrize("backend", ["rtx", pytest.param("tensorrt", marks=pytest.mark.slow)])
def test_every_layer_and_size_runs_on_the_same_plans(machine, on_gpu, backend):
    machine.install_tensorrt()
    model = DENOISERS["Qwen-Image"].make()
    sizes = [Size(1, 4, 6, 7), Size(1, 4, 6, 7), Size(2, 2, 4, 5), Size(1, 4, 6, 7)]
    expected = [predict("Qwen-Image", model, size) for size in sizes]
    handle = on_gpu(model, backend=backend)
    for size, prediction in zip(sizes, expected, strict=True):
        assert relative_error(predict("Qwen-Image", model, size), prediction) < 1e-4
    assert calls_on_plans(handle) == 8
    assert len(machine.calls("deserialize")) == 2, "one plan comes before attention, and one after it"
    assert torch_cuda.counts["capture"] == torch_cuda.counts["WHOLE_GRAPH_CAPTURE"] == 0
    row = handle.report().blocks[0]
    assert (row.plan_ms, row.torch_ms) == (1 + 2, 2 + 2), "attention counts on both sides"
    assert "predicted" in str(row) and row.predicted_for == "rtx4090"


def test_weights_are_bound_anew_and_never_kept(on_gpu):
    model, twin = stack_of(residual), stack_of(residual)
    handle = on_gpu(model)
    model(STATES)
    old_weight = weakref.ref(model.blocks[0].linear.weight)
    for stack in (model, twin):  # The new weight is a strided view at an odd address.
        stack.blocks[0].linear.weight = torch.nn.Parameter(noise(33, 64)[1:, 1::2])
    assert old_weight() is None
    with torch_cuda.stream(torch_cuda.Stream()):
        result = model(STATES)
        torch_cuda.work(torch_cuda.current_stream())  # This fails unless the caller's stream waits for the plan.
    assert relative_error(result, twin(STATES)) < 1e-5
    assert calls_on_plans(handle) == 4
    del result
    gc.collect()
    assert not torch_cuda.for_one_call, "working memory outlived its call"
    handle.remove()
    gc.collect()
    assert not running.live


@pytest.mark.slow
def test_a_vaes_frame_caches_reach_the_plan_channels_last(on_gpu):
    ours, theirs, latents = VAES["Wan 2.1"].make().bfloat16(), VAES["Wan 2.1"].make(), noise(1, 8, 5, 6, 10)
    exact = theirs.decode(latents).sample
    hosts_error = relative_error(theirs.bfloat16().decode(latents.bfloat16()).sample.float(), exact)
    handle = on_gpu(ours)
    for _ in range(2):
        assert relative_error(ours.decode(latents.bfloat16()).sample.float(), exact) < 2 * hosts_error
    assert {row.runs_on for row in handle.report().blocks if "Decoder" in row.block} == {"tensorrt"}


def test_the_faster_runs_and_the_verdict_is_remembered_for_this_gpu_and_driver(machine, on_gpu):
    model = stack_of(residual)
    expected = model(STATES)

    def run(**options):
        with on_gpu(model, **options) as handle:
            row_after(handle, model, STATES, STATES)
            result = model(STATES)
        (row,) = handle.report().blocks
        return row, result

    machine.set(milliseconds={"plan": 3.0, "torch": 2.0})
    row, result = run()
    assert (row.runs_on, row.plan_ms, row.torch_ms) == ("torch", 3.0, 2.0) and "torch is faster" in row.reason
    assert torch.equal(result, expected)

    machine.set(milliseconds={"plan": 1.0, "torch": 2.0})
    assert run()[0].plan_ms == 3.0
    assert len(machine.calls("deserialize")) == 1, "a plan that has lost is not loaded again"
    assert run(insist=True)[0].runs_on == "tensorrt"
    machine.set(driver="590.1", milliseconds={"plan": 2.02, "torch": 2.0})
    assert (run()[0].runs_on, run()[0].status) == ("tensorrt", "cached"), "a loss of 1% is within a timing's noise"


def attending(block, x):
    heads = block.linear(x)[:, None]
    return x + block.linear(torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0])


def test_a_verdict_holds_for_one_size_and_one_attention_and_comes_from_the_second_pass(machine, on_gpu, monkeypatch):
    monkeypatch.setattr(
        "engine_builder.pipelines.blocks.plans._CLEAR_LOSS", 0
    )  # So small a block is predicted to lose.
    model = stack_of(attending)
    handle = on_gpu(model)
    machine.set(milliseconds={"plan": 3.0, "torch": 2.0})
    assert row_after(handle, model, STATES).plan_ms is None, "a host that streams weights overlaps them only later"
    assert row_after(handle, model, STATES).runs_on == "torch"

    machine.set(milliseconds={"plan": 1.0, "torch": 2.0})
    assert row_after(handle, model, noise(2, 6, 32), noise(2, 6, 32)).runs_on == "torch"
    assert row_after(handle, model, noise(2, 70, 32), noise(2, 70, 32)).runs_on == "tensorrt"

    def sage(*args, sdpa=torch.nn.functional.scaled_dot_product_attention):
        return sdpa(*args)

    sage.__qualname__ = "sageattn"
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sage)
    row = row_after(handle, model, STATES, STATES)
    assert (row.runs_on, row.attention) == ("tensorrt", "sageattn")


def test_only_a_timing_waits_for_kernels_to_be_compiled(machine, on_gpu):
    model = stack_of(residual)
    handle = on_gpu(model)
    row_after(handle, model, noise(2, 40, 32), noise(2, 40, 32))
    assert machine.calls("context") == [["LAZY"], ["EAGER"]] and len(machine.calls("stall")) == 1
    row_after(handle, model, *(noise(2, length, 32) for length in (41, 41, 42, 42, 43)))
    assert len(machine.calls("stall")) == 1 and calls_on_plans(handle) == 14


def wide_stack(dtype=torch.bfloat16):
    def block():
        return Computing(lambda block, x: x + block.wide(x), wide=torch.nn.Linear(2048, 2048))

    return Stack(block).to(dtype), noise(1, 1024, 2048).to(dtype)


def test_a_form_that_is_wrong_or_slow_gives_way_to_the_next_and_then_to_torch(machine, on_gpu, monkeypatch):
    model, states = wide_stack()
    handle = on_gpu(model)
    assert row_after(handle, model, states, states).arithmetic == "fp16 sums"
    handle.remove()

    machine.set(driver="590.1", milliseconds={"plan": 3.0, "torch": 2.0})
    handle = on_gpu(model)
    row = row_after(handle, model, states, states, states, states)
    assert (row.runs_on, row.arithmetic) == ("torch", "bf16") and "fp16 sums, because torch is faster" in str(row)
    handle.remove()

    def overflows_in_fp16(context, stream, compute=running.Context.compute):
        has_fp16 = b"\x18\x0a" in context.plan.record["model"]  # This is an attribute whose integer is FLOAT16.
        machine.set(fault="nan" if has_fp16 else None)
        compute(context, stream)

    machine.set(driver="590.2", milliseconds={"plan": 1.0, "torch": 2.0})
    monkeypatch.setattr(running.Context, "compute", overflows_in_fp16)
    handle = on_gpu(model)
    assert model(states).isfinite().all()
    row = handle.report().blocks[-1]
    assert (row.runs_on, row.arithmetic) == ("tensorrt", "bf16")
    assert "fp16 sums, because its plan does not match it" in str(row)


def test_what_is_predicted_to_lose_is_built_only_if_the_user_insists(machine, on_gpu, monkeypatch):
    on_plans = BlockWork.on_plans
    monkeypatch.setattr(BlockWork, "on_plans", lambda *args: on_plans(*args) * 10)
    model, notes = stack_of(residual), []
    with on_gpu(model, on_event=lambda event: notes.append(event.message)) as handle:
        assert row_after(handle, model, STATES).runs_on == "torch"
    assert not machine.calls("build") and "runs in torch, because its plan is predicted to run at 0." in notes[-1]
    assert row_after(on_gpu(model, insist=True), model, STATES).runs_on == "tensorrt"


def test_a_builder_that_finds_the_card_full_builds_a_portable_plan(machine, on_gpu):
    model = stack_of(residual)
    handle = on_gpu(model)
    machine.set(fault="full card")
    assert row_after(handle, model, STATES).runs_on == "tensorrt"
    assert not machine.calls("current")


def test_a_call_without_the_memory_for_its_plan_runs_torch_once_and_is_tried_again_later(machine, on_gpu, monkeypatch):
    model = stack_of(residual)
    expected = model(STATES)
    handle = on_gpu(model)
    machine.set(fault="no working memory")
    with pytest.warns(UserWarning, match="its plan needs more memory than is free"):
        assert torch.equal(model(STATES), expected)
    machine.set(fault=None)
    assert torch.equal(model(STATES), expected) and not machine.calls("launch")
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 600)
    assert row_after(handle, model, STATES).runs_on == "tensorrt"


def test_an_empty_tensor_is_bound_to_an_address(on_gpu):
    def with_a_prompt(block, x, prompt):
        return x + block.linear(torch.cat([prompt, x], 1))[:, prompt.shape[1] :]

    model = stack_of(with_a_prompt)
    expected = model(STATES, torch.zeros(2, 0, 32))
    handle = on_gpu(model)
    assert relative_error(model(STATES, torch.zeros(2, 0, 32)), expected) < 1e-5
    assert calls_on_plans(handle) == 2


def test_a_call_past_what_tensorrt_can_index_is_left_to_torch(machine, on_gpu, monkeypatch):
    monkeypatch.setattr(shape_rules, "MAX_TENSOR_ELEMENTS", 8 * STATES.numel())
    model = stack_of(residual)
    handle = on_gpu(model)
    assert row_after(handle, model, STATES).runs_on == "tensorrt"
    with pytest.warns(UserWarning, match="more elements than TensorRT can index"):
        assert row_after(handle, model, noise(2, 70, 32)).runs_on == "torch"
    assert len(machine.calls("build")) == 1


@pytest.mark.slow
def test_a_full_width_block_builds_on_a_card_of_8_gib(machine, tmp_path):
    machine.set(gpus=[ADA | {"name": "NVIDIA GeForce RTX 4060", "sms": 24, "gib": 8}])
    block, args, kwargs = diffusers_call("FLUX.1")
    block.describe()
    call = block.describe_call(block.flatten(args, kwargs))
    captured = capture(call)
    axes, spec = captured.shape_rules.fit(call.leaves).axes, eb.Spec("flux")
    form = forms_of(captured, call, axes, card_named("rtx4060"))[0]
    with stages_here():
        jobs = block_jobs("block", form, axes, spec, choose_target(spec))
        engines = ensure_blocks(Store(tmp_path / "cache"), spec, jobs, True, SILENT)
    assert machine.calls("workspace") == [[8 * 2**30]] * len(jobs)
    for engine in engines.values():
        assert max(bounds.max for bounds in engine.profiles[0].values()) >= 8192
        assert engine.activation_bytes <= 6e9


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("nan", "does not match it"),
        ("zeros", r"does not match it \(the relative error is 1\)"),
        ("refused memory", "its plan failed.*the memory is refused"),
        ("logged error", "its plan failed.*illegal memory access"),
        ("out of memory", "it has no plan.*out of memory"),
        ("no plan", "it has no plan.*Could not find any implementation"),
    ],
)
def test_a_plan_that_fails_leaves_the_block_to_torch(machine, on_gpu, fault, reason):
    model = stack_of(residual)
    expected = model(STATES)
    on_gpu(model)
    machine.set(fault=fault)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(model(STATES), expected)
    assert torch.equal(model(STATES), expected)
    assert len(machine.calls("build")) == 1
    assert fault != "refused memory" or not machine.calls("launch")


@pytest.mark.gpu
def test_on_real_hardware(tmp_path):
    if not (detect_gpus().devices and torch.cuda.is_available()):
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")
    model = stack_of(residual).cuda().half()
    with eb.accelerate(model, cache_dir=tmp_path, insist=True) as handle:
        for _ in range(2):
            model(STATES.cuda().half())
    (row,) = handle.report().blocks
    assert row.error < 2e-3 and row.plan_ms > 0 and row.torch_ms > 0
