import numpy as np
import pytest
import torch
import transformers

from leyden.backends.cpu.backend import CpuBackend
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.sampler import Sampler, likeliest
from leyden.engine.types import Sampling
from leyden.errors import RequestError


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 30, 1.0), (0.6, 30, 0.9), (2.0, 7, 0.7)])
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal((1, 30), np.float32)
    scores = torch.tensor(logits) / temperature
    for warper in (transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    draws, ops = 20_000, CpuBackend(1)
    expected = scores.softmax(-1)[0].numpy() * draws
    sampler = Sampler(Sampling(seed=5), GenerationDefaults(temperature, top_p, top_k))
    counts = np.bincount([sampler.draw(ops, logits, 0, position) for position in range(draws)], minlength=30)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_a_seed_repeats_and_no_seed_does_not():
    logits, ops = np.zeros((1, 1000), np.float32), CpuBackend(1)

    def draws(seed):
        sampler = Sampler(Sampling(seed=seed), GenerationDefaults())
        return tuple(sampler.draw(ops, logits, 0, position) for position in range(8))

    assert draws(0) == draws(0)
    assert len({draws(0), draws(1), draws(-1), draws(None), draws(None)}) == 5


def test_ties_among_the_likeliest_go_to_the_lower_id():
    assert likeliest(np.float32([-2, -1, -2, -1, -2]), 3) == [1, 3, 0]


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"max_tokens": 0}, {"seed": 1.5}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Sampling(**setting)


def test_penalties_bias_and_min_p_leave_the_tokens_that_their_definitions_do():
    logits, ops, prompt = np.random.default_rng(1).standard_normal((1, 12), np.float32), CpuBackend(1), [0, 1, 2]
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1, "logit_bias": {4: 0.7}}
    sampler, written = Sampler(Sampling(temperature=0, **penalties), GenerationDefaults(), prompt), []
    for position in range(40):
        scores = torch.tensor(logits) + 0.7 * (torch.arange(12) == 4)
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + written]), scores)[0]
        counts = torch.tensor([written.count(token) for token in range(12)])
        written.append(sampler.draw(ops, logits, 0, position))
        sampler.accept(written[-1])
        assert written[-1] == (scores - 0.1 * counts - 0.2 * (counts > 0)).argmax()
    assert len(set(written)) > 4

    kept = transformers.MinPLogitsWarper(0.4)(None, torch.tensor(logits) / 2)[0].isfinite().nonzero().flatten().tolist()
    sampler = Sampler(Sampling(temperature=2, seed=0), GenerationDefaults(min_p=0.4))
    assert sorted({sampler.draw(ops, logits, 0, position) for position in range(500)}) == kept != list(range(12))
