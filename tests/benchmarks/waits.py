"""How long users wait for block plans: python -m tests.benchmarks.waits [--sections A,B] [--before CHECKOUT]

again: a second process's first call, against that of the one that captured and built.
comfyui: the same in ComfyUI, after the model's file is loaded again.
evening: the captures and builds for 18 images, after a build ahead of time.
loras: the predicted cost of an unfused LoRA of rank 32 on every layer of a full-width block.
dry-run: a first dry run of full-size Z-Image, against that of the release in ``--before``.
commands: each command and route, on a small model and on a full-size one that has no weights.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import Table, measure, trt_build
from tests.support.command import COMMAND

SECTIONS = ("again", "comfyui", "evening", "loras", "dry-run", "commands")
IMPORTS = "import torch, diffusers.pipelines.z_image.pipeline_z_image, transformers.models.qwen3.modeling_qwen3"
QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
QWEN3_4B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "layer_types": None}


def first_call(name, cache):
    """Print this process's CPU time for the first call, less that of a later one."""
    import engine_builder as eb
    from tests.support.denoisers import DENOISERS, Size, predict

    model, size = DENOISERS[name].make(), Size(1, 4, 6, prompt=7)
    predict(name, model, size)
    accelerate, seconds = eb.accelerate, []
    import onnxruntime  # noqa: F401

    started = time.process_time()
    accelerate(model, runtime="onnx", gpu="sm89", cache_dir=cache)
    for _ in range(2):
        predict(name, model, size)
        seconds.append(time.process_time() - started - sum(seconds))
    print(seconds[0] - seconds[1])


def time_again(table, work):
    for name in ("Z-Image", "FLUX.1", "Wan", "LTX-2"):
        command = (sys.executable, "-m", __spec__.name, "--first-call", name, work / "again")
        first, second = (float(measure(*command, sample=False)["out"]) for _ in range(2))
        table.row(f"{name}: a second process's first call, in CPU time", second, first, "s", 0.1)


def time_comfyui(table, work):
    import psutil

    from tests.comfyui.host import checkout, started
    from tests.comfyui.test_transformers import fast, sample, small

    with started(checkout(work), work / "base", work / "comfyui") as host:

        def seconds(model, name):
            before = sum(psutil.Process(host.process.pid).cpu_times()[:2])
            assert host.run(sample(model, name)).error is None
            return sum(psutil.Process(host.process.pid).cpu_times()[:2]) - before

        seconds(fast(small("SD 3.5")), "SD 3.5")  # This does the imports.
        for name in ("Z-Image", "Wan", "H3"):
            waits = []
            for copy in ("first", "again"):
                seconds(small(name, copy=copy), name)
                waits.append(seconds(fast(small(name, copy=copy)), name) - seconds(fast(small(name, copy=copy)), name))
            table.row(f"{name}: ComfyUI's first run after loading its file again", waits[1], waits[0], "s", 0.1)


def count_evening(table, work):
    import torch

    import engine_builder as eb
    from tests.support.blocks import Work, calls_on_plans
    from tests.support.generating import stock
    from tests.support.other_pipelines import other_folder
    from tests.support.transformers import lora_of, write_peft

    folder = other_folder(work, "z-image")
    trt_build(folder, "--opt=64", "--gpu=sm89", "--cache-dir", work / "evening", sample=False)
    pipe, waits = stock(folder, dtype=torch.bfloat16), Work()
    shapes = {name: weight.shape for name, weight in pipe.transformer.named_parameters() if "layers." in name}

    def load(name, rank, part):
        pairs = lora_of({layer: shape for layer, shape in shapes.items() if part in layer}, name, rank)
        return lambda: pipe.load_lora_weights(write_peft(work / f"{name}.safetensors", pairs), adapter_name=name)

    changes = [load("a", 4, "to_q"), lambda: pipe.set_adapters("a", 0.5), load("b", 16, "feed_forward")]
    changes += [lambda: pipe.set_adapters(["a", "b"], [1.0, 0.3]), load("c", 8, "."), pipe.disable_lora]
    changes += [pipe.enable_lora, lambda: pipe.delete_adapters("a"), pipe.fuse_lora, pipe.unfuse_lora]
    changes += [pipe.unload_lora_weights]
    handle = eb.accelerate(pipe, runtime="onnx", gpu="sm89", cache_dir=work / "evening", on_event=waits)
    for image, change in enumerate([dict] * 7 + changes):
        change()
        size = {"width": 32 + 16 * (image % 5), "height": 96 - 16 * (image % 3)}
        pipe("a barn, " * (1 + image), **size, guidance_scale=4.0 * (image % 2), num_inference_steps=2)
    assert calls_on_plans(handle)
    table.none("Builds and captures in 18 images", waits.count("compile"), waits.count("export"))


def predict_loras(table, work):
    from engine_builder.graphs.capture.capture import capture
    from engine_builder.graphs.capture.eager_work import with_eager_work
    from engine_builder.pipelines.blocks.forms import forms_of
    from engine_builder.pipelines.blocks.prediction import BlockWork
    from engine_builder.plans.cards import card_named
    from engine_builder.weights.layer_format import own_format
    from tests.benchmarks.full_width import SIZES, diffusers_call

    card = card_named("rtx4090")
    for name in SIZES:
        block, args, kwargs = diffusers_call(name)
        block.describe()
        call = block.describe_call(block.flatten(args, kwargs))
        captured = capture(call)
        axes = captured.shape_rules.fit(call.leaves).axes
        captured = with_eager_work(call, captured, axes)
        shapes = {name: shape for piece in captured.pieces for name, shape in piece.network.weights().items()}
        in_int8 = call._replace(formats={name: own_format("int8", shapes[name][1]) for name in captured.linears})
        with_lora = call._replace(lora_ranks=dict.fromkeys(captured.linears, 32))
        times = []
        for each in (call, with_lora, in_int8, with_lora._replace(widened=list(captured.linears))):
            costs = BlockWork(each, captured, axes, "SDPA")
            times.append(costs.on_plans(costs.fastest(forms_of(captured, each, axes, card), card), card).total_ms / 1e3)
        table.row(f"{name}: a block with a LoRA, predicted", times[1], times[0], "ms", 1.1)
        table.row(f"{name}: the same in `int8`, predicted", times[3], times[2], "ms", 1.1)


