"""Prompts, samplers and seeds as people paste them."""

from pathlib import Path

import compel
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.generation.ignored_options import ignored_option_warnings
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.tags import resolve_prompt_tags, untagged_embedding_warnings
from engine_builder.models.families.prompts import CHUNKED_SYNTAX, PLAIN_SYNTAX, WEIGHTED_SYNTAX
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.shapes import Range
from engine_builder.models.options.sizes import Size
from engine_builder.pipelines.schedulers import check_steps, make_scheduler
from tests.generation.test_generate import as_loaded_model, make
from tests.support.command import run_here
from tests.support.generating import opened, request
from tests.support.models import lora_pairs, write_kohya
from tests.support.stock import LEAST_PSNR, arguments, psnr, stock_pipeline


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a (red:1.3) barn", [("a ", 1), ("red", 1.3), (" barn", 1)]),
        ("((a) [b]:2)", [("a", 2.2), (" ", 2), ("b", 2 / 1.1)]),
        (r"film \(1999\) :) (x", [("film (1999) :) (x", 1)]),
        ("[cat:dog:0.5] 16:9", [("[cat:dog:0.5] 16:9", 1)]),
        ("[a (b:1.5) [c]] \\[d\\]", [("a ", 1 / 1.1), ("b", 1.5 / 1.1), (" ", 1 / 1.1), ("c", 1 / 1.21), (" [d]", 1)]),
        ("a BREAK BREAKFAST", [("a ", 1), ("BREAK", 1), (" BREAKFAST", 1)]),
    ],
)
def test_weights(prompt, expected):
    assert CHUNKED_SYNTAX.parse(prompt) == [(text, pytest.approx(weight)) for text, weight in expected]


@given(st.text("ab1.:|()[]\\ ", min_size=1))
def test_literal_text_stays_as_it_is(text):
    for syntax in (CHUNKED_SYNTAX, WEIGHTED_SYNTAX, PLAIN_SYNTAX):
        assert syntax.parse(syntax.escape(text)) == [(text, 1)]


def test_brackets_may_nest_to_any_depth():
    """Work that grew as the square of the depth would take minutes here."""
    depth = 10_000
    runs = CHUNKED_SYNTAX.parse("([a " * depth + "]:1.5)" * depth)
    assert len(runs) == depth and runs[0] == ("a ", pytest.approx(1.5 / 1.1))


@pytest.mark.parametrize("prompt", ["(a:99999999)", "(a:nan)", "(a:-inf)", "(" * 2500 + "a" + ")" * 2500])
def test_a_weight_that_would_overflow_is_refused_before_any_build(prompt):
    with pytest.raises(eb.InputError, match=r"gives 'a' a weight of .*, and weights are from -100 to 100"):
        opened("sd15").check(Parameters(prompts=["b"], negative_prompt=prompt, size=Size(64, 64)))
    opened("sd15").check(Parameters(prompts=[prompt], size=Size(64, 64), literal=True))


@pytest.mark.parametrize(
    ("alias", "changes", "message"),
    [
        ("sd15", {"prompts": [":) (a:1.5)"]}, "a bracket before it has no partner"),
        ("sd15", {"prompts": ["a {red|blue} barn"]}, "'{red|blue}' in a prompt is read as plain text"),
        ("flux2-klein", {"prompts": ["(a:1.5)"]}, "this model takes no weights"),
        ("flux-dev", {"prompts": ["(a:1.5) BREAK b"]}, "'BREAK' in a prompt is read as plain text"),
        ("flux-dev", {"negative_prompt": "blur", "guidance": 3.5}, "without a --true-cfg-scale above 1"),
        ("flux-schnell", {"guidance": 3.5}, "give --true-cfg-scale 3.5"),
    ],
)
def test_what_a_family_does_not_read_is_warned_of(alias, changes, message):
    params = request(**{"prompts": ["a"], "size": Size(64, 64), "guidance": 1} | changes)
    (warning,) = ignored_option_warnings(opened(alias), params)
    assert message in warning


def test_longer_plans_draw_the_same_image_for_a_short_prompt(built):
    with built(tokens=154, exact=True).load("onnx") as loaded:
        padded = as_loaded_model(loaded)
        padded.tokens = Range(154, 154, 154)
        assert psnr(make(padded)[0], make(loaded)[0]) >= LEAST_PSNR


def test_a_weight_does_what_it_does_in_compel(built, model):
    stock = stock_pipeline(model)
    embeds = compel.CompelForSD(stock)("a (red)1.8 barn").embeds
    with built().load("onnx") as loaded:
        (image,) = make(loaded, prompts=["a (red:1.8) barn"])
        assert psnr(image, stock(**arguments(prompt=None, prompt_embeds=embeds)).images[0]) >= LEAST_PSNR
        assert psnr(image, make(loaded)[0]) < LEAST_PSNR
        (image,) = make(loaded, prompts=["a (red:1.8) barn"], literal=True)
        assert psnr(image, stock(**arguments(prompt="a (red:1.8) barn")).images[0]) >= LEAST_PSNR


