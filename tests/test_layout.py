"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.command import run

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "engine_builder"
SOURCES = sorted(PACKAGE.rglob("*.py"))
TRACER = """
import os, sys, threading

def importing(frame):
    here = frame.f_code.co_name == "<module>" and "engine_builder" in frame.f_code.co_filename
    return here or bool(frame.f_back and importing(frame.f_back))

def trace(frame, event, arg, seen=set(), open=open, path=os.environ["CROSSED"]):
    code = frame.f_code
    is_function = code.co_flags & 1 and not code.co_name.startswith("<")
    if is_function and "engine_builder" in code.co_filename and code.co_filename not in seen and not importing(frame):
        seen.add(code.co_filename)
        with open(path, "a") as file:
            print(code.co_filename, file=file)

sys.settrace(trace)
threading.settrace(trace)
"""


def test_every_test_file_yields_a_test(request):
    config = request.config
    if config.args_source != config.ArgsSource.TESTPATHS or config.option.keyword or config.option.markexpr:
        pytest.skip("only a whole run can tell")
    files = {path for path in (ROOT / "tests").rglob("*.py") if re.search(r"(?m)^def test_", path.read_text())}
    assert files | set((ROOT / "tests").rglob("test_*.py")) == {item.path for item in request.session.items}


def test_only_families_and_networks_name_a_part_or_a_token_count():
    names = re.compile(r"(?i)\b(unet|text_encoder\w*|vae_(de|en)coder|77|1232)\b")
    others = [path for path in SOURCES if path.relative_to(PACKAGE).parts[0] not in ("families", "networks")]
    assert [path for path in others if names.search(path.read_text())] == []


def test_names_are_unique_and_the_root_is_small():
    names = Counter(
        path.name for path in SOURCES if path.name != "__init__.py" and path.parent.parent.name != "families"
    )
    assert [name for name, count in names.items() if count > 1] == []
    assert len(list(PACKAGE.glob("*.py"))) <= 5
    assert not [path for top in (PACKAGE, ROOT / "tests") for name in ("build", "dist") for path in top.rglob(name)]


@pytest.mark.parametrize("top", ["engine_builder", "plugins"])
def test_statements_are_plain(top):
    for path in (ROOT / top).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            pairs = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)
            assert not (pairs and isinstance(node.value, ast.Tuple)), f"{path}:{node.lineno}"
            assert not (isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp)), f"{path}:{node.lineno}"


def crossed(folder, model, cache, parts=""):
    """Files in which a function runs, from making a spec to having its engines, in children too. Imports aside."""
    (folder / "sitecustomize.py").write_text(TRACER)
    program = (
        "import os, sys, engine_builder as eb; eb.Spec, eb.ensure; open(os.environ['CROSSED'], 'w')\n"
        "sys.gettrace().__defaults__[0].clear()\n"
        "eb.ensure(eb.Spec(sys.argv[1], parts=sys.argv[3], min_size=8, batch=2, gpu='sm89'), sys.argv[2])\n"
        "os._exit(0)"  # shutting down closes generators that never ran
    )
    env = {"CROSSED": str(folder / "crossed"), "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    run(model, cache, parts, command=[sys.executable, "-c", program], env=env)
    return set((folder / "crossed").read_text().splitlines())


def test_a_hit_crosses_15_files_at_most_and_a_first_build_35(built, shared, model, tmp_path):
    built()
    hit = crossed(tmp_path, model, shared / "cache")
    assert 5 < len(hit) <= 15, hit
    build = hit | crossed(tmp_path, model, tmp_path / "empty", "vae_encoder")
    assert any(path.endswith("export.py") for path in build) and len(build) <= 35, build
