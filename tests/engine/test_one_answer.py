"""Whatever the schedule, a request gets the tokens and logprobs that it gets alone on a fresh engine."""

import dataclasses
import os
import random
import shutil
from collections import Counter

import pytest

from leyden.engine.drafting.drafters import FreeDrafter
from leyden.engine.drafting.lookup import LookupDrafter
from leyden.engine.engine import Engine
from leyden.engine.scheduling import scheduler, turns
from leyden.engine.types import EngineOptions, LookAhead, Request, Sampling
from tests.conftest import ARCHITECTURES, DRAFTING

LONGEST = 448
EVENTS = {"batched", "cached", "preempted", "looked ahead", "restored", "drafted", "paused"}
GRAMMAR = 'start: ("the same words: " /[a-c]{1,5}/)+'


def alone(engine, request):
    engine.submit(request)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def bits(outputs):
    return [(output.id, output.logprobs, output.finish, output.start and output.start.scores) for output in outputs]


def related_requests(rng, cold):
    """Prompts that repeat, extend and branch off one another, with their answers from a cold engine."""
    known, cases = [rng.choices(range(2, 250), k=280)], []
    for id in range(14):
        start = rng.choice(known)[: rng.choice([rng.randrange(LONGEST), LONGEST])]
        prompt = (start + rng.choices(range(2, 250), k=rng.choice([0, 1, 30])))[: LONGEST - 70] or [5]
        sampling = Sampling(
            temperature=rng.choice([0, 1]), top_p=0.9, seed=id, max_tokens=rng.randint(1, 70), logprobs=3
        )
        request = Request(id, prompt, sampling, hints=rng.sample(range(LONGEST), 2), scored=id % 5 == 4)
        if id % 4 == 3:
            sampling = dataclasses.replace(sampling, frequency_penalty=0.5, min_tokens=1, thinking_token_budget=5)
            request = dataclasses.replace(request, sampling=sampling, thinking_end=13, grammar=GRAMMAR)
        cases.append((request, alone(cold, request)))
        known += [prompt, prompt + [output.id for output in cases[-1][1]]]
    return cases


class Oracle(FreeDrafter):
    """Knows the answers, and spoils each draft at a random place or nowhere."""

    def __init__(self, rng, cases, engine):
        self.rng, self.outcomes = rng, set()
        self.texts = {request.id: [*request.prompt, *(output.id for output in outputs)] for request, outputs in cases}
        engine.drafters.append(self)

    def chances(self, reply):
        return [1.0] * 4

    def draft(self, reply, count):
        tokens = self.texts.get(reply.request.id, [])[len(reply.tokens) :][:count]
        if (at := self.rng.randint(0, len(tokens))) < len(tokens):
            tokens[at] = 2 + (tokens[at] + 1) % 200
        return tokens

    def learn(self, drafted, accepted):
        self.outcomes.add((drafted, accepted))


def play(rng, engine, cases, seen):
    pending, outputs = rng.sample(cases, len(cases)), {request.id: [] for request, _ in cases}
    rate, company = rng.choice([0.02, 0.2, 0.9]), []
    while pending or engine.busy:
        while pending and rng.random() < rate:
            request = pending.pop()[0]
            engine.submit(request)
            company.append(-1 - request.id)  # which will leave
            engine.submit(dataclasses.replace(rng.choice(cases)[0], id=company[-1], group=-100))
            engine.look_ahead(LookAhead([rng.choice(cases)[0].prompt[: rng.randint(1, LONGEST)]]))
        while company and rng.random() < 0.1:
            engine.cancel(company.pop())
        batch = engine.step()
        seen["paused"] += bool(batch) and any(s.step_end for s in engine.scheduler.admission.running)
        seen["batched"] += len({output.request for output in batch}) > 1
        for output in batch:
            outputs.get(output.request, []).append(output)
    for request, expected in cases:
        assert bits(outputs[request.id]) == bits(expected)
        seen["cached"] += outputs[request.id][0].start.cached_tokens > 0
    seen["drafted"] += engine.load().draft_tokens
    seen["preempted"] += engine.load().preemptions
    seen["looked ahead"] += engine.load().look_ahead_tokens


