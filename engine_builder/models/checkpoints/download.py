"""Download just the files that a request needs. This runs in a child process, so a cancel is immediate."""

import inspect
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.core.errors import Error, InputError, UnsupportedModelError
from engine_builder.core.events import Reporter
from engine_builder.core.writing import write_atomically
from engine_builder.models.checkpoints.folder import (
    TOKENIZER_FILES,
    folder_networks,
    read_architecture,
    subfolders,
    tokenizer_names,
    weight_file_names,
    weight_files,
)
from engine_builder.models.checkpoints.pipeline_index import INDEX_FILES, PipelineIndex, read_pipeline_index
from engine_builder.models.checkpoints.pipeline_weights import weight_candidates
from engine_builder.models.families.settings import SCHEDULER
from engine_builder.models.networks.network import Network

_HUB_TIMEOUT_SECONDS = 5
"""How long the Hub gets to answer the first request."""
_WITHOUT_DOWNLOAD = "Building an alias with --swappable needs no download."
_CONFIG_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class RequiredFiles(msgspec.Struct, frozen=True, kw_only=True):
    """The files of a model that must be on this machine. Its configs always must."""

    weights: Sequence[str] = ()
    """The parts whose weights are needed. Any that the model lacks is skipped."""
    tokenizers: bool = False
    prefer_fp16: bool = True
    """Whether to download the smaller ``.fp16`` files, where there are any."""


def download(report: Reporter, repository: str, revision: str, required: RequiredFiles, cache: Path) -> Path:
    """Download the required files into the Hub's cache, and return the folder of their snapshot."""
    commit, file_names = _list_files(repository, revision)
    snapshot = _Snapshot(repository, commit, file_names, cache, report)
    folder = snapshot.folder
    component_folders = snapshot.download_configs()
    family = read_architecture(folder, repository).family  # An unsupported model is refused before its weights come.

    # A reference that exists leads to a copy that still works, so it is moved only once the new copy is whole.
    reference = folder.parents[1] / "refs" / revision
    if revision != commit and not reference.exists():
        write_atomically(reference, commit.encode())
    variants = (".fp16", "", ".bf16") if required.prefer_fp16 else ("", ".bf16", ".fp16")
    for part, component in component_folders.items():
        if part in required.weights:
            snapshot.download_weights(part, component, family.networks[part], variants)
    if required.tokenizers:
        for tokenizer in tokenizer_names(family, component_folders).values():
            snapshot.download_tokenizer(tokenizer)
    if revision != commit:
        write_atomically(reference, commit.encode())
    return folder


def download_pipeline_configs(report: Reporter, repository: str, revision: str, cache: Path) -> Path:
    """Download the index, configs and tokenizers of a pipeline of any family, and return their snapshot's folder.

    A pipeline with no transformer is about to be refused, so only its index is downloaded.
    """
    commit, file_names = _list_files(repository, revision)
    snapshot = _Snapshot(repository, commit, file_names, cache, report)
    index = snapshot.download_index()
    if index.transformers:
        snapshot.download_small_files(index)
        if revision != commit:
            write_atomically(snapshot.folder.parents[1] / "refs" / revision, commit.encode())
    return snapshot.folder


def download_pipeline_weights(
    report: Reporter, repository: str, commit: str, components: Sequence[str], cache: Path
) -> None:
    """Download the weights of some components of any pipeline, whose configs are here at this commit."""
    _, file_names = _list_files(repository, commit)
    _Snapshot(repository, commit, file_names, cache, report).download_components(components)


