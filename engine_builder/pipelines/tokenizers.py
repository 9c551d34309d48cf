"""Find and load a model's tokenizers. Building an engine does not need them."""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from engine_builder.core.errors import Error, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute, as_utf8
from engine_builder.models.checkpoints.download import RequiredFiles
from engine_builder.models.checkpoints.folder import has_tokenizer, tokenizer_names
from engine_builder.models.checkpoints.hub import Repository
from engine_builder.models.families.added_tokens import add_token
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.locate import locate
from engine_builder.models.networks.clip import Clip
from engine_builder.models.spec import Spec, without_in_memory_weights
from engine_builder.models.ui.comfy_tokenizers import comfy_tokenizer_folders, comfy_tokenizer_settings
from engine_builder.weights.in_memory import InMemory


def tokenizer_padding(name: str, spec: Spec, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the settings that let one CLIP ``--tokenizer`` serve any family, and those that ComfyUI's files need.

    CLIP and OpenCLIP share a vocabulary, but pad differently.
    """
    part_by_tokenizer = {tokenizer: part for part, tokenizer in checkpoint.family.TOKENIZERS.items()}
    network = checkpoint.networks[part_by_tokenizer[name]]
    if not spec.tokenizer or absolute(spec.tokenizer) == checkpoint.folder:
        return {}
    settings = comfy_tokenizer_settings(absolute(spec.tokenizer), type(network))
    if not isinstance(network, Clip):
        return settings
    return settings | {"pad_token": "!" if network.hidden_act == "gelu" else "<|endoftext|>"}


def tokenizer_folders(spec: Spec, checkpoint: Checkpoint, report: Reporter) -> dict[str, Path]:
    """Return the folder of each tokenizer: the one that the spec names, or the model's own, or one from the Hub."""
    family = checkpoint.family
    parts = [part for part in family.networks if part in checkpoint.networks or part not in family.OPTIONAL_PARTS]
    names = tokenizer_names(family, parts).values()
    if spec.tokenizer:
        return _folders_under(Path(spec.tokenizer).expanduser(), names, checkpoint.family)
    root = checkpoint.folder
    if root is None or not all(has_tokenizer(root / name) for name in names):
        root = _fetch_tokenizers(spec, checkpoint.family, report)
    return {name: root / name for name in names}


def _folders_under(root: Path, names: Collection[str], family: Family) -> dict[str, Path]:
    """Find the tokenizers in the folder that ``--tokenizer`` names, and check that they suit the family."""
    comfy_folders = comfy_tokenizer_folders(root)
    kinds = {name: family.PARTS[part] for part, name in family.TOKENIZERS.items()}
    folders = {name: comfy_folders[kinds[name]] for name in names if kinds[name] in comfy_folders}
    for name in names:
        for candidate in (root / name, root / "tokenizer", root):
            if has_tokenizer(candidate):
                folders[name] = candidate
                break
    for name, folder in folders.items():
        if not family.detector().takes_tokenizer(name, folder):
            raise InputError(
                f"The tokenizer {folder} is not of the kind that {family.title} has as its {name}. "
                f"Name a folder that holds {' and '.join(names)}."
            )
    if any(name not in folders for name in names):
        raise InputError(
            f"The tokenizer {root} needs tokenizer_config.json, with tokenizer.json or vocab.json and merges.txt."
        )
    return folders


def _fetch_tokenizers(spec: Spec, family: Family, report: Reporter) -> Path:
    """Fetch the tokenizers of the model's own repository, or of its family's if it is not from the Hub."""
    base_spec = without_in_memory_weights(spec)
    source = None if isinstance(base_spec.model, InMemory) else locate(base_spec.identity)
    repository = source if isinstance(source, Repository) else Repository(family.repository, "main")
    try:
        return repository.fetch(RequiredFiles(tokenizers=True), report)
    except Error as error:
        raise type(error)(
            f"{spec.model} has no tokenizer on this machine. {error.problem}",
            "Name one with --tokenizer DIR, which is Spec(tokenizer=...) in Python, or set HF_ENDPOINT to a mirror.",
        ) from error


def load_tokenizers(spec: Spec, checkpoint: Checkpoint, report: Reporter) -> dict[str, Any]:
    """Return the model's tokenizers under diffusers' names, with the spec's textual inversions added."""
    model = without_in_memory_weights(spec).model
    in_memory = model.contents.tokenizers if isinstance(model, InMemory) else {}
    if in_memory and not spec.tokenizer:
        return with_embeddings(copy.deepcopy(in_memory) if checkpoint.embeddings else in_memory, checkpoint)
    load = checkpoint.family.pipeline().load_tokenizer
    tokenizers = {}
    for name, folder in tokenizer_folders(spec, checkpoint, report).items():
        try:
            with _with_utf8_path(folder) as path:
                tokenizers[name] = load(path, tokenizer_padding(name, spec, checkpoint))
        except Exception as error:  # The tokenizers library raises a bare Exception.
            raise InputError(f"Cannot read the tokenizer in {folder}: {error}") from error
    return with_embeddings(tokenizers, checkpoint)


def with_embeddings(tokenizers: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Add the checkpoint's textual inversions to the tokenizers, in place, and return those."""
    for name, vectors_by_part in checkpoint.embeddings.items():
        for part, vectors in vectors_by_part.items():
            add_token(tokenizers[checkpoint.family.TOKENIZERS[part]], name, vectors)
    return dict(tokenizers)


@contextlib.contextmanager
def _with_utf8_path(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a temporary copy if its path is not UTF-8, which the tokenizers library requires."""
    if as_utf8(str(folder)) == str(folder):
        yield folder
    else:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(shutil.copytree(folder, temporary, dirs_exist_ok=True))
