import numpy as np
import pytest
import torch
import transformers

from leyden import LLM
from leyden.backends.cpu.backend import CpuBackend
from leyden.backends.host_sampling import likeliest
from leyden.backends.reference import ReferenceBackend
from leyden.checkpoint.defaults import GenerationDefaults
from leyden.engine.sampling.sampler import Sampler, sampling_batch
from leyden.engine.types import Sampling
from leyden.errors import RequestError


def draw(sampler, logits, positions):
    rows = [sampler.row(position) for position in positions]
    return CpuBackend(1).sample(np.repeat(logits, len(rows), axis=0), sampling_batch(rows)).tolist()


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1.0, 30, 1.0), (0.6, 30, 0.9), (2.0, 7, 0.7)])
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits = np.random.default_rng(0).standard_normal((1, 30), np.float32)
    scores = torch.tensor(logits) / temperature
    for warper in (transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    draws = 20_000
    expected = scores.softmax(-1)[0].numpy() * draws
    sampler = Sampler(Sampling(seed=5), GenerationDefaults(temperature, top_p, top_k))
    counts = np.bincount(draw(sampler, logits, range(draws)), minlength=30)
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected)).all()


def test_a_seed_repeats_and_no_seed_does_not(llama):
    llm = LLM(llama)

    def draws(seed):
        sampling = Sampling(seed=seed, temperature=100, max_tokens=8, ignore_eos=True)
        return tuple(delta.token_id for delta in llm.complete([5], sampling))

    assert draws(0) == draws(0)
    assert len({draws(0), draws(1), draws(-1), draws(None), draws(None)}) == 5


def test_ties_among_the_likeliest_go_to_the_lower_id():
    assert likeliest(np.float32([-2, -1, -2, -1, -2]), 3).tolist() == [1, 3, 0]


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"max_tokens": 0}, {"seed": 1.5}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(RequestError, match=next(iter(setting))):
        Sampling(**setting)


def test_penalties_bias_and_min_p_leave_the_tokens_that_their_definitions_do():
    logits, prompt = np.random.default_rng(1).standard_normal((1, 12), np.float32), [0, 1, 2]
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1, "logit_bias": {4: 0.7}}
    sampler, written = Sampler(Sampling(temperature=0, seed=0, **penalties), GenerationDefaults(), prompt), []
    for position in range(40):
        scores = torch.tensor(logits) + 0.7 * (torch.arange(12) == 4)
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + written]), scores)[0]
        counts = torch.tensor([written.count(token) for token in range(12)])
        written += draw(sampler, logits, [position])
        sampler.accept(written[-1])
        assert written[-1] == (scores - 0.1 * counts - 0.2 * (counts > 0)).argmax()
    assert len(set(written)) > 4

    kept = transformers.MinPLogitsWarper(0.4)(None, torch.tensor(logits) / 2)[0].isfinite().nonzero().flatten().tolist()
    sampler = Sampler(Sampling(temperature=2, seed=0), GenerationDefaults(min_p=0.4))
    assert sorted(set(draw(sampler, logits, range(500)))) == kept != list(range(12))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_a_row_is_sampled_alike_in_any_batch_and_after_drafts_as_after_tokens(kernels):
    ops = CpuBackend(1) if kernels == "cpu" else ReferenceBackend()
    rng = np.random.default_rng(2)
    logits, drafts = rng.standard_normal((60, 50), np.float32), [3, 9, 3]
    options = {"min_p": 0.2, "repetition_penalty": 3, "frequency_penalty": 2, "logit_bias": {3: 2, 9: 2}, "top_k": 9}
    rows, expected, masks = [], [], []
    for seed, row in enumerate(logits):
        sampling = Sampling(seed=seed, **{name: value for name, value in options.items() if rng.random() < 0.5})
        masks.append(rng.random(50) < (0.3 if seed % 2 else 1))
        mask = np.packbits(masks[-1], bitorder="little") if seed % 2 else None
        sampler = Sampler(sampling, GenerationDefaults(), [1, 2])
        rows.append(sampler.row(7, mask, drafts))
        for token in drafts:
            sampler.accept(token)
        expected += ops.sample(row[None], sampling_batch([sampler.row(7, mask)])).tolist()
    before = logits.copy()
    assert ops.sample(logits, sampling_batch(rows)).tolist() == expected
    assert ops.sample(logits[20:40], sampling_batch(rows).select(slice(20, 40))).tolist() == expected[20:40]
    assert all(mask[token] for mask, token in zip(masks, expected, strict=True))
    assert (logits == before).all()
