"""Scheduling and caching together, on a stand-in model that checks every state it is handed."""

import random

import pytest

from leyden.cache.disk import DiskStore
from leyden.cache.prefix import PrefixCache
from leyden.engine.scheduler import SPARSE_TOKENS, Scheduler, Sequence
from tests.cache import fakes

A, B, C = (list(range(start, start + 300)) for start in (0, 1000, 2000))


class Simulation:
    def __init__(self, budget=10**9, capacity=10**8, slot_bytes=128, max_running=8, folder=None):
        self.memory = fakes.memory(budget, slot_bytes)
        self.cache = PrefixCache(self.memory, capacity, folder and DiskStore(folder, 5000, "weights", self.memory))
        self.scheduler = Scheduler(self.memory, self.cache, max_running)
        self.limits, self.computed = {}, 0

    def add(self, tokens, reply=1, **options):
        sequence = Sequence(list(tokens), **options)
        self.limits[sequence] = len(tokens) + reply
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        del self.limits[sequence]
        self.scheduler.remove(sequence)

    def step(self, most=64, beside_replies=16):
        if self.cache.unsaved and not self.limits:
            self.cache.save_some()
        plan = self.scheduler.plan(most, beside_replies) if self.limits else self.scheduler.plan_look_ahead(most)
        assert plan or not self.limits
        for s, count in plan:
            assert count > 0
            fakes.compute(self.memory, s.salt, s.tokens, s.computed, s.computed + count, s.pages, s.slot)
            self.computed += count
        for sequence, count in plan:
            self.scheduler.advance(sequence, count)
        for sequence in [sequence for sequence, _ in plan if not sequence.wanted]:
            sequence.tokens.append(7)
            if len(sequence.tokens) == self.limits[sequence]:
                self.end(sequence)
        assert self.memory.free >= 0
        assert self.cache.tree.used_bytes <= self.cache.capacity
        return dict(plan)

    def finish(self):
        """Returns the tokens computed on the way."""
        before = self.computed
        for _ in range(20_000):
            if not (self.step() or self.cache.unsaved):
                return self.computed - before
        raise AssertionError("it never ends")


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_gives_right_state_stays_in_budget_and_frees_it_all(seed, tmp_path):
    rng = random.Random(seed)
    slot_bytes = rng.choice([0, 128])
    budget = 4 * 120 + slot_bytes + rng.choice([0, 100, 600, 10**6])  # from just one longest sequence up
    capacity, folder = rng.choice([0, 300, 1000, 10**6]), rng.choice([None, tmp_path])
    simulation, known = Simulation(budget, capacity, slot_bytes, rng.randint(1, 5), folder), [[]]
    for _ in range(150):
        tokens = (rng.choice(known)[: rng.randrange(120)] + rng.choices([1, 2, 7], k=rng.randint(1, 40)))[:90]
        salt, action = rng.choice("aab"), rng.random()
        if action < 0.2:
            hints = rng.sample(range(100), 2)
            known.append(simulation.add(tokens, rng.randint(1, 30), salt=salt, hints=hints).tokens)
        elif action < 0.27:
            simulation.scheduler.look_ahead(salt, [tokens, tokens[: rng.randint(1, 90)]])
            known.append(tokens)
        elif action < 0.32 and simulation.limits:
            simulation.end(rng.choice(list(simulation.limits)))
        for _ in range(rng.choice([0, 1, 1, 10])):
            simulation.step(rng.randint(1, 50), rng.randint(1, 20))
    simulation.finish()
    memory = simulation.memory
    assert budget - memory.free == simulation.cache.tree.used_bytes
    while simulation.cache.tree.points:
        simulation.cache.evict()
    assert (len(memory.pages), len(memory.slots), memory.pages.store.blocks, memory.free) == (0, 0, {}, budget)


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt():
    simulation = Simulation()
    reply = simulation.add(A[:5], reply=50)
    simulation.step()
    long, short = simulation.add(B), simulation.add(C[:10])
    assert simulation.step() == {reply: 1, long: 6, short: 10}
    assert all(simulation.step() == {reply: 1, long: 16} for _ in range(10))


def test_the_batch_is_bounded_and_requests_start_in_order():
    simulation = Simulation(max_running=2)
    sequences = [simulation.add([n], reply=1 + n % 2) for n in range(4)]
    assert [set(simulation.step()) for _ in range(3)] == [{*sequences[:2]}, {*sequences[1:3]}, {sequences[3]}]


@pytest.mark.parametrize("slot_bytes", [0, 128])
def test_requests_that_arrive_together_compute_their_shared_start_once(slot_bytes):
    simulation = Simulation(slot_bytes=slot_bytes)
    sequences = [simulation.add(A[:201] + [500 + n] * 10) for n in range(5)]
    stranger = simulation.add(A[:211], salt="another")
    assert simulation.finish() == 201 + 5 * 10 + 211
    assert [sequence.cached for sequence in (*sequences, stranger)] == [0, 201, 201, 201, 201, 0]


def test_a_follower_goes_on_when_its_leader_leaves():
    simulation = Simulation()
    leader, follower = simulation.add(A), simulation.add(A)
    assert simulation.step() == {leader: 64}
    simulation.end(leader)
    assert (simulation.finish(), follower.cached) == (236, 64)


def test_snapshots_fall_at_hints_branches_prompt_ends_reply_ends_and_sparsely():
    simulation, long = Simulation(), list(range(5000, 5100 + SPARSE_TOKENS))

    def cached(tokens, **options):
        sequence = simulation.add(tokens, **options)
        simulation.finish()
        return sequence.cached

    cached(A, reply=10, hints=[33])
    assert [cached(A), cached(A + [7] * 10 + B), cached(A[:150] + B), cached(A[:150] + C)] == [299, 309, 33, 150]
    assert [cached(long), cached(long[:-50] + A)] == [0, SPARSE_TOKENS]


def test_under_pressure_the_youngest_is_preempted_and_still_finishes():
    simulation = Simulation(budget=2 * 128 + 4 * 100)
    old, young = simulation.add(A[:30], reply=60), simulation.add(B[:30], reply=60)
    while not simulation.scheduler.preemptions:
        plan = simulation.step()
    assert plan == {old: 1}
    simulation.finish()
    assert (len(young.tokens), young.cached, simulation.scheduler.preemptions) == (90, 0, 1)


def test_a_look_ahead_yields_at_once_and_loses_nothing():
    simulation = Simulation()
    simulation.scheduler.look_ahead("", [A])
    simulation.step()
    request = simulation.add(B[:10])
    assert simulation.step() == {request: 10}
    assert simulation.finish() == 300 - 64
    turn = simulation.add([*A, 1, 2, 3])
    assert (simulation.finish(), turn.cached, turn.miss) == (3, 300, None)


def test_the_next_turn_takes_over_from_its_look_ahead_and_drops_the_other_guesses():
    simulation = Simulation()
    simulation.scheduler.look_ahead("", [A, B])
    simulation.step()
    turn = simulation.add([*A, 1])
    assert (simulation.finish(), turn.cached) == (301 - 64, 64)
