"""A capture leaves the process as it was, and whatever torch would have served is served."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import engine_builder as eb
from tests.support.blocks import calls_on_plans, stack_of
from tests.support.denoisers import DENOISERS, Size, noise, predict, relative_error

STATES = noise(2, 7, 32)


def residual(block, x):
    return x + block.linear(x)


def process_settings():
    backends = torch.backends
    return (
        *(backends.cudnn.enabled, backends.mkldnn.enabled, torch.compiler.is_compiling(), list(warnings.filters)),
        *(torch.nn.Module.__call__, torch.nn.Module.__getattr__, max, sys.gettrace(), torch.is_grad_enabled()),
    )


def test_two_threads_capture_while_a_third_runs_torch(accelerate):
    size, stock = Size(1, 4, 4, prompt=8), DENOISERS["FLUX.1"].make()
    models = [DENOISERS["FLUX.1"].make() for _ in range(2)]
    handles = list(map(accelerate, models))
    expected, before, sdpa = predict("FLUX.1", stock, size), process_settings(), functional.scaled_dot_product_attention
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(predict, "FLUX.1", model, size) for model in models]
        while not all(call.done() for call in calls):
            assert torch.equal(predict("FLUX.1", stock, size), expected)
            assert process_settings() == before
            time.sleep(0.01)
    assert max(relative_error(call.result(), expected) for call in calls) < 1e-5
    assert all(map(calls_on_plans, handles)) and functional.scaled_dot_product_attention is sdpa


def test_a_cancel_ends_a_capture_at_its_next_line(accelerate):
    class CancelAfterSomeChecks:
        checks = 0

        def is_set(self):
            self.checks += 1
            return self.checks == 40

    def long_block(block, x):
        for _ in range(50):
            with torch.enable_grad(), torch.no_grad():
                x = x + 0.01 * block.linear(x)
        return x

    events, cancel, model, before = [], CancelAfterSomeChecks(), stack_of(long_block), process_settings()
    accelerate(model, cancel=cancel, on_event=events.append)
    with pytest.raises(eb.CancelledError):
        model(STATES)
    assert (events[-1].kind, events[-1].stage, cancel.checks) == ("started", "export", 40)
    assert process_settings() == before and not torch.is_inference_mode_enabled()


def test_a_cancel_is_answered_while_another_thread_captures(accelerate, tmp_path):
    has_started, may_go_on, cancel = threading.Event(), threading.Event(), threading.Event()
    first, second = stack_of(residual), stack_of(residual)
    accelerate(
        first,
        cache_dir=tmp_path,
        on_event=lambda event: event.stage == "export" and (has_started.set(), may_go_on.wait(60)),
    )
    accelerate(second, cache_dir=tmp_path, cancel=cancel)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first, STATES)
        has_started.wait(60)
        cancel.set()
        with pytest.raises(eb.CancelledError):
            second(STATES)
        may_go_on.set()


def test_a_wrong_first_call_raises_what_torch_raises_and_costs_later_calls_nothing(accelerate):
    model = stack_of(residual)
    handle = accelerate(model, on_event=lambda _: None)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(noise(2, 7, 31))
    assert relative_error(model(STATES), stack_of(residual)(STATES)) < 1e-5
    assert calls_on_plans(handle) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("order", ["before", "after"])
def test_torch_compile_takes_the_blocks_and_the_user_is_told(accelerate, order):
    def compile_blocks():
        for block in model.blocks:
            block.compile(backend="eager", fullgraph=True)

    torch.compiler.reset()
    model = stack_of(residual)
    if order == "before":
        compile_blocks()
        model(STATES)
    handle = accelerate(model)
    if order == "after":
        compile_blocks()
    with pytest.warns(UserWarning, match="torch.compile has taken it over"):
        assert torch.equal(model(STATES), stack_of(residual)(STATES))
    (row,) = handle.report().blocks
    assert (row.runs_on, row.layers) == ("torch", 2)


def test_a_mode_that_sees_operators_sees_them_all(accelerate):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(STATES)
        return counter.get_total_flops()

    model = stack_of(residual)
    accelerate(model)
    model(STATES)
    with pytest.warns(UserWarning, match="runs in torch"):
        assert count(model) == count(stack_of(residual)) > 0


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_a_language_model_keeps_its_cache_of_keys_and_values(accelerate):
    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 8, "vocab_size": 50}
        config = transformers.Qwen3Config(**sizes, num_attention_heads=4, num_key_value_heads=2)
        return transformers.Qwen3ForCausalLM(config).eval()

    def logits(model):
        first = model(torch.arange(10).view(2, 5))
        return torch.cat(
            [first.logits, model(torch.ones(2, 1).long(), past_key_values=first.past_key_values).logits], 1
        )

    model = make()
    accelerate(model, on_event=lambda _: None)
    assert relative_error(logits(model), logits(make())) < 1e-5


@torch.no_grad()
def test_a_t5_mask_may_get_a_row_of_zeros(accelerate):
    def make():
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_heads=4)
        return transformers.T5EncoderModel(config).eval()

    model, tokens = make(), torch.arange(12).view(2, 6)
    handle = accelerate(model)
    for last_row in ([1, 1, 1, 0, 0, 0], [0] * 6):
        mask = torch.tensor([[1, 1, 1, 1, 1, 0], last_row])
        assert relative_error(model(tokens, mask)[0], make()(tokens, mask)[0]) < 1e-5
    assert calls_on_plans(handle) == 6


def test_a_failed_capture_prints_nothing(accelerate, capfd):
    model = stack_of(lambda block, x: x + block.linear(x)[:, : int(x[0, 0, 0] * 0 + 1)])
    accelerate(model)
    with pytest.warns(UserWarning, match="cannot trace"):
        model(STATES)
    assert capfd.readouterr() == ("", "")
