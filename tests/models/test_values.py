"""Whole models: the reference against transformers, and the kernels against the reference."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import divergence
from leyden.backends.cpu import _kernels
from leyden.backends.reference import ReferenceBackend
from tests.conftest import ARCHITECTURES
from tests.running import logits


def random_tokens(count, vocabulary=250):
    return np.random.default_rng(count).integers(0, vocabulary, count).tolist()


@pytest.mark.parametrize(
    ("model", "oracle"),
    [*((model, model) for model in (*ARCHITECTURES, "smollm", "tiny_bf16")), ("tiny_nvfp4", "tiny_bf16")],
)
def test_the_reference_matches_transformers(request, model, oracle):
    folder = request.getfixturevalue(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(request.getfixturevalue(oracle), dtype=torch.float32)
    tokens = divergence.passages(folder, 1)[0][:150]
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens])).logits[0].numpy()
    assert_allclose(logits(folder, tokens, [100, 1, 49], kernels="reference"), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("tier", _kernels.tiers())
@pytest.mark.parametrize("model", ARCHITECTURES)
@pytest.mark.usefixtures("float_arithmetic")
def test_in_float_arithmetic_kernels_differ_only_by_their_half_precision_kv(request, monkeypatch, model, tier):
    folder, tokens, exact = request.getfixturevalue(model), random_tokens(300), ReferenceBackend.attention

    def rounded(self, q, k, v, *rest):
        return exact(self, q, k.astype(np.float16), v.astype(np.float16), *rest)

    monkeypatch.setattr(ReferenceBackend, "attention", rounded)
    error = np.abs(logits(folder, tokens, kernels=tier) - logits(folder, tokens, kernels="reference"))
    assert np.median(error) < 5e-5
    assert error.max() < 1e-2  # where the two round a key differently


@pytest.mark.parametrize(
    ("model", "tier", "length"),
    [
        *((model, tier, 600) for model in ("hybrid", "llama") for tier in _kernels.tiers()),
        *((model, None, 270) for model in ARCHITECTURES if model not in ("hybrid", "llama")),
        ("tiny_nvfp4", None, 270),
        ("tiny_nvfp4", "portable", 40),
        ("smollm", None, 70),
    ],
)
def test_chunks_and_threads_never_change_a_bit(request, model, tier, length):
    folder, tokens = request.getfixturevalue(model), random_tokens(length)
    whole = logits(folder, tokens, kernels=tier, threads=2).view(np.uint32)
    cuts = np.random.default_rng(0).choice(np.arange(1, length), 12, replace=False)
    uneven = np.diff([0, *sorted(cuts), length]).tolist()
    for chunks, threads in ([length], 1), ([1] * length, 2), ([1] * length, 1), (uneven, 2), (uneven[::-1], 5):
        assert_array_equal(logits(folder, tokens, chunks, kernels=tier, threads=threads).view(np.uint32), whole)


# Tripwires, set a little above the measured figures. The gate itself is `benchmarks/run accuracy`.
@pytest.mark.parametrize(("model", "mean", "median"), [("smollm", 6e-6, 3e-6), ("tiny_nvfp4", 0.04, 1e-3)])
def test_divergence_on_real_text_stays_small(request, model, mean, median):
    folder = request.getfixturevalue(model)
    texts = divergence.passages(folder, 4)
    pairs = zip(*(divergence.logprobs(folder, kernels, texts) for kernels in ("reference", None)), strict=True)
    values = np.concatenate([divergence.divergence(*pair) for pair in pairs])
    assert 0 < values.mean() < mean
    assert np.median(values) < median
