"""Whatever a program changes between two calls, an accelerated model gives what an untouched twin gives."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import random
import time
import types

import pytest
import torch
from accelerate import cpu_offload
from torch.nn import functional

from engine_builder.pipelines.blocks import captures
from tests.support.blocks import Stack, calls_on_plans, plan_count, stack_of
from tests.support.denoisers import noise, relative_error

STATES = noise(2, 7, 32)
SOURCE = """
import contextvars
import os
import threading
import types

import torch
from torch.nn import functional

GAIN = 1.0
CONTEXT = contextvars.ContextVar("gain", default=1.0)
LOCAL = threading.local()
TABLE = {"gain": [1.0]}
SHIFT = torch.zeros(32)


def activation(x, slope=1.0, *, offset=0.0):
    return functional.silu(x * slope) + offset


def scaler(gain):
    return lambda x: x * gain


class Slotted:
    __slots__ = ("gain",)


class Base:
    gain = 1.0

    def __call__(self, x):
        return x * self.gain * self.doubled

    @property
    def doubled(self):
        return 2.0


class Processor(Base):
    pass


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)
        self.processor = Processor()
        self.scale = scaler(1.0)
        self.slotted = Slotted()
        self.slotted.gain = 1.0
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(gain_0=1.0), mask=torch.ones(32))
        self.gains = [1.0]
        self.number = 0

    def forward(self, x):
        y = self.scale(self.processor(activation(self.linear(x)))) * self.config.mask + SHIFT
        y = y * (GAIN * TABLE["gain"][0] * self.slotted.gain * self.gains[0] * abs(-1))
        y = y * getattr(self.config.inner, f"gain_{self.number}") * getattr(self, "extra", 1.0)
        y = y * CONTEXT.get() * getattr(LOCAL, "gain", 1.0)
        return x + 0.1 * y * float(os.environ.get("TEST_GAIN", "1"))


class Other(Block):
    def forward(self, x):
        return super().forward(x * 1.25)
