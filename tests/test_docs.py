import re
import shutil
from pathlib import Path

import pytest

from engine_builder import Spec
from engine_builder.cli.main import commands
from tests.support.models import lora_pairs, write_kohya

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "plugins/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_guide_for_ui_authors_runs(built, shared, model, make_model, tmp_path, monkeypatch, capsys):
    built(swappable=True)
    shutil.copytree(model, tmp_path / "models/base")
    shutil.copytree(make_model(seed=1), tmp_path / "models/portraits")
    (tmp_path / "loras").mkdir()
    write_kohya(tmp_path / "loras/film.safetensors", lora_pairs("tiny", 0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRT_BUILD_CACHE", str(shared / "cache"))
    monkeypatch.setattr("engine_builder.target.machine.PORTABLE", ("sm89",))  # the shared plans are for this one
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    names = {}
    exec("\n".join(blocks(ROOT / "docs/ui-guide.md", "python")), names)
    assert {names[name].size for name in ("image", "again", "attached")} == {(320, 256)}
    assert names["noise"].shape == names["latents"].shape
    assert "height 1536 is outside" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_options_exist(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    for line in re.findall(r"trt-build (.*)", "".join(blocks(page, "sh"))):
        name = line.split()[0] if line.split()[0] in commands.list_commands(None) else "build"
        known = {flag for option in commands.get_command(None, name).params for flag in option.opts}
        assert set(re.findall(r" (--[\w-]+)", line)) <= known, line


def test_every_field_of_a_spec_is_documented():
    text = (ROOT / "docs/library.md").read_text(encoding="utf-8")
    assert [name for name in Spec.__dataclass_fields__ if f"`{name}`" not in text] == []
