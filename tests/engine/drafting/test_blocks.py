"""A block drafter changes no answer, and its own drafts are the same whatever the schedule, to the bit."""

import random
from collections import Counter

import pytest

from leyden.engine.drafting.speculation import Speculation, default_drafters
from leyden.engine.engine import Engine
from leyden.engine.scheduling import scheduler, turns
from leyden.engine.types import EngineOptions, Request, Sampling
from tests.drafters import Spy, drafter_for
from tests.engine.test_one_answer import EVENTS, LONGEST, alone, bits, play, related_requests

DRAFTS = 7


def by_place(blocks):
    return {(id, position, len(drafts)): (hidden.tobytes(), drafts) for id, position, hidden, drafts in blocks}


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
@pytest.mark.parametrize("model", ["hybrid", "llama"])
def test_random_schedules_change_neither_answers_nor_drafts(request, tmp_path, monkeypatch, model, kind):
    monkeypatch.setattr(scheduler, "QUICK_PROMPTS", scheduler.Allowance(0, 20))
    monkeypatch.setattr(turns, "LONGEST_REPLY_WAIT", 0)
    folder = request.getfixturevalue(model)
    common = {"drafter": drafter_for(folder, tmp_path / "drafter", kind), "max_model_len": LONGEST}
    plain = Engine(folder, EngineOptions(threads=1, cache_bytes=0, speculate="off"))
    spy, seen, compared = Spy(monkeypatch), Counter(), 0
    every_outcome = {(accepted, DRAFTS) for accepted in range(DRAFTS + 1)}
    for seed in range(6):  # a schedule follows the clock too, so more than one may be needed
        if set(+seen) == EVENTS and spy.outcomes >= every_outcome:
            break
        rng = random.Random(seed)
        cases = related_requests(rng, plain)
        texts = {case.id: [*case.prompt, *(output.id for output in outputs)] for case, outputs in cases}
        cold = spy.watch(Engine(folder, EngineOptions(threads=1, cache_bytes=0, speculate=DRAFTS, **common)), texts)
        for case, expected in cases:  # every draft is rejected, so there is a block at every position
            assert bits(alone(cold, case)) == bits(expected)
        cold_blocks = by_place(spy.blocks)

        one_sequence = cold.memory.size(cold.memory.pages_for(LONGEST), 1)
        for life, budget in enumerate([50 * one_sequence, cold.memory.size(9, 2), 9 * one_sequence]):  # restarts
            options = EngineOptions(
                threads=rng.choice([1, 2]),
                step_tokens=rng.choice([37, 512]),
                slice_seconds=0.1 if life else 1e-9,
                state_bytes=budget,
                cache_bytes=one_sequence * (3 if life else 40),
                cache_dir=tmp_path / str(seed),
                speculate="auto" if life == 2 else DRAFTS,
                **common,
            )
            engine = spy.watch(Engine(folder, options), texts, lambda count, rng=rng: rng.randint(0, count))
            first = alone(engine, cases[0][0])
            assert bits(first) == bits(cases[0][1])
            seen["restored"] += first[0].start.cached_tokens > 0
            play(rng, engine, cases, seen)
            engine.close()
            for place, block in by_place(spy.blocks).items():
                assert block == cold_blocks.get(place, block)
                compared += place in cold_blocks
    assert set(+seen) == EVENTS
    assert spy.outcomes >= every_outcome
    assert compared > 100


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_saved_state_serves_only_the_drafter_that_made_it(hybrid, tmp_path, monkeypatch, kind):
    spy = Spy(monkeypatch)
    drafters = [drafter_for(hybrid, tmp_path / str(seed), kind, seed=seed) for seed in (0, 1)]  # of one size

    def run(drafter):
        engine = spy.watch(Engine(hybrid, EngineOptions(speculate=3, drafter=drafter, cache_dir=tmp_path / "state")))
        outputs = alone(engine, Request(0, range(200), Sampling(seed=0, max_tokens=9, ignore_eos=True)))
        return outputs[0].start.cached_tokens, by_place(spy.blocks)

    (cached, first), (cached_by_other, second) = map(run, drafters)
    assert (cached, cached_by_other) == (0, 0)
    assert first != second
    assert [run(drafter) for drafter in drafters] == [(199, first), (199, second)]


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_the_most_drafts_of_many_replies_are_those_of_each_alone(hybrid, tmp_path, monkeypatch, kind):
    spy = Spy(monkeypatch)
    options = EngineOptions(speculate=64, drafter=drafter_for(hybrid, tmp_path, kind))
    requests = [Request(n, range(n, 130), Sampling(seed=n, max_tokens=67, ignore_eos=True)) for n in range(3)]
    engine = spy.watch(Engine(hybrid, options))
    for request in requests:
        alone(engine, request)
    expected = by_place(spy.blocks)
    engine = spy.watch(Engine(hybrid, options))
    for request in requests:
        engine.submit(request)
    while engine.busy:
        engine.step()
    assert by_place(spy.blocks) == expected
    assert max(count for _, _, count in expected) == 64


class Reply:
    number, room_for_drafts = 0, 100


@pytest.mark.parametrize(
    ("rates", "pass_costs", "best"),
    [
        ({"mtp": 0.85, "block": 0.85}, {"mtp": 0.25, "block": 0.3}, "block"),  # one pass, however long
        ({"mtp": 0.85, "block": 0.85}, {"mtp": 0.03, "block": 1.0}, "mtp"),
        ({"mtp": 0.9, "block": 0.5}, {"mtp": 0.1, "block": 0.1}, "mtp"),
        ({"mtp": 0.8, "block": 0.97}, {"mtp": 0.02, "block": 0.3}, "block"),  # although the first that it tries pays
        ({"mtp": 0, "block": 0}, {"mtp": 0.1, "block": 0.4}, None),
    ],
)
def test_auto_goes_by_each_draft_models_own_record_and_cost(rates, pass_costs, best):
    rng, reply, chosen = random.Random(0), Reply(), Counter()
    speculation = Speculation(default_drafters(has_mtp=True, block_drafts=7)[2:], None)
    for step in range(1000):
        drafter, length = speculation.wishes([reply], beside_prompts=False).get(reply, (None, 0))
        if drafter:
            passes = length if drafter.model == "mtp" else 1
            speculation.time_drafting(drafter, length, passes * pass_costs[drafter.model])
            drafter.learn(length, next((n for n in range(length) if rng.random() >= rates[drafter.model]), length))
        speculation.time_step(length, 1 + 0.05 * length)
        chosen[drafter and drafter.model] += step >= 500
    assert chosen[best] > 375, chosen
