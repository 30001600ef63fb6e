"""Scheduling and caching together, with no model."""

import random
import sys
from itertools import pairwise

import pytest

from leyden.engine.scheduling import transfers
from leyden.engine.scheduling.snapshots import SPARSE_TOKENS
from tests.cache import fakes
from tests.engine.scheduling.simulation import REPLY_TOKEN, Simulation

A, B, C = (list(range(start, start + 300)) for start in (0, 1000, 2000))
LONG = list(range(10_000, 18_192))


@pytest.mark.parametrize("seed", range(300))
def test_any_schedule_gives_right_state_stays_in_budget_and_frees_it_all(seed, tmp_path):
    rng = random.Random(seed)
    slot_bytes = rng.choice([0, 128])
    budget = 4 * 180 + slot_bytes + rng.choice([0, 100, 600, 10**6])  # from just one longest sequence up
    capacity, folder = rng.choice([0, 300, 1000, 10**6]), rng.choice([None, tmp_path])
    sizes = budget, capacity, slot_bytes, rng.randint(1, 5), rng.choice([3, 30, 64])
    device_pages = None if seed < 200 else rng.choice([180, 250, 10**4]) // fakes.PAGE
    simulation = Simulation(*sizes, folder, device_pages=device_pages)
    simulation.transfer_is_done = lambda: rng.random() < 0.4
    known, requests, cancelled = [[]], [], set()
    for _ in range(150):
        tokens = (rng.choice(known)[: rng.randrange(200)] + rng.choices([1, 2, 7], k=rng.randint(1, 60)))[:150]
        salt, action = rng.choice("aab"), rng.random()
        if action < 0.2:
            options = {"hints": rng.sample(range(150), 2), "boundaries": sorted(rng.sample(range(150), 8))}
            options |= {"scored": rng.random() < 0.1, "group": rng.choice([None, -1])}
            requests.append(simulation.add(tokens, rng.randint(1, 30), salt=salt, **options))
            known.append(requests[-1].tokens)
        elif action < 0.27:
            simulation.look_ahead(tokens, tokens[: rng.randint(1, 150)], salt=salt)
            known.append(tokens)
        elif action < 0.34 and requests:
            cancelled.add(leaving := rng.choice(requests[-4:]))
            simulation.cancel(leaving)
        for _ in range(rng.choice([0, 1, 1, 10])):
            simulation.step(fail=rng.random() < 0.02)
    simulation.finish()
    for sequence in set(requests) - cancelled:
        assert len(simulation.times(sequence)) == sequence.request.sampling.max_tokens
        assert sequence.scores == (sequence.request.prompt[1:] if sequence.request.scored else [])
    memory, model = simulation.memory, simulation.model
    assert budget - memory.free == simulation.cache.tree.used_bytes
    while simulation.cache.tree.points:
        simulation.cache.evict()
    model.settle()
    assert (len(memory.pages), len(memory.slots), model.pages.blocks, memory.free) == (0, 0, {}, budget)


def test_a_gpu_runs_ahead_of_replies_but_not_beside_a_prompt():
    simulation = Simulation(device_pages=1000)
    simulation.add(A[:5], reply=100)
    for _ in range(10):
        simulation.step()
    assert simulation.steady_steps >= 8

    prompt, before = simulation.add(B), simulation.steady_steps
    while prompt.computed < len(B) - 1:
        simulation.step()
    assert simulation.steady_steps == before


def large(**options):
    return Simulation(step_tokens=1024, checked=False, **options)


def test_a_long_prompt_keeps_its_large_steps_and_most_of_its_speed_beside_a_reply_that_never_waits_long():
    alone = large()
    prompt = alone.add(LONG)
    alone.finish()
    (seconds_alone,) = alone.times(prompt)

    simulation = large()
    reply = simulation.add(A[:5], reply=10_000)
    simulation.finish_step()
    prompt, sizes = simulation.add(LONG), set()
    while not simulation.times(prompt):
        sizes.add(simulation.step().get(prompt))
    assert sizes == {None, 1024, 1023, 1}
    assert seconds_alone / simulation.now > 0.6
    assert max(later - earlier for earlier, later in pairwise(simulation.times(reply))) < 0.7


