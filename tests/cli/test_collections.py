"""A folder of models, and the help that a hurried user gets."""

import json
import os
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.models.families.registry import FAMILIES
from tests.models.test_single_files import to_single_file, write_sparse
from tests.support.command import run, run_here, run_json
from tests.support.models import lora_pairs, write_controlnet, write_kohya

RANGES = ("--min=8", "--max=1024", "--batch=2", "--gpu=sm89")


def sparse_checkpoint(path, alias="sd15"):
    stored = to_single_file(
        alias, FAMILIES[alias].networks, lambda part, name, shape: torch.empty(shape, device="meta")
    )
    return write_sparse(path, {name: list(value.shape) for name, value in stored.items()})


def test_each_file_is_named_and_the_fewest_plans_serve_them(built, shared, model, make_model, tmp_path):
    built(swappable=True)
    root = tmp_path / "models"
    for folder in ("checkpoints", "loras", "embeddings", "upscale"):
        (root / folder).mkdir(parents=True)
    shutil.copytree(model, root / "diffusers/one")
    (root / "diffusers/two").symlink_to(make_model(seed=1))
    (root / "diffusers/loop").symlink_to(root)
    shutil.copy(model / "vae/diffusion_pytorch_model.safetensors", root / "vae.safetensors")
    write_kohya(root / "loras/xl.safetensors", lora_pairs("sdxl", layers="mid_block.*attn2"))
    save_file({"emb_params": torch.ones(2, 768)}, root / "embeddings/moss.safetensors")
    torch.save({"a.weight": torch.ones(1, 1, 1, 1), "a.bias": torch.ones(1)}, root / "upscale/x4.pth")
    torch.save({"model": torch.nn.Linear(2, 2)}, root / "upscale/faces.pt")
    write_controlnet(root / "xl-edges", "tinyxl")
    (root / "checkpoints/broken.safetensors").write_text("<html>Not found</html>")
    (root / "checkpoints/notes.txt").write_text("mine")
    result = run_json(root, *RANGES, "--cache-dir", shared / "cache", status=1)
    files = {os.path.relpath(each["path"], root): (each["kind"], each["detail"]) for each in result["files"]}
    assert "a web page" in files.pop("checkpoints/broken.safetensors")[1] and files.pop("upscale/x4.pth")[0] == "other"
    assert files.pop("upscale/faces.pt")[0] == "other"
    assert "fits none of these" in files.pop("xl-edges/diffusion_pytorch_model.safetensors")[1]
    assert files == {
        "diffusers/one": ("model", "SD 1.x"),
        "diffusers/two": ("model", "SD 1.x"),
        "embeddings/moss.safetensors": ("textual inversion", ""),
        "loras/xl.safetensors": ("LoRA", "SDXL"),
        "vae.safetensors": ("VAE", ""),
    }
    assert result["counts"] == {"built": 0, "cached": 4, "failed": 0}
    (
        sparse_checkpoint(root / "checkpoints/a.safetensors"),
        sparse_checkpoint(root / "checkpoints/xl.safetensors", "sdxl"),
    )
    (root / "xl-edges").rename(tmp_path / "away")
    write_controlnet(root / "controlnet/edges")
    parts = [each["part"] for each in run_here("build", root, "sd15", *RANGES, "--dry-run")["parts"]]
    assert (parts.count("unet"), parts.count("controlnet")) == (4, 1)
    assert len(run_here("build", model, make_model(seed=1), "--baked", *RANGES, "--dry-run")["parts"]) == 6


