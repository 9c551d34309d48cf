"""One block of a host's model: what it is like now, and how its weights are reached for the length of a call."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from engine_builder.core.diffusers_internals import PLAIN_COMFY_WEIGHT, active_attention_backend
from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.arguments import Flattened, flatten_call, unflatten
from engine_builder.graphs.capture.attention import HostValue
from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.graphs.capture.module_state import ModuleState, weight_name
from engine_builder.graphs.capture.steps import Submodule
from engine_builder.graphs.capture.tracing import PLAIN_TENSORS, LeafForm, TensorForm, Tracing
from engine_builder.pipelines.blocks.comfy_weights import from_comfy_weight, is_comfy_weight
from engine_builder.pipelines.blocks.hooks import hooks_of, weight_hooks_of
from engine_builder.pipelines.blocks.peft_layers import LoraLayer, lora_layers
from engine_builder.pipelines.blocks.quantized_weight import QuantizedWeight

Run = Callable[[Sequence[Any]], list[torch.Tensor]]
"""This runs a plan, given the weight for each place in ``state.weights`` that the plan reads."""
WeightAccess = Callable[[Run], list[torch.Tensor]]
"""This brings in a block's weights, calls the ``Run`` with them, and lets them go again."""


class HostBlock:
    """A block whose weights are its own tensors, or are brought in by the hooks of diffusers or accelerate."""

    def __init__(self, module: torch.nn.Module, unusable: Collection[str | None] = ()) -> None:
        """A weight whose quantization is ``unusable`` on the GPU is turned into floats at each call."""
        self.module = module
        self._unusable = unusable
        self._comfy_places: list[int] = []
        self.parameter_names = _parameter_names(type(module).forward)
        self._state: ModuleState | None = None
        self._wrapped_state: ModuleState | None = None
        """This has PEFT's layers too."""
        self._peft_layers: list[LoraLayer] = []
        self._lora_layers: dict[torch.nn.Module, LoraLayer] = {}
        """The layers that are traced without their LoRAs, by their base layers."""
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._quantized_places: list[int] = []
        self._weight_forms: list[Any] = []

    @property
    def state(self) -> ModuleState:
        assert self._state is not None
        return self._state

    @property
    def streams_weights(self) -> bool:
        """Whether each call brings in weights, so that its time says little about a model that is wholly loaded."""
        return any(hooks_of(layer) for layer in list(self.module.modules())[1:])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the block's own computation, inside any hooks."""
        return type(self.module).forward(self.module, *args, **kwargs)

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flattened:
        return flatten_call(self.parameter_names, args, kwargs)

    def attention_settings(self) -> Hashable:
        """Return something that changes whenever another attention is chosen for the whole model."""
        return active_attention_backend(), torch.nn.functional.scaled_dot_product_attention

    def describe_attention(self, capture: Capture) -> str:
        """Name the attention that this call would run. It is empty if the block has none."""
        names: dict[str, None] = {}
        for attention, call in capture.attention_calls:
            modules = self.state.modules
            leaves = (modules[leaf.path] if isinstance(leaf, Submodule) else leaf for leaf in call.leaves)
            _, kwargs = unflatten(
                call.structure, (leaf.read() if isinstance(leaf, HostValue) else leaf for leaf in leaves)
            )
            names[attention.function.describe(attention.function.read(), kwargs)] = None
        return " and ".join(names)

    def setting_up(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for all that is done only once: capturing, loading, comparing and timing."""
        return contextlib.nullcontext()

    def is_as_described(self) -> bool:
        """Say whether nothing but the values of its weights has changed. Its settings are watched for each capture."""
        if self._wrapped_state is None:
            return False
        try:
            is_current = self._wrapped_state.watch.is_current() and all(map(LoraLayer.is_current, self._peft_layers))
            return is_current and self._read_weight_forms() == self._weight_forms
        except (AttributeError, KeyError):  # A weight has been deleted, or has been replaced by a number.
            return False

    def describe(self) -> None:
        self.parameter_names = _parameter_names(type(self.module).forward)
        self._wrapped_state = None
        self._state = state = self._new_state()
        peft_layers = self._find_peft_layers()
        self._peft_layers = list(peft_layers.values())
        plain = {wrapper: layer for wrapper, layer in peft_layers.items() if layer.is_plain(state.watch)}
        self._lora_layers = {layer.base: layer for layer in plain.values()}
        if plain:
            self._state = ModuleState(self.module, unwrapped={wrapper: layer.base for wrapper, layer in plain.items()})
        self._quantized_places, self._comfy_places = [], []
        self._holders = [slot.holder for slot in self._state.weights]
        self._keys = [slot.key for slot in self._state.weights]
        self._comfy_places = [place for place, each in enumerate(self.weights()) if is_comfy_weight(each)]
        self._quantized_places = [place for place, each in enumerate(self.weights()) if type(each) is QuantizedWeight]
        self._weight_forms = self._read_weight_forms()
        self._wrapped_state = state

    def _new_state(self) -> ModuleState:
        return ModuleState(self.module)

    def _find_peft_layers(self) -> dict[torch.nn.Module, LoraLayer]:
        return lora_layers(self.module)

    @property
    def has_loras(self) -> bool:
        return any(layer.adapters for layer in self._lora_layers.values())

    def all_weights(self) -> list[Any]:
        """Return its weights with those of its LoRAs."""
        return [*self.weights(), *(self.module.parameters() if self._lora_layers else ())]

    def weights(self) -> list[Any]:
        """Return what lies in each of the places in ``state.weights``."""
        weights = list(map(operator.getitem, self._holders, self._keys))
        for place in self._comfy_places:
            weights[place] = from_comfy_weight(weights[place])
        for place in self._quantized_places:
            if not weights[place].is_in_8_bits:
                weights[place] = weights[place].to_float()
        return weights

    def _read_weight_forms(self) -> list[Any]:
        weights: list[Any] = list(map(operator.getitem, self._holders, self._keys))
        forms = [None if weight is None else (type(weight), weight.dtype, weight.shape) for weight in weights]
        formats = [weights[place].comfy_quant for place in self._comfy_places]
        own = (weights[place] for place in self._quantized_places if place not in self._comfy_places)
        return [*forms, *formats, *(weight.is_in_8_bits and weight.layer_format for weight in own)]

    def describe_call(self, call: Flattened) -> BlockCall:
        """Return all that a capture depends on. Raise ``CaptureError`` if something in the block rules one out."""
        compute_types = {}
        for path, layer in list(self.module.named_modules())[1:]:
            for hook in weight_hooks_of(path, layer):
                if hasattr(hook, "compute_dtype"):
                    compute_types[layer] = hook.compute_dtype
        forms: list[TensorForm | None] = []
        formats = {}
        for slot, weight in zip(self.state.weights, self.weights(), strict=True):
            if weight is None:
                forms.append(None)
                continue
            if isinstance(weight, QuantizedWeight):
                formats[weight_name(slot)] = weight.layer_format
            elif type(weight) not in PLAIN_TENSORS:
                raise CaptureError(f"its weight {slot.path}.{slot.key} is a {type(weight).__name__}")
            layer = self.state.modules[slot.path]
            dtype = compute_types.get(layer, weight.dtype) if weight.is_floating_point() else weight.dtype
            forms.append(TensorForm(dtype, tuple(weight.shape)))
        leaves = [leaf_form(leaf) for leaf in call.leaves]
        ranks = {weight_name(self.state.weights[place]): layer.rank for place, layer in self._lora_places().items()}
        described = BlockCall(
            self.state, forms, formats, self.parameter_names, call.structure, leaves, lora_ranks=ranks
        )
        if self._comfy_places:
            described = described._replace(tracing=Tracing(weight_attributes=PLAIN_COMFY_WEIGHT))
        widened = [weight_name(self.state.weights[place]) for place in self._widened_places()]
        return described._replace(
            formats={name: formats[name] for name in formats if name not in widened}, widened=widened
        )

    def _lora_places(self) -> dict[int, LoraLayer]:
        """Return the LoRAs to merge, by the places of their weights in ``state.weights``."""
        slots = [(place, slot) for place, slot in enumerate(self.state.weights) if slot.key == "weight"]
        layers = {place: self._lora_layers.get(self.state.modules[slot.path]) for place, slot in slots}
        return {place: layer for place, layer in layers.items() if layer and layer.adapters}

    def _widened_places(self) -> list[int]:
        """8 bits would round most of a LoRA away. All the weights then leave them, so that one plan serves any LoRA."""
        weights = self.weights()
        places = [place for place in self._quantized_places if type(weights[place]) is QuantizedWeight]
        if self.has_loras or places != self._quantized_places:
            return places
        return [place for place in places if weights[place].layer_format.quantization in self._unusable]

    def weight_access(self, capture: Capture) -> WeightAccess:
        """Return the way to this capture's weights, which is through the hooks of the layers that would run."""
        called = [self.state.modules[path] for path in capture.called_paths if path]
        names = list(map(weight_name, self.state.weights))
        loras = {
            place: layer
            for place, layer in self._lora_places().items()
            if layer.base in called and names[place] in capture.weights_read
        }
        for place in loras:
            if names[place] not in capture.linears:
                raise CaptureError(
                    f"it both calls {self.state.weights[place].path}, which has a LoRA, and reads its weight"
                )
        widened = [place for place in self._widened_places() if names[place] in capture.weights_read]

        def weights() -> list[Any]:
            found = self.weights()
            for place in widened:
                if type(found[place]) is QuantizedWeight:
                    found[place] = found[place].to_float()
            for place, layer in loras.items():
                found[place] = layer.merged(found[place])
            return found

        layers = [
            layer
            for each in called
            for layer in (self._lora_layers[each].called_layers() if each in self._lora_layers else [each])
        ]
        return functools.partial(_with_hooks, [(layer, hook) for layer in layers for hook in hooks_of(layer)], weights)


def _with_hooks(hooks: list[tuple[Any, Any]], weights: Callable[[], list[Any]], run: Run) -> list[torch.Tensor]:
    """The hooks finish only after the run, since one that streams weights waits for the work that reads them."""
    if not hooks:
        return run(weights())
    prepared = []
    try:
        for layer, hook in hooks:
            hook.pre_forward(layer)
            prepared.append((layer, hook))
        return run(weights())
    finally:
        for layer, hook in reversed(prepared):
            hook.post_forward(layer, None)


@functools.lru_cache(256)
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    _self, *parameters = inspect.signature(forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]


def leaf_form(leaf: Any) -> LeafForm:
    if isinstance(leaf, int):
        return leaf
    if type(leaf) not in PLAIN_TENSORS or leaf.is_nested or leaf.layout != torch.strided:
        raise CaptureError(f"one of its arguments is a special kind of tensor ({type(leaf).__name__})")
    return TensorForm(leaf.dtype, tuple(leaf.shape))
