"""A ComfyUI or A1111 folder, as it is."""

import ast
import json
import logging
import os
import re
import shutil
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.core.files import no_memo
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.tags import resolve_prompt_tags, tag_search_roots
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import Size
from engine_builder.models.ui.extra_model_paths import read_extra_model_paths
from engine_builder.models.ui.folder import UiFolder
from engine_builder.models.ui.short_names import with_full_paths, with_ui_files
from engine_builder.pipelines.bundles.write import _copy_tokenizer
from engine_builder.pipelines.tokenizers import load_tokenizers, tokenizer_folders, tokenizer_padding
from tests.comfyui import fetch
from tests.models.test_single_files import write_sparse
from tests.support.command import run, run_json
from tests.support.models import edit_json
from tests.support.stock import psnr
from tests.support.transformers import folder_of, lora_of, stock, ui_files, write_peft
from tests.transformers.test_images import FLAGS, LEAST_PSNR, draw, engines  # noqa: F401

PLACES = {"model": "diffusion_models/flux", "ae": "vae"}
EXTRA_PATHS = """
empty:
a1111:
    base_path: ../webui/
    checkpoints: models/Stable-diffusion
    loras: |
        models/Lora
        $UNEXPANDED/LyCORIS

        /absolute/loras
first:
    base_path: $DRIVE/ai
    is_default: true
    clip: encoders
home:
    base_path: ~/models
    unet: denoisers/../unets
bare:
    vae: shared/vae
"""


