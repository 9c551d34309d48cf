"""The transformer families at full size, with no download: python -m tests.benchmarks.transformers [--models A,B]"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from engine_builder.models.families.registry import FAMILIES
from tests.benchmarks.measure import Table, disk, measure, trt_build


def write_zeros(network, path):
    """A sparse file, which takes no room."""
    header, end = {}, 0
    for name, shape in network.weights().items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def load(path, quantization):
    """All that loading does on the host. With no GPU to copy to, each tensor is dropped where it would be copied."""
    from engine_builder.runtime.feed import WeightFeed
    from engine_builder.weights.files import read_index

    network = FAMILIES["flux-dev"].networks["transformer"]
    plan = SimpleNamespace(network=network, precision="bf16", quantization=quantization or None, weight_inputs=())
    runner = SimpleNamespace(gpu=None, set_weight=lambda weight, value: None)
    WeightFeed(plan, runner).load(read_index(Path(path), None).weights)


def main(work, models):
    table = Table()
    sdxl, flux = (trt_build(name, "--swappable", "--cache-dir", work / name) for name in ("sdxl", "flux-dev"))
    table.row("flux-dev --swappable, against sdxl", flux["seconds"], sdxl["seconds"], "s", 3)
    table.row("Its RAM, against the limit", flux["memory"], 4e9, "GB", 1)
    table.row("Its disk, against the limit", disk(work / "flux-dev"), 300e6, "MB", 1)
    write_zeros(FAMILIES["flux-dev"].networks["transformer"], work / "zeros.safetensors")
    for form in ("", "fp8"):
        loading = measure(sys.executable, "-m", __spec__.name, "--load", work / "zeros.safetensors", form)
        table.row(f"Host RAM to load in {form or 'bf16'}, against the limit", loading["memory"], 2e9, "GB", 1)
    for model in models:
        part = FAMILIES[model].DENOISER
        options = ("--swappable", "--static", "--parts", part, "--gpu", "sm89", "--cache-dir", work / "flux-dev")
        counted = {
            form: trt_build("inspect", model, *options, "--precision", form, sample=False)["parts"][part]
            for form in ("bf16", "fp8", "int8")[model == "sdxl" :]
        }
        for field in ("unfused_attention", "weight_copies"):
            table.none(f"{model}: {field} in {', '.join(counted)}", *(each[field] for each in counted.values()))
        whole = FAMILIES[model].networks[part].weight_bytes("bf16")
        for form in ("fp8", "int8"):
            linear, narrow = (counted[form][field] / 1e12 for field in ("linear_flops", "flops_in_8_bits"))
            table.row(f"{model}, {form}: linear FLOPs left in 16 bits", linear - narrow, linear, "T", 0.05)
            if model != "sdxl":  # its convolutions stay in 16 bits
                table.row(f"{model}, {form}: weights, against bf16", counted[form]["weight_bytes"], whole, "GB", 0.55)
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", default="flux-dev,sd35-medium,sd35-large,flux2-klein,sdxl")
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(load(*args.load) if args.load else main(Path(folder), args.models.split(",")))