def test_generate_runs_on_the_plans_that_were_built_for_a_folder(built, shared, make_model, tmp_path):
    built(swappable=True)
    model = shutil.copytree(make_model(seed=7), tmp_path / "models/checkpoints/mine")
    cache = ("--cache-dir", shared / "cache")
    keys = {part["key"] for part in run_json(tmp_path / "models", *RANGES, *cache)["parts"]}
    words = ("generate", model, "--prompt=a barn", "--size=32", "--steps=1", "--gpu=sm89", "--runtime=onnx", *cache)
    result = run(*words, "--out=a.png", cwd=tmp_path)
    with Image.open(tmp_path / "a.png") as image:
        assert set(json.loads(image.info["trt-build"])["engines"].values()) == keys
    assert "Cached swappable plans are used" in result.stderr and "compile" not in result.stderr
    run(*words, "--baked", "--no-build", cwd=tmp_path, status=3)

    baked = built()
    assert "swappable" not in run("generate", baked.spec.model, *words[2:], "--out=b.png", cwd=tmp_path).stderr
    with Image.open(tmp_path / "b.png") as image:
        assert json.loads(image.info["trt-build"])["engines"]["unet"] == baked["unet"].key


def test_a_miss_points_to_swappable_plans_and_a_setting_makes_them_the_default(built, shared, make_model, monkeypatch):
    built(swappable=True)
    words = (make_model(seed=7), *RANGES, "--cache-dir", shared / "cache", "--no-build")
    with pytest.raises(eb.CacheMissError, match="With --swappable, a cached plan would serve"):
        run_here("build", *words)
    monkeypatch.setenv("TRT_BUILD_SWAPPABLE", "1")
    assert all(engine["swappable"] for engine in run_here("build", *words)["engines"].values())
    with pytest.raises(eb.CacheMissError):
        run_here("build", *words, "--baked")


def test_ls_names_loras_and_doctor_the_limit_and_tokenizers(store, model, tmp_path):
    lora = write_kohya(tmp_path / "film.safetensors", lora_pairs())
    eb.ensure(eb.Spec(model, loras=[(lora, 0.8)], parts="text_encoder", gpu="sm89"))
    assert "+ film.safetensors:0.8" in run("ls").stdout
    run_here("gc", "--set-limit=5GB")
    findings = {each["subject"]: each["detail"] for each in run_here("doctor")["findings"]}
    assert findings["cache limit"].startswith("5") and findings["tokenizers"].startswith("none")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("genrate", "trt-build generate"),
        ("list", "trt-build ls"),
        ("sd1.5", "sd15"),
        ("modles/portrait", "models/portraits.ckpt"),
    ],
)
def test_a_mistyped_name_gets_a_suggestion_and_the_hub_is_not_asked(hub, tmp_path, typed, meant):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/portraits.ckpt").touch()
    assert meant in run(typed, status=2, cwd=tmp_path).stderr.partition("Did you mean")[2]
    assert hub.requests == 0


def test_a_hub_copy_is_refreshed_and_a_failure_keeps_the_old_one(hub, built, shared, model, make_model, model_copy):
    words = ("build", "owner/model", *RANGES, "--parts=text_encoder", "--cache-dir", shared / "cache")
    built()
    hub.add("owner/model", model)
    old = run_here(*words)["engines"]["text_encoder"]["key"]
    shutil.rmtree(model_copy / "text_encoder")
    hub.add("owner/model", model_copy)
    with pytest.raises(eb.InputError, match="has no text_encoder"):
        run_here(*words, "--refresh")
    hub.add("owner/model", make_model(seed=1))
    assert run_here(*words)["engines"]["text_encoder"]["key"] == old
    assert eb.refresh(eb.Spec("owner/model"))
    assert eb.explain(eb.Spec("owner/model", parts="text_encoder", batch=2, gpu="sm89"))["text_encoder"].key not in (
        old,
        None,
    )


def test_verify_checks_a_bundle(built, tmp_path):
    bundle = eb.write_bundle(built(parts="vae_encoder"), tmp_path / "bundle")
    assert run_here("verify", bundle)["damaged"] == {}
    (bundle / "vae_encoder.plan").write_bytes(b"x")
    assert list(run_json("verify", bundle, status=1)["damaged"]) == ["vae_encoder.plan"]
