import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden import LLM, LeydenError, Sampling
from leyden.cache.keys import pack
from leyden.engine.costs import StepCosts, best_count
from leyden.engine.drafters import longest_match
from leyden.engine.engine import Engine
from leyden.engine.types import EngineOptions, Request
from tests.engine.test_one_answer import alone


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60))
def test_the_longest_match_is_the_latest_of_the_longest(ids):
    runs = [
        (n, end) for end in range(1, len(ids)) for n in range(1, min(end, 16) + 1) if ids[end - n : end] == ids[-n:]
    ]
    assert longest_match(pack([*ids, 9]), len(ids))[::-1] == max(runs, default=(0, 0))


@pytest.mark.parametrize(("slope", "chance"), [(0.05, 0.9), (0.3, 0.8), (0.35, 0.3), (1, 0.9), (0.1, 0.5)])
def test_the_choice_of_length_nears_the_best_on_a_noisy_machine_that_slows_down(slope, chance):
    rng, costs, chances = random.Random(0), StepCosts(1), [chance**n for n in range(1, 16)]
    tokens = steps = 0
    for step in range(1500):
        count = best_count(1, chances, costs.curve(15))[1] if costs.plain_seconds else 0
        held_up = 5 if step == 0 or rng.random() < 0.02 else 1
        costs.add(count, (1 + slope * count) * (1 + step / 500) * rng.lognormvariate(0, 0.05) * held_up)
        tokens, steps = tokens + 1 + sum(chances[:count]), steps + 1 + slope * count
    assert tokens / steps > 0.95 * max((1 + sum(chances[:n])) / (1 + slope * n) for n in range(16))


def test_auto_gives_up_on_a_predictor_that_is_never_right(hybrid, monkeypatch):
    monkeypatch.setattr(StepCosts, "add", lambda self, n, _, add=StepCosts.add: add(self, n, 1 + 0.35 * n))
    engine = Engine(hybrid, EngineOptions())
    del engine.speculation.drafters[:-1]
    engine.speculation.drafters[-1].draft = lambda wishes: {job: [5] * count for job, count in wishes.items()}
    alone(engine, Request(0, [9], Sampling(seed=0, max_tokens=600, ignore_eos=True, logit_bias={5: -100})))
    assert 3 < engine.load().draft_tokens < 30


def test_forced_tokens_are_drafts_that_are_all_accepted(llama):
    engine, text = Engine(llama, EngineOptions(speculate=8)), "abcdefghijklmnopqrstuvwxyz"
    outputs = alone(engine, Request(0, [5], Sampling(), grammar=f'start: "{text}"'))
    assert (len(outputs), engine.load().drafts) == (27, 3)
    assert engine.load().draft_tokens == engine.load().accepted_tokens == sum(o.drafted for o in outputs) == 23


def test_shared_noise_lets_drafts_be_accepted_where_sampling_is_a_matter_of_chance(parrot):
    engine = Engine(parrot, EngineOptions(speculate=1))
    outputs = alone(
        engine, Request(0, [1000], Sampling(temperature=100, top_p=1, seed=1, max_tokens=41, ignore_eos=True))
    )
    assert len({output.id for output in outputs}) > 35
    assert engine.load().accepted_tokens > 10


@pytest.mark.parametrize("value", ["fast", -1, 65, 2.5])
def test_a_bad_setting_is_named(hybrid, value):
    with pytest.raises(LeydenError, match="speculate must be auto, off or a number up to 64"):
        LLM(hybrid, speculate=value)
