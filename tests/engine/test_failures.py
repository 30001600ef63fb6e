"""Exceptions at any line of the engine: whatever is answered afterwards is still right."""

import dataclasses
import gc
import random
import sys
import weakref
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import leyden
from leyden.engine.engine import Engine
from leyden.engine.sampling.constraint import Constraint
from leyden.engine.scheduling import scheduler
from leyden.engine.scheduling.states import StateManager
from leyden.engine.types import EngineOptions, Failure, LookAhead, Request, Sampling
from tests.engine.test_one_answer import LONGEST, alone, bits, related_requests

SOURCE = str(Path(leyden.__file__).parent)


class InjectedError(Exception):
    pass


@contextmanager
def raising(kind, after_lines, places):
    """Raises at that line of Leyden's own code, counted from here."""

    def trace(frame, event, _):
        nonlocal after_lines
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        after_lines -= event == "line"
        if after_lines == 0 and event == "line":
            places[Path(frame.f_code.co_filename).parent.name] += 1
            raise kind
        return trace

    sys.settrace(trace)
    try:
        with suppress(kind):
            yield
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # raised while a generator is closed
@pytest.mark.parametrize(("model", "seed"), [*(("hybrid", n) for n in range(4)), ("llama", 4), ("qwen3_5_moe", 5)])
@pytest.mark.parametrize("kind", [KeyboardInterrupt, InjectedError])
def test_exceptions_at_random_points_of_random_schedules(request, tmp_path, monkeypatch, model, seed, kind):
    monkeypatch.setattr(scheduler, "QUICK_PROMPTS", scheduler.Allowance(0, 20))
    folder, rng, places = request.getfixturevalue(model), random.Random(seed), Counter()
    cases = related_requests(rng, Engine(folder, EngineOptions(threads=1, cache_bytes=0, speculate="off")))
    options = EngineOptions(
        threads=1,
        max_model_len=LONGEST,
        max_num_seqs=rng.choice([3, 16]),
        step_tokens=rng.choice([64, 512]),
        slice_seconds=rng.choice([1e-9, 0.1]),
        cache_dir=tmp_path,
        speculate=rng.choice(["auto", 3]),
    )
    engine, submitted, cancelled, ids = Engine(folder, options), [], set(), iter(range(100, 10**6))
    while sum(places.values()) < 100:
        case, expected = rng.choice(cases)
        case, action = dataclasses.replace(case, id=next(ids)), rng.random()
        if rng.random() < 0.7:  # so that there is progress between the exceptions, and state to spoil
            engine.step()
            continue
        # Lines are spread evenly in the logarithm, so that short calls are hit as well as long ones.
        with raising(kind, round(10 ** rng.uniform(0, 3.7)), places):
            if action < 0.15:
                submitted.append((engine.submit(case), expected))
            elif action < 0.2:
                engine.look_ahead(LookAhead([case.prompt]))
            elif action < 0.25 and submitted:
                cancelled.add(leaving := rng.choice(submitted)[0])
                engine.cancel(leaving.request.id)
            else:
                engine.step()
    while engine.busy:
        engine.step()

    assert {"engine", "scheduling", "execution"} <= set(places)
    for transcript, expected in submitted:
        outputs = transcript.outputs
        if outputs and isinstance(outputs[-1], Failure):
            assert kind is InjectedError  # an interrupt costs no request
            outputs = outputs[:-1]
        elif transcript not in cancelled:
            assert len(outputs) == len(expected) or (kind is InjectedError and not outputs)
        assert bits(outputs) == bits(expected)[: len(outputs)]
    for later in engine, Engine(folder, options):  # from what is left in memory, and on disk
        for case, expected in cases:
            assert bits(alone(later, case)) == bits(expected)


def requests():
    return [
        Request(n, [n + 2] * length, Sampling(seed=n, max_tokens=12, logprobs=1, ignore_eos=True))
        for n, length in enumerate([3, 40, 60, 200])
    ]


def spoil_model(engine, monkeypatch):
    """The kernels run out of memory in any step that holds the second request's prompt."""
    embed = engine.loaded.model.embed

    def failing(tokens):
        if tokens.count(3) > 5:
            raise MemoryError
        return embed(tokens)

    engine.loaded.model.embed = failing


def spoil(owner, name, is_second):
    def patch(engine, monkeypatch):
        original = getattr(owner, name)

        def failing(self, *arguments):
            if is_second(self, *arguments):
                raise MemoryError
            return original(self, *arguments)

        monkeypatch.setattr(owner, name, failing)

    return patch


@pytest.mark.parametrize(
    "spoil_second",
    [
        spoil_model,
        spoil(Constraint, "rules", lambda constraint, *_: 255 in constraint.stop_ids),
        spoil(Constraint, "accept", lambda constraint, _: 255 in constraint.stop_ids),
        spoil(StateManager, "place", lambda _, sequence, match: sequence.request.id == 1),
    ],
    ids=["run", "plan", "apply", "admission"],
)
def test_an_error_in_one_requests_work_fails_that_request_only(hybrid, monkeypatch, spoil_second):
    cases = requests()
    cases[1] = dataclasses.replace(cases[1], sampling=dataclasses.replace(cases[1].sampling, stop_token_ids=[255]))
    expected = [bits(alone(Engine(hybrid, EngineOptions()), case)) for case in cases]
    engine = Engine(hybrid, EngineOptions())
    spoil_second(engine, monkeypatch)
    transcripts = [engine.submit(case) for case in cases]
    while engine.busy:
        engine.step()
    assert transcripts[1].outputs == [Failure(1, "The engine could not compute this request (MemoryError).")]
    assert [bits(transcripts[n].outputs) for n in (0, 2, 3)] == [expected[n] for n in (0, 2, 3)]


def test_a_fault_that_never_goes_away_ends_its_requests_and_not_the_engine(hybrid, monkeypatch):
    engine = Engine(hybrid, EngineOptions())
    with monkeypatch.context() as patch:
        patch.setattr(StateManager, "advance", lambda *_: 1 / 0)
        assert [type(output) for output in alone(engine, requests()[0])] == [Failure]
    assert len(alone(engine, requests()[0])) == 12


def test_an_interrupted_step_leaves_the_cache_as_it_was(hybrid):
    engine, (*_, other, long) = Engine(hybrid, EngineOptions()), requests()
    alone(engine, long)
    engine.submit(other)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(engine.loaded.model, "final_norm", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        while True:
            engine.step()
    engine.cancel(other.id)
    assert [alone(engine, case)[0].start.cached_tokens for case in (long, other)] == [199, 0]


def test_an_engine_that_is_dropped_frees_its_model_at_once(hybrid, tmp_path):
    engine = Engine(hybrid, EngineOptions(cache_dir=tmp_path))
    alone(engine, dataclasses.replace(requests()[3], grammar='start: "abc"'))
    loaded = weakref.ref(engine.loaded)
    gc.disable()
    try:
        del engine
        assert loaded() is None
    finally:
        gc.enable()