@pytest.mark.parametrize("length", [1, 30, 1000])
def test_a_shorter_prompt_overtakes_a_paused_step_at_once(length):
    simulation = large()
    long = simulation.add(LONG)
    assert simulation.step() == {long: 1024}
    short = simulation.add(LONG[::-1][:length])
    assert set(simulation.step()) == {short}
    while not simulation.times(short):
        simulation.step()
    assert long.computed == 0


@pytest.mark.parametrize("slot_bytes", [0, 128])
@pytest.mark.parametrize("long_prompts", [1, 2])
def test_a_short_prompt_does_not_wait_long_for_the_start_that_it_shares_with_a_long_one(slot_bytes, long_prompts):
    simulation = large(slot_bytes=slot_bytes)
    for start in [C[:24], A[:24]][-long_prompts:]:
        simulation.add(start + LONG, boundaries=[24])
        simulation.step()
    short, arrived = simulation.add(A[:24] + B[:8], boundaries=[24]), simulation.now
    while not simulation.times(short):
        simulation.step()
    assert simulation.now - arrived < 2


def test_the_oldest_prompt_gets_its_share_however_many_shorter_ones_come():
    simulation = large()
    long, starts = simulation.add(LONG[:2000]), iter(range(20_000, 10**6, 100))
    while not simulation.times(long):
        while len(simulation.scheduler.admission.waiting) < 3:
            simulation.add(range(start := next(starts), start + 50))
        simulation.step()
        assert simulation.now < 2000 * 0.022 * 5


def test_a_cancellation_in_the_middle_of_a_step_takes_effect_at_once_and_loses_only_that_step():
    simulation = large()
    leaving = simulation.add(LONG[:2000])
    simulation.finish_step()
    staying = simulation.add(LONG[::-1][:1500])
    assert simulation.step() == {leaving: 975, staying: 49}
    simulation.cancel(leaving)
    assert simulation.step() == {staying: 49}
    assert simulation.cached(LONG[:2000]) == 1024


def test_the_batch_is_bounded_and_requests_start_in_order():
    simulation = Simulation(max_running=2)
    sequences = [simulation.add([n], reply=1 + n % 2) for n in range(4)]
    assert [set(simulation.step()) for _ in range(3)] == [{*sequences[:2]}, {*sequences[1:3]}, {sequences[3]}]


def test_a_call_with_many_replies_makes_way_for_a_later_one():
    simulation = Simulation(max_running=16)
    many = [simulation.add(A[:40], reply=50, group=-1) for _ in range(128)]
    for _ in range(10):
        simulation.step()
    later = simulation.add(B[:3], reply=2)
    assert later in simulation.step()
    simulation.finish()
    assert {len(simulation.times(sequence)) for sequence in many} == {50}
    assert simulation.totals.computed_tokens == 39 + 128 * 50 + 4  # the one that gave way lost nothing


@pytest.mark.parametrize("shared", [0, 500])
def test_the_work_of_admission_grows_in_proportion_to_the_requests(shared):
    def lines_run(requests):
        simulation, lines = large(max_running=256), [0]
        for n in range(requests):
            simulation.add([*LONG[:shared], n, *LONG[: 1000 - shared]])

        def count(frame, event, _):
            lines[0] += 1
            return count

        sys.settrace(count)
        try:
            while simulation.scheduler.admission.waiting:
                simulation.step()
        finally:
            sys.settrace(None)
        return lines[0]

    assert lines_run(256) < 4.5 * lines_run(64)


@pytest.mark.parametrize("slot_bytes", [0, 128])
def test_requests_that_arrive_together_compute_their_shared_start_once(slot_bytes):
    simulation = Simulation(slot_bytes=slot_bytes)
    sequences = [simulation.add(A[:201] + [500 + n] * 10, boundaries=[201]) for n in range(5)]
    stranger = simulation.add(A[:211], salt="another")
    assert simulation.finish() == 201 + 5 * 10 + 211
    assert [sequence.cached for sequence in (*sequences, stranger)] == [0, 201, 201, 201, 201, 0]