class _Snapshot(msgspec.Struct, frozen=True):
    """One commit of a repository, whose files are downloaded one at a time."""

    repository: str
    commit: str
    file_names: set[str]
    cache: Path
    report: Reporter

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.repository.replace('/', '--')}" / "snapshots" / self.commit

    def download_configs(self) -> dict[str, str]:
        """Download the configs of the pipeline and its components, and return the subfolder of each part."""
        if INDEX_FILES[0] not in self.file_names and INDEX_FILES[1] in self.file_names:
            raise UnsupportedModelError(f"{self.repository} is a modular pipeline, which has no plans for whole parts.")
        self._download_file("model_index.json")
        component_folders = subfolders(folder_networks(self.folder, self.repository)[1])
        if SCHEDULER in self.file_names:
            self._download_file(SCHEDULER)
        for component in set(component_folders.values()):
            self._download_file(f"{component}/config.json")
        return component_folders

    def download_index(self) -> PipelineIndex:
        self._download_file(next((name for name in INDEX_FILES if name in self.file_names), INDEX_FILES[0]))
        index = read_pipeline_index(self.folder)
        assert index is not None
        return index

    def download_small_files(self, index: PipelineIndex) -> None:
        """Download what the components need apart from weights. Each one's configs come last."""
        for name in sorted(self.file_names, key=lambda name: (name.endswith("config.json"), name)):
            is_small = name.endswith(_CONFIG_SUFFIXES) and ".index." not in name
            if is_small and name.partition("/")[0] in index.components:
                self._download_file(name)

    def download_components(self, components: Sequence[str]) -> None:
        """Download one set of weights for each. No file of code is ever fetched."""
        for component in components:
            prefix = f"{component}/"
            names = [name.removeprefix(prefix) for name in self.file_names if name.startswith(prefix)]
            for files in weight_candidates(names)[:1]:
                self._download_file(prefix + files.entry, component)
                for shard in files.shards(self.folder / component):
                    self._download_file(prefix + shard, component)

    def download_weights(self, part: str, component: str, network: Network, variants: tuple[str, ...]) -> None:
        """Download a part's weights in the first variant that is published, or finish those that are here in part."""
        if not weight_files(self.folder / component, network):
            candidates = [f"{component}/{name}" for name in weight_file_names(network, variants)]
            published = [name for name in candidates if name in self.file_names]
            # If none is published, asking for the usual name gives the error.
            self._download_file(published[0] if published else candidates[0], part)
        for shard in weight_files(self.folder / component, network):
            if not shard.exists():
                self._download_file(f"{component}/{shard.name}", part)

    def download_tokenizer(self, tokenizer: str) -> None:
        """Download whichever files a tokenizer has. Only its config must exist."""
        for name in TOKENIZER_FILES:
            if f"{tokenizer}/{name}" in self.file_names or name == "tokenizer_config.json":
                self._download_file(f"{tokenizer}/{name}")

    def _download_file(self, name: str, part: str = "") -> None:
        """Download one file. Progress is reported only if it holds a part's weights."""
        from huggingface_hub import errors, hf_hub_download

        repository = self.repository
        if name not in self.file_names:
            raise InputError(f"{repository} has no {name}, so it is not a whole model in diffusers' format.")
        options = {}
        # The version of huggingface_hub that transformers 4 needs has no such parameter.
        if "tqdm_class" in inspect.signature(hf_hub_download).parameters:
            options["tqdm_class"] = _progress_bar_class(self.report, part, name)
        if part:
            self.report("started", part, "download", name)
        try:
            hf_hub_download(repository, name, revision=self.commit, cache_dir=self.cache, **options)
        except errors.GatedRepoError as error:
            raise InputError(
                f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and then set "
                "HF_TOKEN or run: hf auth login.",
                _WITHOUT_DOWNLOAD,
            ) from error
        if part:
            self.report("progress", part, "download", name, 1.0)
            self.report("finished", part, "download", name)


def _list_files(repository: str, revision: str) -> tuple[str, set[str]]:
    """Ask the Hub which commit a revision is at, and for the names of that commit's files."""
    from huggingface_hub import HfApi, errors

    try:
        info = HfApi().model_info(repository, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.GatedRepoError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository} is not a folder here, nor a model that the Hub shows you. "
            "Check the name. For a private or gated model, accept its terms and set HF_TOKEN."
        ) from error
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise Error(
            f"Cannot get {repository} from the Hub ({cause}), and no folder here has that name.",
            f"Name a local copy, or set HF_ENDPOINT to a mirror. {_WITHOUT_DOWNLOAD}",
        ) from error
    return str(info.sha), {file.rfilename for file in info.siblings or ()}


def _progress_bar_class(report: Reporter, part: str, name: str) -> Any:
    """Return a tqdm class that sends progress events and prints nothing."""
    from tqdm import tqdm

    # A Xet download makes two bars, for bytes received and bytes written. The one that is further on is reported.
    fraction = 0.0

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(total=settings.get("total"), initial=settings.get("initial", 0), file=io.StringIO())

        def display(self, *args: Any, **settings: Any) -> None:
            nonlocal fraction
            if part and self.total:
                fraction = max(fraction, min(1.0, self.n / self.total))
                report("progress", part, "download", name, fraction)

    return ReportingBar
