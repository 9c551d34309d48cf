import os
import re
from pathlib import Path

import pytest

import engine_builder as eb
from engine_builder.cli.recipe import read_recipe


@pytest.mark.parametrize("typed", ["768x512", "768X512", " 768 x 512 ", "768\u00d7512", (768, 512), [768, 512]])
def test_sizes_are_width_by_height_however_typed(typed):
    size = eb.Spec("sd15", max_size=typed).max_size
    assert (size.width, size.height) == (768, 512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_size": 250}, "250 is not a multiple of 8. Use 248 or 256"),
        ({"min_size": 768, "max_size": 512}, "--min 768 is above --max 512"),
        ({"min_size": "512x768", "max_size": "768x512"}, "is above --max"),
        ({"opt_size": 1024, "max_size": 512}, "--opt 1024 is above --max 512"),
        ({"max_size": 4096}, "from 8 to 2048"),
        ({"max_size": 0}, "from 8 to 2048"),
        ({"max_size": "big"}, "is not a size"),
        ({"max_size": 512.5}, "is not a size"),
        ({"batch": 0}, "from 1 to 64"),
        ({"batch": True}, "whole number"),
        ({"tokens": 100}, "Use 154"),
        ({"tokens": 77000}, "from 77 to 1232"),
        ({"precision": "int4"}, "fp16, bf16, fp32"),
        ({"parts": "unet,vea"}, "'vea' is not one of"),
        ({"gpu": "sm90"}, "'sm90' is not one of"),
        ({"gpu": "sm89", "backend": "tensorrt"}, "--backend rtx"),
        ({"static": True, "min_size": 256, "max_size": 512}, "--static builds one size"),
        ({"ranges": ["768:512"]}, "--range min 768 is above --range max 512"),
        ({"ranges": ["512"], "max_size": 512}, "not both"),
        ({"ranges": ["512"] * 5}, "4 times at most"),
        ({"swappable": "no"}, "true or false"),
        ({"revision": "../../x"}, "not the name of a branch"),
    ],
)
def test_bad_options_say_what_is_allowed(options, message):
    with pytest.raises(eb.InputError, match=re.escape(message)):
        eb.Spec("sd15", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_is_the_same_spec_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "my model").mkdir()
    lines = ['model = "my model"', 'max = "832x512"', "any-driver = true", 'parts = ["unet"]']
    (tmp_path / "r.toml").write_bytes(newline.join(lines).encode(encoding))
    expected = eb.Spec(tmp_path / "my model", max_size=(832, 512), any_driver=True, parts="unet")
    assert eb.Spec(**read_recipe(tmp_path / "r.toml")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"bacth = 2", "unknown option 'bacth'. Did you mean 'batch'"),
        (b"model = sd15", "Text needs quotes"),
        (b'model = "C:\\new\\tuned"', "single quotes"),
        (b"min = 256\nmin_size = 512", "set twice"),
        ("batch = 2".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 1_000_001, "over 1 MB"),
        (b"range = " + b"[" * 600 + b"]" * 600, "more than 8 deep"),
        (b"batch = " + b"9" * 5000, "over 100 characters"),
        (b"a." * 30_000 + b"a = 1", "8 dots"),
        (b'"a".' * 30_000 + b"a = 1", "8 dots"),
    ],
    ids=range(10),
)
def test_a_bad_recipe_names_the_cause(tmp_path, text, message):
    (tmp_path / "r.toml").write_bytes(text)
    with pytest.raises(eb.InputError, match=message):
        read_recipe(tmp_path / "r.toml")


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs a file with no end")
def test_a_recipe_with_no_end_is_refused():
    with pytest.raises(eb.InputError, match="over 1 MB"):
        read_recipe(Path("/dev/zero"))


def test_bare_numbers_could_be_one_range_or_several_and_are_refused(tmp_path):
    (tmp_path / "r.toml").write_text("model = 'sd15' # [[[[[[[[[ a.b.c.d.e.f.g.h.i.j\nranges = [256, 512, 768]")
    with pytest.raises(eb.InputError, match=r'For one range, write ."256:512:768"'):
        eb.Spec(**read_recipe(tmp_path / "r.toml"))
