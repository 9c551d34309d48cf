"""Read a recipe, which is a TOML file of the command's options."""

import difflib
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import read_at_most
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import check_not_one_range
from engine_builder.models.spec import FLAGS, PATH_FIELDS, is_url_or_public_key

MAX_RECIPE_BYTES = 1_000_000
MATRIX_AXES = {
    "models": {"model"},
    "ranges": {"ranges", "min_size", "opt_size", "max_size"},
    "precisions": {"precision"},
    "targets": {"backend", "gpu"},
}
"""The lists that a ``[matrix]`` may have, and the fields of ``Spec`` that each list stands for."""

_FIELDS = [*FLAGS, "cache_dir"]
_FIELD_OF_FLAG = {flag: field for field, flag in FLAGS.items() if flag != field.replace("_", "-")}
"""The field for each flag that has another name, such as ``min`` for ``min_size``. A recipe may use either."""

_STRING_PATTERNS = (
    r'"{3}(?:[^"\\]|\\.|"(?!""))*+"*',
    r'"(?:[^"\\\n]|\\.)*+"?',
    r"'{3}(?:[^']|'(?!''))*+'*",
    r"'[^'\n]*'?",
)
"""These match TOML's four kinds of string, closed or not: basic and literal, on several lines or on one."""
_STRING_OR_COMMENT = re.compile("|".join((*_STRING_PATTERNS, r"#[^\n]*")), re.DOTALL)
_PASTED_CHARACTERS = "\u00a0\u201c\u201d"
"""A non-breaking space and curly quotes look right, and are not valid TOML."""


def read_recipe(path: Path, model_keys: Sequence[str] = ()) -> dict[str, Any]:
    """Return a recipe's options under the names of ``Spec``'s fields, with its ``cache_dir`` and ``matrix`` if any.

    Paths in a recipe are relative to its own folder. ``model_keys`` are further keys that the caller takes, each of
    which names a model.
    """
    table = _read_toml(path)
    options: dict[str, Any] = {}
    if "matrix" in table:
        options["matrix"] = _read_matrix(path, table.pop("matrix"))
    for key, value in table.items():
        field = key.replace("-", "_")
        if field in model_keys:
            value = _resolve_model(path, value)
        else:
            field = _field_for(path, key)
        if field in options:
            raise InputError(f"{path}: {key!r} is set twice, under two spellings.")
        options[field] = value
    for field in options.keys() & {*PATH_FIELDS, "cache_dir"}:
        if field in ("model", "config"):
            options[field] = _resolve_model(path, options[field])
        else:
            options[field] = _resolve_paths(path, options[field])
    matrix = options.get("matrix", {})
    check_not_one_range(matrix.get("ranges", ()))
    for axis in matrix:
        conflicts = sorted(options.keys() & MATRIX_AXES[axis])
        if conflicts:
            raise InputError(f"{path}: the matrix lists {axis}, so leave out {FLAGS[conflicts[0]]}.")
    return options


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text = read_at_most(path, MAX_RECIPE_BYTES, "recipe").decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    _check_safe_to_parse(path, text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if any(character in text for character in _PASTED_CHARACTERS):
            hint = "It has a non-breaking space or a curly quote, as pasted text may. Type those again."
        else:
            hint = "Text needs quotes, and a Windows path single ones: 'C:\\models'."
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from error


def _check_safe_to_parse(path: Path, text: str) -> None:
    """Refuse deep nesting and very long keys or numbers.

    tomllib has no limits of its own. It recurses, and its memory grows as the square of a dotted key's length.
    """
    structure = _STRING_OR_COMMENT.sub(" ", text)
    depth = 0
    for bracket in re.findall(r"[][{}]", structure):
        depth += 1 if bracket in "[{" else -1
        if depth > 8:
            raise InputError(f"{path} has lists inside lists more than 8 deep, which no option takes.")
    has_long_word = any(len(word) > 100 for word in re.findall(r"\w+", structure))
    has_many_dots = any(key_or_value.count(".") > 8 for key_or_value in re.split(r"[,=\n]", structure))
    if has_long_word or has_many_dots:
        raise InputError(f"{path} has a name or number of over 100 characters or 8 dots, which no option has.")


def _field_for(path: Path, key: str) -> str:
    """Return the field that a recipe's key sets. Raise ``InputError``, with a hint, if there is none."""
    field = _FIELD_OF_FLAG.get(key, key.replace("-", "_"))
    if field in _FIELDS:
        return field
    if field in MATRIX_AXES:
        raise InputError(f"{path}: the list {key!r} belongs below a line that says [matrix].")
    known_keys = list(_FIELD_OF_FLAG)
    known_keys += [name.replace("_", "-") for name in _FIELDS if name not in _FIELD_OF_FLAG.values()]
    matches = difflib.get_close_matches(key.lower(), known_keys, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"The options are: {', '.join(known_keys)}."
    raise InputError(f"{path}: unknown option {key!r}. {hint}")


def _read_matrix(recipe: Path, table: Any) -> dict[str, list[Any]]:
    """Check a recipe's ``[matrix]`` table, and return it with the paths of its models resolved."""
    axis_names = ", ".join(MATRIX_AXES)
    if not isinstance(table, dict):
        raise InputError(f"{recipe}: write [matrix] on a line of its own, and below it lists of {axis_names}.")
    for axis, values in table.items():
        if axis not in MATRIX_AXES:
            raise InputError(
                f"{recipe}: [matrix] takes {axis_names}, and not {axis!r}. Other options go above that line."
            )
        if not isinstance(values, list) or not values:
            raise InputError(f"{recipe}: {axis} must be a list in square brackets, with at least one item.")
    matrix = dict(table)
    if "models" in matrix:
        matrix["models"] = [_resolve_model(recipe, model) for model in matrix["models"]]
    return matrix


def _resolve_model(recipe: Path, model: Any) -> Any:
    """Resolve a model that is a path from the recipe's folder. Leave an alias or a Hub id as it is."""
    if not isinstance(model, str) or model in FAMILIES:
        return model
    path = _resolve_paths(recipe, model)
    is_path = model.startswith(".") or os.path.exists(path)
    return path if is_path else model


def _resolve_paths(recipe: Path, value: Any) -> Any:
    """Resolve a path, or a list of paths, from the recipe's folder. Leave any other value for ``Spec`` to check."""
    if isinstance(value, list):
        return [_resolve_paths(recipe, item) for item in value]
    if not isinstance(value, str) or not value or is_url_or_public_key(value):
        return value
    if any(character < " " for character in value):
        raise InputError(
            f"{recipe}: {value!r} holds a control character. Put a Windows path in single quotes: 'C:\\models'."
        )
    return os.path.join(recipe.parent, os.path.expanduser(value))
