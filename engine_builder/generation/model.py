"""What ``place``, ``load`` and ``draw`` ask of a model. ``family.py`` and ``stock.py`` each answer it."""

import contextlib
import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from engine_builder.core.events import Event, Reporter
from engine_builder.generation.context import Context
from engine_builder.generation.parameters import Parameters
from engine_builder.models.families.identity import Model
from engine_builder.models.families.prompts import PromptSyntax
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.pipelines.engines import Engines
from engine_builder.runtime.memory_verdict import MemoryEstimate, Way

if TYPE_CHECKING:
    from engine_builder.generation.block_plans import BlockPlans
    from engine_builder.runtime.timeline import Timeline

Blocks = Literal["if faster", "always", "never"]
"""When a denoiser's blocks run on plans. The last two are for benchmarks."""


class Placement(NamedTuple):
    """Where each part of a model runs. The default has every part on the GPU, and nothing to say."""

    way: Way = "resident"
    needed_bytes: int = 0
    explanation: Event | None = None
    engines: Engines | None = None
    """The parts that run on whole plans. A denoiser that has none runs on block plans, and any other part in torch."""

    def explain(self, report: Reporter) -> None:
        if self.explanation:
            report.send(self.explanation)


class OpenedModel(ABC):
    """A model whose configs have been read, but none of its weights."""

    title: str
    """This names its kind in messages."""
    side_step: int
    embeds_guidance: bool
    """Whether the denoiser takes the guidance scale as an input."""
    edits: bool = False
    """Whether it reads an image as a reference, and adds no noise to it."""
    makes_video: bool = False
    batches_requests: bool = False
    """Whether several prompts may share a call without changing each other's images."""

    def __init__(self, options: dict[str, Any], context: Context, weights_from: str | None = None) -> None:
        """``options`` are the fields of a ``Spec`` that the user has set."""
        self.options = options
        self.context = context
        self.weights_from = weights_from
        self.spec = Spec(**options)

    def with_options(self, **changes: Any) -> Self:
        """Return the same model with other build options."""
        changed = copy.copy(self)
        changed.options = self.options | changes
        changed.spec = dataclasses.replace(self.spec, **changes)
        return changed

    @property
    @abstractmethod
    def prompt_syntax(self) -> PromptSyntax: ...

    @property
    @abstractmethod
    def takes_true_cfg(self) -> bool:
        """Whether a second pass needs ``true_cfg_scale``, because ``guidance`` makes none."""

    @property
    @abstractmethod
    def default_size(self) -> Size: ...

    @abstractmethod
    def defaults(self, params: Parameters) -> dict[str, Any]:
        """Return the model's own value for each field that has one, given what the user has set."""

    def passes(self, field: str, params: Parameters) -> bool:
        """Say whether the pipeline is given this field, as opposed to choosing a value itself."""
        return True

    @abstractmethod
    def check(self, params: Parameters) -> None:
        """Raise ``InputError`` if the model cannot run these parameters, as far as its configs tell."""

    @abstractmethod
    def applies_guidance(self, params: Parameters) -> bool:
        """Say whether ``guidance`` makes a second pass at each step, with the negative prompt."""

    def reads_negative_prompt(self, params: Parameters) -> bool:
        return params.true_cfg_scale > 1 or self.applies_guidance(params)

    def clip_skip_in_uis(self, clip_skip: int) -> int:
        """Convert diffusers' ``clip_skip`` to the number that UIs show."""
        return clip_skip + 1

    @abstractmethod
    def example_fields(self, white: Any) -> dict[str, Any]:
        """Return what a request for timing or preloading must set, with this picture for each image."""

    @abstractmethod
    def estimate_memory(self, size: Size, images: int, encodes: bool, frames: int) -> MemoryEstimate | None:
        """Return its need of GPU memory, or None if the user has chosen what goes on the GPU."""

    def whole_plans(self, way: Way, requests: Sequence[Parameters]) -> Engines | None:
        """Find or build engines that can run all these requests, for the parts that this way keeps on the GPU."""
        return None

    @abstractmethod
    def read_ahead(self) -> None:
        """Download and digest whatever a later step would otherwise have to wait for."""

    def ensure_usual_plans(self) -> None:  # noqa: B027
        """Get the plans that would otherwise be captured or built during some later request."""

    @abstractmethod
    def load_key(self, placement: Placement) -> Hashable:
        """Models that have the same key may share one ``LoadedModel``."""


class Prompt(NamedTuple):
    """One image that is still to be drawn."""

    request_index: int
    params: Parameters
    text: str
    seed: int
    group: int
    """Only images of one group may share a call."""


class LoadedModel(ABC):
    """A model in memory. It serves every task, and only one thread may use it at a time."""

    block_plans: "BlockPlans | None" = None

    def __init__(self, model: OpenedModel, placement: Placement) -> None:
        self.model = model
        self.placement = placement
        self.runtime = model.context.runtime
        self.gpu = model.spec.device if self.runtime == "tensorrt" else None
        self.batch = model.spec.batch
        """The most images in one call."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def batch_for(self, params: Parameters) -> int:
        return self.batch

    @abstractmethod
    def pipeline(self, params: Parameters, timeline: "Timeline") -> contextlib.AbstractContextManager[Any]:
        """Provide the diffusers pipeline for these parameters, with their sampler. Its parts are timed meanwhile."""

    @abstractmethod
    def prompt_warnings(self, params: Parameters) -> Iterable[str]:
        """Return a warning for whatever the text encoders will not read."""

    @abstractmethod
    def prompt_group(self, params: Parameters, prompt: str) -> int:
        """Return a number that is the same for prompts that may share a call."""

    @abstractmethod
    def prompt_arguments(self, batch: Sequence[Prompt], timeline: "Timeline") -> dict[str, Any]:
        """Return the pipeline's arguments for the batch's prompts and negative prompts."""

    @abstractmethod
    def made_from(self) -> Model:
        """Return all that went into the weights, with each file known by its name alone."""

    def tokenizers_of(self, spec: Spec) -> dict[str, Any] | None:
        """Return its tokenizers if they are those of the spec's model, so that they need not be read again."""
        return None

    def plan_keys(self) -> dict[str, str]:
        """Return the key of each plan that has run, by its part or its kind of block."""
        whole = {part: engine.key for part, engine in (self.placement.engines or {}).items()}
        return whole | (self.block_plans.keys() if self.block_plans else {})

    @abstractmethod
    def switch_to(self, model: OpenedModel, placement: Placement) -> bool:
        """Become a model of the same ``load_key``, or return False if that one must be loaded anew."""

    @abstractmethod
    def close(self) -> None:
        """Free the plans and the weights."""
