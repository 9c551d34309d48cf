import ast
import re
import shlex
import shutil
from pathlib import Path

import click
import pytest
import torch

import engine_builder as eb
from engine_builder.cli.main import commands
from engine_builder.cli.recipe import read_recipe
from tests import reference
from tests.support.models import lora_pairs, write_kohya

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), ROOT / "plugins/README.md", *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_examples_of_whole_plans_run(built, shared, model, make_model, tmp_path, monkeypatch, capsys):
    built(swappable=True)
    shutil.copytree(model, tmp_path / "models/base")
    shutil.copytree(make_model(seed=1), tmp_path / "models/portraits")
    (tmp_path / "loras").mkdir()
    write_kohya(tmp_path / "loras/film.safetensors", lora_pairs("tiny", 0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRT_BUILD_CACHE", str(shared / "cache"))
    monkeypatch.setattr("engine_builder.plans.target.PORTABLE_GPUS", ("sm89",))  # the shared plans are for this one
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    names = {}
    exec("\n".join(blocks(ROOT / "docs/python.md", "python")[2:]), names)
    assert {names[name].size for name in ("image", "again", "attached")} == {(320, 256)}
    assert names["noise"].shape == names["latents"].shape
    assert "height 1536 is outside" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_sample_parses(page, tmp_path):
    for block in blocks(page, "sh"):
        for line in re.findall(r'(?m)^(?:\w+=\S+ )?trt-build ((?:"[^"]*"|\\\n|.)*)', block):
            words = shlex.split(line.replace("\\\n", " "))
            name = words.pop(0) if words[0] in commands.list_commands(None) else "build"
            command = commands.get_command(None, name)
            _, left_over, _ = command.make_parser(click.Context(command)).parse_args(words)
            assert not left_over, line
    for block in blocks(page, "python"):
        ast.parse(block)
    for block in blocks(page, "toml"):
        (tmp_path / "recipe.toml").write_text(block)
        assert read_recipe(tmp_path / "recipe.toml")


def test_the_reference_is_that_of_todays_help_and_docstrings():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.reference(), "Run: python -m tests.reference"
    assert set(eb.__all__) <= set(re.findall(r"`(\w+)[`(]", reference.reference()))


def test_the_example_of_an_own_runtime_gives_what_the_loader_gives(machine, double_cache, model, tmp_path, monkeypatch):
    from engine_builder.runtime.device import Device
    from tests.doubles import torch_cuda

    shutil.copytree(model, tmp_path / "models/base")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRT_BUILD_CACHE", str(double_cache))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda value: Device(0).allocate(value.shape, value.dtype).copy_(value))
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(torch_cuda, name))
    names = {}
    with torch_cuda.device(0):
        exec("\n".join(blocks(ROOT / "docs/dev/own-runtime.md", "python")), names)
    given = {tensor.name: names["buffers"][tensor.name] for tensor in names["engine"].inputs}
    with eb.find(names["spec"]).load("onnx") as loaded:
        assert torch.allclose(loaded["unet"](**given), names["noise"], atol=2e-3)
    names.clear()
