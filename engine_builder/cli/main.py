"""Choose the command, and turn errors into one message and an exit status."""

import difflib
import importlib
import io
import os
import signal
import sys
from typing import NoReturn

import click

from engine_builder.cli.output import print_json
from engine_builder.core.errors import (
    OUT_OF_MEMORY_MESSAGE,
    Error,
    UnsupportedSystemError,
    explaining_missing_packages,
    is_out_of_memory,
)
from engine_builder.models.families.registry import FAMILIES

_COMMAND_MODULES = {
    "build": "build",
    "generate": "generate",
    "bench": "bench",
    "inspect": "inspect",
    "selftest": "selftest",
    "doctor": "doctor",
    "verify": "verify",
    "serve": "serve",
    "ls": "manage",
    "why": "manage",
    "rm": "manage",
    "pin": "manage",
    "gc": "manage",
    "bundle": "share",
    "push": "share",
    "pull": "share",
    "keygen": "share",
}
"""The module that defines each command. It is imported only when the command is used."""

_SYNONYMS = {"list": "ls", "remove": "rm", "delete": "rm", "clean": "gc", "prune": "gc", "run": "generate"}
"""The command to suggest for each word that other tools use for it."""


class _CommandGroup(click.Group):
    """A group that imports its commands on demand, and runs ``build`` when no command is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        module = importlib.import_module(f"engine_builder.cli.{_COMMAND_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args:
            args = ["--help"]
        elif args[0] not in (*_COMMAND_MODULES, "--help", "-h", "--version"):
            _check_not_a_mistyped_command(args[0])
            args = ["build", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Show the options of ``build``, since it is the default command, and then the list of commands."""
        self.get_command(ctx, "build").format_options(ctx, formatter)
        self.format_commands(ctx, formatter)


def _check_not_a_mistyped_command(word: str) -> None:
    """Raise a usage error if the first argument is no model, and is close to the name of a command."""
    if not word.isalpha() or word in FAMILIES or os.path.exists(word):
        return
    intended = _SYNONYMS.get(word, word).lower()[:100]
    matches = difflib.get_close_matches(intended, _COMMAND_MODULES, n=1, cutoff=0.7)
    if matches:
        raise click.UsageError(f"{word} is neither a command nor a model. Did you mean: trt-build {matches[0]}")


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    options_metavar="",
    subcommand_metavar="MODEL [OPTIONS] | COMMAND ...",
)
@click.version_option(package_name="trt-build", prog_name="trt-build")
def commands() -> None:
    """Build TensorRT engines for diffusion models, and keep them in a cache so that each is built once.

    It takes SD 1, SD 2, SDXL and its refiner, SD 3.5, FLUX.1 and FLUX.2 klein. Any other transformer that diffusers
    has, such as Qwen-Image or Wan, gets one plan for each kind of block.

    \b
      trt-build sd15 --min 256 --max 1024 --batch 16
      trt-build flux-dev --swappable --precision fp8
      trt-build -f engines/sd15.toml

    MODEL is an alias (such as sd15, sdxl or flux-dev), a Hugging Face Hub id, a diffusers folder, or a .safetensors
    or .ckpt file. If you name several models, or a UI's models folder, it builds the fewest plans that serve them all.

    The options below are those of build, which is the default command. Run trt-build COMMAND --help for the others.
    """


def main() -> NoReturn:
    """Run the command line, and exit with its status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up after `docker stop` as after Ctrl-C.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with explaining_missing_packages():
            sys.exit(commands.main(prog_name="trt-build", standalone_mode=False, windows_expand_args=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        raise KeyboardInterrupt from None  # The entry point in __main__.py catches this, and ends the process.
    except Error as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        if is_out_of_memory(error):
            _fail(OUT_OF_MEMORY_MESSAGE, UnsupportedSystemError.exit_status)
        if not isinstance(error, OSError):
            raise
        _fail(str(error), Error.exit_status)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {message}", err=True)
    if "--json" in sys.argv:
        print_json({"error": {"message": message, "exit_status": status}})
    sys.exit(status)
