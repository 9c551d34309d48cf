"""Relatives of LoRA, as their trainers save them. The right weights are those that the trainer computes with."""

import lycoris
import peft
import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.weights.arrays import WeightReader
from tests.models.test_folders import keys
from tests.support.models import lora_pairs, noise, published, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, stock_pipeline
from tests.support.transformers import folder_of, ui_files
from tests.transformers.test_files import opened

KINDS = {
    "LoCon, Tucker": {"algo": "lora", "use_tucker": True},
    "DoRA by output": {"algo": "lora", "dora_wd": True, "wd_on_output": True},
    "DoRA by input": {"algo": "lora", "dora_wd": True, "wd_on_output": False},
    "LoHa": {"algo": "loha"},
    "LoHa, Tucker, DoRA": {"algo": "loha", "use_tucker": True, "dora_wd": True},
    "LoKr": {"algo": "lokr"},
    "LoKr, both factored, Tucker": {"algo": "lokr", "decompose_both": True, "use_tucker": True, "linear_dim": 1},
    "LoKr, full": {"algo": "lokr", "full_matrix": True},
    "OFT": {"algo": "diag-oft", "linear_dim": 4},
    "OFT, limited and rescaled": {"algo": "diag-oft", "constraint": 0.001, "rescaled": True},
    "BOFT": {"algo": "boft", "linear_dim": 4},
    "GLoRA": {"algo": "glora"},
    "full, with norms": {"algo": "full", "train_norm": True},
}


def stir(parameters):
    with torch.no_grad():
        for name, value in parameters:
            value += noise(value.shape, name) / 8


def trained(module, path, prefix="lycoris", merge=True, **settings):
    """Saves an adapter for the module. LyCORIS applies alpha twice as it merges LoHa and LoKr, so it is 1 for that."""
    sizes = {"linear_dim": 2, "linear_alpha": 1 + merge, "conv_dim": 2, "conv_alpha": 1 + merge, "preset": "full"}
    network = lycoris.create_lycoris(module, 1.0, **sizes | settings)
    network.apply_to()
    stir(network.named_parameters())
    tensors = {name.replace("lycoris", prefix, 1): value.clone() for name, value in network.state_dict().items()}
    save_file({name: value.contiguous() for name, value in tensors.items()}, path)
    if merge:
        network.restore()
        network.merge_to(1.0)
    return path


def check(checkpoint, part, module, before):
    read, changed = WeightReader("fp32"), 0
    theirs = {published(part, name): value for name, value in module.state_dict().items()}
    for name, weight in checkpoint.weights[part].items():
        assert torch.allclose(torch.tensor(read(name, weight)), theirs[name], atol=2e-5), name
        changed += (theirs[name] - torch.tensor(read(name, before.weights[part][name]))).abs().max() > 1e-3
    assert changed > 3


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_computes_what_it_did_in_training(model, tmp_path, kind):
    theirs, ours = (UNet2DConditionModel.from_pretrained(model / "unet").float() for _ in range(2))
    given = (noise((1, 4, 8, 8), "latents"), 500, noise((1, 77, 32), "prompt"))
    plain = theirs(*given).sample
    path = trained(theirs, tmp_path / "a.safetensors", merge=False, **KINDS[kind])
    weights = opened(model, loras=[path]).weights["unet"]
    ours.load_state_dict({name: torch.tensor(WeightReader("fp32")(name, each)) for name, each in weights.items()})
    expected = theirs(*given).sample
    assert (ours(*given).sample - expected).norm() < 1e-3 * (plain - expected).norm()
    assert len({keys(model, loras=each)["unet"] for each in ([], [path], [(path, 0.5)])}) == 3


@pytest.mark.parametrize("swappable", [False, True])
def test_they_stack_in_order_baked_and_swappable(built, model, tmp_path, swappable):
    stock = stock_pipeline(model)
    loras = [trained(stock.unet, tmp_path / f"{kind}.safetensors", **KINDS[kind]) for kind in ("LoKr", "DoRA by input")]
    assert keys(model, loras=loras) != keys(model, loras=loras[::-1])
    with built(loras=loras, swappable=swappable).load("onnx") as loaded:
        assert agreement(loaded.pipeline(), stock) >= LEAST_PSNR


@pytest.mark.parametrize("kind", ["LoKr", "DoRA by input", "OFT"])
def test_on_the_joined_layers_of_flux(shared, tmp_path, kind):
    folder = folder_of(shared, "dev")
    name = "double_blocks.0.img_attn.qkv"
    layer = torch.nn.Linear(256, 768, bias=False)
    layer.weight.data = ui_files(folder, tmp_path)["model"][f"{name}.weight"].clone()
    holder = torch.nn.ModuleDict({name.replace(".", "_"): layer})
    weights = opened(folder, loras=[trained(holder, tmp_path / "a.safetensors", "lora_unet", **KINDS[kind])]).weights
    ours = [WeightReader("fp32")("", weights["transformer"][f"transformer_blocks.0.attn.to_{k}.weight"]) for k in "qkv"]
    assert torch.allclose(torch.cat(list(map(torch.tensor, ours))), layer.weight, atol=2e-5)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_the_folder_that_peft_leaves(make_model, tmp_path, settings):
    model = make_model("tinyxl")
    pipe, merged = stock_pipeline(model), {}
    for part, layers in {"unet": ["conv1", "proj_in"], "text_encoder_2": ["q_proj", "fc1"]}.items():
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=layers, **settings)
        wrapped = peft.get_peft_model(getattr(pipe, part), config)
        stir((name, value) for name, value in wrapped.named_parameters() if "lora" in name)
        wrapped.save_pretrained(tmp_path / part)
        merged[part] = wrapped.merge_and_unload()
    for part, module in merged.items():
        check(opened(model, loras=[tmp_path]), part, module, opened(model))
        check(opened(model, loras=[tmp_path / part]), part, module, opened(model))


def test_of_the_files_that_kohya_leaves_the_last_is_taken(model, tmp_path):
    final = write_kohya(tmp_path / "film.safetensors", lora_pairs())
    write_kohya(tmp_path / "film-000002.safetensors", lora_pairs(seed=1))
    assert keys(model, loras=[tmp_path]) == keys(model, loras=[final])
    write_kohya(tmp_path / "ink.safetensors", lora_pairs(seed=2))
    with pytest.raises(eb.InputError, match=r"Name one of: film\.safetensors, ink\.safetensors"):
        keys(model, loras=[tmp_path])


def test_an_inpainting_model_takes_a_locon_on_its_first_four_channels(make_model, tmp_path):
    pairs = lora_pairs(parts=["unet"], layers="^conv_in")
    model, ((down, up),) = make_model("tiny-inpaint"), pairs.values()
    before, after = (
        torch.tensor(WeightReader("fp32")("", opened(model, loras=loras).weights["unet"]["conv_in.weight"]))
        for loras in ([], [write_kohya(tmp_path / "a.safetensors", pairs, alpha=4.0)])
    )
    change = (up.float().flatten(1) @ down.float().flatten(1)).view(-1, 4, 3, 3)
    assert torch.allclose(after - before, torch.nn.functional.pad(change, (0, 0, 0, 0, 0, 5)), atol=1e-6)
