"""Folders as people have them give one key, and broken ones give one clear message."""

import json
import re
import shutil

import pytest
import torch
from diffusers import StableDiffusionPipeline
from safetensors.torch import load_file, save_file

import engine_builder as eb
from tests.support.models import edit_json, edit_weights, weights_path

NAMES = ("text_encoder", "unet", "vae")


def keys(model, **options):
    return {part: explanation.key for part, explanation in eb.explain(eb.Spec(model, **options)).items()}


def as_fp32(folder):
    for name in NAMES:
        edit_weights(folder, name, lambda weights: {key: value.float() for key, value in weights.items()})


def as_variant(folder):
    for name in NAMES:
        weights_path(folder, name).rename(weights_path(folder, name).with_suffix(".fp16.safetensors"))


def as_bin(folder):
    for name in NAMES:
        path = weights_path(folder, name)
        weights = {
            k: v.contiguous(memory_format=torch.channels_last) if v.dim() == 4 else torch.cat([v, v])[len(v) :]
            for k, v in load_file(path).items()
        }
        torch.save(weights, path.with_name("pytorch_model.bin" if name == "text_encoder" else f"{path.stem}.bin"))
        path.unlink()


def as_symlinks(folder):
    for index, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(folder.parent / f"blob{index}"))


def with_old_names(folder):
    def rename(key):
        return (
            key.replace("to_q", "query")
            .replace("to_k", "key")
            .replace("to_v", "value")
            .replace("to_out.0", "proj_attn")
        )

    edit_weights(folder, "vae", lambda weights: {rename(key): value for key, value in weights.items()})
    edit_weights(
        folder, "text_encoder", lambda weights: weights | {"text_model.embeddings.position_ids": torch.arange(77)[None]}
    )


def saved_again(folder, **options):
    pipe = StableDiffusionPipeline.from_pretrained(folder)
    shutil.rmtree(folder)
    pipe.save_pretrained(folder, max_shard_size="100KB", **options)
    assert list(folder.glob("unet/*index*"))


def saved_again_as_variant(folder):
    saved_again(folder, variant="fp16")


def from_notepad(folder):
    for path in folder.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "repack",
    [as_fp32, as_variant, as_bin, as_symlinks, with_old_names, saved_again, saved_again_as_variant, from_notepad],
)
def test_a_repacked_and_renamed_copy_has_the_same_keys(model, model_copy, repack):
    repack(model_copy)
    assert keys(model_copy) == keys(model)


def test_bf16_weights_are_their_values(model, model_copy):
    edit_weights(model_copy, "unet", lambda weights: {key: value.bfloat16() for key, value in weights.items()})
    assert keys(model_copy, precision="bf16") == keys(model, precision="bf16")
    assert keys(model_copy)["unet"] != keys(model)["unet"]


def test_another_fine_tune_shares_the_vae_and_every_swappable_plan(model, make_model):
    ours, theirs = keys(model), keys(make_model(seed=1))
    assert [part for part in ours if ours[part] == theirs[part]] == ["vae_decoder", "vae_encoder"]
    assert keys(model, swappable=True) == keys(make_model(seed=1), swappable=True)


class Payload:
    def __reduce__(self):
        return print, ("ran code",)


def replace_with_pickle(path, contents):
    path.unlink()
    torch.save(contents, path.with_suffix(".bin"))
    return path.with_suffix(".bin")


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def change(path, **tensors):
    weights = {key: value.clone() for key, value in load_file(path).items()} | {
        f"conv_in.{key}": value for key, value in tensors.items()
    }
    save_file({key: value for key, value in weights.items() if value is not None}, path)


BROKEN = {
    "has no weights": lambda path: path.unlink(),
    "is cut off: it has": lambda path: cut(path, -100),
    "is cut off: it has 500 of": lambda path: cut(path, 500),
    "empty or cut off": lambda path: cut(path, 0),
    "git lfs pull": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "a web page": lambda path: path.write_text("<!DOCTYPE html><title>Log in</title>"),
    "the limit is 16000000": lambda path: path.write_bytes((2**40).to_bytes(8, "little") + b"{}"),
    "damaged header": lambda path: path.write_bytes((4).to_bytes(8, "little") + b"{]]]"),
    "lacks the tensor conv_in.bias": lambda path: change(path, bias=None),
    "conv_in.bias has shape [3], and its architecture needs [32]": lambda path: change(path, bias=torch.zeros(3)),
    "has type I8": lambda path: change(path, bias=torch.zeros(32, dtype=torch.int8)),
    "too large for fp16": lambda path: change(path, bias=torch.full((32,), 1e6)),
    "can run code": lambda path: replace_with_pickle(path, {"a": Payload()}),
    "cut off or damaged": lambda path: cut(replace_with_pickle(path, {"a": torch.zeros(9)}), -50),
    "is not valid JSON": lambda path: cut(path.with_name("config.json"), 20),
    "class_embed_type = 'timestep' is not supported": lambda path: edit_json(
        path.with_name("config.json"), class_embed_type="timestep"
    ),
    "layers_per_block": lambda path: edit_json(path.with_name("config.json"), layers_per_block=10**9),
    "is a FluxPipeline whose parts are not supported": lambda path: edit_json(
        path.parents[1] / "model_index.json", _class_name="FluxPipeline", unet=None
    ),
    "no model_index.json": lambda path: (path.parents[1] / "model_index.json").unlink(),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_folder_is_refused_with_nothing_written(model_copy, tmp_path, capfd, message):
    BROKEN[message](weights_path(model_copy, "unet"))
    with pytest.raises(eb.InputError, match=re.escape(message)):
        eb.ensure(eb.Spec(model_copy))
    assert not (tmp_path / "cache").exists()
    assert capfd.readouterr() == ("", "")
