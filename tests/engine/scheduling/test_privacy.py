"""Whatever a client does, what it is told does not depend on a secret that it has not guessed in full."""

import random

import pytest

from leyden.cache.matching import BLOCK_TOKENS
from tests.engine.scheduling.simulation import Simulation

SECRET_TOKENS = 8


def attack(seed, secret, folder):
    """All that a client sees in one random attack. Its moves are the same whatever the secret is."""
    rng = random.Random(seed)
    start = rng.choice([0, 1, 2]) * BLOCK_TOKENS + rng.randint(1, BLOCK_TOKENS - SECRET_TOKENS)
    before, after = list(range(100, 100 + start)), list(range(1000, 1000 + rng.choice([0, 0, 5, 100])))
    boundaries = sorted(rng.sample(range(start + 1), 2))
    options = {"slot_bytes": rng.choice([0, 128]), "step_tokens": rng.choice([3, 64]), "checked": False}
    on_disk = rng.random() < 0.3
    simulation = Simulation(folder=folder if on_disk else None, **options)
    moves = rng.choices(["guess", "guess", "twice", "cancel", "victim", "cancelled victim", "idle", "restart"], k=40)

    seen = []
    for move in ["victim", *moves]:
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
