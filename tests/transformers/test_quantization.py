"""fp8 and int8, in real plans."""

import pytest
import torch
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.diagnostics.numerics import compare_with_torch
from engine_builder.runtime.reference import example_inputs
from engine_builder.weights.layer_format import LayerFormat
from engine_builder.weights.quantize import quantize_rows
from tests.support.command import run_here
from tests.support.transformers import folder_of, lora_of, ui_files, write_peft
from tests.transformers.test_files import opened

SIZES = {"min_size": 16, "opt_size": 64, "max_size": 256}
AXES = {"batch": 2, "width": 80, "height": 48, "tokens": 90}


def result(loaded, part="transformer"):
    engine = loaded[part].engine
    return loaded[part](**example_inputs(engine.network, engine.precision, AXES, loaded.device)).float()


def error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize(("precision", "most"), [("fp8", 0.06), ("int8", 0.02)])
@pytest.mark.slow
def test_baked_and_swappable_agree_and_a_swap_is_exact(built, shared, tmp_path, precision, most):
    folder, options = folder_of(shared, "dev"), SIZES | {"parts": "transformer", "precision": precision}
    engines = built(folder, **options, swappable=True)
    lora = write_peft(tmp_path / "lora.safetensors", lora_of(engines["transformer"].network.weights()))
    with engines.load("onnx") as loaded:
        plain = result(loaded)
        loaded.swap(loras=[lora])
        (checked,) = compare_with_torch(loaded)
        assert checked.precision == precision and checked.ok and most / 10 < checked.relative_error < most
        changed = result(loaded)
        loaded.swap(loras=[])
        assert torch.equal(result(loaded), plain) and error(changed, plain) > 0.2
    baked = built(folder, **options, loras=[lora])
    stored = baked["transformer"].size - engines["transformer"].size  # both hold about the same kernels
    assert stored < 0.6 * baked["transformer"].network.weight_bytes("bf16")
    with baked.load("onnx") as loaded:
        assert error(result(loaded), changed) < most / 10


@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"precision": "int8", "split_weights": True}], ids=str)
def test_sdxl(built, make_model, options):
    with built(make_model("flatxl"), swappable=True, parts="unet", **options).load("onnx") as loaded:
        assert any(each.form for each in loaded["unet"].engine.weight_inputs)
        (checked,) = compare_with_torch(loaded)
        assert checked.ok and checked.relative_error > 1e-3


@pytest.mark.parametrize("scaled", [False, True])
def test_an_fp8_file_keeps_its_values(shared, tmp_path, scaled):
    tensors = {}
    for name, value in ui_files(folder_of(shared, "dev"), tmp_path)["model"].items():
        scale = value.abs().max() / 448 if scaled and value.ndim == 2 else None
        tensors[name] = (value / (scale or 1)).to(torch.float8_e4m3fn)
        tensors |= {name.replace("weight", "scale_weight"): scale} if scale else {}
    save_file(tensors | {"scaled_fp8": torch.zeros(0)} if scaled else tensors, tmp_path / "fp8.safetensors")
    checkpoint = opened(tmp_path / "fp8.safetensors", parts="transformer")
    weight = checkpoint.weights["transformer"]["transformer_blocks.1.attn.to_k.weight"]
    values, scales = quantize_rows("k", weight, LayerFormat("fp8"))
    layer = "double_blocks.1.img_attn.qkv"
    expected = tensors[f"{layer}.weight"].float()[256:512] * tensors.get(f"{layer}.scale_weight", 1)
    assert torch.equal(values.float() * scales[:, None], expected) and not checkpoint.warnings


@pytest.mark.slow
def test_the_kernels_are_in_8_bits_and_none_expands_a_weight(shared):
    words = ("--parts=transformer", "--gpu=sm89", "--swappable", "--static", "--precision=fp8", "--against=int8,baked")
    counted = run_here("inspect", folder_of(shared, "dev"), *words)
    fp8, int8 = counted["parts"]["transformer"], counted["against"]["transformer"]
    for each in (fp8, int8):
        assert 0.95 < each["flops_in_8_bits"] / fp8["linear_flops"] < 1  # In int8, the rotations are products too.
        assert (each["fused_attention"], each["unfused_attention"], each["weight_copies"]) == (4, 0, 0)


def test_a_model_with_nothing_to_quantize_says_so(model):
    with pytest.warns(UserWarning, match="--precision int8 is for the unet"):
        eb.explain(eb.Spec(model, precision="int8", parts="vae_decoder", gpu="sm89"))
