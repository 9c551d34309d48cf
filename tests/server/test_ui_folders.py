"""A UI's folder as the service's ``--models-dir``, tried below its HTTP layer."""

import shutil

import pytest

import engine_builder as eb
from engine_builder.cli.serve import _read_recipe
from engine_builder.server.bodies import SpecBody
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.folders import unserved_folder_warnings
from engine_builder.server.policy import admit_request
from engine_builder.server.recipes import Recipe
from tests.models.test_ui_folder import comfy, installed, put  # noqa: F401
from tests.server.test_operating import image_of
from tests.support.service import configuration, generation_queue
from tests.support.stock import LEAST_PSNR, psnr
from tests.support.transformers import folder_of, lora_of, stock, write_peft
from tests.transformers.test_images import draw, engines  # noqa: F401


@pytest.fixture
def ui(comfy, tmp_path):  # noqa: F811
    """ComfyUI, whose config puts more LoRAs on another drive."""
    (comfy / "extra_model_paths.yaml").write_text("other:\n  base_path: ../drive\n  loras: styles\n")
    put(tmp_path / "drive/styles/old/Film.safetensors")
    return comfy


@pytest.mark.slow
def test_short_names_alone_draw_what_diffusers_draws(engines, ui, shared, tmp_path):  # noqa: F811
    weights = engines("dev")["transformer"].network.weights()
    theirs = stock(folder_of(shared, "dev"))
    theirs.load_lora_weights(write_peft(tmp_path / "drive/styles/old/Film.safetensors", lora_of(weights)))
    theirs.set_adapters(theirs.get_active_adapters(), 0.5)
    config = configuration(ui, allow_dir=[tmp_path / "drive"], cache_dir=shared / "cache")
    with generation_queue(config) as generate:
        result = generate(model="model", prompts=["a red barn <lora:film:0.5>"], size="80x48", seed=1, steps=3)
    assert psnr(image_of(result), draw(theirs, output_type="pil")[0]) >= LEAST_PSNR
    assert sum("the only file that fits" in note for note in result["notes"]) == 3
    assert {entry["name"]: entry["kind"] for entry in Catalogue(config).models()}["old/Film.safetensors"] == "LoRA"


def test_a_config_leads_only_where_the_operator_allows(ui, tmp_path):
    lora = tmp_path / "drive/styles/old/Film.safetensors"
    for name in ("film", str(lora), "../drive/styles/old/Film.safetensors"):
        with pytest.raises(eb.InputError, match="not inside"):
            admit_request({"model": "model", "loras": [name]}, configuration(ui))
    (warning,) = unserved_folder_warnings(configuration(ui))
    assert f"--allow-dir {lora.parents[1]}" in warning

    allowed = configuration(ui, allow_dir=[tmp_path / "drive"])
    assert admit_request({"model": "model", "loras": ["film"]}, allowed).loras[0].path == str(lora)
    assert not list(unserved_folder_warnings(allowed))
    with pytest.raises(eb.InputError, match="not inside"):
        admit_request({"model": "model", "vae": str(put(tmp_path / "beside.safetensors"))}, allowed)

    inner = configuration(ui / "models", allow_dir=[tmp_path / "drive"])
    assert admit_request({"model": "model"}, inner).tokenizer is None
    (warning,) = unserved_folder_warnings(inner)
    assert "is not read" in warning


def test_a_missing_file_is_not_taken_from_outside(ui, tmp_path):
    vae = ui / "models/vae/ae.safetensors"
    shutil.move(vae, put(tmp_path / "drive/ae.safetensors"))
    vae.symlink_to(tmp_path / "drive/ae.safetensors")
    assert admit_request({"model": "model"}, configuration(ui)).vae is None
    assert admit_request({"model": "model"}, configuration(ui, allow_dir=[tmp_path / "drive"])).vae == str(vae)


def test_an_allowed_folder_may_itself_be_a_link(ui, tmp_path):
    (tmp_path / "drive").rename(tmp_path / "disk").joinpath("styles/up").symlink_to(tmp_path)
    (tmp_path / "drive").symlink_to(tmp_path / "disk")
    config = configuration(ui, allow_dir=[tmp_path / "drive"])
    assert not list(unserved_folder_warnings(config))
    assert admit_request({"model": "model", "loras": ["film"]}, config).loras[0].path.endswith("Film.safetensors")
    put(tmp_path / "beside.safetensors")
    with pytest.raises(eb.InputError, match="not inside"):
        admit_request({"model": "model", "vae": str(tmp_path / "drive/styles/up/beside.safetensors")}, config)


def test_an_ip_adapter_brings_no_image_encoder_from_outside(ui, tmp_path):
    adapter = put(ui / "models/ipadapter/plain.safetensors")
    options = {"model": "sd15", "ip_adapter": str(adapter)}
    assert admit_request(options, configuration(ui)).ip_adapter == str(adapter)
    adapter.with_name("image_encoder").symlink_to(put(tmp_path / "drive/encoder/config.json").parent)
    with pytest.raises(eb.InputError, match=r"image_encoder beside .* symlink"):
        admit_request(options, configuration(ui))
    assert admit_request(options, configuration(ui, allow_dir=[tmp_path / "drive"])).ip_adapter == str(adapter)


def test_a_tag_learns_no_name_from_outside(tmp_path):
    put(tmp_path / "models/loras/film.safetensors").with_name("more").symlink_to(tmp_path / "private")
    put(tmp_path / "private/secret.safetensors")
    with generation_queue(configuration(tmp_path / "models")) as generate:
        with pytest.raises(eb.InputError, match="Did you mean film"):
            generate(model="sd15", prompts=["<lora:flim>"])
        with pytest.raises(eb.InputError, match="no symlink") as caught:
            generate(model="sd15", prompts=["<lora:secre>"])
    assert "secret" not in str(caught.value)


def test_a_default_value_cannot_undo_a_recipes_option_unnoticed(tmp_path):
    recipe = Recipe("fast", {"model": "sd15", "swappable": True, "vae": "mine"})
    assert recipe.apply_to(SpecBody(model="fast", vae=None).options()) == recipe.options
    config = configuration(tmp_path, recipes={"fast": recipe})
    with generation_queue(config) as generate, pytest.raises(eb.InputError, match="decides its swappable"):
        generate(model="fast", prompts=["a barn"], swappable=False)


def test_a_recipe_takes_short_names_too(ui, tmp_path):
    (tmp_path / "film.toml").write_text('model = "model"\nvae = "ae"\nlora = ["film:0.5"]')
    config = configuration(ui, recipes={"film": _read_recipe(tmp_path / "film.toml", ui, None)})
    by_hand = {"model": "model", "loras": ["film:0.5"]}
    expected = admit_request(by_hand, configuration(ui, allow_dir=[tmp_path / "drive"]))
    assert admit_request({"model": "film"}, config) == expected and len(expected.encoders) == 2