def test_a_follower_goes_on_when_its_leader_leaves():
    simulation = Simulation()
    leader, follower = simulation.add(A), simulation.add(A)
    assert simulation.finish_step() == {leader: 64}
    simulation.cancel(leader)
    assert (simulation.finish(), follower.cached) == (236, 64)


def test_snapshots_fall_at_hints_branches_prompt_ends_reply_ends_and_sparsely():
    cached, long = Simulation(step_tokens=512).cached, LONG[: 100 + SPARSE_TOKENS]
    cached(A, reply=10, hints=[33])
    again, next_turn = cached(A), cached(A + [REPLY_TOKEN] * 10 + B)
    assert [again, next_turn, cached(A[:150] + B), cached(A[:150] + C)] == [299, 309, 33, 128]
    assert [cached(long), cached(long[:-50] + A)] == [0, SPARSE_TOKENS]


def test_under_pressure_the_youngest_is_preempted_and_still_finishes():
    simulation = Simulation(budget=2 * 128 + 4 * 100)
    old, young = simulation.add(A[:30], reply=60), simulation.add(B[:30], reply=60)
    while not simulation.totals.preemptions:
        rows = simulation.step()
    assert rows == {old: 1}
    simulation.finish()
    assert (len(young.tokens), young.cached, simulation.totals.preemptions) == (90, 0, 1)


def test_a_look_ahead_yields_at_once_and_loses_nothing():
    simulation = Simulation()
    simulation.look_ahead(A)
    (done,) = simulation.step().values()
    request = simulation.add(B[:3])
    assert simulation.step() == {request: 3}
    assert simulation.finish() == 300 - done
    turn = simulation.add([*A, 1, 2, 3])
    assert (simulation.finish(), turn.cached, turn.miss) == (3, 300, None)


def test_the_next_turn_takes_over_from_its_look_ahead_and_drops_the_other_guesses():
    simulation = Simulation()
    simulation.look_ahead(A, B)
    (done,) = simulation.step().values()
    turn = simulation.add([*A, 1])
    assert (simulation.finish(), turn.cached) == (301 - done, done)


def test_state_is_saved_while_a_reply_runs_and_read_while_another_does(tmp_path):
    first = large(folder=tmp_path)
    first.add(A[:3], reply=1000)
    prompt = first.add(B)
    while len(first.times(prompt)) < 1:
        first.step()
    for _ in range(5):
        first.step()

    second = large(folder=tmp_path)
    second.transfer_is_done = lambda: False
    reply, prompt = second.add(C[:1], reply=1000), second.add(B)
    assert [second.step() for _ in range(5)] == [{reply: 1}] * 5
    second.transfer_is_done = lambda: True
    assert [second.step() for _ in range(2)] == [{reply: 1}, {reply: 1, prompt: 1}]


def test_state_that_was_read_from_disk_is_not_written_again(tmp_path):
    large(folder=tmp_path).cached(A[:100], reply=10)
    before = set(tmp_path.glob("109-*"))
    assert large(folder=tmp_path).cached(A[:100] + [REPLY_TOKEN] * 10 + B) == 109
    assert set(tmp_path.glob("109-*")) == before


def test_a_write_that_failed_is_tried_again(tmp_path, monkeypatch):
    simulation, clock = large(folder=tmp_path / "state"), [100.0]
    monkeypatch.setattr(transfers.time, "monotonic", lambda: clock[0])
    (tmp_path / "state").rmdir()
    (tmp_path / "state").touch()
    simulation.cached(A)
    (tmp_path / "state").unlink()
    assert not simulation.scheduler.busy
    clock[0] += transfers.LAST_RETRY_SECONDS
    simulation.finish()
    assert large(folder=tmp_path / "state").cached(A) == 299
