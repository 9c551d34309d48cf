"""What the rest of the package asks of a family. Each family implements these four protocols."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from engine_builder.models.families.description import ModelDescription
from engine_builder.models.families.family import Checkpoint, FolderConfigs
from engine_builder.models.families.lora_target import LoraTarget
from engine_builder.models.families.prompts import PromptSyntax
from engine_builder.models.families.settings import Settings
from engine_builder.models.networks.network import Network
from engine_builder.weights.weight import Weights

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, SchedulerMixin
    from transformers import PreTrainedTokenizerBase

    from engine_builder.models.families.adapter import Adapter, PipelineParts


class Detector(Protocol):
    """Recognizes the family's models, tokenizers and LoRAs."""

    def detect(self, model: ModelDescription) -> Checkpoint | None:
        """Return the model's architecture and settings, or None if it belongs to another family."""

    def split(self, tensors: Weights) -> dict[str, Weights]:
        """Sort tensors into components by their names. The result is empty if they belong to another family."""

    def unsupported_variant(self, tensors: Weights) -> str | None:
        """Name the model in a single file, if it is a relative of this family that cannot be run."""

    def claims_lora(self, input_widths: Mapping[str, int]) -> bool:
        """Say whether a LoRA whose layers take inputs of these widths is for the published architecture."""

    def takes_tokenizer(self, name: str, folder: Path) -> bool:
        """Say whether the tokenizer in this folder is of the kind that the family has under that name."""

    def folder_configs(self, checkpoint: Checkpoint) -> FolderConfigs:
        """Return the configs of a diffusers folder in which ``detect`` would find this checkpoint."""


class Assembler(Protocol):
    """Puts weights and add-ons into a checkpoint. ``source`` is what an error calls the tensors' file."""

    def with_weights(
        self, checkpoint: Checkpoint, tensors: Weights, parts: Sequence[str], wanted: Collection[str], source: object
    ) -> Checkpoint:
        """Add the weights of the ``wanted`` parts, from tensors that hold all of ``parts``.

        Each tensor is used, known to be harmless, warned of or refused.
        """

    def with_vae(self, checkpoint: Checkpoint, config_path: Path | None, tensors: Weights) -> Checkpoint:
        """Switch to the autoencoder architecture that the config describes, or else the one that has these tensors."""

    def with_encoder(
        self, checkpoint: Checkpoint, tensors: Weights, config_path: Path | None, source: object
    ) -> tuple[Checkpoint, str]:
        """Switch to the architecture of the text encoder that has these tensors, and also return its part's name."""

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config_path: Path | None) -> Checkpoint:
        """Add a ControlNet as the last part: the one that the config describes, or else the usual one."""

    def with_ip_adapter(self, checkpoint: Checkpoint, tensors: Weights, source: object) -> Checkpoint:
        """Add an IP-Adapter's layers to the denoiser."""

    def lora_targets(self, networks: Mapping[str, Network]) -> dict[str, LoraTarget]:
        """Return every spelling of every layer that a LoRA can change, with underscores for dots."""

    def check_parts_fit(self, checkpoint: Checkpoint) -> None:
        """Raise ``InputError`` if parts that came from several files do not fit together."""


class PipelineSupport(Protocol):
    """Runs the family in stock diffusers pipelines."""

    @property
    def tasks(self) -> Collection[str]:
        """Those of text2img, img2img and inpaint that it has a pipeline for."""

    @property
    def prompt_syntax(self) -> PromptSyntax:
        """The syntax in which the methods below read prompts."""

    @property
    def takes_true_cfg(self) -> bool:
        """Whether its pipelines take ``true_cfg_scale``, because their ``guidance_scale`` makes no second pass."""

    def load_tokenizer(self, folder: Path, settings: Mapping[str, str]) -> "PreTrainedTokenizerBase": ...

    def needs_mask(self, checkpoint: Checkpoint) -> bool:
        """Say whether the model can only inpaint."""

    def make_pipeline(
        self,
        parts: "PipelineParts",
        task: str,
        tokenizers: Mapping[str, "PreTrainedTokenizerBase"],
        scheduler: "SchedulerMixin",
        with_controlnet: bool,
    ) -> "DiffusionPipeline":
        """Make diffusers' pipeline for the task, with components that call the parts."""

    def apply_settings(self, pipe: "DiffusionPipeline", settings: Settings) -> None:
        """Give a pipeline the settings of the model that was swapped in, all but its scheduler."""

    def replacements(
        self, pipe: "DiffusionPipeline", originals: Mapping[str, Any], parts: "PipelineParts", engines: Collection[str]
    ) -> dict[str, "Adapter"]:
        """Return the modules that take the place of these components in a user's own pipeline."""

    def clip_skip_in_uis(self, checkpoint: Checkpoint, clip_skip: int) -> int:
        """Convert diffusers' ``clip_skip`` to the number that UIs show."""

    def check_clip_skip(self, checkpoint: Checkpoint, clip_skip: int) -> None:
        """Raise ``InputError`` if the model cannot skip so many of CLIP's layers."""

    def tokens_needed(
        self, checkpoint: Checkpoint, tokenizers: Mapping[str, "PreTrainedTokenizerBase"], prompts: Sequence[str]
    ) -> int:
        """Return the value of ``--tokens`` with which the model reads as much of these prompts as it can."""

    def prompt_capacity(self, tokens: int) -> int:
        """Return how many of a prompt's own tokens the model reads with this value of ``--tokens``."""

    def prompt_warnings(
        self, checkpoint: Checkpoint, tokenizers: Mapping[str, "PreTrainedTokenizerBase"], prompts: Sequence[str]
    ) -> Iterable[str]:
        """Return a warning for anything that the model will not read with these prompts, whatever its plans."""

    def prompt_arguments(
        self,
        parts: "PipelineParts",
        tokenizers: Mapping[str, "PreTrainedTokenizerBase"],
        prompts: Sequence[str],
        negative_prompt: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        """Return the pipeline's arguments for these prompts. The negative prompt is None if no pass would read it."""


class ComfySupport(Protocol):
    """Recognizes the family's VAE among ComfyUI's own modules."""

    @property
    def pixels_per_latent(self) -> int:
        """The side of the square of pixels that one latent stands for."""

    def autoencoder_config(self, module: Any) -> dict[str, Any] | None:
        """Return the settings that the VAE's tensors do not tell, or None if it belongs to another family."""
