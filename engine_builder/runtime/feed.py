"""Hand a checkpoint's weights to a runner, in the layout that its plan was built for."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import torch
from msgspec.structs import replace

from engine_builder.core.errors import InputError, use_precision
from engine_builder.plans.plan import Plan
from engine_builder.plans.weight_inputs import SCALE_FORM, WeightInput, baked_weight_inputs
from engine_builder.runtime.runner import WeightHolder, torch_type
from engine_builder.weights.arrays import WeightReader, hash_weights
from engine_builder.weights.in_memory import caller_tensor, is_kept_by_caller
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.quantize import quantize_rows
from engine_builder.weights.weight import Weight, Weights, check_unchanged, sources_of

_MAX_CACHED_DIGESTS = 64
_INPUTS_PER_PROGRESS_REPORT = 16


class WeightFeed:
    """Writes a plan's weight inputs, and remembers what is in them, so that a swap writes only those that change.

    It keeps no copy of the values, which are always read from their sources.
    """

    def __init__(self, plan: Plan, runner: WeightHolder) -> None:
        self._runner = runner
        self._precision = plan.precision
        self._formats = {
            name: layer_format if plan.rotated else replace(layer_format, rotation_size=0)
            for name, layer_format in plan.network.layer_formats(plan.quantization).items()
        }
        inputs = plan.weight_inputs or baked_weight_inputs(plan.network, plan.quantization)
        position = {name: index for index, name in enumerate(plan.network.weights())}
        self._inputs = sorted(inputs, key=lambda weight_input: position[weight_input.sources[0]])
        """Inputs that come from the same weight are next to one another, so that it is computed only once."""
        self._loaded_sources: dict[str, list[Weight]] = {}
        """The weights that are in the runner, by the name of their input."""
        self._digests: dict[tuple[Weight, ...], str] = {}
        self.duplicated_bytes = 0
        """How much the last load copied from the caller's tensors on the same GPU, which the caller still has."""

    def keep_if_equal(self, weights: Weights, check_cancel: Callable[[], None]) -> None:
        """Mark these weights as loaded if they are in other files than the loaded ones, but have the same values.

        Fine-tunes often share a VAE or a text encoder, and the next ``load`` then writes nothing.
        """
        loaded = self._loaded_weights()
        if loaded.keys() != weights.keys() or self._formats:
            return
        loaded = {name: loaded[name] for name in weights}
        old_sources = {weight.source for weight in loaded.values()}
        new_sources = {weight.source for weight in weights.values()}
        if not old_sources.isdisjoint(new_sources):
            return
        if not all(source.state for source in (*sources_of(loaded), *sources_of(weights))):
            return
        if len(self._digests) > _MAX_CACHED_DIGESTS:
            self._digests.clear()

        def are_equal(old: Weights, new: Weights) -> bool:
            return self._digest(old, check_cancel) == self._digest(new, check_cancel)

        # The smallest weight is compared first, since it tells most models apart at no cost.
        smallest = min(weights, key=lambda name: math.prod(weights[name].stored.shape))
        with contextlib.suppress(InputError):  # The old files may be gone.
            if are_equal({smallest: loaded[smallest]}, {smallest: weights[smallest]}) and are_equal(loaded, weights):
                self._loaded_sources = {
                    target.name: [weights[name] for name in target.sources] for target in self._inputs
                }

    def _loaded_weights(self) -> dict[str, Weight]:
        """Return the weights that are in the runner, by their names in the network."""
        loaded: dict[str, Weight] = {}
        for target in self._inputs:
            loaded.update(zip(target.sources, self._loaded_sources.get(target.name, ()), strict=False))
        return loaded

    def _digest(self, weights: Weights, check_cancel: Callable[[], None]) -> str:
        """Hash the weights' values. Digests are cached, so a model that comes back is not read again."""
        key = tuple(weights.values())
        if key not in self._digests:
            self._digests[key] = hash_weights(weights, self._precision, check_cancel)
        return self._digests[key]

    def load(self, weights: Weights, on_progress: Callable[[float], None] = lambda fraction: None) -> int:
        """Write every input that does not hold these weights already, and return how many were written."""
        reader = WeightReader(self._precision)
        written = 0
        self.duplicated_bytes = 0
        caller_tensors: dict[str, torch.Tensor | None] = {}

        @functools.lru_cache(maxsize=1)
        def quantize(name: str) -> tuple[torch.Tensor, ...]:
            return quantize_rows(name, weights[name], self._formats[name], self._runner.gpu)

        for index, target in enumerate(self._inputs):
            sources = [weights[name] for name in target.sources]
            if written and index % _INPUTS_PER_PROGRESS_REPORT == 0:
                on_progress(index / len(self._inputs))
            if self._loaded_sources.get(target.name) == sources:
                continue
            if target.form:
                self._loaded_sources.pop(target.name, None)
                values, scales = quantize(*target.sources)
                self._runner.set_weight(target, _view_for(target, scales if target.form == SCALE_FORM else values))
            else:
                # The previous input's tensors are reused, since a split weight feeds several inputs in a row.
                caller_tensors = {
                    name: caller_tensors[name] if name in caller_tensors else caller_tensor(weights[name])
                    for name in target.sources
                }
                self._write_unquantized(target, weights, caller_tensors, reader)
            self._loaded_sources[target.name] = sources
            written += 1
        if written:
            try:
                check_unchanged(weights)
            except InputError:
                self._loaded_sources.clear()  # Any of them may have been read half way through the change.
                raise
        return written

    def _write_unquantized(
        self,
        target: WeightInput,
        weights: Weights,
        caller_tensors: Mapping[str, torch.Tensor | None],
        reader: WeightReader,
    ) -> None:
        """Write one input. ``caller_tensors`` has the caller's tensor for each source, or None if it must be read."""
        pieces = []
        for name, tensor in caller_tensors.items():
            if tensor is None:
                pieces.append(as_tensor(reader(name, weights[name]), self._precision))
            else:
                pieces.append(self._cast(name, tensor))
        self._loaded_sources.pop(target.name, None)
        joined = torch.cat([piece.to(pieces[0].device) for piece in pieces]) if len(pieces) > 1 else pieces[0]
        gpu = self._runner.gpu
        on_same_gpu = [tensor for tensor in caller_tensors.values() if tensor is not None and tensor.device == gpu]
        if len(on_same_gpu) == len(pieces) and all(is_kept_by_caller(weights[name]) for name in target.sources):
            self.duplicated_bytes += self._share_with_caller(target, joined, on_same_gpu)
        else:
            self._runner.set_weight(target, _view_for(target, joined))

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Convert a caller's tensor to the plan's precision, and check that it does not overflow."""
        value = tensor.detach().to(torch_type(self._precision))
        is_rounded_to_half = value.dtype == torch.half and tensor.dtype != torch.half
        if is_rounded_to_half and value.isinf().any() and tensor.float().isfinite().all():
            raise InputError(f"{name} has values too large for fp16.", use_precision("fp32"))
        return value

    def _share_with_caller(self, target: WeightInput, joined: torch.Tensor, originals: list[torch.Tensor]) -> int:
        """Write an input from the caller's tensors on the runner's GPU, sharing their memory if possible.

        Return how many bytes are then on the GPU twice.
        """
        same_dtype = all(tensor.dtype == joined.dtype for tensor in originals)
        in_runner = self._runner.set_weight(target, _view_for(target, joined), shared=same_dtype)
        if in_runner.untyped_storage().data_ptr() == originals[0].untyped_storage().data_ptr():
            return 0
        are_parameters = all(isinstance(tensor, torch.nn.Parameter) for tensor in originals)
        if not (same_dtype and are_parameters and in_runner.numel() == joined.numel()):
            return in_runner.nbytes
        # The runner has a copy in its layout. Pointing the caller's parameters at that frees their old memory.
        views = in_runner.reshape(joined.shape).split([len(tensor) for tensor in originals])
        for parameter, view in zip(originals, views, strict=True):
            parameter.data = view
        return 0

    def clear(self) -> None:
        """Forget what the inputs hold, so that the next ``load`` writes them all."""
        self._loaded_sources.clear()


def _view_for(target: WeightInput, joined: torch.Tensor) -> torch.Tensor:
    """Return the rows of the joined weights that this input takes, in its shape."""
    return joined[target.rows].reshape(target.shape)
