"""A Stable Diffusion model whose components come from files and folders of their own."""

import shutil

import pytest
import torch
from diffusers import UNet2DConditionModel
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.core.events import SILENT
from engine_builder.models.families.registry import FAMILIES
from engine_builder.pipelines.tokenizers import tokenizer_folders
from tests.models.test_folders import keys
from tests.models.test_single_files import full_shapes, opened, write_sparse
from tests.support.models import CONFIGS, edit_json, module_for, random_weights, weights_path, write_json

UNET = "model.diffusion_model."


@pytest.mark.parametrize("prefix", [UNET, "diffusion_model.", "", "diffusers' names"])
def test_a_unet_alone_has_its_familys_swappable_plans(tmp_path, prefix):
    if prefix == "diffusers' names":
        with torch.device("meta"):
            shapes = {
                name: list(value.shape)
                for name, value in module_for("unet", CONFIGS["sd15"]["unet"]).state_dict().items()
            }
    else:
        shapes = {name.replace(UNET, prefix): shape for name, shape in full_shapes("sd15").items() if UNET in name}
    path = write_sparse(tmp_path / "unet.safetensors", shapes)
    assert keys(path, swappable=True) == keys("sd15", swappable=True)
    assert opened(path, parts="unet").weights["unet"].keys() == FAMILIES["sd15"].networks["unet"].weights().keys()
    with pytest.raises(eb.InputError, match=r"has no text_encoder .* with --text-encoder"):
        opened(path)


def test_a_unets_shards_with_the_other_components_are_the_whole_model(make_model, tmp_path):
    model = make_model("tinyxl")
    unet = tmp_path / "unet"
    UNet2DConditionModel.from_pretrained(model / "unet").save_pretrained(unet, max_shard_size="1MB")
    shards = sorted(unet.glob("*.safetensors"))
    assert len(shards) > 1
    others = {"encoders": [model / "text_encoder_2", weights_path(model, "text_encoder")], "vae": model / "vae"}
    for name in (unet, shards[1], unet / "diffusion_pytorch_model.safetensors.index.json"):
        assert keys(name, **others) == keys(model)
    with pytest.raises(eb.InputError, match=r"takes prompts 64 wide.* --text-encoder"):
        keys(unet, swappable=True)


def test_a_unet_in_its_pipelines_folder_keeps_the_scheduler(make_model, tmp_path):
    model = shutil.copytree(make_model("tiny2"), tmp_path / "model")
    edit_json(model / "unet/config.json", _class_name="UNet2DConditionModel")
    assert opened(model / "unet", parts="unet").settings.scheduler["prediction_type"] == "v_prediction"
    assert opened(model / "unet", parts="unet").settings == opened(model).settings


def test_another_text_encoder_replaces_the_models_own(model, make_model, tmp_path):
    other = make_model(seed=1)
    expected = keys(model) | {"text_encoder": keys(other)["text_encoder"]}
    tensors = load_file(weights_path(other, "text_encoder"))
    save_file({name.removeprefix("text_model."): value for name, value in tensors.items()}, tmp_path / "a.safetensors")
    for encoder in (other / "text_encoder", tmp_path / "a.safetensors"):
        assert keys(model, encoders=[encoder]) == expected != keys(model)
    with pytest.raises(eb.InputError, match="takes prompts 768 wide, and the text encoder gives 32"):
        keys("sd15", encoders=[other / "text_encoder"], swappable=True)
    with pytest.raises(eb.InputError, match=r"is not a CLIP.* It is a VAE"):
        keys(model, encoders=[other / "vae"])


def test_a_long_clip_reads_77_tokens_with_its_first_77_positions(model, tmp_path):
    tensors = load_file(weights_path(model, "text_encoder"))
    (name,) = (name for name in tensors if "position_embedding" in name)
    save_file(tensors | {name: tensors[name].repeat(4, 1)[:248].contiguous()}, tmp_path / "long.safetensors")
    assert keys(model, encoders=[tmp_path / "long.safetensors"]) == keys(model)


def test_a_vae_of_another_size_is_the_same_as_a_file_and_as_a_folder(model, tmp_path):
    config = CONFIGS["tiny"]["vae"] | {"block_out_channels": [32, 32, 32, 64], "norm_num_groups": 32}
    write_json(tmp_path / "vae/config.json", config)
    save_file(random_weights("vae", config, 0), weights_path(tmp_path, "vae"))
    file = shutil.copy(weights_path(tmp_path, "vae"), tmp_path / "wide.safetensors")
    assert keys(model, vae=file) == keys(model, vae=tmp_path / "vae") != keys(model)


def test_a_missing_tokenizer_does_not_advise_swappable_plans(model_copy):
    shutil.rmtree(model_copy / "tokenizer")
    with pytest.raises(eb.Error, match="--tokenizer") as refusal:
        tokenizer_folders(eb.Spec(model_copy, swappable=True), opened(model_copy), SILENT)
    assert "--swappable" not in str(refusal.value)
