"""Recipes: the command's options in a TOML file."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.families.registry import FAMILIES
from engine_builder.spec import FLAGS, PATHS, is_address

LARGEST_RECIPE = 1_000_000
_SHORT = {flag: name for name, flag in FLAGS.items() if flag != name.replace("_", "-")}
AXES = {
    "models": {"model"},
    "ranges": {"ranges", "min_size", "opt_size", "max_size"},
    "precisions": {"precision"},
    "targets": {"backend", "gpu"},
}
"""What a ``[matrix]`` may list, and the options that each list stands for."""
_FIELDS = [*FLAGS, "cache_dir"]


def read_recipe(path: Path) -> dict[str, Any]:
    """The options under ``Spec``'s names, and any ``cache_dir`` and ``matrix``. Paths are relative to the recipe."""
    try:
        if path.stat().st_size > LARGEST_RECIPE:
            raise InputError(f"{path} is over 1 MB, so it is not a recipe.")
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        hint = (
            "It has a non-breaking space or a curly quote, as pasted text may. Type those again."
            if set(text) & set("\u00a0\u201c\u201d")
            else "Text needs quotes, and a Windows path single ones: 'C:\\models'."
        )
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from error
    options: dict[str, Any] = {"matrix": _matrix(path, table.pop("matrix"))} if "matrix" in table else {}
    for written, value in table.items():
        name = _SHORT.get(written, written.replace("-", "_"))
        if name in AXES and name not in _FIELDS:
            raise InputError(f"{path}: the list {written!r} belongs below a line that says [matrix].")
        if name not in _FIELDS:
            known = [*_SHORT, *(field.replace("_", "-") for field in _FIELDS if field not in _SHORT.values())]
            close = difflib.get_close_matches(written.lower(), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise InputError(f"{path}: unknown option {written!r}. {hint}")
        if name in options:
            raise InputError(f"{path}: {written!r} is set twice, under two spellings.")
        options[name] = value
    for name in options.keys() & {*PATHS, "cache_dir"}:
        options[name] = (_model if name == "model" else _beside)(path, options[name])
    for axis in options.get("matrix", ()):
        if clash := sorted(options.keys() & AXES[axis]):
            raise InputError(f"{path}: the matrix lists {axis}, so leave out {FLAGS[clash[0]]}.")
    return options


def _matrix(recipe: Path, table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise InputError(f"{recipe}: write [matrix] on a line of its own, and below it lists of {', '.join(AXES)}.")
    for axis, values in table.items():
        if axis not in AXES:
            raise InputError(
                f"{recipe}: [matrix] takes {', '.join(AXES)}, and not {axis!r}. Other options go above that line."
            )
        if not (isinstance(values, list) and values):
            raise InputError(f"{recipe}: {axis} must be a list in square brackets, with at least one item.")
    return table | ({"models": [_model(recipe, model) for model in table["models"]]} if "models" in table else {})


def _model(recipe: Path, model: Any) -> Any:
    if not isinstance(model, str) or model in FAMILIES:
        return model
    near = _beside(recipe, model)
    return near if model.startswith(".") or os.path.exists(near) else model  # or else it is a Hub id


def _beside(recipe: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(recipe, item) for item in value]
    if not isinstance(value, str) or not value or is_address(value):
        return value
    if any(character < " " for character in value):
        raise InputError(
            f"{recipe}: {value!r} holds a control character. Put a Windows path in single quotes: 'C:\\models'."
        )
    return os.path.join(recipe.parent, os.path.expanduser(value))
