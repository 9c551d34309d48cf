"""A pickle gives the values that ``torch.load(weights_only=True)`` gives."""

import pickle
import subprocess
import sys
import time
import warnings
import zipfile

import numpy as np
import pytest
import torch

import engine_builder as eb
from engine_builder.builder.resolution import weights_digest
from engine_builder.cache.store import Store
from engine_builder.core.files import no_memo
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.files import read_index
from tests.support.models import noise

MATRIX = noise((6, 8), "matrix")
WEIGHTS = {"a.weight": MATRIX, "b.weight": MATRIX.bfloat16()[2:, 1:5].T, "b.bias": MATRIX[0].half()}


def save_old_format(path):
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)


def save_compressed(path):
    torch.save(WEIGHTS, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def saving_with(make_extra):
    return lambda path: torch.save({"extra": make_extra()} | WEIGHTS, path)


FORMS = {
    "old format": save_old_format,
    "compressed": save_compressed,
    "complex tensor": saving_with(lambda: MATRIX.to(torch.complex64)),
    "complex number": saving_with(lambda: 1j),
    "meta tensor": saving_with(lambda: MATRIX.to("meta")),
    "negated view": saving_with(lambda: torch._neg_view(MATRIX)),
    "sparse tensor": saving_with(MATRIX.relu().to_sparse),
    "quantized tensor": saving_with(lambda: torch.quantize_per_tensor(MATRIX, 0.1, 0, torch.qint8)),
    "empty tensor": lambda path: torch.save({"none": torch.zeros(0), "number": 1j} | WEIGHTS, path),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pickle_has_the_values_that_torch_loads(tmp_path, form):
    path = tmp_path / "a.pt"
    with warnings.catch_warnings(action="ignore"):  # torch has deprecated some of these kinds of tensor.
        FORMS[form](path)
        loaded = torch.load(path, weights_only=True)
    expected = {
        name: value.dequantize() if value.is_quantized else value.to_dense().float().resolve_neg()
        for name, value in loaded.items()
        if torch.is_tensor(value) and value.numel() and not value.is_meta and not value.is_complex()
    }
    assert expected.keys() >= WEIGHTS.keys()
    weights = read_index(path, no_memo).weights
    in_a_child = pickle.loads(pickle.dumps(weights))
    for name, value in expected.items():
        assert np.array_equal(WeightReader("fp32")(name, weights[name]), value), name
        assert np.array_equal(WeightReader("fp32", mapped=True)(name, in_a_child[name]), value), name
    assert np.array_equal(WeightReader("fp32")("rows", weights["a.weight"].rows(2, 3)), MATRIX[2:5])


@pytest.mark.parametrize(
    "contents",
    [
        {"model": WEIGHTS, "step": torch.tensor(3)},
        {"module": WEIGHTS, "optimizer": {"state": {0: {"exp_avg": MATRIX}}}},
        {"any name": WEIGHTS, "loss": torch.tensor(0.1)},
        {"state_dict": WEIGHTS, "other": MATRIX},
    ],
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_weights_are_found_beside_training_state(tmp_path, contents, is_zip):
    torch.save(contents, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    weights = read_index(tmp_path / "a.pt", no_memo).weights
    assert weights.keys() == WEIGHTS.keys()
    assert np.array_equal(WeightReader("fp32")("a.weight", weights["a.weight"]), MATRIX)


def test_the_old_format_has_the_usual_digest_and_is_remembered_without_torch(tmp_path):
    save_old_format(tmp_path / "old.pt")
    torch.save(WEIGHTS, tmp_path / "new.pt")
    time.sleep(0.06)  # Nothing is remembered about a file that has only just been written.
    memo = Store(tmp_path / "cache").memo
    digest = weights_digest(read_index(tmp_path / "old.pt", memo).weights, "fp16", memo)
    assert digest == weights_digest(read_index(tmp_path / "new.pt", no_memo).weights, "fp16", no_memo)
    memo.save()
    code = """
import pathlib, sys
from engine_builder.cache.store import Store
from engine_builder.builder.resolution import weights_digest
from engine_builder.weights.files import read_index
memo = Store("cache").memo
weights = read_index(pathlib.Path("old.pt"), memo).weights
print(weights_digest(weights, "fp16", memo), {"torch", "numpy"} & {*sys.modules})
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.split() == [digest, "set()"]


class Payload:
    def __reduce__(self):
        return print, ("ran code",)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_is_left_to_torch_runs_no_code(tmp_path, capsys, is_zip):
    torch.save({"number": 1j, "payload": Payload()}, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(eb.InputError, match="can run code"):
        read_index(tmp_path / "a.pt", no_memo)
    assert not capsys.readouterr().out


def test_the_old_format_is_refused_when_it_is_cut_off(tmp_path):
    save_old_format(tmp_path / "a.pt")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:-20])
    with pytest.raises(eb.InputError, match="cut off or damaged"):
        read_index(tmp_path / "a.pt", no_memo)
