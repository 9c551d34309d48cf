"""Models from the Hugging Face Hub. Files already in the Hub's cache are used with no network and no Hub client."""

import os
import re
from pathlib import Path

import msgspec

from engine_builder.core.child import run_child
from engine_builder.core.events import Reporter
from engine_builder.models.checkpoints.download import RequiredFiles, download
from engine_builder.models.checkpoints.folder import (
    folder_networks,
    has_tokenizer,
    subfolders,
    tokenizer_names,
    weight_files,
)
from engine_builder.models.networks.network import Network

HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


class Repository(msgspec.Struct, frozen=True):
    """A model on the Hub, at one branch, tag or commit."""

    id: str
    revision: str

    def local_folder(self) -> Path:
        """Return the folder in which the Hub's cache has this revision, or would have it."""
        root = hub_cache() / f"models--{self.id.replace('/', '--')}"
        reference = root / "refs" / self.revision
        commit = reference.read_text().strip() if os.path.isfile(reference) else self.revision
        return root / "snapshots" / commit

    def snapshot(self, required: RequiredFiles) -> Path | None:
        """Return the folder of the local copy, or None unless it has all the required files."""
        folder = self.local_folder()
        if not os.path.isfile(folder / "model_index.json"):
            return None
        family, networks = folder_networks(folder, self.id)
        tokenizers = tokenizer_names(family, networks).values()
        if required.tokenizers and not all(has_tokenizer(folder / name) for name in tokenizers):
            return None
        for part, component in subfolders(networks).items():
            if part in required.weights and not _has_weights(folder / component, networks[part]):
                return None
            if not os.path.isfile(folder / component / "config.json"):
                return None
        return folder

    def fetch(self, required: RequiredFiles, report: Reporter) -> Path:
        """Return the folder of the local copy, after downloading any required files that it lacks."""
        return self.snapshot(required) or self._download(required, report)

    def _download(self, required: RequiredFiles, report: Reporter) -> Path:
        description = f"Downloading {self.id}"
        return run_child(description, None, report, download, self.id, self.revision, required, hub_cache())

    def refresh(self, prefer_fp16: bool, report: Reporter) -> bool:
        """Download the revision's latest commit, and say whether it differs from the local one.

        The new copy gets the same parts and tokenizers as the old one, which stays in use until the new one is whole.
        """
        old_folder = self.snapshot(RequiredFiles())
        parts = folder_networks(old_folder, self.id)[1] if old_folder else ()
        downloaded_parts = [part for part in parts if self.snapshot(RequiredFiles(weights=[part]))]
        has_tokenizers = self.snapshot(RequiredFiles(tokenizers=True)) is not None
        required = RequiredFiles(weights=downloaded_parts, tokenizers=has_tokenizers, prefer_fp16=prefer_fp16)
        new_folder = self._download(required, report)
        has_changed = new_folder != old_folder
        report("note", message=f"{self.id} is {'now' if has_changed else 'still'} at commit {new_folder.name[:12]}.")
        return has_changed


def _has_weights(folder: Path, network: Network) -> bool:
    """Say whether a component's folder has its weights, with no shard missing."""
    files = weight_files(folder, network)
    return bool(files) and all(os.path.isfile(file) for file in files)


def hub_cache() -> Path:
    """Return the folder in which huggingface_hub keeps its downloads, without importing it."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache))).absolute()