def full_size(work, kind, transformer, encoder):
    """Return a folder with the configs of a published model, and a small tokenizer."""
    import diffusers
    from accelerate import init_empty_weights

    from tests.support.other_pipelines import other_folder

    folder = work / f"full-{kind}"
    shutil.copytree(other_folder(work, kind), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with init_empty_weights():
        getattr(diffusers, transformer)().save_config(folder / "transformer")
    path = folder / "text_encoder/config.json"
    config = json.loads(path.read_text())
    config.get("text_config", config).update(encoder)
    path.write_text(json.dumps(config))
    return folder


def cpu_seconds(*command, **settings):
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **settings)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def time_dry_run(table, work, before):
    folder = full_size(work, "z-image", "ZImageTransformer2DModel", QWEN3_4B)
    imports = min(cpu_seconds(sys.executable, "-c", IMPORTS) for _ in range(2))
    command = (sys.executable, "-m", "engine_builder", folder, "--dry-run", "--gpu=sm89", "--cache-dir", work / "dry")
    ours, theirs = (min(cpu_seconds(*command, cwd=checkout) for _ in range(2)) - imports for checkout in (".", before))
    table.row("A first dry run of full-size Z-Image, in CPU time", ours, theirs, "s", 0.2)


def time_routes(work, model, cache, has_weights):
    from tests.support.service import Service, until

    service = Service("--models-dir", work, *cache, *["--preload", "bundle"] * has_weights)
    body = {"model": model.name, "gpu": "sm89"} | ({"opt_size": 64} if has_weights else {})
    calls = {
        "`/ready`, with `--preload`": lambda: until(lambda: service.http.get("/ready").is_success),
        "The first `POST /generate`": lambda: service.post("/generate", model="bundle", prompts=["a barn"], steps=2),
    }
    calls = (calls if has_weights else {}) | {
        "`POST /builds`, once built": lambda: service.post("/builds", **body),
        "`GET /v1/models`": lambda: service.http.get("/v1/models").raise_for_status(),
        "`GET /engines`": lambda: service.http.get("/engines").raise_for_status(),
    }
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        yield name, time.perf_counter() - started
    service.stop()


def time_commands(table, work):
    from tests.support.other_pipelines import other_folder

    encoder = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
    encoder |= {"num_key_value_heads": 4, "head_dim": 128, "layer_types": None}
    encoder |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    small = other_folder(work, "qwen-image")
    rows = {}
    for model in (small, full_size(work, "qwen-image", "QwenImageTransformer2DModel", encoder)):
        cache = ("--cache-dir", work / f"cache-{model.name}")
        request = (model, "--gpu=sm89", *(["--opt=64"] if model is small else []))
        remote = ("--remote", work / f"remote-{model.name}", "--allow-unsigned")
        commands = {
            "`--dry-run`, first": (*request, *cache, "--dry-run"),
            "A first build": (*request, *cache),
            "A build that is cached": (*request, *cache),
            "`--dry-run`, once built": (*request, *cache, "--dry-run"),
            "`why`": ("why", *request, *cache),
            "`push`": ("push", *request, *cache, *remote),
            "`pull`": ("pull", *request, "--cache-dir", work / f"other-{model.name}", *remote),
            "`inspect`": ("inspect", *request, *cache, "--card=rtx4090"),
            "`ls`": ("ls", *cache),
            "`verify`": ("verify", *cache),
            "`gc`": ("gc", *cache),
        }
        if model is small:
            drawing = ("--runtime=onnx", "--prompt=a barn", "--steps=2", "--out", work / "image.png")
            commands["`bundle`"] = ("bundle", *request, *cache, "--out", work / "bundle")
            commands["`generate`, from the bundle"] = ("generate", work / "bundle", *drawing)
        for name, words in commands.items():
            rows.setdefault(name, []).append(measure(*COMMAND, *words, sample=False)["seconds"])
        for name, seconds in time_routes(work, model, cache, has_weights=model is small):
            rows.setdefault(name, []).append(seconds)
    print("\n| Seconds | Small | Full size |\n|---|---|---|")
    for name, seconds in rows.items():
        print(f"| {name} | {' | '.join(f'{each:.2f}' for each in seconds)} |")


def main(work, args):
    os.environ["HF_HUB_OFFLINE"] = "1"
    table = Table()
    sections = {
        "again": time_again,
        "comfyui": time_comfyui,
        "evening": count_evening,
        "loras": predict_loras,
        "dry-run": lambda table, work: args.before and time_dry_run(table, work, args.before),
        "commands": time_commands,
    }
    for section in args.sections.split(","):
        sections[section](table, work)
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--sections", default=",".join(SECTIONS))
    parser.add_argument("--before", type=Path)
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(first_call(*args.first_call) if args.first_call else main(Path(folder), args))
