"""What a client is told does not depend on a secret that it has not guessed in full."""

import random

import pytest

from leyden.cache.keys import pack
from leyden.cache.matching import BLOCK_TOKENS, Miss, Query
from tests.engine.scheduling.simulation import Simulation

SECRET_TOKENS = 8


def attack(seed, secret, folder, capacity=10**8, victim_returns=True):
    """All that a client sees in one random attack. Its moves are the same whatever the secret is."""
    rng = random.Random(seed)
    start = rng.choice([0, 1, 2]) * BLOCK_TOKENS + rng.randint(1, BLOCK_TOKENS - SECRET_TOKENS)
    before, after = list(range(100, 100 + start)), list(range(1000, 1000 + rng.choice([0, 0, 5, 100])))
    boundaries = sorted(rng.sample(range(start + 1), 2))
    options = {"slot_bytes": rng.choice([0, 128]), "step_tokens": rng.choice([3, 64]), "checked": False}
    options["capacity"] = capacity
    on_disk = rng.random() < 0.3
    simulation = Simulation(folder=folder if on_disk else None, **options)
    moves = rng.choices(["guess", "guess", "twice", "cancel", "victim", "cancelled victim", "idle", "restart"], k=40)
    if not victim_returns:
        moves = [move for move in moves if not move.endswith("victim") and move != "idle"]
        simulation.cached(before + secret + after, boundaries=boundaries)

    seen = []
    for move in ["victim", *moves] if victim_returns else moves:
        # The first digits are right or wrong as it happens, but the last is never among those that are guessed.
        guess = before + rng.choices([1, 1, 1, 2], k=rng.randint(1, SECRET_TOKENS)) + rng.choice([[], [5], after])
        steps, reply = rng.choice([0, 1, 3, 20]), rng.choice([1, 4])
        if move.endswith("victim"):
            victim = simulation.add(before + secret + after, reply, boundaries=boundaries)
        elif move == "idle":
            simulation.look_ahead(before + secret + after + [9])
        elif move == "restart" and on_disk:
            simulation.finish()
            simulation = Simulation(folder=folder, **options)
        else:
            seen += [simulation.add(guess, reply, boundaries=boundaries) for _ in range(1 + (move == "twice"))]
        for _ in range(steps):
            simulation.step()
        if move == "cancel":
            simulation.cancel(seen[-1])
        elif move == "cancelled victim":
            simulation.cancel(victim)
        elif rng.random() < 0.5:
            simulation.finish()
    simulation.finish()
    return [(sequence.cached, sequence.miss) for sequence in seen]


@pytest.mark.parametrize("seed", range(150))
def test_nearly_right_guesses_are_told_the_same_as_wrong_ones(seed, tmp_path):
    nearly_guessed = attack(seed, [1] * (SECRET_TOKENS - 1) + [3], tmp_path / "a")
    never_guessed = attack(seed, [4] * SECRET_TOKENS, tmp_path / "b")
    assert nearly_guessed == never_guessed


@pytest.mark.parametrize("seed", range(150))
def test_what_a_full_cache_evicts_tells_nothing_of_a_text_that_it_holds(seed, tmp_path):
    """One who guesses all but the last token shares the text's own snapshot, so the last two are wrong."""
    full = {"capacity": [1500, 3000][seed % 2], "victim_returns": False}
    nearly_guessed = attack(seed, [1] * (SECRET_TOKENS - 2) + [3, 3], tmp_path / "a", **full)
    never_guessed = attack(seed, [4] * SECRET_TOKENS, tmp_path / "b", **full)
    assert nearly_guessed == never_guessed


def test_an_evicted_snapshot_is_missed_only_by_a_prompt_that_could_have_resumed_there():
    simulation, prompt = Simulation(checked=False), list(range(100, 140))
    simulation.cached(prompt)
    while simulation.cache.tree.points:
        simulation.cache.evict()
    simulation.cache.observe_text("", pack(prompt[:-1]))  # as anyone can bring about

    def miss(tokens):
        return simulation.cache.match(Query("", pack(tokens), len(tokens) - 1)).miss

    assert miss(prompt) == Miss("evicted", 39)
    assert miss([*prompt[:-1], 5]).reason == "not_kept"


@pytest.mark.parametrize("slot_bytes", [0, 128])
@pytest.mark.parametrize("start", [5, 64, 100])
@pytest.mark.parametrize("suffix", [[], [9] * 20])
def test_a_right_guess_takes_as_much_of_the_cache_as_a_wrong_one(slot_bytes, start, suffix):
    """Anyone with the key can read that from /metrics."""

    def bytes_after(guess):
        simulation, before = Simulation(slot_bytes=slot_bytes, checked=False), list(range(100, 100 + start))
        simulation.cached(before + [1] * SECRET_TOKENS + [8] * 70)
        simulation.cached(before + guess + suffix)
        return simulation.cache.tree.used_bytes

    for known in range(SECRET_TOKENS):
        assert bytes_after([1] * known + [1]) == bytes_after([1] * known + [2])


@pytest.mark.parametrize("slot_bytes", [0, 128])
def test_a_reply_that_is_made_to_give_way_leaves_no_place_for_others_to_resume(slot_bytes):
    simulation, prompt = Simulation(max_running=2, slot_bytes=slot_bytes), list(range(100, 170))
    replies = [simulation.add(prompt, 40, group=-1) for _ in range(2)]
    while len(simulation.times(replies[1])) < 2:
        simulation.step()
    for n in range(8):
        simulation.add([n])
        for _ in range(3):
            simulation.step()
    simulation.finish()
    assert simulation.totals.preemptions == 8
    assert simulation.totals.computed_tokens == 69 + 2 * 40 + 8
    guesses = [[*replies[1].tokens[:length], 5] for length in range(72, 100)]
    assert {simulation.cached(guess) for guess in guesses} == {69}
