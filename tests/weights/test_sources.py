"""Weights come from any source of bytes, and from pickles with no torch."""

import msgspec
import numpy as np
import torch
from safetensors.torch import load_file

from engine_builder.builder.resolution import weights_digest
from engine_builder.core.files import no_memo
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.files import read_index
from engine_builder.weights.weight import TensorLayout, Weight
from tests.support.models import noise, weights_path


class Memory(msgspec.Struct, frozen=True):
    data: bytes
    state = None

    def read(self, offset, size):
        return self.data[offset : offset + size]

    def check_unchanged(self):
        pass


def test_tensors_in_memory_have_the_digest_of_their_file(model):
    filed = read_index(weights_path(model, "vae"), no_memo).weights
    held = {
        name: Weight(Memory(value.float().numpy().tobytes()), TensorLayout("float32", tuple(value.shape), 0))
        for name, value in load_file(weights_path(model, "vae")).items()
    }
    assert weights_digest(held, "fp16", memo=None) == weights_digest(filed, "fp16", no_memo)


def test_a_pickle_is_read_as_torch_reads_it(tmp_path):
    whole = noise((6, 8), "whole")
    tensors = {str(kind): whole.to(kind) for kind in (torch.half, torch.bfloat16, torch.double, torch.float8_e4m3fn)}
    tensors |= {"view": whole[2:, 1:5].T, "parameter": torch.nn.Parameter(whole), "scalar": torch.tensor(4)}
    torch.save(
        torch.nn.Linear(1, 1).state_dict() | tensors | {"step": np.float64(1), "size": whole.shape}, tmp_path / "a.pt"
    )
    weights = read_index(tmp_path / "a.pt", no_memo).weights
    assert weights.keys() == {"weight", "bias", *tensors}
    for name, value in tensors.items():
        assert np.array_equal(WeightReader("fp32")(name, weights[name]), value.detach().float()), name