@pytest.fixture(scope="module")
def comfy_source(tmp_path_factory):
    """ComfyUI's own tokenizers, and the few of its modules that these tests read."""
    if not fetch.ARCHIVE.exists():
        pytest.skip("run python -m tests.fetch")
    folder = tmp_path_factory.mktemp("source")
    wanted = re.compile(r"/(sd1|t5|qwen25)_tokenizer/|/utils/extra_config.py|/text_encoders/flux.py")
    with tarfile.open(fetch.ARCHIVE) as archive:
        for member in archive:
            if member.isfile() and member.name.startswith(fetch.INSIDE) and wanted.search(member.name):
                put(folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / fetch.INSIDE


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def install(shared, root, kind):
    """Lay a small model out in ComfyUI's folders."""
    loose = put(root / "loose/empty").parent
    for name in ui_files(folder_of(shared, kind), loose):
        place = root / "models" / PLACES.get(name, "text_encoders") / f"{name}.safetensors"
        (loose / place.name).replace(put(place))
    return root


@pytest.fixture(scope="module")
def installed(shared, tmp_path_factory):
    root = install(shared, tmp_path_factory.mktemp("installed") / "ComfyUI", "dev")
    for name, place in {"tokenizer": "sd1_tokenizer", "tokenizer_2": "text_encoders/t5_tokenizer"}.items():
        shutil.copytree(folder_of(shared, "dev") / name, root / "comfy" / place)
    edit_json(root / "comfy/sd1_tokenizer/tokenizer_config.json", model_max_length=8192)  # as ComfyUI's has
    return root


@pytest.fixture
def comfy(installed, tmp_path):
    return shutil.copytree(installed, tmp_path / "ComfyUI")


def completed(folder, **options):
    events = []
    folder = folder if isinstance(folder, UiFolder) else UiFolder(folder)
    spec = eb.Spec(**with_ui_files(options, folder, no_memo, Reporter(events.append)))
    return spec, [(event.kind, event.message) for event in events]


def names(paths):
    return [Path(path).name for path in paths]


@pytest.mark.slow
def test_short_names_alone_draw_what_diffusers_draws(engines, comfy, shared, tmp_path):  # noqa: F811
    network = engines("dev")["transformer"].network
    (comfy / "extra_model_paths.yaml").write_text("other:\n  base_path: ../drive\n  loras: styles\n")
    lora = write_peft(put(tmp_path / "drive/styles/old/Film.safetensors"), lora_of(network.weights()))
    theirs = stock(folder_of(shared, "dev"))
    theirs.load_lora_weights(lora)
    theirs.set_adapters(theirs.get_active_adapters(), 0.5)
    (expected,) = draw(theirs, output_type="pil")
    words = ("model", "--lora=film:0.5", "--prompt=a red barn", "--size=80x48", "--seed=1", "--steps=3", *FLAGS)
    result = run("generate", *words, "--models-dir", comfy, "--cache-dir", shared / "cache", "--json", cwd=tmp_path)
    assert psnr(Image.open(tmp_path / json.loads(result.stdout)["images"][0]["path"]), expected) >= LEAST_PSNR
    for name in ("text_encoders/clip_l", "text_encoders/t5xxl", "vae/ae"):
        assert f"is {name}.safetensors, the only file that fits" in result.stderr


def test_other_commands_recipes_and_the_environment_take_short_names(comfy, tmp_path):
    full = [comfy / "models/diffusion_models/flux/model.safetensors", "--vae", comfy / "models/vae/ae.safetensors"]
    full += [f"--text-encoder={path}" for path in (comfy / "models/text_encoders").iterdir()]
    expected = run_json("why", *full)
    assert all(engine["key"] for engine in expected["engines"].values())
    assert run_json("why", "flux/model", env={"TRT_BUILD_MODELS": str(comfy / "models")}) == expected
    recipe = put(tmp_path / "recipes/flux.toml")
    recipe.write_text('model = "MODEL"\nvae = "ae"\ntext-encoder = ["t5xxl"]')
    assert run_json("why", "-f", recipe, "--models-dir", comfy) == expected
    several = run_json("model", "sd15", "--dry-run", "--models-dir", comfy)
    assert [row["model"] for row in several["memory"]] == [str(full[0]), "sd15"] and not several["counts"]["failed"]
    assert "Did you mean model?" in run("why", "modle", "--models-dir", comfy, status=2).stderr
    assert "is not a folder" in run("why", "sd15", "--models-dir", tmp_path / "none", status=2).stderr


def test_only_a_file_that_alone_fits_is_taken(comfy, shared, model, tmp_path):
    encoders, vaes = comfy / "models/text_encoders", comfy / "models/vae"
    (encoders / "broken.safetensors").write_text("<html>")
    (encoders / "link.safetensors").symlink_to(encoders / "clip_l.safetensors")
    files = ui_files(folder_of(shared, "dev"), tmp_path)
    for name, width in (("t5xxl", 128), ("clip_l", 64)):  # These are whole, and of another width.
        shapes = {
            key: [2 * side if side == width else side for side in value.shape] for key, value in files[name].items()
        }
        save_file({key: torch.zeros(shape) for key, shape in shapes.items()}, encoders / f"wide_{name}.safetensors")
    shutil.copy(model / "vae/diffusion_pytorch_model.safetensors", vaes / "sd15.safetensors")
    shutil.copy(vaes / "ae.safetensors", vaes / "sd3.5_vae.safetensors")
    spec, _ = completed(comfy, model="model")
    assert names([*spec.encoders, spec.vae]) == ["clip_l.safetensors", "t5xxl.safetensors", "ae.safetensors"]

    shutil.copy(encoders / "t5xxl.safetensors", encoders / "t5xxl_fp8.safetensors")
    spec, messages = completed(comfy, model="model")
    assert names(spec.encoders) == ["clip_l.safetensors"]
    (warning,) = [message for kind, message in messages if kind == "warning"]
    assert "t5xxl.safetensors, text_encoders/t5xxl_fp8.safetensors" in warning and "--text-encoder" in warning
    spec, _ = completed(comfy, model="model", encoders=["text_encoders/t5xxl_fp8.safetensors"], tokenizer="mine")
    assert names(spec.encoders) == ["t5xxl_fp8.safetensors", "clip_l.safetensors"] and spec.tokenizer == "mine"
    spec, messages = completed(comfy, model="model", parts="transformer")
    assert not (spec.encoders or spec.vae or messages)


def test_each_published_family_picks_its_own_files_from_one_folder(tmp_path):
    sd3, flux, klein = (FAMILIES[alias].networks for alias in ("sd35-medium", "flux-dev", "flux2-klein"))
    contents = {
        "unet/sd3": [sd3["transformer"]],
        "unet/flux": [flux["transformer"]],
        "unet/klein": [klein["transformer"]],
        "clip/clip_l": [sd3["text_encoder"]],
        "clip/clip_g": [sd3["text_encoder_2"]],
        "clip/t5xxl": [sd3["text_encoder_3"]],
        "clip/qwen_3_4b": [klein["text_encoder"]],
        "vae/ae": [flux["vae_decoder"], flux["vae_encoder"]],
        "vae/sd3_vae": [sd3["vae_decoder"], sd3["vae_encoder"]],
        "vae/flux2-vae": [klein["vae_decoder"], klein["vae_encoder"]],
    }
    for name, networks in contents.items():
        shapes = {key: shape for network in networks for key, shape in network.weights().items()}
        write_sparse(put(tmp_path / f"{name}.safetensors"), shapes)

    def found(model):
        spec, _ = completed(tmp_path, model=model)
        return [Path(path).stem for path in (*spec.encoders, spec.vae)]

    assert found("sd3") == ["clip_l", "clip_g", "t5xxl", "sd3_vae"]
    assert found("flux") == ["clip_l", "t5xxl", "ae"]
    assert found("klein") == ["qwen_3_4b", "flux2-vae"]
    (tmp_path / "clip/t5xxl.safetensors").unlink()
    assert found("sd3") == ["clip_l", "clip_g", "sd3_vae"]


@pytest.mark.parametrize(("alias", "own"), [("sd15", "vae-ft-mse-840000"), ("sdxl", "sdxl_vae")])
def test_sd_1_and_sdxl_do_not_take_each_others_vae(tmp_path, alias, own):
    networks = FAMILIES[alias].networks
    write_sparse(put(tmp_path / "unet/model.safetensors"), networks["unet"].weights())
    for name in ("vae-ft-mse-840000", "sdxl_vae"):
        shapes = networks["vae_decoder"].weights() | networks["vae_encoder"].weights()
        write_sparse(put(tmp_path / f"vae/{name}.safetensors"), shapes)
    assert Path(completed(tmp_path, model="model")[0].vae).stem == own
    (tmp_path / f"vae/{own}.safetensors").unlink()
    assert completed(tmp_path, model="model")[0].vae is None


def test_a1111s_folders_and_which_name_wins(tmp_path, monkeypatch):
    root = tmp_path / "webui"
    paths = ("Stable-diffusion/v1.5 mix.ckpt", "Stable-diffusion/sdxl.ckpt", "VAE/mse.vae.pt", "Lora/film.safetensors")
    paths += ("Lora/a/ink.safetensors", "Lora/b/ink.safetensors", "Lora/a/film.safetensors", "../embeddings/moss.pt")
    for path in paths:
        put(Path(os.path.normpath(root / "models" / path)))
    monkeypatch.chdir(tmp_path)
    for given in (root, root / "models"):
        options = {"model": "V1.5 mix", "vae": "mse.vae", "loras": ["film:0.8", "b\\ink"], "embeddings": "moss"}
        spec = eb.Spec(**with_full_paths(options, UiFolder(given)))
        found = [spec.model, spec.vae, *(lora.path for lora in spec.loras), *spec.embeddings]
        assert found == [os.path.normpath(root / "models" / paths[index]) for index in (0, 2, 3, 5, 7)]
        assert spec.loras[0].strength == 0.8
        params = Parameters(prompts=["embedding:moss"], size=Size(64, 64))
        tagged, _ = resolve_prompt_tags({}, params, tag_search_roots("sd15", given))
        assert tagged["embeddings"] == [found[-1]]
    folder = UiFolder(root)
    with pytest.raises(eb.InputError, match=r"could be any of Lora/a/ink.safetensors, Lora/b/ink.safetensors"):
        with_full_paths({"loras": ["ink"]}, folder)
    put(tmp_path / "mse.vae.pt")
    for options in ({"model": "sdxl"}, {"model": "owner/name"}, {"vae": "mse.vae.pt"}):  # An alias, a Hub id, a path
        assert with_full_paths(options, folder) == options


def test_extra_paths_are_those_that_comfyui_reads(comfy_source, tmp_path, monkeypatch):
    monkeypatch.setenv("DRIVE", "/mnt/big")
    monkeypatch.setenv("UNEXPANDED", "wrong")
    config = put(tmp_path / "ComfyUI/extra_model_paths.yaml")
    config.write_text(EXTRA_PATHS)
    theirs = []
    scope = {"os": os, "yaml": yaml, "logging": logging}
    scope["folder_paths"] = SimpleNamespace(add_model_folder_path=lambda *entry: theirs.append(entry))
    source = ast.parse((comfy_source / "utils/extra_config.py").read_text())
    source.body = [node for node in source.body if isinstance(node, ast.FunctionDef)]
    exec(compile(source, "extra_config.py", "exec"), scope)
    scope["load_extra_path_config"](config)
    renamed = {"clip": "text_encoders", "unet": "diffusion_models"}
    expected = [(renamed.get(kind, kind), Path(path), is_default) for kind, path, is_default in theirs]
    assert read_extra_model_paths(config) == expected and len(expected) == 7

    own, extra = put(config.parent / "models/vae/ae.sft"), put(config.parent / "shared/ae.sft")
    for is_default, winner in (("false", own), ("true", extra)):
        config.write_text(f"more:\n  is_default: {is_default}\n  vae: shared")
        assert with_full_paths({"vae": "ae"}, UiFolder(config.parent))["vae"] == str(winner)
    for text in ("a: [", "- a", "a: b", "a:\n  vae: [one, two]"):
        config.write_text(text)
        with pytest.raises(eb.InputError, match=r"extra_model_paths\.yaml"):
            with_full_paths({"vae": "ae"}, UiFolder(config.parent))


def test_a_confined_folder_finds_nothing_outside_its_bounds(comfy, tmp_path, monkeypatch):
    outside = put(tmp_path / "outside/private.safetensors").parent
    (comfy / "models/vae/ae.safetensors").rename(outside / "ae.safetensors")
    (comfy / "models/vae/flux-linked.safetensors").symlink_to(outside / "ae.safetensors")
    (comfy / "models/loras").symlink_to(outside)
    (comfy / "extra_model_paths.yaml").write_text(f"other:\n  vae: {outside}")
    monkeypatch.chdir(outside)
    for given in (comfy, comfy / "models"):
        folder = UiFolder(given, stay_inside=[given])
        spec, _ = completed(folder, model="model")
        assert len(spec.encoders) == 2 and spec.vae is None
        assert spec.tokenizer == (str(comfy / "comfy") if given == comfy else None)
        for name in ("private", "flux-linked", "loras/private.safetensors", "../../outside/ae.safetensors"):
            spec, _ = completed(folder, model="sd15", vae=name, loras=[name])
            assert (spec.vae, spec.loras[0].path) == (name, name)
    spec, _ = completed(UiFolder(comfy, stay_inside=[comfy, outside]), model="model")
    assert os.path.realpath(spec.vae) == str(outside / "ae.safetensors")


def test_comfyuis_own_tokenizers_act_as_the_models_do(comfy_source, tmp_path):
    def load(alias):
        spec, checkpoint = eb.Spec(alias, tokenizer=comfy_source), FAMILIES[alias].published(alias)
        return spec, checkpoint, load_tokenizers(spec, checkpoint, DISCARD)

    *_, tokenizers = load("sd35-medium")
    text = "a photo of a cat"
    ids = [49406, 320, 1125, 539, 320, 2368, 49407]  # These are the ids in the examples of OpenAI's CLIP.
    assert tokenizers["tokenizer"](text, padding="max_length").input_ids == ids + [49407] * 70
    assert tokenizers["tokenizer_2"](text, padding="max_length").input_ids == ids + [0] * 70
    assert tokenizers["tokenizer_3"]("Hello world").input_ids == [8774, 296, 1]  # as in T5's documentation

    spec, checkpoint, tokenizers = load("flux2-klein")
    klein_source = (comfy_source / "comfy/text_encoders/flux.py").read_text().partition("class KleinTokenizer")[2]
    template = ast.literal_eval(re.search(r"llama_template = (\".*\")", klein_source)[1])
    folder = tokenizer_folders(spec, checkpoint, DISCARD)["tokenizer"]
    _copy_tokenizer(folder, tmp_path / "bundled", tokenizer_padding("tokenizer", spec, checkpoint))
    for tokenizer in (tokenizers["tokenizer"], checkpoint.family.pipeline().load_tokenizer(tmp_path / "bundled", {})):
        chat = [{"role": "user", "content": text}]
        wrapped = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        assert wrapped == template.format(text)
