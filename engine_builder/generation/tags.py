"""Find the files that a prompt names with tags such as ``<lora:film:0.8>`` and ``embedding:name``."""

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.errors import InputError
from engine_builder.core.files import WEIGHT_SUFFIXES, FileState, absolute, list_folder, walk_files
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.pasted_settings import split_pasted_text
from engine_builder.models.options.loras import parse_lora
from engine_builder.models.ui.folder import UiFolder

_LORA_TAG = re.compile(r"<(?:lora|lyco):([^<>]*)>", re.IGNORECASE)
_EMBEDDING_TAG = re.compile(r"\bembedding:([^\s,:()\[\]]*[^\s,:()\[\].])", re.IGNORECASE)
_UI_FOLDERS = {"LoRA": ("lora", "loras", "lycoris"), "embedding": ("embeddings",)}
"""A1111 and ComfyUI keep each kind of file in folders with these names. They are matched in any letter case."""
_COMFY_KINDS = {"LoRA": "loras", "embedding": "embeddings"}
_MAX_TAGGED_FILES = 64

SearchRoot = Path | UiFolder
"""A folder to search. A ``UiFolder`` brings the other folders that its UI reads."""


class _LoraTag(NamedTuple):
    name: str
    denoiser_strength: str
    text_strength: str


def tag_search_roots(model: object, models_dir: Path | None = None) -> Sequence[SearchRoot]:
    """Return where to search for tagged files: ``models_dir``, or else this folder and up to four above a local model.

    A UI's models folder is a level or two above a checkpoint, and A1111's embeddings are one level higher still.
    """
    if models_dir:
        return [UiFolder(models_dir)]
    folders = [Path.cwd()]
    path = absolute(str(model))
    if os.path.exists(path):
        folders += path.parents[:4]
    return folders


def resolve_prompt_tags(
    options: dict[str, Any], params: Parameters, roots: Sequence[SearchRoot]
) -> tuple[dict[str, Any], Parameters]:
    """Move the files that the prompts name into a spec's options. Return the new options and parameters.

    A LoRA tag is removed from its prompt, and an embedding tag is replaced by the word that triggers the embedding.
    A negative prompt and settings that were pasted with a prompt are split from it first.
    """
    if params.literal:
        return options, params
    params = split_pasted_text(params)
    lora_tags = _shared_lora_tags(params)
    texts = [*params.prompts, params.negative_prompt]
    embedding_names = dict.fromkeys(name for text in texts for name in _EMBEDDING_TAG.findall(text))
    if len(lora_tags) + len(embedding_names) > _MAX_TAGGED_FILES:
        raise InputError(f"Prompts may name {_MAX_TAGGED_FILES} files at most.")

    listed_embeddings = {Path(path).stem: path for path in options.get("embeddings", ())}
    embedding_files = {
        name: listed_embeddings.get(name) or _find_file(name, "embedding", roots) for name in embedding_names
    }
    new_loras = [
        parse_lora((_find_file(tag.name, "LoRA", roots), tag.denoiser_strength, tag.text_strength)) for tag in lora_tags
    ]
    new_embeddings = [
        path for path in dict.fromkeys(embedding_files.values()) if path not in listed_embeddings.values()
    ]
    options = dict(options)
    if new_loras:
        options["loras"] = [*options.get("loras", ()), *new_loras]
    if new_embeddings:
        options["embeddings"] = [*options.get("embeddings", ()), *new_embeddings]

    def without_tags(text: str) -> str:
        if lora_tags:
            text = _LORA_TAG.sub("", text).strip()
        return _EMBEDDING_TAG.sub(lambda match: Path(embedding_files[match[1]]).stem, text)

    prompts = [without_tags(prompt) for prompt in params.prompts]
    return options, dataclasses.replace(params, prompts=prompts, negative_prompt=without_tags(params.negative_prompt))


def untagged_embedding_warnings(options: dict[str, Any], params: Parameters, roots: Sequence[SearchRoot]) -> list[str]:
    """Return a warning for each embedding that a prompt names without a tag. Call it after ``resolve_prompt_tags``.

    A1111 applies an embedding whose bare name is in a prompt. We do not, because it may be meant as an ordinary word.
    """
    listed_names = {Path(path).stem for path in options.get("embeddings", ())}
    text = "" if params.literal else " ".join([*params.prompts, params.negative_prompt])
    available_names: set[str] = set()
    for root in roots:
        available_names.update(path.stem for path in _weight_files(_paths_in_ui_folders(root, "embedding")))
    return [
        f"{name} in a prompt is read as plain text. For the textual inversion of that name, write embedding:{name}."
        for name in sorted(available_names - listed_names)
        if re.search(rf"(?i)(?<![\w-]){re.escape(name)}(?![\w-])", text)
    ]


