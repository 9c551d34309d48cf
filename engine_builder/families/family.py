"""A model as it is named (``Model``) and as it is opened (``Checkpoint``), and what its ``Family`` says of it."""

import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import msgspec

from engine_builder.core.errors import InputError, needing_packages
from engine_builder.networks.network import Network, Range
from engine_builder.weights.named import Index, Weight, Weights

SCHEDULER = "scheduler/scheduler_config.json"
ASSUMED = "_assumed"
"""Marks a scheduler config that is the family's, for a model that brought none."""


class Lora(NamedTuple):
    path: str
    strength: float = 1.0

    def __str__(self) -> str:
        return f"{self.path}:{self.strength}"

    @property
    def text_strength(self) -> float:
        return self.strength


class SplitLora(NamedTuple):
    """With another strength for the text encoders. It is a class of its own, as programs unpack a ``Lora`` in two."""

    path: str
    strength: float
    text_strength: float

    def __str__(self) -> str:
        return f"{self.path}:{self.strength}:{self.text_strength}"


AnyLora = Lora | SplitLora


class Model(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which model this is. A bundle, a swap, the service's loaded sets and an image's metadata all carry it whole.

    Each field is the ``Spec``'s of the same name.
    """

    model: str
    revision: str | None = None
    vae: str | None = None
    loras: tuple[Any, ...] = ()
    controlnets: tuple[str, ...] = ()
    prediction_type: str | None = None
    tokenizer: str | None = None
    encoders: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    ip_adapter: str | None = None
    image_encoder: str | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What generating needs beside the networks. None of it changes a plan."""

    scheduler: dict[str, Any]
    latent_scale: float
    zero_empty_prompt: bool = True
    """Whether zeros stand in for an absent negative prompt, in a family that has that choice."""
    latents_mean: tuple[float, ...] | None = None
    latents_std: tuple[float, ...] | None = None
    """By channel, for a model that was trained on normalized latents."""
    latent_shift: float | None = None
    flow: bool = False
    """Whether it is sampled by flow matching, and has no prediction type."""
    steps: int = 25
    guidance: float = 7.5
    """These two are what ``generate`` uses unless it is told."""
    distilled: bool = False
    """Whether it was trained to need no second pass without the prompt."""


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model, whatever form it came in."""

    name: str
    family: "Family"
    networks: dict[str, Network]
    settings: Settings
    weights: dict[str, Weights] = {}
    """By part, for the parts whose weights were asked for and are on this machine."""
    folder: Path | None = None
    vae_overflows: bool = False
    """Whether the autoencoder's activations pass the range of fp16."""
    states_prediction: bool = False
    """Whether the prediction type is the model's own word, and not its family's default."""
    doubt: str = ""
    """Why that default may well be wrong."""
    warnings: tuple[str, ...] = ()
    embeddings: dict[str, dict[str, Weight]] = {}
    """Textual inversions, by token and then by part."""
    image_projection: Weights = {}
    image_encoder: Path | None = None
    """The two steps of an IP-Adapter that come before the denoiser, and run in torch."""
    lacks: tuple[str, ...] = ()
    """Parts that its file leaves to other files. Until those are given, they have the published architecture."""

    @property
    def side_step(self) -> int:
        return max(network.side_step for network in self.networks.values())

    @property
    def controlnets(self) -> list[str]:
        return [part for part, network in self.networks.items() if network.KIND]


class Layer(NamedTuple):
    """What one entry of a LoRA changes: these weights, joined along their first axis."""

    part: str
    names: tuple[str, ...]
    rolled: bool = False
    """Whether the LoRA has their two halves in the other order."""


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """Networks that work together. The rest of the package asks it for all that is particular to them."""

    PARTS: ClassVar[dict[str, type[Network]]]
    """Every part that a model of this family can have."""
    DATA_FLOW: ClassVar[tuple[str, ...]]
    """The same parts, each before those that read its results."""
    DENOISER: ClassVar[str]
    AUTOENCODER: ClassVar[tuple[str, ...]]
    TOKENIZERS: ClassVar[dict[str, str]]
    """By the part that reads their tokens."""
    PIPELINE: ClassVar[str]
    """The module that runs it in diffusers. It is imported on use."""
    HOSTING: ClassVar[str]
    """The module that knows its networks in ComfyUI. It is imported on use."""

    alias: str
    title: str
    repository: str
    """Where the Hub keeps the alias's weights."""
    networks: Mapping[str, Network]
    """The published architecture, by part."""
    sides: Range
    """Default sizes in pixels."""
    settings: Settings
    vae_overflows: bool = False
    refines: bool = False
    """Whether it only finishes images that another model began."""
    miniature: Mapping[str, Network] = {}
    """Small networks with the same sizes of attention head, for ``selftest``."""

    def published(self, name: str) -> Checkpoint:
        """The published architecture and settings, with no weights."""
        raise NotImplementedError

    def from_folder(self, folder: Path, name: str) -> Checkpoint | None:
        """The architecture of a diffusers folder that has this family's parts. None if it is another family's."""
        raise NotImplementedError

    def from_tensors(self, index: Index, params: Mapping[str, Any], name: str) -> Checkpoint | None:
        """The architecture of a whole model in one source, with ``params`` beside it. None if it is another's."""
        raise NotImplementedError

    def with_encoder(
        self, checkpoint: Checkpoint, stored: Weights, config: Path | None, where: object
    ) -> tuple[Checkpoint, str]:
        """With the architecture of the text encoder that these tensors are, and the name of its part."""
        raise InputError(f"--text-encoder is for FLUX and SD3. {checkpoint.name} is {self.title}, and brings its own.")

    def check_whole(self, checkpoint: Checkpoint) -> None:
        """Raise ``InputError`` if parts that came from several places do not fit together."""
        raise NotImplementedError

    def takes_tokenizer(self, name: str, folder: Path) -> bool:
        """Whether the one in this folder is of the right kind for that name."""
        return True

    def parts_in(self, component: str) -> list[str]:
        """The parts whose weights this component of a pipeline holds. A model may number some, as in controlnet_2."""
        return [
            component if kind.KIND else part
            for part, kind in self.PARTS.items()
            if component in (part, kind.COMPONENT) or (kind.KIND and re.fullmatch(rf"{kind.KIND}_[2-9]", component))
        ]

    def split(self, stored: Weights) -> dict[str, Weights]:
        """By component, for tensors whose names tell which they are of. Empty if they are not this family's."""
        raise NotImplementedError

    def from_memory(
        self, components: Mapping[str, Weights], configs: Mapping[str, Mapping[str, Any]], name: str
    ) -> Checkpoint | None:
        """The architecture that these tensors have, and only their parts. None if it is another family's."""
        raise NotImplementedError

    def variant_in(self, stored: Weights) -> str | None:
        """What a whole model is called, if it is a relative of this family that cannot be run."""
        raise NotImplementedError

    def with_weights(
        self, checkpoint: Checkpoint, stored: Weights, holds: Sequence[str], wanted: Collection[str], where: object
    ) -> Checkpoint:
        """With the ``wanted`` of the parts that these tensors hold. Each is used, harmless, warned of or refused."""
        raise NotImplementedError

    def precision(self, checkpoint: Checkpoint, part: str, wanted: str | None) -> str:
        """A float type. With 8-bit layers, it is that of all the others."""
        raise NotImplementedError

    def with_vae(self, checkpoint: Checkpoint, config: Path | None, stored: Weights) -> Checkpoint:
        """With the autoencoder that the config describes, or else the one that has these tensors."""
        raise NotImplementedError

    def with_controlnet(self, checkpoint: Checkpoint, path: Path, config: Path | None) -> Checkpoint:
        """With one more ControlNet as its last part: the one that the config describes, or else the usual one."""
        raise NotImplementedError

    def with_ip_adapter(self, checkpoint: Checkpoint, stored: Weights, where: object) -> Checkpoint:
        raise InputError(f"--ip-adapter is not supported for {self.title}.")

    def lora_layers(self, networks: Mapping[str, Network]) -> dict[str, Layer]:
        """Every spelling of every layer that a LoRA can change, with underscores for dots."""
        raise NotImplementedError

    def claims_lora(self, inputs: Mapping[str, int]) -> bool:
        """Whether a LoRA whose layers take inputs of these widths is for the published architecture."""
        raise NotImplementedError

    def padding(self, network: Network) -> dict[str, str]:
        """Tokenizer settings for this text encoder, for a tokenizer that is not the model's own."""
        raise NotImplementedError

    def configs(self, checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
        """The JSON files of a diffusers folder that ``from_folder`` reads back as this checkpoint."""
        raise NotImplementedError

    def pipeline(self) -> Any:
        """Whatever has the functions of ``stable_diffusion/pipeline.py``."""
        with needing_packages():
            return importlib.import_module(self.PIPELINE)

    def hosting(self) -> Any:
        """Whatever has the members of ``stable_diffusion/hosting.py``."""
        return importlib.import_module(self.HOSTING)