def test_a_lora_tag_is_the_option(built, shared, model_copy, tmp_path):
    built(swappable=True)
    (tmp_path / "Lora/styles").mkdir(parents=True)
    lora = write_kohya(tmp_path / "Lora/styles/Film v1.5.safetensors", lora_pairs())
    words = (
        model_copy,
        "--swappable",
        "--gpu=sm89",
        "--cache-dir",
        shared / "cache",
        "--runtime=onnx",
        "--out",
        tmp_path,
    )
    words += ("--size=64", "--steps=2", "--scheduler=DPM++ 2M SDE Karras")
    (tagged,) = run_here("generate", *words, "--prompt=a barn <lora:film v1.5:0.3:0.8>", "--seed=-1")["images"]
    (given,) = run_here("generate", *words, "--prompt=a barn", f"--lora={lora}:0.8:0.3", f"--seed={tagged['seed']}")[
        "images"
    ]
    one, other = (Image.open(each["path"]) for each in (tagged, given))
    assert one.tobytes() == other.tobytes()
    assert (
        "<lora:Film v1.5:0.3:0.8>" in one.text["parameters"]
        and "DPM++ 2M SDE, Schedule type: Karras" in one.text["parameters"]
    )


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["<lora:flim_v1:1>"], "Did you mean film_v1"),
        (["<lora:ink>"], "could be any of: a/ink.pt, b/ink.pt"),
        (["<lora:film_v1:1>", "a"], "the same <lora"),
        (["<lora:film_v1:1:lbw=MIDD>"], "more than a name and two strengths"),
        (["<lora:film_v1:strong>"], "must be a number"),
        (["<lora:../film_v1>"], "in no folder"),
    ],
)
def test_a_bad_tag_is_named(tmp_path, prompts, message):
    for name in ("film_v1.safetensors", "a/ink.pt", "b/ink.pt"):
        Path(tmp_path, "loras", name).parent.mkdir(exist_ok=True)
        Path(tmp_path, "loras", name).touch()
    with pytest.raises(eb.InputError, match=message):
        resolve_prompt_tags({}, Parameters(prompts=prompts, size=Size(8, 8)), [tmp_path])


def test_a_lora_is_found_by_the_name_that_it_was_trained_under(tmp_path):
    (tmp_path / "Lora").mkdir()
    (tmp_path / "Lora/damaged.safetensors").write_text("not weights")
    for name, trained_name in {"InkStyle_v10": "sumi-e", "film": "last", "other": "film", "third": "last"}.items():
        save_file({"alpha": torch.ones(1)}, tmp_path / f"Lora/{name}.safetensors", {"ss_output_name": trained_name})

    def found(name):
        options, _ = resolve_prompt_tags({}, Parameters(prompts=[f"<lora:{name}:0.8>"], size=Size(8, 8)), [tmp_path])
        return Path(options["loras"][0].path).stem

    assert found("sumi-e") == "InkStyle_v10" and found("film") == "film"
    with pytest.raises(eb.InputError, match="could be any of"):
        found("last")


SDE = {"algorithm_type": "sde-dpmsolver++"}
SAMPLERS = {
    "DPM++ 2M Karras": ("DPMSolverMultistep", {"use_karras_sigmas": True, "algorithm_type": "dpmsolver++"}),
    "dpmpp_2m_sde_gpu": ("DPMSolverMultistep", SDE | {"use_karras_sigmas": False}),
    "DPM++ 3M SDE Exponential": ("DPMSolverMultistep", SDE | {"solver_order": 3, "use_exponential_sigmas": True}),
    "DPM++ SDE Karras": ("DPMSolverSinglestep", SDE | {"use_karras_sigmas": True}),
    "DPM2 a Karras": ("KDPM2AncestralDiscrete", {"use_karras_sigmas": True}),
    "euler_ancestral": ("EulerAncestralDiscrete", {}),
    "euler sgm_uniform": ("EulerDiscrete", {"timestep_spacing": "trailing"}),
    "euler simple": ("EulerDiscrete", {"timestep_spacing": "trailing"}),
    "PLMS": ("PNDM", {}),
    "uni_pc": ("UniPCMultistep", {}),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_samplers_by_the_names_that_uis_show(name):
    scheduler = make_scheduler(FAMILIES["sd15"].settings, name)
    assert (
        type(scheduler).__name__ == f"{SAMPLERS[name][0]}Scheduler"
        and SAMPLERS[name][1].items() <= scheduler.config.items()
    )
    check_steps(scheduler, 10)


def test_a_schedule_that_a_sampler_lacks_is_refused():
    with pytest.raises(eb.InputError, match="has no use_karras_sigmas"):
        make_scheduler(FAMILIES["sd15"].settings, "Euler a Karras")


def test_a_tag_prefers_its_own_folder_and_a_bare_embedding_is_warned_of(tmp_path):
    for name in ("checkpoints/film.safetensors", "loras/film.safetensors", "embeddings/EasyNegative.pt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    roots = [tmp_path / "checkpoints", tmp_path]

    def read(negative):
        params = Parameters(prompts=["a <LoRA:film:1>"], negative_prompt=negative, size=Size(8, 8))
        return resolve_prompt_tags({}, params, roots)

    assert [Path(each.path) for each in read("")[0]["loras"]] == [tmp_path / "loras/film.safetensors"]
    (warning,) = untagged_embedding_warnings(*read("fog, (easynegative:1.2)"), roots)
    assert "write embedding:EasyNegative" in warning
    assert (
        untagged_embedding_warnings(*read("embedding:EasyNegative"), roots)
        == untagged_embedding_warnings(*read("EasyNegativeV2"), roots)
        == []
    )
