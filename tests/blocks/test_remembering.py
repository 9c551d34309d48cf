"""A capture is stored, so that a later process traces nothing. It serves only code that is as it was."""

import importlib
import json
import sys
import textwrap
import threading

import pytest
import torch

import engine_builder as eb
from engine_builder.cache.store import Store
from tests.support.blocks import Stack, Work, calls_on_plans
from tests.support.command import run, run_json, run_process
from tests.support.denoisers import DENOISERS, Size, noise, predict, relative_error
from tests.support.generating import stock
from tests.support.other_pipelines import other_folder

STATES = noise(2, 7, 32)
SOURCE = """
import torch

__version__ = "1.0"
GAIN = 2.0


def activate(states):
    return torch.relu(states)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(32, 32)
        self.shift = 0.5

    def forward(self, states):
        return states + GAIN * activate(self.linear(states) + self.shift)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Import a model's code anew, as another process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(source=SOURCE):
        (tmp_path / "some_model.py").write_text(source)
        sys.modules.pop("some_model", None)
        importlib.invalidate_caches()
        return importlib.import_module("some_model")

    yield load
    sys.modules.pop("some_model", None)


@pytest.fixture
def work_for(accelerate, tmp_path):
    """Check a model against torch, and return the stages that its first call waited for."""

    def work_for(model, **options):
        expected, work = model(STATES), Work()
        with accelerate(model, on_event=work, **{"cache_dir": tmp_path / "cache"} | options) as handle:
            assert relative_error(model(STATES), expected) < 1e-6
            assert calls_on_plans(handle) == 2
        return work

    return work_for


def test_a_later_process_traces_and_builds_nothing(accelerate, shared):
    model = DENOISERS["Z-Image"].make()
    with accelerate(model):
        predict("Z-Image", model, Size(1, 4, 6, prompt=7))
    program = f"""
        import json, engine_builder as eb
        from tests.support.denoisers import *
        model, size, events = DENOISERS["Z-Image"].make(seed=1), Size(1, 8, 6, prompt=9), []
        expected = predict("Z-Image", model, size)
        handle = eb.accelerate(
            model, runtime="onnx", gpu="sm89", cache_dir={str(shared / "cache-blocks")!r}, on_event=events.append
        )
        error = relative_error(predict("Z-Image", model, size), expected)
        started = [event.stage for event in events if event.kind == "started"]
        print(json.dumps([error, started, [row.runs_on for row in handle.report().blocks]]))
    """
    error, started, places = json.loads(run_process(textwrap.dedent(program), command=[sys.executable, "-c"]).stdout)
    assert error < 1e-4 and started == [] and set(places) == {"onnx"}


@pytest.mark.parametrize(
    ("old", "new"),
    [("torch.relu", "torch.tanh"), ("2.0", "3.0"), ("0.5", "0.25"), ("states + GAIN", "states - GAIN"), ("1.0", "1.1")],
)
def test_an_edit_or_an_upgrade_is_a_miss(load, work_for, old, new):
    assert work_for(Stack(load().Block)) == ["export", "compile"]
    assert "export" in work_for(Stack(load(SOURCE.replace(old, new)).Block))
    assert work_for(Stack(load().Block)) == []


def test_a_patch_is_a_miss_and_is_remembered_too(load, work_for):
    work_for(Stack(load().Block))
    for expected in (["export", "compile"], []):
        module = load()
        module.activate = torch.sigmoid
        assert work_for(Stack(module.Block)) == expected


def test_a_damaged_capture_is_reported_and_traced_again(load, work_for, tmp_path):
    work_for(Stack(load().Block))
    store = Store(tmp_path / "cache")
    assert "capture" in [entry["kind"] for entry in run_json("ls", "--all")["entries"]]
    (manifest,) = [each for each in store.manifests() if each.key.kind == "capture"]
    for blob in manifest.blobs.values():
        path = store.blobs / blob.name
        path.write_bytes(path.read_bytes()[::-1])
        assert "1 damaged" in run("verify", status=1).stdout
        assert work_for(Stack(load().Block)) == ["export"]
        run("verify")
    run("gc", "--max-size=0")
    assert not list(store.manifests())


def test_only_a_trusted_capture_is_pulled(accelerate, shared, tmp_path):
    folder = other_folder(shared, "qwen-image")
    run("keygen", tmp_path / "key")
    remote = tmp_path / "remote"
    options = ("--opt=32", "--gpu=sm89", "--precision=fp32", "--cache-dir", shared / "cache-blocks")
    run("push", folder, *options, "--remote", remote, "--sign-key", tmp_path / "key")

    def work_with(name, **options):
        pipe, work = stock(folder), Work()
        accelerate(pipe, cache_dir=tmp_path / name, remote=remote, build=False, on_event=work, **options)
        pipe("a barn", height=32, width=48, num_inference_steps=1, output_type="latent")
        return work

    assert work_with("trusting", trust=[tmp_path / "key.pub"]) == []
    run("keygen", tmp_path / "other")
    assert work_with("wary", trust=[tmp_path / "other.pub"]) == ["export"]


def test_prepare_gets_every_plan_and_the_report_says_what_served(accelerate, shared, tmp_path):
    pipe, work, events = stock(other_folder(shared, "z-image")), Work(), []
    arguments = {"height": 64, "width": 48, "num_inference_steps": 2, "output_type": "latent"}

    def draw(prompts, guidance):
        generator = torch.Generator().manual_seed(0)
        return pipe([*prompts], guidance_scale=guidance, **arguments, generator=generator).images  # It edits the list.

    calls = [(["a barn"], 0.0), (["a barn", "a barn in a field of red flowers, at dawn, " * 2], 4.0)]
    expected = [draw(*call) for call in calls]
    handle = accelerate(pipe, on_event=work)
    cancel = threading.Event()
    with pytest.raises(eb.CancelledError):
        handle.prepare("32x32", on_event=lambda event: cancel.set(), cancel=cancel)
    report = handle.prepare(["32x32", (64, 48)], on_event=events.append)
    fractions = [event.fraction for event in events if (event.kind, event.stage) == ("progress", "prepare")]
    assert fractions == sorted(fractions) and len(fractions) > 2
    assert all(row.keys and not row.calls for row in report.blocks)
    served = []
    for call, latents in zip(calls, expected, strict=True):
        assert relative_error(draw(*call), latents) < 1e-4
        served.append({index for index, row in enumerate(handle.report().blocks) if row.served_last_call})
    assert work == [] and all(served) and served[0] != served[1]


@pytest.mark.slow
def test_prepare_covers_a_batchs_decoding_and_raises_for_a_size_that_fails(accelerate, shared):
    pipe = stock(other_folder(shared, "z-image"))
    handle = accelerate(pipe, on_event=(work := Work()))
    handle.prepare("32x32", batch=3)
    assert sum(row.block == "Decoder" for row in handle.report().blocks) == 2
    work.clear()
    pipe("a barn", height=32, width=32, num_inference_steps=1, num_images_per_prompt=3)
    assert work == []
    with pytest.raises(ValueError, match="divisible by 16"):
        handle.prepare(["32x32", "40x40"])


@pytest.mark.parametrize("arguments", [{"sizes": "wide"}, {"sizes": 512, "batch": 0}])
def test_prepare_refuses_a_bad_request(accelerate, shared, arguments):
    with pytest.raises(eb.InputError):
        accelerate(stock(other_folder(shared, "z-image"))).prepare(**arguments)
