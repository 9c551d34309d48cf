"""Write docs/reference.md from ``--help`` and the docstrings: ``python -m tests.reference``."""

import ast
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import click

import engine_builder as eb
from engine_builder.cli.main import commands
from engine_builder.models.options.fields import options_of
from engine_builder.pipelines.loaded import Loaded

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MEMBERS = {
    eb.Acceleration: "report remove",
    eb.Engines: "load",
    Loaded: "pipeline attach swap tokenizers check_finite release restore close runtime device dtype spec",
    eb.Engine: "part key status path size sha256 precision quantization swappable inputs outputs profiles target "
    "weight_bytes activation_bytes call_bytes",
    eb.Event: "kind part stage message fraction",
    eb.Explanation: "part hit reason key nearest differences disk_bytes remote swappable weight_bytes working_bytes",
}
HEAD = """# Reference

This page is made from `--help` and the docstrings.

## The command

Results go to standard output, and progress to standard error. The exit status is 0 for success, 1 for a failure, 2 for
a wrong option or file, 3 for a missing plan that may not be built, 4 if the machine lacks something, and 130 for
Ctrl-C.

| Variable | Meaning |
|---|---|
| `TRT_BUILD_CACHE`, `TRT_BUILD_MODELS` | The defaults for `--cache-dir`, and for `--models-dir` outside `serve` |
| `TRT_BUILD_SWAPPABLE=1` | Makes `--swappable` the command's default |
| `TRT_BUILD_SIGN_KEY`, `TRT_BUILD_TOKEN` | The defaults for `--sign-key` and `--token` |
| `TRT_BUILD_REMOTE_TOKEN`, `TRT_BUILD_REMOTE_TIMEOUT` | An HTTP remote's token, and the seconds to wait for it |
| `HF_TOKEN`, `HF_HOME`, `HF_ENDPOINT` | The Hugging Face Hub's usual settings |
"""


def text(docstring):
    return re.sub(r"\s*docs/\S+ .*?\.(?=\s|$)", "", " ".join((docstring or "").split())).replace("``", "`")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def option_row(option):
    flags = ", ".join((*option.opts, *option.secondary_opts))
    return f"`{flags}{f' {option.metavar}' if option.metavar else ''}`", text(option.help)


def command_sections():
    by_name = {name: commands.get_command(None, name) for name in commands.list_commands(None)}
    rows = {
        name: [option_row(each) for each in command.params if isinstance(each, click.Option) and not each.hidden]
        for name, command in by_name.items()
    }
    shared = [row for row in rows["why"] if all(row in rows[name] for name in ("build", "generate", "bundle"))]
    fields = {f"--{option.flag}": f"`{name}`" for name, option in options_of(eb.Spec).items()}
    yield "### Build options"
    yield "Every command that builds or runs a MODEL takes these. Most are also fields of a `Spec` and of a request."
    rows_with_fields = [(flag, fields.get(re.match(r"`([\w-]+)", flag)[1], ""), meaning) for flag, meaning in shared]
    yield table(("Option", "Field", "Meaning"), rows_with_fields)
    for name, command in by_name.items():
        yield f"### trt-build {name}"
        yield textwrap.fill(text(command.help), 120, break_on_hyphens=False)
        if own := [row for row in rows[name] if row not in shared]:
            yield table(("Option", "Meaning"), own)


def call(name, function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    shown = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return f"`{name}{re.sub(r'=(<[^>]*>|Ellipsis)', '=...', shown)}`"


def field_docstrings(cls):
    found = {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("engine_builder")):
        for field, after in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = after.value.value
    return found


def member_row(cls, name):
    member = getattr(cls, name)
    if inspect.isfunction(member):
        return call(name, member), text(member.__doc__)
    return f"`{name}`", text(member.__doc__ if isinstance(member, property) else field_docstrings(cls).get(name))


def python_sections():
    public = {name: getattr(eb, name) for name in eb.__all__}
    yield "## Python"
    rows = [(call(name, each), text(each.__doc__)) for name, each in public.items() if inspect.isfunction(each)]
    rows += [
        ("`Spec(model, **options)`", text(eb.Spec.__doc__)),
        (call("InMemory", eb.InMemory), text(eb.InMemory.__doc__)),
    ]
    yield table(("Name", "Meaning"), rows)
    for cls, names in MEMBERS.items():
        yield f"### `{cls.__name__}`"
        yield textwrap.fill(text(cls.__doc__), 120)
        members = [member_row(cls, name) for name in names.split()]
        yield table(("Member", "Meaning"), [row for row in members if row[1]])
        if plain := [name for name, meaning in members if not meaning]:
            yield f"It also has {', '.join(plain)}."
    yield "### Errors"
    yield table(("Error", "Meaning"), [(f"`{name}`", text(public[name].__doc__)) for name in public if "Error" in name])


def reference():
    return "\n\n".join([HEAD.rstrip(), *command_sections(), *python_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
