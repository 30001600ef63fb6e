import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leyden import LLM, LeydenError, Sampling
from leyden.backends.base import LOGIT_ROWS
from leyden.cache.keys import pack
from leyden.engine.drafting.costs import StepCosts, best_count
from leyden.engine.drafting.lookup import longest_match
from leyden.engine.drafting.speculation import MOST_DRAFT_ROWS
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
    del engine.drafters[:-1]
    only_fives = np.where(np.arange(engine.info.vocab_size) == 5, 0, -np.inf).astype(np.float32)
    engine.loaded.predictor.logits = lambda hidden, seen: np.tile(only_fives, (len(hidden), 1))
    alone(engine, Request(0, [9], Sampling(seed=0, max_tokens=600, ignore_eos=True, logit_bias={5: -100})))
    assert 3 < engine.load().draft_tokens < 30


def test_forced_tokens_are_drafts_that_are_all_accepted(llama):
    engine, text = Engine(llama, EngineOptions(speculate=8)), "abcdefghijklmnopqrstuvwxyz"
    outputs = alone(engine, Request(0, [5], Sampling(), grammar=f'start: "{text}"'))
    assert (len(outputs), engine.load().drafts) == (27, 3)
    assert engine.load().draft_tokens == engine.load().accepted_tokens == sum(o.drafted for o in outputs) == 23


@pytest.mark.parametrize("speculate", ["auto", 64])
def test_a_step_is_bounded_in_rows_and_in_logits_however_much_is_forced(llama, speculate):
    engine, text = Engine(llama, EngineOptions(speculate=speculate)), "forced " * 150
    model, rows, logit_rows = engine.loaded.model, [], []
    model.embed = lambda tokens, embed=model.embed: rows.append(len(tokens)) or embed(tokens)
    model.logits = lambda hidden, logits=model.logits: logit_rows.append(len(hidden)) or logits(hidden)
    replies = [engine.submit(Request(n, [5], Sampling(logprobs=1), grammar=f'start: "{text}"')) for n in range(8)]
    while engine.busy:
        engine.step()
    assert {len(reply.outputs) for reply in replies} == {len(text) + 1}
    assert 8 < max(rows) <= 8 + MOST_DRAFT_ROWS
    assert max(logit_rows) <= LOGIT_ROWS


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
