"""Whole models in the interpreter, against the reference."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from leyden.backends.base import Segment
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from tests.checkpoint import ggufs
from tests.conftest import ARCHITECTURES
from tests.running import logits
from tests.toys import write_qwen

pytestmark = pytest.mark.usefixtures("triton")
TOKENS = [5, 77, 200, 9, 131]


def relative_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def in_float32(folder, copy):
    """Then only keys and values are rounded, and a router's choice is not flipped."""
    weights = shutil.copytree(folder, copy / "model") / "model.safetensors"
    save_file({name: tensor.float() for name, tensor in load_file(weights).items()}, weights)
    return weights.parent


def errors_in_logits(folder):
    found = logits(folder, TOKENS, [4, 1], device="interpreter", speculate="off", max_num_seqs=1)
    return relative_errors(found, logits(folder, TOKENS, kernels="reference"))


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_logits_match_the_reference_closely_in_float32(request, tmp_path, model):
    assert errors_in_logits(in_float32(request.getfixturevalue(model), tmp_path)).max() < 3e-3


@pytest.mark.parametrize("model", ["tiny_nvfp4", "qwen3_5"])
def test_logits_match_the_reference_in_published_formats(request, model):
    assert errors_in_logits(request.getfixturevalue(model)).max() < 4e-2


def test_logits_match_the_reference_from_a_gguf_in_q8_0_and_q4_0(tmp_path):
    metadata, tensors = ggufs.convert(write_qwen(tmp_path, "qwen3", hidden_size=64, intermediate_size=96, head_dim=16))
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if "ffn" in name else "Q8_0"]
            tensors[name] = gguf.quantize(tensor, kind), kind
    assert errors_in_logits(ggufs.write(tmp_path / "m.gguf", metadata, tensors)).max() < 4e-2


@pytest.mark.parametrize("model", ["hybrid", "qwen3_5_moe"])
def test_the_predictors_logits_match_the_reference(request, tmp_path, model):
    folder = in_float32(request.getfixturevalue(model), tmp_path)

    def guesses(**options):
        loaded = LoadedModel(folder, EngineOptions(max_num_seqs=1, **options))
        ops, predictor = loaded.ops, loaded.predictor
        batch = ops.batch([Segment(3, 0, 0, [0])])
        predictor.remember(TOKENS[:3], loaded.forward(TOKENS[:3], batch), loaded.state, batch)
        hidden, rows = None, []
        for position in (3, 4):
            batch = ops.batch([Segment(1, position, 0, [0])])
            hidden = predictor.forward([TOKENS[position]], hidden, loaded.state, batch)
            rows.append(ops.fetch(predictor.logits(hidden, [])))
        return np.concatenate(rows)

    assert relative_errors(guesses(device="interpreter"), guesses(kernels="reference")).max() < 5e-3
