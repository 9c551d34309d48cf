"""The key of every family, part, precision and option, through the public interface alone."""

import json
import zlib

import torch
from safetensors.torch import load_file, save_file

import engine_builder as eb
from tests.support.models import lora_pairs, write_controlnet, write_folder, write_kohya

RTX_VERSION = "1.7.1.116"
OPTIONS = [
    {},
    *({"precision": precision} for precision in ("fp16", "bf16", "fp32")),
    {"min_size": 256, "max_size": 1024, "batch": 16},
    {"min_size": "320x256", "opt_size": "768x512", "max_size": "1024x768", "tokens": 231},
    {"max_size": 2048, "batch": 64},
    {"ranges": ["256:512:768", "768:1024:1536"]},
    {"static": True, "opt_size": "696x512", "batch": 3, "tokens": 154},
    {"gpu": "sm86,sm89"},
    {"gpu": "sm75", "parts": "text_encoder,unet"},
    {"plugins": ["plugin.py"]},
    {"backend": "tensorrt"},
    {"backend": "tensorrt", "optimization_level": 5},
]
ADDITIONS = [
    {"loras": ["lora.safetensors:0.5"]},
    {"controlnets": ["net", "net"]},
    {"controlnets": ["net"], "swappable": True},
    {"vae": "vae.safetensors"},
]
SMALL = ("tiny", "tiny2", "tinyxl", "tiny-inpaint")


def with_fixed_values(path):
    """Values that follow from their names, and not from any release of torch's random numbers."""
    fixed = {
        name: ((torch.arange(value.numel()) + zlib.crc32(name.encode())) % 251 / 256).view(value.shape).half()
        for name, value in load_file(path).items()
    }
    path.unlink()
    save_file(fixed, path)


def pretend_rtx(folder):
    """For a process with this folder on its path, the builder is the recorded one, whichever is installed."""
    info = folder / f"tensorrt_rtx_cu13_bindings-{RTX_VERSION}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: tensorrt_rtx_cu13_bindings\nVersion: {RTX_VERSION}\n")


def all_keys(machine, folder, monkeypatch):
    """By request, then by part."""
    machine.install_tensorrt("11.4.0.106")
    pretend_rtx(machine.folder)
    keys = {}

    def record(label, model, options):
        parts = eb.explain(eb.Spec(model, **{"backend": "rtx", **options}))
        keys[f"{label} {json.dumps(options)}"] = {name: part.key[:16] for name, part in parts.items()}

    for kind in SMALL:
        write_folder(folder / kind / "model", kind)
        monkeypatch.chdir(folder / kind)
        write_controlnet(folder / kind / "net", kind.removesuffix("-inpaint"))
        write_kohya(folder / kind / "lora.safetensors", lora_pairs(kind))
        (folder / kind / "plugin.py").write_bytes(b"PARTS = ['unet']\ndef rewrite(graph, part): pass\n")
        for path in (folder / kind).rglob("*.safetensors"):
            with_fixed_values(path)
        vae = load_file("model/vae/diffusion_pytorch_model.safetensors")
        save_file({name: value / 2 for name, value in vae.items()}, "vae.safetensors")
        for options in OPTIONS + ([] if "inpaint" in kind else ADDITIONS):
            record(kind, "model", options)
    for alias in ("sd15", "sd21", "sdxl"):
        for options in OPTIONS:
            record(alias, alias, options | {"swappable": True})
    return keys
