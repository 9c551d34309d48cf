"""Textual inversions. The right image is that of diffusers, which grows its text encoder."""

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import engine_builder as eb
from tests.generation.test_generate import make
from tests.models.test_folders import keys
from tests.models.test_single_files import opened
from tests.support.command import run_here
from tests.support.models import lora_pairs, noise, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, arguments, psnr, stock_pipeline

VECTORS = noise((3, 32), "vectors").half().float()
PROMPT = {"prompt": "a mossy barn"}


def stock_with(model, **vectors):
    stock = stock_pipeline(model)
    for suffix, each in {"": VECTORS, **vectors}.items():
        encoder = getattr(stock, f"text_encoder{suffix}")
        stock.load_textual_inversion(
            {"mossy": each}, tokenizer=getattr(stock, f"tokenizer{suffix}"), text_encoder=encoder
        )
        # With 2, transformers pools the highest id, which an added token has.
        getattr(encoder, "text_model", encoder).eos_token_id = 513
    return stock


@pytest.mark.parametrize("swappable", [False, True])
def test_each_file_draws_as_diffusers_does_with_no_build(built, model, tmp_path, swappable):
    stock = stock_with(model)
    expected = stock(**arguments(**PROMPT)).images[0]
    torch.save(
        {
            "string_to_token": {"*": torch.tensor(265)},
            "string_to_param": torch.nn.ParameterDict({"*": VECTORS}),
            "name": "x",
        },
        tmp_path / "Mossy.pt",
    )
    save_file({"emb_params": VECTORS}, tmp_path / "mossy.safetensors")
    torch.save({"Mossy": VECTORS}, tmp_path / "learned_embeds.bin")
    for file in ("Mossy.pt", "mossy.safetensors", "learned_embeds.bin"):
        assert keys(model, embeddings=[tmp_path / file]) == keys(model)
        with built(swappable=swappable, embeddings=[tmp_path / file]).load("onnx") as loaded:
            assert psnr(make(loaded, prompts=["a Mossy barn"])[0], expected) >= LEAST_PSNR
            assert bool(loaded.loader._stand_ins) != swappable
    with built(swappable=swappable).load("onnx") as loaded:
        pipe = loaded.pipeline()
        before = pipe(**arguments(prompt='a barn!"#')).images
        assert agreement(pipe, stock, **PROMPT) < LEAST_PSNR
        pipe.load_textual_inversion(tmp_path)
        assert agreement(pipe, stock, **PROMPT) >= LEAST_PSNR
        assert (pipe(**arguments(prompt="a Mossy barn")).images == pipe(**arguments(**PROMPT)).images).all()
        assert (pipe(**arguments(prompt='a barn!"#')).images == before).all()
        theirs = stock_pipeline(model)
        with loaded.attach(theirs):
            theirs.load_textual_inversion(tmp_path / "mossy.safetensors", "Mossy", theirs.tokenizer)
            assert agreement(theirs, stock, **PROMPT) >= LEAST_PSNR
        assert len(theirs.tokenizer) == 514
        if swappable:
            loaded.swap(prediction_type="epsilon")
            assert agreement(pipe, stock, **PROMPT) >= LEAST_PSNR


def test_sdxl_and_a_prompt_that_names_the_file(built, shared, make_model, tmp_path):
    model, second = make_model("tinyxl"), VECTORS.flip(1)
    (tmp_path / "embeddings").mkdir()
    save_file({"clip_l": VECTORS, "clip_g": second}, tmp_path / "embeddings/mossy.safetensors")
    built(model, swappable=True)
    words = (model, "--swappable", "--gpu=sm89", "--cache-dir", shared / "cache", "--runtime=onnx", "--out", tmp_path)
    words += ("--negative-prompt=fog", "--size=104x72", "--steps=4", "--seed=1", "--models-dir", tmp_path)
    image = Image.open(run_here("generate", *words, "--prompt=a embedding:Mossy barn")["images"][0]["path"])
    assert psnr(image, stock_with(model, _2=second)(**arguments(**PROMPT)).images[0]) >= LEAST_PSNR
    save_file({"emb_params": VECTORS}, tmp_path / "sd1.safetensors")
    with pytest.raises(eb.InputError, match=r"has vectors 32 wide.* is SDXL, and takes 32 and 32"):
        keys(model, embeddings=[tmp_path / "sd1.safetensors"])


def test_names_that_collide_are_refused_and_brackets_in_one_are_no_weight(built, model, tmp_path):
    files = {name: tmp_path / f"{name}.safetensors" for name in ("bad (1)", "style", "style_1", "inner")}
    for name, path in files.items():
        save_file({"Style" if name == "inner" else "emb_params": VECTORS}, path)
    for names in (("style_1", "style"), ("style", "style_1"), ("style", "inner")):
        with (
            pytest.raises(eb.InputError, match=r"token style_1 already|are called style"),
            built(swappable=True, embeddings=[files[name] for name in names]).load("onnx") as loaded,
        ):
            loaded.tokenizers()
    engines = built(swappable=True, embeddings=[files["bad (1)"], files["inner"]])
    with engines.load("onnx") as loaded:
        with pytest.warns(UserWarning, match="none has: inner, Style"):
            image = make(loaded, prompts=["a bad (1) barn"])[0]
        assert psnr(image, stock_with(model)(**arguments(**PROMPT)).images[0]) >= LEAST_PSNR
        checkpoint = loaded.checkpoint
        (warning,) = checkpoint.family.pipeline().prompt_warnings(checkpoint, loaded.tokenizers(), ["(bad (1):1.2)"])
        assert warning.endswith("none has: inner, Style.")


def test_the_inversions_in_a_loras_file_draw_as_they_do_in_diffusers(built, make_model, tmp_path):
    model = make_model("tinyxl")
    second = VECTORS.flip(1)
    no_change = {place: (down, up * 0) for place, (down, up) in lora_pairs("tinyxl", layers="attn2.to_q").items()}
    tensors = load_file(write_kohya(tmp_path / "plain.safetensors", no_change))
    lora = tmp_path / "lora.safetensors"
    save_file(tensors | {"bundle_emb.mossy.clip_l": VECTORS, "bundle_emb.mossy.clip_g": second}, lora)
    stock = stock_with(model, _2=second)
    with built(model, swappable=True).load("onnx") as loaded:
        pipe = loaded.pipeline()
        loaded.swap(loras=[lora])
        assert agreement(pipe, stock, **PROMPT) >= LEAST_PSNR
        loaded.swap(loras=[])
        assert "mossy" not in pipe.tokenizer.get_vocab()

    save_file({"clip_l": second, "clip_g": second.clone()}, tmp_path / "Mossy.safetensors")
    assert list(opened(model, loras=[lora], embeddings=[tmp_path / "Mossy.safetensors"]).embeddings) == ["Mossy"]
    save_file(tensors | {"bundle_emb.mossy.string_to_param.*": VECTORS}, lora)
    with pytest.warns(UserWarning, match="mossy in .* has vectors 32 wide.* as plain text"):
        assert not opened(model, loras=[lora]).embeddings
