"""So does a change to what a model file, or the reading of a checkpoint, makes of the same weights.

That code is the same in every tier, so only the portable one is pinned.
"""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from leyden.backends.base import Segment
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions
from tests.backends.cpu.bits import pins
from tests.backends.cpu.bits.inputs import Inputs
from tests.checkpoint import ggufs
from tests.conftest import ARCHITECTURES

PAGES = [1, 0]


def with_fixed_weights(toy, folder):
    """A toy's own weights come from PyTorch's generator, which depends on its release and on the CPU."""
    shutil.copytree(toy, folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        values = Inputs(name.replace("language_model.", "")).floats(*tensor.shape)
        if tensor.ndim > 1:
            values /= np.float32(8)
        tensors[name] = torch.from_numpy(values).to(tensor.dtype)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_gguf(folder):
    metadata, tensors = ggufs.convert(folder)
    for name, tensor in tensors.items():
        if name.endswith(".ssm_a"):  # loading takes its logarithm in float32, which is the same everywhere only for 1
            tensors[name] = np.full_like(tensor, -1)
        if name == "rope_freqs.weight":  # PyTorch computed these
            tensors[name] = np.arange(1, len(tensor) + 1, dtype=np.float32)
    return ggufs.write(folder.with_suffix(".gguf"), metadata, tensors)


def logits_and_state(checkpoint):
    """After a prompt, a single token, and drafts of which one is kept."""
    loaded = LoadedModel(checkpoint, EngineOptions(kernels="portable", threads=1))
    ops, model, predictor, state = loaded.ops, loaded.model, loaded.predictor, loaded.state
    inputs = Inputs("tokens")
    for segment in Segment(70, 0, 0, PAGES), Segment(1, 70, 0, PAGES), Segment(3, 71, 0, PAGES, tentative=2):
        tokens = inputs.bytes(segment.count).tolist()
        batch = ops.batch([segment])
        hidden = model.forward(tokens, state, batch)
        if predictor:
            predictor.remember(tokens, hidden, state, batch)
        ops.commit(batch, [segment.tentative // 2])
        yield model.logits(hidden)
    if predictor:
        yield predictor.logits(predictor.forward([7], None, state, ops.batch([Segment(1, 73, 0, PAGES)])), ())
    for page in PAGES:
        yield state.pages.read(page)
    yield state.slots.read(0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_and_state_are_those_of_this_arithmetic_version(request, tmp_path, architecture):
    folder = with_fixed_weights(request.getfixturevalue(architecture), tmp_path / architecture)
    checkpoints = {"safetensors": folder, "GGUF": as_gguf(folder)}
    found = {form: pins.digest(logits_and_state(path)) for form, path in checkpoints.items()}
    pins.check(f"model {architecture}", found)