def _shared_lora_tags(params: Parameters) -> list[_LoraTag]:
    """Return the LoRA tags of the first prompt, after checking that every prompt has the same ones."""
    if _LORA_TAG.search(params.negative_prompt):
        raise InputError("A <lora:...> tag belongs in the prompt, and not in the negative prompt.")
    tags_by_prompt = [[_parse_lora_tag(tag) for tag in _LORA_TAG.findall(prompt)] for prompt in params.prompts]
    first_tags = tags_by_prompt[0]
    if any(sorted(tags) != sorted(first_tags) for tags in tags_by_prompt):
        raise InputError("The prompts of one call share the model, so they must all have the same <lora:...> tags.")
    return first_tags


def _parse_lora_tag(tag: str) -> _LoraTag:
    """Parse the inside of a tag, such as ``film:0.8``, ``film:0.5:0.8`` or ``film:te=0.5:unet=0.8``.

    As in A1111, the text encoder's strength comes first, and the denoiser gets the same unless it has its own.
    """
    name, *settings = [field.strip() for field in tag.split(":")]
    positional = [setting for setting in settings if "=" not in setting]
    strengths = dict(zip(("te", "unet"), positional, strict=False))
    for setting in settings:
        if "=" in setting:
            key, _, value = setting.partition("=")
            strengths[key] = value
    if len(strengths) < len(settings) or strengths.keys() - {"te", "unet"}:
        raise InputError(f"<lora:{tag[:200]}> has more than a name and two strengths, which is all that is supported.")
    text_strength = strengths.get("te", "1")
    return _LoraTag(name, strengths.get("unet", text_strength), text_strength)


def _find_file(name: str, kind: str, roots: Sequence[SearchRoot]) -> str:
    """Return the one LoRA or embedding that has this name."""
    seen_names = set()
    for files, matches in _candidates(name, kind, roots):
        seen_names |= {path.stem for path in files}
        if len(matches) > 1:
            names = ", ".join(f"{path.parent.name}/{path.name}" for path in matches[:4])
            raise InputError(f"The prompt's {kind} {name[:200]} could be any of: {names}. Write one of those.")
        if matches:
            return str(matches[0])
    close_names = difflib.get_close_matches(name[:200], seen_names, 1)
    suggestion = f" Did you mean {close_names[0]}?" if close_names else ""
    if any(isinstance(root, UiFolder) and root.is_confined for root in roots):
        suggestion += " The server follows no symlink that leads out of its folders."
    raise InputError(
        f"The prompt names the {kind} {name[:200]}, which is in no folder of --models-dir.{suggestion} "
        "For plain text, add --literal."
    )


def _candidates(name: str, kind: str, roots: Sequence[SearchRoot]) -> Iterator[tuple[list[Path], list[Path]]]:
    """Yield every group of files to search, with those of them that match. Letter case is ignored.

    A file matches if its path ends in the name, with or without its suffix. Failing that, a LoRA matches by the name
    that it was trained under, which is what A1111 writes in tags.
    """
    ending = "/" + name.replace("\\", "/").lower()
    groups = []
    for paths in _search_groups(kind, roots):
        files = _weight_files(paths)
        groups.append(files)
        yield files, [path for path in files if _ends_with(path, ending) or _ends_with(path.with_suffix(""), ending)]
    if kind == "LoRA":
        for files in groups:
            readable = [path for path in files if path.suffix.lower() == ".safetensors" and os.path.isfile(path)]
            yield files, [path for path in readable if _trained_name(path, FileState.of(path)) == name.lower()]


@functools.lru_cache(maxsize=16384)
def _trained_name(path: Path, state: FileState) -> str | None:
    """Return a LoRA's ``ss_output_name`` in lower case. The ``state`` keeps a cached answer from going stale."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except (OSError, ValueError, safetensors.SafetensorError):
        return None
    return metadata.get("ss_output_name", "").strip().lower()[:1000] or None


def _search_groups(kind: str, roots: Sequence[SearchRoot]) -> Iterator[list[Path]]:
    """Yield the groups of paths to search, in order.

    Files that lie directly in a root come last, because a checkpoint there may have the same name as a LoRA.
    """
    distinct_roots = list(dict.fromkeys(roots))
    for root in distinct_roots:
        yield _paths_in_ui_folders(root, kind)
    for root in distinct_roots:
        if isinstance(root, UiFolder):
            yield [file.path for file in root.loose_files()]
        else:
            yield [root / name for name in list_folder(root)]


def _paths_in_ui_folders(root: SearchRoot, kind: str) -> list[Path]:
    if isinstance(root, UiFolder):
        return [file.path for file in root.files(_COMFY_KINDS[kind])]
    paths: list[Path] = []
    for name in list_folder(root):
        if name.lower() in _UI_FOLDERS[kind]:
            paths += walk_files(root / name)
    return paths


def _weight_files(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in WEIGHT_SUFFIXES]


def _ends_with(path: Path, ending: str) -> bool:
    return path.as_posix().lower().endswith(ending)
