"""Single files. The names are checked against diffusers' converters, and recognition on full-size sparse files."""

import json
import math
import sys
import types

import numpy as np
import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.core.files import no_memo
from engine_builder.models.families.common.key_names import open_clip_name, vae_name
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name, part_weights
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.open import open_checkpoint
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.files import read_index
from tests.models.test_folders import keys
from tests.support.command import run
from tests.support.models import (
    CONFIGS,
    controlnet_config,
    lora_pairs,
    module_for,
    noise,
    weights_path,
    write_controlnet,
    write_kohya,
)

PREFIXES = {
    "sd15": {"text_encoder": "cond_stage_model.transformer."},
    "sd21": {"text_encoder": "cond_stage_model.model."},
    "sdxl": {
        "text_encoder": "conditioner.embedders.0.transformer.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
}


def to_single_file(alias, networks, tensor):
    """``tensor(part, name, shape)`` gives each weight."""
    stored = {}
    for part, network in networks.items():
        for name, shape in network.weights().items():
            value = tensor(part, name, shape)
            if part == "unet":
                stored[f"model.diffusion_model.{denoiser_name(name, network)}"] = value
            elif part.startswith("vae"):
                stored[f"first_stage_model.{vae_name(name, network)}"] = (
                    value[..., None, None] if len(shape) == 2 else value
                )
            elif (prefix := PREFIXES[alias][part]).endswith("transformer."):
                stored[prefix + name] = value
            elif name == "text_projection.weight":
                stored[prefix + "text_projection"] = value.T.contiguous()
            else:
                key = prefix + open_clip_name(name)[0]
                stored[key] = torch.cat([stored[key], value]) if key in stored else value
    return stored


def write_sparse(path, shapes, metadata=None):
    header, end = {"__metadata__": metadata or {}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    data = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(data).to_bytes(8, "little") + data)
        file.truncate(file.tell() + end)
    return path


def full_shapes(alias, channels=4):
    networks = {**FAMILIES[alias].networks, "unet": replace(FAMILIES[alias].networks["unet"], in_channels=channels)}
    stored = to_single_file(alias, networks, lambda part, name, shape: torch.empty(shape, device="meta"))
    return {name: list(value.shape) for name, value in stored.items()}


def opened(model, **options):
    return open_checkpoint(eb.Spec(model, **options), no_memo, with_weights=True, download=False)


@pytest.mark.parametrize("alias", PREFIXES)
def test_diffusers_converts_our_names_back(alias):
    networks = FAMILIES[alias].networks
    given = {
        (part, name): torch.empty(shape, device="meta")
        for part, network in networks.items()
        for name, shape in network.weights().items()
    }
    stored = to_single_file(alias, networks, lambda part, name, shape: given[part, name])
    with torch.device("meta"):
        unet, vae = (module_for(name, CONFIGS[alias][name]).config for name in ("unet", "vae"))
    converted = converters.convert_ldm_unet_checkpoint(dict(stored), unet) | converters.convert_ldm_vae_checkpoint(
        dict(stored), vae
    )
    for (part, name), value in given.items():
        if not part.startswith("text"):
            assert converted[name] is value or converted[name]._base is value, name


@pytest.mark.parametrize(("alias", "part"), [("sd21", "text_encoder"), ("sdxl", "text_encoder_2")])
def test_open_clip_is_read_as_diffusers_converts_it(tmp_path, alias, part):
    network = replace(FAMILIES[alias].networks[part], hidden_size=8, intermediate_size=16, num_hidden_layers=2)
    network = replace(network, vocab_size=9, projection_dim=network.projection_dim and 8)
    stored = to_single_file(alias, {part: network}, lambda part, name, shape: noise(shape, name))
    save_file(stored, tmp_path / "a.safetensors")
    theirs = converters.convert_open_clip_checkpoint(
        types.SimpleNamespace(config=network), stored, PREFIXES[alias][part]
    )
    ours = part_weights(part, network, read_index(tmp_path / "a.safetensors", no_memo).weights, True)
    assert ours.keys() == theirs.keys() == network.weights().keys()
    assert all(np.array_equal(WeightReader("fp32")(name, ours[name]), theirs[name]) for name in ours)


def test_diffusers_converts_our_controlnet_names_back():
    network = ControlNet.like(FAMILIES["sd15"].networks["unet"])
    with torch.device("meta"):
        module = module_for("controlnet", controlnet_config("sd15"))
    assert {name: tuple(value.shape) for name, value in module.state_dict().items()} == network.weights()
    stored = {f"control_model.{denoiser_name(name, network)}": name for name in network.weights()}
    assert converters.convert_controlnet_checkpoint(stored, module.config) == {name: name for name in network.weights()}


@pytest.mark.filterwarnings("ignore:.*does not say what it predicts")
@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize("alias", PREFIXES)
def test_the_family_is_recognized_from_the_tensors(tmp_path, alias, channels):
    path = write_sparse(tmp_path / "any name.safetensors", full_shapes(alias, channels) | {"model_ema.decay": []})
    checkpoint = opened(path)
    assert (checkpoint.family.alias, checkpoint.networks["unet"].in_channels) == (alias, channels)
    assert checkpoint.settings.scheduler["prediction_type"] == (
        "v_prediction" if (alias, channels) == ("sd21", 4) else "epsilon"
    )
    assert (keys(path, swappable=True) == keys(alias, swappable=True)) == (channels == 4)


@pytest.mark.parametrize(
    ("extra", "metadata", "option", "expected"),
    [
        ({"v_pred": [0]}, {}, None, "v_prediction"),
        ({"v_pred": [0]}, {}, "epsilon", "epsilon"),
        ({}, {"modelspec.prediction_type": "epsilon"}, "v_prediction", "v_prediction"),
        ({}, {"modelspec.predict_key": "v"}, None, "v_prediction"),
        ({}, {"modelspec.prediction_type": "v"}, None, "v_prediction"),
        ({}, {}, "v_prediction", "v_prediction"),
    ],
)
def test_the_option_and_then_the_file_say_what_is_predicted(tmp_path, extra, metadata, option, expected):
    path = write_sparse(tmp_path / "a.safetensors", full_shapes("sd15") | extra, metadata)
    assert opened(path, prediction_type=option).settings.scheduler["prediction_type"] == expected


@pytest.mark.parametrize(("alias", "kind"), [("sd15", "tiny"), ("sd21", "tiny2"), ("sdxl", "tinyxl")])
@pytest.mark.filterwarnings("ignore:.*does not say what it predicts")
def test_a_single_file_has_its_folders_keys(small_single_file, tmp_path, monkeypatch, alias, kind):
    folder, stored = small_single_file(alias, kind)
    save_file(stored, tmp_path / "pruned.safetensors")
    module = types.ModuleType("pytorch_lightning.callbacks.model_checkpoint")
    module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", module.__name__):
            patch.setitem(sys.modules, name, module)
        unpruned = {name: value.float() for name, value in stored.items()} | {"model_ema.x": torch.ones(3)}
        torch.save(
            {"state_dict": unpruned, "global_step": 9, "callbacks": {module.ModelCheckpoint: {}}},
            tmp_path / "full.ckpt",
        )
    assert keys(tmp_path / "pruned.safetensors") == keys(tmp_path / "full.ckpt") == keys(folder)


def test_a_single_file_builds_with_no_tokenizer_and_generates_with_one(small_single_file, shared, tmp_path, hub):
    folder, stored = small_single_file("sd15", "tiny")
    save_file(stored, tmp_path / "a.safetensors")

    def loaded(**options):
        return eb.ensure(
            eb.Spec(tmp_path / "a.safetensors", parts="vae_encoder", gpu="sm89", **options), shared / "cache"
        ).load("onnx")

    with pytest.raises(eb.Error, match="--tokenizer"):
        loaded().pipeline()
    expected = loaded(tokenizer=folder / "tokenizer").pipeline().tokenizer("a!").input_ids
    hub.add(FAMILIES["sd15"].repository, folder)
    assert loaded().pipeline().tokenizer("a!").input_ids == expected
    assert not [name for name in hub.downloads if "safetensors" in name]


def test_a_vae_or_controlnet_is_the_same_in_any_form(model, model_copy, tmp_path):
    vae, network = (
        {name: value * 2 for name, value in load_file(weights_path(model, "vae")).items()},
        opened(model).networks["vae_decoder"],
    )
    save_file(vae, weights_path(model_copy, "vae"))
    torch.save(
        {
            "state_dict": {
                vae_name(name, network): value[..., None, None] if value.dim() == 2 else value
                for name, value in vae.items()
            }
        },
        tmp_path / "a.vae.pt",
    )
    for source in (model_copy, model_copy / "vae", weights_path(model_copy, "vae"), tmp_path / "a.vae.pt"):
        assert keys(model, vae=source) == keys(model_copy) != keys(model)
    folder = write_controlnet(tmp_path / "canny")
    file, network = (
        folder / "diffusion_pytorch_model.safetensors",
        opened(model, controlnets=[folder]).networks["controlnet"],
    )
    torch.save(
        {f"control_model.{denoiser_name(name, network)}": value for name, value in load_file(file).items()},
        tmp_path / "canny.pth",
    )
    assert (
        keys(model, controlnets=[folder])
        == keys(model, controlnets=[file])
        == keys(model, controlnets=[tmp_path / "canny.pth"])
    )
    with pytest.raises(eb.InputError, match="given with --vae, but it is a ControlNet"):
        keys(model, vae=tmp_path / "canny.pth")


NOT_MODELS = {
    "is a LoRA. Give it with --lora": lambda path: write_kohya(path, lora_pairs()),
    "is a transformer that is neither FLUX nor SD3": lambda path: write_sparse(
        path, {"model.diffusion_model.double_blocks.0.img_attn.qkv.weight": [2]}
    ),
    "or that lacks its first layers": lambda path: write_sparse(
        path, {"model.diffusion_model.joint_blocks.0.x.weight": [2]}
    ),
    "is a VAE": lambda path: write_sparse(path, {"decoder.conv_in.weight": [2]}),
    "not a part of any Stable Diffusion model": lambda path: write_sparse(path, {"lm_head.weight": [2]}),
    "5 input channels": lambda path: write_sparse(path, full_shapes("sd21", 5)),
    "it is a PNG image": lambda path: path.write_bytes(b"\x89PNG" + bytes(99)),
}


@pytest.mark.parametrize("message", NOT_MODELS)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, message):
    NOT_MODELS[message](tmp_path / "a.safetensors")
    assert message in run(tmp_path / "a.safetensors", status=2).stderr
