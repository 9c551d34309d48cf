"""What the model node costs in a real ComfyUI: python -m tests.benchmarks.comfyui [--sections A,B] [MODEL]

unet: full-size SD 1.5. A change of LoRA leaves out the time in which ComfyUI works out the patched weights, and a step
leaves out the runtime.
blocks: our Python time for FLUX.1's larger block in each format.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests.benchmarks.build import RANGES
from tests.benchmarks.measure import Table, trt_build
from tests.comfyui.files import STOCK, single_file
from tests.comfyui.host import Node, checkout, started
from tests.support.models import lora_pairs, write_folder, write_kohya

FORMATS = ("bf16", "int8", "convrot", "plain fp8", "scaled fp8", "nvfp4")


def measure_blocks(table, work):
    base = work / "blocks"
    (base / "custom_nodes").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("comfy_blocks.py"), base / "custom_nodes")
    with started(checkout(work), base, work / "cache") as host:
        for name in FORMATS:
            result = host.run(Node("BlockCosts", name=name, checkout=str(Path(__file__).parents[2])))
            assert not result.error, result.log
            table.row(f"{name}: Python time for one plan's call", result.value, 150e-6, "us", 1)


def measure_unet(table, work, model):
    model = model or write_folder(work / "model", "sd15")
    baked = trt_build(model, *RANGES, "--parts", "unet", "--cache-dir", work / "cache", sample=False)["seconds"]
    base = work / "base"
    for folder in ("models/diffusion_models", "models/loras", "custom_nodes"):
        (base / folder).mkdir(parents=True)
    save_file(single_file("full", {"unet": STOCK["unet"]}), base / "models/diffusion_models/full.safetensors")
    shutil.copy(Path(__file__).with_name("comfy_timing.py"), base / "custom_nodes")
    fast = Node("TrtBuildModel", model=Node("UNETLoader", unet_name="full.safetensors", weight_dtype="default"))
    models = {}
    for seed, name in enumerate(("one", "other")):
        pairs = lora_pairs("sd15", seed, parts=["unet"], layers=r"attn|\.ff\.", rank=32)
        write_kohya(base / f"models/loras/{name}.safetensors", pairs)
        models[name] = Node("LoraLoaderModelOnly", model=fast, lora_name=f"{name}.safetensors", strength_model=1.0)
    with started(checkout(work), base, work / "cache") as host:
        result = host.run(Node("Timing", **models))
    assert not result.error and "in torch" not in result.log, result.log
    table.row("A rank-32 LoRA change, against a baked UNet build", result.value["change"], baked, "s", 0.05)
    table.row("Python time a step, with the loader's", result.value["step"], 200e-6, "us", 1)
    print(f"Starting to sample with unchanged weights: {result.value['same'] * 1e3:.0f} ms")


def main(work, args):
    table = Table()
    sections = {"unet": lambda: measure_unet(table, work, args.model), "blocks": lambda: measure_blocks(table, work)}
    for section in args.sections.split(","):
        sections[section]()
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?")
    parser.add_argument("--sections", default="unet,blocks")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), parser.parse_args()))
