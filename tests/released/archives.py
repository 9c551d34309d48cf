"""The stored caches and bundles: how each was made, and how to unpack it."""

import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support.command import run
from tests.support.graphs import anonymous
from tests.support.models import CONFIGS, FLAT, write_controlnet, write_folder
from tests.support.stock import picture
from tests.support.transformers import FLUX, folder_of

HERE = Path(__file__).parent
ARCHIVES = {
    "baked": HERE / "format-1.tar.xz",
    "swappable": HERE / "format-1-swappable.tar.xz",
    "transformer": HERE / "second/transformer.tar.xz",
    "split": HERE / "second/split.tar.xz",
    "blocks": HERE / "third/blocks.tar.xz",
}
REQUEST = ("--min", 64, "--max", 128, "--gpu", "sm89", "--cache-dir", "cache")
ORDER = ("--prompt", "a cat", "--size", "96x64", "--steps", 2, "--seed", 1, "--runtime", "onnx")
SWAPPABLE_INT8 = ("--parts", "transformer", "--swappable", "--precision", "int8")
BAKED_FP8 = ("--parts", "transformer", "--precision", "fp8")
SPLIT_FP8 = ("--parts", "unet", "--swappable", "--split-weights", "--precision", "fp8")


def unpack(name, folder):
    with tarfile.open(ARCHIVES[name]) as archive:
        archive.extractall(folder, filter="data")
    return folder


def write_flat_model():
    with mock.patch.dict(CONFIGS, stored=CONFIGS["tiny"] | {"unet": CONFIGS["tiny"]["unet"] | FLAT}):
        return write_folder(Path("model"), "stored")


def round_to_fp8(folder):
    """Leave the weights with so few values that they compress well."""
    for path in list(folder.rglob("*.safetensors")):
        weights = {name: value.to(torch.float8_e5m2).to(value.dtype) for name, value in load_file(path).items()}
        path.unlink()
        save_file(weights, path, {"format": "pt"})


def make_baked():
    write_flat_model()
    run("bundle", "model", *REQUEST, "--out", "bundle")
    run("model", *REQUEST, "--swappable", "--parts", "text_encoder")
    run("pin", "model", "--cache-dir", "cache")
    run("generate", "bundle", *ORDER, "--out", "image.png")


def make_swappable():
    """Store SDXL with a ControlNet, which between them have every kind of traced network."""
    write_folder(Path("model"), "flatxl")
    write_controlnet(Path("net"), "flatxl")
    picture().save("edges.png")
    run("bundle", "model", *REQUEST, "--swappable", "--controlnet", "net", "--out", "bundle")
    run("generate", "bundle", *ORDER, "--control-image", "edges.png", "--out", "image.png")


def write_shallow_flux(folder):
    with mock.patch.dict(FLUX, num_layers=1, num_single_layers=1, num_attention_heads=1):
        return folder_of(folder, "dev").rename(folder / "model")


def make_transformer():
    """Store FLUX with a swappable plan in int8. The cache also has a baked one in fp8."""
    round_to_fp8(write_shallow_flux(Path()))
    run("bundle", "model", *REQUEST, *SWAPPABLE_INT8, "--out", "bundle")
    run("generate", "bundle", *ORDER, "--out", "image.png")
    run("generate", "model", *REQUEST, *BAKED_FP8, *ORDER, "--out", "baked.png")


def make_split():
    """Store a UNet whose plan takes its gated layers in halves, in fp8."""
    round_to_fp8(write_flat_model())
    run("bundle", "model", *REQUEST, *SPLIT_FP8, "--out", "bundle")
    run("generate", "bundle", *ORDER, "--out", "image.png")


def make_blocks():
    write_shallow_flux(Path())
    run("model", *REQUEST, "--blocks")
    run("pin", "model", "--cache-dir", "cache")


MAKERS = {"baked": make_baked, "swappable": make_swappable, "transformer": make_transformer, "split": make_split}
MAKERS["blocks"] = make_blocks


def pack(name, work):
    """Make an archive that does not exist yet."""
    work.mkdir()
    os.chdir(work)
    MAKERS[name]()
    shutil.rmtree("cache/v1/memo", ignore_errors=True)  # it describes files of this machine
    with tarfile.open(ARCHIVES[name], "x:xz", preset=9) as archive:
        for member in ("cache", *Path().glob("bundle"), *sorted(Path().glob("*.png"))):
            archive.add(member, filter=anonymous)