@pytest.mark.parametrize(
    ("model", "seeds"),
    [*((model, 8 if model in ("hybrid", "llama") else 2) for model in ARCHITECTURES), ("tiny_nvfp4", 2)],
)
def test_random_schedules_never_change_a_bit(request, tmp_path, monkeypatch, model, seeds):
    # Or a toy's prompts would all be too quick to pause, and be done before any reply was due.
    monkeypatch.setattr(scheduler, "QUICK_PROMPTS", scheduler.Allowance(0, 20))
    monkeypatch.setattr(turns, "LONGEST_REPLY_WAIT", 0)
    folder, seen = request.getfixturevalue(model), Counter()
    cold = Engine(folder, EngineOptions(threads=1, cache_bytes=0, speculate="off"))
    memory, outcomes = Engine(folder, EngineOptions()).memory, set()
    one_sequence = memory.size(memory.pages_for(LONGEST), 1)
    every_outcome = {(4, accepted) for accepted in range(5)}
    # A schedule follows the clock too, so a few more may be needed before everything has happened.
    for seed in range(seeds + 6):
        if seed >= seeds and set(+seen) == EVENTS and outcomes >= every_outcome:
            break
        rng = random.Random(seed)
        cases = related_requests(rng, cold)
        tight = [memory.size(rng.randint(7, 11), 2), rng.choice([one_sequence, memory.size(10, 2)])]
        for life, budget in enumerate([50 * one_sequence, *tight]):  # each a restart on the same folder
            options = EngineOptions(
                threads=rng.choice([1, 2]),
                max_model_len=LONGEST,
                max_num_seqs=rng.choice([3, 16]),
                step_tokens=rng.choice([5, 37, 64, 512]),
                slice_seconds=rng.choice([1e-9, 1e-9, 0.1]) if life else 1e-9,
                state_bytes=budget,
                cache_bytes=int(one_sequence * (rng.choice([0.7, 3, 40]) if life else 40)),
                cache_dir=tmp_path / str(seed) if life < 2 else None,
                speculate=rng.choice(["auto", 1, 3, 9, *["off"] * (life == 2)]) if (seed + life) % 2 else 4,
            )
            engine = Engine(folder, options)
            oracle = options.speculate in (4, 9) and Oracle(rng, cases, engine)
            first = alone(engine, cases[0][0])
            assert bits(first) == bits(cases[0][1])
            seen["restored"] += first[0].start.cached_tokens > 0
            play(rng, engine, cases, seen)
            engine.close()
            outcomes |= oracle.outcomes if oracle else set()
    assert set(+seen) == EVENTS
    assert outcomes >= every_outcome


@pytest.mark.parametrize("model", DRAFTING)
def test_the_predictors_own_state_is_cached_and_restored_to_the_bit(request, model, tmp_path):
    folder = request.getfixturevalue(model)

    def guesses(engine, prompt):
        predictor, seen = engine.loaded.predictor, []
        logits = type(predictor).logits
        predictor.logits = lambda hidden, ids: seen.append(hidden.tobytes()) or logits(predictor, hidden, ids)
        cached = alone(engine, Request(0, prompt, Sampling(seed=0, max_tokens=9), hints=[70]))[0].start.cached_tokens
        return cached, seen

    options, prompt = EngineOptions(speculate=2, cache_dir=tmp_path), [*range(2, 72), 9, 9]
    _, expected = guesses(Engine(folder, EngineOptions(speculate=2)), prompt)
    assert len(expected) > 5
    guesses(warm := Engine(folder, options), range(2, 100))  # another token follows the shared start
    assert guesses(Engine(folder, options), prompt) == guesses(warm, prompt) == (70, expected)

    idle = Engine(folder, EngineOptions(speculate=2))  # a reply through which the predictor only lags behind
    idle.drafters.append(LookupDrafter())
    reply = alone(idle, Request(0, prompt, Sampling(seed=0, max_tokens=45, ignore_eos=True)))
    idle.drafters.pop()
    longer = [*prompt, *(output.id for output in reply), 9]
    assert guesses(idle, longer) == (len(prompt) + 44, guesses(Engine(folder, EngineOptions(speculate=2)), longer)[1])


def test_state_saved_from_other_weights_or_kernels_is_not_used(hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")

    def cached(**options):
        engine = Engine(folder, EngineOptions(cache_dir=tmp_path / "state", **options))
        return alone(engine, Request(0, range(100), Sampling(max_tokens=1)))[0].start.cached_tokens

    assert [cached(), cached(), cached(kernels="reference")] == [0, 99, 0]
    weights = folder / "model.safetensors"
    status = weights.stat()
    with weights.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(bytes(100))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cached() == 0
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"routed_scaling_factor": 2.5', '"routed_scaling_factor": 2'))
    assert [cached(), cached()] == [0, 99]
