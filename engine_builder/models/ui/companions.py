"""Find the text encoders and the VAE that a transformer's file lacks, among the files in a UI's folder."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from engine_builder.core.errors import Error, InputError
from engine_builder.core.files import Memo, read_json
from engine_builder.models.addons.components import with_text_encoders, with_vae
from engine_builder.models.checkpoints.lone_files import misfit
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.tiny_vae import TinyVae
from engine_builder.models.ui.folder import UiFile, UiFolder

_UNUSABLE_FILE = (Error, OSError, ArithmeticError, LookupError, TypeError, ValueError, RecursionError)
"""A UI's folder holds files of every kind and state, and one that cannot be read simply does not fit."""
_OWN_VAE = {
    "flux-": re.compile(r"flux|^ae\b"),
    "sd3": re.compile(r"sd[ _-]?3"),
    "sd1": re.compile(r"ft[_-](mse|ema)|kl-f8|sd[ _-]?1"),
    "sd2": re.compile(r"ft[_-](mse|ema)|kl-f8|sd[ _-]?2"),
    "sdxl": re.compile(r"xl"),
}
"""For each prefix of an alias, this matches the names that say that a VAE is that family's.

FLUX.1's VAE has the shapes of SD 3's, and SDXL's has those of SD 1's. A file with any other name must be given.
"""


class _Candidate(NamedTuple):
    file: UiFile
    network: Network


def fitting_vaes(checkpoint: Checkpoint, folder: UiFolder, memo: Memo) -> list[UiFile]:
    """List the VAEs that have the architecture that the model needs."""
    alias = checkpoint.family.alias
    own_names = [pattern for prefix, pattern in _OWN_VAE.items() if alias.startswith(prefix)]
    fitting = []
    for file in _distinct(folder.files("vae")):
        if not all(pattern.search(file.path.name.lower()) for pattern in own_names):
            continue
        with contextlib.suppress(*_UNUSABLE_FILE):
            changed = with_vae(checkpoint, str(file.path), memo)
            is_tiny = any(isinstance(network, TinyVae) for network in changed.networks.values())
            if changed.warnings == checkpoint.warnings and not is_tiny:
                fitting.append(file)
    return fitting


def fitting_files(index: PipelineIndex, component: str, folder: UiFolder, memo: Memo) -> list[UiFile]:
    """List the files that fit a stock pipeline's VAE, or one of its text encoders."""
    files = _distinct(folder.files("vae" if component == "vae" else "text_encoders"))
    own_name = _name_of_own_vae(index) if component == "vae" else ""
    fitting = []
    for file in files:
        with contextlib.suppress(*_UNUSABLE_FILE):
            if re.search(own_name, file.path.name.lower()) and not misfit(index, component, file.path, memo):
                fitting.append(file)
    return fitting


def _name_of_own_vae(index: PipelineIndex) -> str:
    """Wan's VAE has the shapes of Qwen-Image's. So a file must be named for its class, or for a family that has it."""
    if word := re.match(r"[A-Z][a-z]+|[A-Z]+", re.sub(r"^Autoencoder(KL)?", "", index.components["vae"].name)):
        return word[0].lower()
    scale = read_json(index.folder / "vae" / "config.json").get("scaling_factor")
    aliases = [alias for alias, family in FAMILIES.items() if family.settings.latent_scale == scale]
    patterns = [name.pattern for prefix, name in _OWN_VAE.items() if any(alias.startswith(prefix) for alias in aliases)]
    return "|".join(patterns) or index.class_name[:3].lower()


def fitting_encoders(checkpoint: Checkpoint, folder: UiFolder, memo: Memo) -> dict[str, list[UiFile]]:
    """List the files that fit each text encoder that the model lacks, by its part."""
    missing_parts = [part for part in checkpoint.missing_parts if part in checkpoint.family.TOKENIZERS]
    candidates: dict[str, list[_Candidate]] = {part: [] for part in missing_parts}
    for file in _distinct(folder.files("text_encoders")) if missing_parts else ():
        with contextlib.suppress(*_UNUSABLE_FILE):
            changed = with_text_encoders(checkpoint, [str(file.path)], memo)
            if changed.warnings == checkpoint.warnings:  # A related model, such as UMT5, has tensors left over.
                for part in set(missing_parts) - set(changed.missing_parts):
                    candidates[part].append(_Candidate(file, changed.networks[part]))
    fitting_sets = list(_fitting_sets(checkpoint, candidates))
    return {
        part: [file for file, network in found if any(networks.get(part) == network for networks in fitting_sets)]
        for part, found in candidates.items()
    }


def _fitting_sets(checkpoint: Checkpoint, candidates: dict[str, list[_Candidate]]) -> Iterator[dict[str, Network]]:
    """Yield each choice of architectures whose widths suit the transformer. SD 3.5's two CLIPs can only fit together.

    A part for which no file fits has the published architecture, or is left out if the model can run without it.
    """
    choices: list[list[Network | None]] = []
    for part, found in candidates.items():
        fallback = None if part in checkpoint.family.OPTIONAL_PARTS else checkpoint.networks[part]
        choices.append(list(dict.fromkeys([*(candidate.network for candidate in found), fallback])))
    settled = {part: network for part, network in checkpoint.networks.items() if part not in candidates}
    for choice in itertools.product(*choices):
        networks = {part: network for part, network in zip(candidates, choice, strict=True) if network is not None}
        try:
            checkpoint.family.assembler().check_parts_fit(
                replace(checkpoint, networks=settled | networks, missing_parts=())
            )
        except InputError:
            continue
        yield networks


def _distinct(files: list[UiFile]) -> list[UiFile]:
    """Leave out each link to a file that is listed already."""
    by_real_path: dict[str, UiFile] = {}
    for file in files:
        by_real_path.setdefault(os.path.realpath(file.path), file)
    return list(by_real_path.values())
