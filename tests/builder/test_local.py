import json
import shutil

import pytest

from engine_builder import InputError
from engine_builder.cache.inventory import inventory
from engine_builder.cli.recipe import read_recipe
from engine_builder.matrix.combinations import expand_matrix
from tests.support.command import run, run_json
from tests.support.models import weights_path


def recipe(folder, text):
    (folder / "matrix.toml").write_text(text, encoding="utf-8")
    return folder / "matrix.toml"


def test_lists_multiply_into_distinct_parts(tmp_path):
    lists = 'models = ["sd15", "sd21", "sd15"]\nranges = [512, ["256:512:768", "768:1024"]]\n'
    path = recipe(
        tmp_path, f'swappable = true\n[matrix]\n{lists}precisions = ["fp16", "fp32"]\ntargets = ["sm86", "rtx"]'
    )
    parts = [row["part"] for row in run_json("-f", path, "--dry-run")["parts"]]
    # Both families have one VAE, and a text encoder has no size.
    assert [parts.count(part) for part in ("unet", "vae_decoder", "text_encoder")] == [16, 8, 8]
    typed = run_json("sd21", "-f", path, "--gpu", "sm89", "--max", 512, "--precision", "bf16", "--no-build", status=3)
    assert typed["counts"]["missing"] == 4 and {row["target"] for row in typed["parts"]} == {"sm89"}
    assert "is a matrix" in run("why", "-f", path, status=2).stderr
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('models = ["sd15"]', r"below a line that says \[matrix\]"),
        ('[matrix]\nmodels = "sd15"', "must be a list"),
        ('batch = "4"\n[matrix]\nmodels = ["sd15"]', "Leave out the quotes"),
        ('[matrix]\nmodels =\u00a0["sd15"]', "non-breaking space"),
        ("[matrix]\nmodels = []", "at least one"),
        ('[matrix]\nmodels = ["sd15"]\nbatch = 2', "go above that line"),
        ('max = 512\n[matrix]\nmodels = ["sd15"]\nranges = [512]', "leave out max"),
        ('[matrix]\nmodels = ["sd15"]\ntargets = ["A100"]', "tensorrt:A100"),
        ('[matrix]\nmodels = ["sd15"]\nranges = ["512", "500"]', "multiple of 8"),
        ('[matrix]\nmodels = ["sd15"]\nranges = [[256, 512, 768]]', "ambiguous"),
        ('[matrix]\nmodels = ["sd15", 3]', "a name or a path"),
        (f"[matrix]\nmodels = {['sd15'] * 300}\nranges = {[512] * 300}", "limit is 50,000"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_matrix_is_refused_whole(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        expand_matrix(read_recipe(recipe(tmp_path, text)))


def test_typed_sizes_win_over_a_recipes_ranges(tmp_path):
    path = recipe(tmp_path, 'swappable = true\nrange = ["256:512"]\n[matrix]\nmodels = ["sd15"]')
    assert "width 256..640" in run_json("-f", path, "--max", 640, "--dry-run")["parts"][-1]["ranges"][0]


def test_one_failure_stops_nothing_and_what_exists_is_skipped(store, model, make_model, tmp_path):
    for name, source in {"a": model, "copy of a": model, "b": make_model(seed=1), "cut": model}.items():
        shutil.copytree(source, tmp_path / name)
    weights_path(tmp_path / "cut", "text_encoder").write_bytes(b"")
    models = json.dumps(["a", "cut", "copy of a", "./missing", "b"])
    path = recipe(tmp_path, f'parts = "text_encoder"\n[matrix]\nmodels = {models}\ntargets = ["sm89", "tensorrt:A100"]')
    table = run("-f", path, status=1).stdout
    assert "2 built, 0 cached, 7 failed." in table and "a and 1 more" in table and "needs --ray" in table
    assert len([item for item in inventory(store) if item.manifest.key.kind == "plan"]) == 2

    good = recipe(tmp_path, 'parts = "text_encoder"\ngpu = "sm89"\nremote = "far"\n[matrix]\nmodels = ["a", "b"]')
    run("keygen", tmp_path / "key")
    assert run_json("push", "-f", good, "--sign-key", tmp_path / "key")["counts"]["cached"] == 2
    elsewhere = ("-f", good, "--trust", tmp_path / "key.pub", "--cache-dir", tmp_path / "second")
    assert run_json(*elsewhere)["counts"] == {"built": 0, "cached": 2, "failed": 0}
    assert run_json("pull", *elsewhere)["counts"]["pulled"] == 2


def test_a_part_that_fails_to_compile_stops_no_other(store, model, tmp_path):
    (tmp_path / "refuse.py").write_text(
        "PARTS = ['text_encoder']\ndef rewrite(graph, part):\n    raise ValueError('no')"
    )
    path = recipe(tmp_path, 'parts = "text_encoder,vae_encoder"\nplugin = "refuse.py"\n[matrix]\ntargets = ["sm89"]')
    failed, built = run_json(model, "-f", path, status=1)["parts"]
    assert (failed["status"], built["status"]) == ("failed", "built") and "refuse.py" in failed["error"]
