"""A ``Family`` is a set of networks that work together, and a ``Checkpoint`` is one opened model of a family."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from engine_builder.models.families.settings import Settings
from engine_builder.models.networks.axes import PromptAxis, SideAxis
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Range
from engine_builder.weights.weight import Weight, Weights

if TYPE_CHECKING:
    from engine_builder.models.families.protocols import Assembler, ComfySupport, Detector, PipelineSupport


class Family(msgspec.Struct, frozen=True, kw_only=True):
    """Models that have the same parts, such as SDXL and its fine-tunes.

    The fields describe the published model. What a family does is behind the four protocols of ``protocols.py``.
    """

    PARTS: ClassVar[dict[str, type[Network]]]
    """Every part that a model of this family can have, with its kind of network."""
    DATA_FLOW: ClassVar[tuple[str, ...]]
    """The same parts, each before those that read its results."""
    DENOISER: ClassVar[str]
    AUTOENCODER: ClassVar[tuple[str, ...]] = ("vae_decoder", "vae_encoder")
    TOKENIZERS: ClassVar[dict[str, str]]
    """The name of each text encoder's tokenizer."""
    OPTIONAL_PARTS: ClassVar[tuple[str, ...]] = ()
    """The text encoders that a model can run without. The checkpoint of such a model has no network for them."""

    alias: str
    title: str
    repository: str
    """Where the Hub keeps the alias's weights."""
    networks: Mapping[str, Network]
    """The published architecture of each part."""
    sides: Range
    """The default range of an image's sides, in pixels."""
    settings: Settings
    vae_overflows: bool = False
    refines: bool = False
    """Whether it only finishes images that another model began."""
    miniature: Mapping[str, Network] = {}
    """Small networks with the published sizes of attention head, which ``selftest`` builds."""

    def detector(self) -> "Detector":
        raise NotImplementedError

    def assembler(self) -> "Assembler":
        raise NotImplementedError

    def pipeline(self) -> "PipelineSupport":
        """Return its support for diffusers pipelines. This imports diffusers."""
        raise NotImplementedError

    def comfyui(self) -> "ComfySupport":
        """Return its support for ComfyUI. This imports torch."""
        raise NotImplementedError

    def precision(self, checkpoint: "Checkpoint", part: str, wanted: str | None) -> str:
        """Return the float type that a part is built in, when the user wants this one or has not said."""
        raise NotImplementedError

    def published(self, name: str) -> "Checkpoint":
        """Return the published architecture and settings, with no weights."""
        return Checkpoint(
            name=name,
            family=self,
            networks=dict(self.networks),
            settings=self.settings,
            vae_overflows=self.vae_overflows,
        )

    def parts_in(self, component: str) -> list[str]:
        """Return the parts whose weights a pipeline's component holds.

        The ``vae`` holds two. A model numbers its later ControlNets, as in ``controlnet_2``.
        """
        parts = []
        for part, network_class in self.PARTS.items():
            if network_class.KIND and re.fullmatch(rf"{network_class.KIND}(_[2-9])?", component):
                parts.append(component)
            elif component in (part, network_class.COMPONENT):
                parts.append(part)
        return parts

    def component_of(self, part: str) -> str:
        """Return the name of the pipeline component, and of the subfolder, that holds this part."""
        return self.PARTS[part].COMPONENT or part

    @property
    def denoiser_class(self) -> str:
        """The name of its denoiser's class in diffusers."""
        return self.networks[self.DENOISER].class_name

    @property
    def prompt_axis(self) -> PromptAxis:
        """The lengths of prompt that its denoiser takes."""
        axis = self.networks[self.DENOISER].prompt_axis
        assert axis is not None
        return axis


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model that has been opened, whatever form it came in. No tensor's data has been read."""

    name: str
    family: Family
    networks: dict[str, Network]
    settings: Settings
    weights: dict[str, Weights] = {}
    """The weights of each part, for the parts that were asked for and are on this machine."""
    folder: Path | None = None
    vae_overflows: bool = False
    """Whether the autoencoder's activations pass the range of fp16."""
    states_prediction: bool = False
    """Whether the model states its own prediction type. If not, it has its family's default."""
    doubts_prediction: bool = False
    """Whether that default may well be wrong, so that the UNet must be asked before it samples."""
    other_settings: Settings | None = None
    """Its settings if ``settings`` has guessed wrong whether it is distilled. This is None if a config has told."""
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What was assumed about the model, or chosen for it, that its user should know."""
    embeddings: dict[str, dict[str, Weight]] = {}
    """The vectors of textual inversions, by token and then by part."""
    image_projection: Weights = {}
    image_encoder: Path | None = None
    """An IP-Adapter's projection and image encoder come before the denoiser, and run in torch."""
    missing_parts: tuple[str, ...] = ()
    """Parts that its file leaves to other files. Until those are given, they have the published architecture."""
    unknown_parts: dict[str, str] = {}
    """The missing parts whose published architecture does not suit this model, each with the error to give for it."""

    @property
    def side_step(self) -> int:
        """The sides of an image must be multiples of this."""
        axes = [axis for network in self.networks.values() for axis in network.axes]
        return max((axis.step for axis in axes if isinstance(axis, SideAxis)), default=1)

    @property
    def controlnets(self) -> list[str]:
        return [part for part, network in self.networks.items() if network.KIND]

    def with_warning(self, warning: str) -> "Checkpoint":
        return msgspec.structs.replace(self, warnings=(*self.warnings, warning))

    def with_note(self, note: str) -> "Checkpoint":
        return msgspec.structs.replace(self, notes=(*self.notes, note))


FolderConfigs = dict[str, dict[str, Any]]
"""The JSON files of a diffusers folder, by their paths inside it."""