"""


def new_program():
    """Return a module of its own with a model in it, so that a change to one program leaves another as it is."""
    program = types.ModuleType("program")
    exec(SOURCE, vars(program))
    program.model = Stack(program.Block)
    program.block = program.model.blocks[1]
    return program


def replace_with_an_equal_list_and_change_that(program, value):
    program.block.gains = list(program.block.gains)
    program.model(STATES)
    program.block.gains[0] = value


CHANGES = {
    "a global": lambda program, value: setattr(program, "GAIN", value),
    "an item of a global": lambda program, value: program.TABLE["gain"].__setitem__(0, value),
    "a global tensor, in place": lambda program, value: program.SHIFT.fill_(value),
    "a context variable": lambda program, value: program.CONTEXT.set(value),
    "a thread's variable": lambda program, value: setattr(program.LOCAL, "gain", value),
    "a global function": lambda program, value: setattr(
        program, "activation", functools.partial(program.activation, offset=value)
    ),
    "a shadowed builtin": lambda program, value: setattr(program, "abs", lambda _: value),
    "a default": lambda program, value: setattr(program.original, "__defaults__", (value,)),
    "a keyword's default": lambda program, value: program.original.__kwdefaults__.update(offset=value),
    "a function's code": lambda program, value: setattr(
        program.original, "__code__", (lambda x, slope=1, *, offset=0: x.tanh() * slope + offset).__code__
    ),
    "a closure": lambda program, value: setattr(program.block.scale.__closure__[0], "cell_contents", value),
    "a slot": lambda program, value: setattr(program.block.slotted, "gain", value),
    "a base class's attribute": lambda program, value: setattr(program.Base, "gain", value),
    "an override in a subclass": lambda program, value: setattr(program.Processor, "gain", value),
    "an override in an instance": lambda program, value: setattr(program.block.processor, "gain", value),
    "a property": lambda program, value: setattr(program.Base, "doubled", property(lambda _: value)),
    "a method": lambda program, value: setattr(program.Processor, "__call__", lambda _, x: x * value),
    "a name that is worked out": lambda program, value: setattr(program.block.config.inner, "gain_0", value),
    "an attribute that was missing": lambda program, value: setattr(program.block, "extra", value),
    "an object's tensor, in place": lambda program, value: program.block.config.mask.fill_(value),
    "an object's tensor, replaced": lambda program, value: setattr(program.block.config, "mask", noise(32) * value),
    "a list that was replaced": replace_with_an_equal_list_and_change_that,
    "the block's class": lambda program, value: setattr(program.block, "__class__", program.Other),
    "the block's forward": lambda program, value: setattr(
        program.Block, "forward", lambda self, x, old=program.Block.forward: old(self, x) * value
    ),
    "a layer": lambda program, value: setattr(program.block, "linear", program.model.blocks[0].linear),
    "a weight": lambda program, value: program.block.linear.weight.data.mul_(value),
}


@pytest.fixture
def programs(accelerate):
    ours, twin = new_program(), new_program()
    for program in (ours, twin):
        program.original = program.activation
    return ours, twin, accelerate(ours.model)


def assert_same(ours, twin, *args, **kwargs):
    expected = twin(*args or [STATES], **kwargs)
    assert relative_error(ours(*args or [STATES], **kwargs), expected) < 1e-5
    return expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_and_the_block_stays_on_plans(programs, change):
    ours, twin, handle = programs
    before = assert_same(ours.model, twin.model)
    for program in (ours, twin):
        CHANGES[change](program, 1.5)
    assert relative_error(assert_same(ours.model, twin.model), before) > 1e-3
    assert calls_on_plans(handle) >= 4


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_between_calls(programs, seed, monkeypatch):
    monkeypatch.setattr(captures, "MAX_CAPTURES", 100)
    ours, twin, handle = programs
    generator = random.Random(seed)
    for _ in range(4):
        for change in generator.sample(sorted(CHANGES), 3):
            value = generator.choice([0.5, 1.25, 1.5])
            for program in (ours, twin):
                CHANGES[change](program, value)
        assert_same(ours.model, twin.model, noise(generator.randint(1, 3), generator.randint(2, 9), 32))
    assert calls_on_plans(handle) >= 8


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (functional, "silu", torch.tanh),
        (functional, "linear", lambda x, weight, bias, old=functional.linear: old(x, weight)),
        (torch.nn.Linear, "forward", lambda self, x: functional.linear(x, self.weight)),
        (os.environ, "TEST_GAIN", "1.5"),
    ],
)
def test_a_patch_of_the_whole_process_counts_for_as_long_as_it_lasts(programs, monkeypatch, owner, name, replacement):
    ours, twin, handle = programs
    before = assert_same(ours.model, twin.model)
    with monkeypatch.context() as patch:
        (patch.setitem if owner is os.environ else patch.setattr)(owner, name, replacement)
        assert relative_error(assert_same(ours.model, twin.model), before) > 1e-3
    assert_same(ours.model, twin.model)
    assert (calls_on_plans(handle), plan_count(handle)) == (6, 2)


def test_layers_that_differ_only_in_a_default_get_their_own_plans(accelerate):
    def make():
        model = stack_of(None)
        for index, block in enumerate(model.blocks):
            block.function = lambda block, x, index=index: x + block.linear(x) * (1 + 1e-3 * index)
        return model

    model = make()
    handle = accelerate(model)
    assert_same(model, make())
    assert (calls_on_plans(handle), plan_count(handle)) == (2, 2)


class Notes:
    shared = 0

    def __init__(self):
        self.items, self.count, self.by_name, self.ticks = [], 0, {}, itertools.count()

    @functools.cached_property
    def first(self):
        return torch.ones(32)


def count_in_a_closure(notes):
    count = 0

    def write(y):
        nonlocal count
        count += 1
        notes.count = count

    return write


WRITES = {
    "a list": lambda notes: lambda y: notes.items.append(y),
    "a list's bound method": lambda notes: functools.partial(lambda push, y: push(y), notes.items.append),
    "a dictionary": lambda notes: lambda y: notes.by_name.update(last=y),
    "a new attribute": lambda notes: lambda y: setattr(notes, "last", y),
    "a counter": lambda notes: lambda y: setattr(notes, "count", notes.count + 1),
    "a closure": count_in_a_closure,
    "an iterator": lambda notes: lambda y: next(notes.ticks),
    "a function that torch.compile would skip": lambda notes: torch.compiler.disable(lambda y: notes.items.append(1)),
    "the terminal": lambda notes: lambda y: print("called"),
    "a tensor": lambda notes: functools.partial(vars(notes).setdefault("total", torch.zeros(2, 7, 32)).add_),
}


@pytest.mark.parametrize("target", WRITES)
def test_a_block_that_writes_outside_its_results_runs_in_torch_and_no_trace_is_left(accelerate, capsys, target):
    def run(prepare):
        notes = Notes()
        write = WRITES[target](notes)

        def block_code(block, x):
            write(y := block.linear(x))
            return x + y

        model = stack_of(block_code)
        with prepare(model):
            results = [model(STATES) for _ in range(3)]
        return results, vars(notes) | {"ticks": next(notes.ticks)}, len(capsys.readouterr().out)

    def accelerated(model):
        accelerate(model)
        return pytest.warns(UserWarning, match="runs in torch, because it (changes|uses|calls)")

    torch.testing.assert_close(run(accelerated), run(lambda _: contextlib.nullcontext()), rtol=0, atol=0)


def test_a_setting_that_is_changed_and_put_back_is_no_side_effect(accelerate):
    settings = types.SimpleNamespace(gain=1.0)

    def block_code(block, x):
        usual, settings.gain = settings.gain, 0.5
        x = x + block.linear(x) * settings.gain
        settings.gain = usual
        return x + block.linear(x) * settings.gain

    model = stack_of(block_code)
    handle = accelerate(model)
    for settings.gain in (1.0, 2.0):
        assert_same(model, stack_of(block_code))
    assert calls_on_plans(handle) == 4


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_cache_that_is_filled_once_costs_one_call_in_torch(accelerate, kind):
    def make():
        cache = kind()

        def block_code(block, x):
            if "table" not in cache:
                cache["table"] = torch.arange(32) / 32
            return x + block.linear(x) * cache["table"].to(x.dtype)

        return stack_of(block_code), cache

    (model, cache), (twin, _) = make(), make()
    handle = accelerate(model, on_event=lambda _: None)
    for _ in range(2):
        assert_same(model, twin)
    assert type(cache["table"]) is torch.Tensor
    assert kind is not dict or [row.calls for row in handle.report().blocks] == [1, 3]


def test_another_threads_change_during_a_capture_is_kept_and_counts(accelerate):
    class ChangingMidway:
        checks = 0

        def is_set(self):
            self.checks += 1
            if self.checks == 8:
                settings.gain = 3.0
            return False

    def block_code(block, x):
        gain = settings.gain
        for _ in range(5):
            x = x + block.linear(x) * gain * 0.1
        return x

    settings, model = types.SimpleNamespace(gain=1.0), stack_of(block_code)
    handle = accelerate(model, cancel=ChangingMidway())
    result = model(STATES)
    assert settings.gain == 3.0 and relative_error(result, stack_of(block_code)(STATES)) < 1e-5
    assert calls_on_plans(handle) == 2


def test_a_garbage_collection_is_not_taken_for_the_blocks_code(accelerate):
    def callback(*_):
        time.perf_counter()

    model, twin = (stack_of(lambda block, x: x + block.linear(x)) for _ in "ab")
    handle, thresholds = accelerate(model), gc.get_threshold()
    gc.callbacks.append(callback)
    gc.set_threshold(20)
    try:
        assert_same(model, twin)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(callback)
    assert calls_on_plans(handle) == 2 and gc.isenabled()


def test_a_wrapper_around_an_offloaded_layer_is_seen(accelerate):
    model, twin = (cpu_offload(stack_of(lambda block, x: x + block.linear(x)), torch.device("cpu")) for _ in range(2))
    accelerate(model)
    assert_same(model, twin)
    for layer in (model.blocks[0].linear, twin.blocks[0].linear):
        layer.forward = lambda x, old=layer.forward: old(x) * 5
    with pytest.warns(UserWarning, match="its layer linear has been replaced"):
        assert_same(model, twin)


def test_a_length_that_is_put_into_text_is_fixed(accelerate):
    model, twin = (stack_of(lambda block, x: x + block.linear(x) * {"n9": 2}.get(f"n{x.shape[1]}", 1)) for _ in "ab")
    accelerate(model)
    for tokens in (7, 9):
        assert_same(model, twin, noise(2, tokens, 32))


def test_a_result_has_the_layout_that_the_block_gives_it(accelerate):
    model, twin = (stack_of(lambda block, x: block.linear(x.transpose(0, 1)).transpose(0, 1)) for _ in "ab")
    handle = accelerate(model)
    assert model(STATES).stride() == assert_same(model, twin).stride() and calls_on_plans(handle) == 4


def test_a_cache_of_results_never_holds_a_fake_tensor(accelerate):
    table = functools.cache(lambda width: torch.arange(width) / width)
    model = stack_of(lambda block, x: x + block.linear(x) * table(32))
    accelerate(model)
    with pytest.warns(UserWarning, match="it keeps the results of"):
        result = model(STATES)
    assert torch.equal(result, stack_of(lambda block, x: x + block.linear(x) * (torch.arange(32) / 32))(STATES))


def test_a_block_that_draws_from_pythons_generator_runs_in_torch(accelerate):
    def run(model):
        random.seed(1)
        return model(STATES), random.random()

    model, twin = (stack_of(lambda block, x: x + block.linear(x) * random.random()) for _ in range(2))
    accelerate(model)
    with pytest.warns(UserWarning, match="may change unseen"):
        torch.testing.assert_close(run(model), run(twin), rtol=0, atol=0)


def add_in_place(block, x, other):
    x[:, :3] += block.linear(x[:, :3])
    x *= 1 + other.tanh() * (0.1 if other is x else 0.2)
    return x


@torch.no_grad()
@pytest.mark.parametrize("other", ["apart", "the same", "a view"])
def test_arguments_keep_their_aliasing_and_their_changes(accelerate, other):
    def run(model):
        x = STATES.clone()
        assert model(x, {"apart": x.clone(), "the same": x, "a view": x[:]}[other]) is x
        return x

    model = stack_of(add_in_place)
    handle = accelerate(model)
    with pytest.warns(UserWarning, match="shares its memory") if other == "a view" else contextlib.nullcontext():
        assert relative_error(run(model), run(stack_of(add_in_place))) < 1e-5
    assert other == "a view" or calls_on_plans(handle) == 2


@torch.no_grad()
def test_an_argument_that_is_returned_is_the_callers_own(accelerate):
    model = stack_of(lambda block, x, state: (x + block.linear(x), state))
    handle = accelerate(model)
    state = {"steps": []}
    assert [block(STATES, state)[1] is state for block in model.blocks] == [True, True]
    assert calls_on_plans(handle) == 2


def test_an_integer_is_an_int_to_code_that_asks(accelerate):
    model, twin = (
        stack_of(lambda block, x, n: x + block.linear(x) * (1.001 if isinstance(n, int) else 1)) for _ in "ab"
    )
    handle = accelerate(model)
    assert_same(model, twin, STATES, 5)
    assert calls_on_plans(handle) == 2
