"""Recognize a transformer's single file, and find the component of a pipeline that another single file is for.

The answers come from diffusers. They are remembered, so that a model that is built needs no import of torch.
"""

import contextlib
import re
from pathlib import Path

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.files import FileState, Memo
from engine_builder.core.version import code_versions
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex, module_without_weights
from engine_builder.models.checkpoints.single_file import open_single_file
from engine_builder.models.families.file_kinds import TRANSFORMER, identify_tensors
from engine_builder.weights.files import read_outlines
from engine_builder.weights.stored_layers import read_contents

_ATTENTION_BLOCK = re.compile(r"(blocks|layers)\.\d+\.\w*(attn|attention)")


def repository_of(path: Path, memo: Memo) -> str | None:
    """Return the Hub id of the model whose transformer the file holds, unless a family takes the file as it is."""
    names = read_outlines(path) if path.is_file() else None
    if not names or not (kind := identify_tensors(names)).may_be_a_transformer:
        return None
    if not _ATTENTION_BLOCK.search("\n".join(names)) or (kind is TRANSFORMER and _is_for_a_family(path, memo)):
        return None

    def ask() -> str:
        from engine_builder.models.checkpoints.conversion import repository_for

        return repository_for(read_contents(path)) or ""

    return memo(["repository", code_versions("diffusers")], [FileState.of(path)], str, ask) or None


def _is_for_a_family(path: Path, memo: Memo) -> bool:
    """A damaged file is, since opening it says what is wrong with it."""
    try:
        open_single_file(path, path.name, ["transformer"], memo)
    except InputError as error:
        return not isinstance(error, UnsupportedModelError)
    return True


def misfit(index: PipelineIndex, component: str, path: Path, memo: Memo) -> str:
    """Say why the file does not have the component's weights. The answer is empty if it does."""

    def ask() -> str:
        from engine_builder.models.checkpoints.conversion import check_fits

        try:
            check_fits(module_without_weights(index, component), component, read_contents(path), path)
        except InputError as error:
            return str(error)
        return ""

    with contextlib.suppress(OSError):
        states = [FileState.of(each) for each in (path, index.folder / component / "config.json")]
        return memo(["misfit", component, str(path), code_versions("diffusers", "transformers")], states, str, ask)
    return ask()
