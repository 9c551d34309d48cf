"""Choose the command, and turn errors into one message and an exit status."""

import importlib
import io
import signal
import sys
from typing import NoReturn

import click

from engine_builder.cli.output import print_json
from engine_builder.core.errors import (
    OUT_OF_MEMORY,
    Error,
    UnsupportedSystemError,
    is_out_of_memory,
    needing_packages,
)

_COMMANDS = {name: name for name in ("build", "generate", "bench", "inspect", "selftest", "doctor", "verify", "serve")}
_COMMANDS |= dict.fromkeys(("ls", "why", "rm", "pin", "gc"), "manage") | dict.fromkeys(
    ("bundle", "push", "pull", "keygen"), "share"
)
"""Each command's module, which is imported only when it is used."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        command: click.Command = getattr(importlib.import_module(f"engine_builder.cli.{_COMMANDS[cmd_name]}"), cmd_name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_build = args and args[0] not in (*_COMMANDS, "--help", "-h", "--version")
        return super().parse_args(ctx, ["build", *args] if is_build else args or ["--help"])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.get_command(ctx, "build").format_options(ctx, formatter)
        self.format_commands(ctx, formatter)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    options_metavar="",
    subcommand_metavar="MODEL [OPTIONS] | COMMAND ...",
)
@click.version_option(package_name="trt-build", prog_name="trt-build")
def commands() -> None:
    """Build TensorRT engines for Stable Diffusion, once, into a cache.

    \b
      trt-build sd15 --min 256 --max 1024 --batch 16
      trt-build -f engines/sd15.toml

    MODEL is sd15, sd21, sdxl, a Hub id, a diffusers folder, or a .safetensors or .ckpt file.
    """


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up after `docker stop` as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with needing_packages():
            sys.exit(commands.main(prog_name="trt-build", standalone_mode=False, windows_expand_args=False))
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        raise KeyboardInterrupt from None  # the entry point ends the process
    except Error as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        if is_out_of_memory(error):
            _fail(OUT_OF_MEMORY, UnsupportedSystemError.exit_status)
        if not isinstance(error, OSError):
            raise
        _fail(str(error), Error.exit_status)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {message}", err=True)
    if "--json" in sys.argv:
        print_json({"error": {"message": message, "exit_status": status}})
    sys.exit(status)
