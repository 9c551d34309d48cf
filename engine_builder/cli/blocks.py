"""The option ``--blocks``, which several commands share."""

import click

from engine_builder.core.errors import InputError

blocks_option = click.option(
    "--blocks",
    is_flag=True,
    help="Use one plan for each kind of block of the denoiser, as accelerate() does. A transformer of any family "
    "other than FLUX and SD 3.5 always gets these.",
)


def refuse_blocks_for_several(blocks: bool) -> None:
    if blocks:
        raise InputError("--blocks takes one model at a time, on this machine. Run the command once for each.")
