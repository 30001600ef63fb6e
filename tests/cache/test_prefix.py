import random

import pytest

from leyden.cache import prefix
from leyden.cache.matching import Miss
from tests.cache import fakes
from tests.running import common_length

A, B, C = (list(range(start, start + 200)) for start in (0, 1000, 2000))


def cache_of(capacity=10**6, slot_bytes=128):
    visit = fakes.Visitor(capacity, slot_bytes)
    return visit.cache, visit


def test_a_prompt_resumes_at_the_last_snapshot_within_it_and_is_told_why():
    _, visit = cache_of()
    assert visit(A[:90], [30, 89]) == (0, Miss("first_seen"))
    assert visit(A[:90], []) == (89, None)
    assert visit(A[:120], []) == (89, None)
    assert visit(A[:70] + B, []) == (30, Miss("differs", 64))
    assert visit(A[:71] + C[:50], [], boundaries=[20, 68, 72]) == (30, Miss("differs", 68))
    assert visit(A[:64], []) == (30, Miss("not_kept", 63))
    assert visit(A[:3] + C, []) == (0, Miss("first_seen"))
    assert visit(A[:90], [], salt="another") == (0, Miss("first_seen"))


def test_an_early_change_in_a_known_prompt_is_not_called_new():
    _, visit = cache_of()
    visit(A, [199])
    assert visit([*A[:5], 999, *A[6:]], []) == (0, Miss("differs", 0))


def test_without_recurrent_state_a_prompt_resumes_at_any_block_or_boundary():
    _, visit = cache_of(slot_bytes=0)
    visit(A, [200])
    assert [visit(tokens, [])[0] for tokens in (A[:71] + B, A, A + B, A[:1])] == [64, 199, 200, 0]
    assert visit(A[:71] + C, [], boundaries=[3, 70, 72])[0] == 70


@pytest.mark.parametrize("slot_bytes", [0, 128])
def test_the_older_of_equals_is_evicted_and_says_so(slot_bytes):
    cache, visit = cache_of(2 * (400 + slot_bytes), slot_bytes)
    for tokens in (A, B, A, C):
        visit(tokens[:101], [100])
    assert cache.tree.used_bytes == cache.capacity
    assert [visit(tokens[:101], []) for tokens in (A, B, C)] == [(100, None), (0, Miss("evicted", 100)), (100, None)]


def test_the_snapshot_that_saves_least_for_its_bytes_goes_first():
    _, visit = cache_of(800 + 3 * 128)
    visit(A, [90, 100, 150, 199])
    assert [visit(A[:length] + B, [])[0] for length in (95, 120, 160, 199)] == [90, 90, 150, 199]


def test_an_entry_larger_than_the_cache_evicts_nothing():
    _, visit = cache_of(400)
    visit(A[:41], [40])
    visit(B, [199])
    assert [visit(A[:41], []), visit(B, [])] == [(40, None), (0, Miss("evicted", 199))]


def test_a_cache_of_no_size_remembers_nothing():
    cache, visit = cache_of(0)
    visit(A, [100])
    assert (visit(A, [100]), cache.tree.nodes) == ((0, Miss("disabled")), {})


@pytest.mark.parametrize("slot_bytes", [0, 128])
@pytest.mark.parametrize("seed", range(20))
def test_with_room_for_all_the_best_resume_point_is_always_found(seed, slot_bytes):
    rng, (_, visit), kept = random.Random(seed), cache_of(slot_bytes=slot_bytes), [[]]
    for _ in range(60):
        tokens = rng.choice(kept)[: rng.randrange(60)] + rng.choices([1, 2], k=rng.randint(1, 20))
        if slot_bytes:
            best = max(len(point) for point in kept if tokens[:-1][: len(point)] == point)
        else:  # with a boundary at every token
            best = max(common_length(point, tokens[:-1]) for point in kept)
        stops = sorted({rng.randint(1, len(tokens)) for _ in range(2)})
        assert visit(tokens, stops, boundaries=range(100))[0] == best
        kept += [tokens[:stop] for stop in stops if stop > best]


@pytest.mark.parametrize("capacity", [1000, 10**6])
def test_what_is_remembered_is_bounded(monkeypatch, capacity):
    monkeypatch.setattr(prefix, "MOST_NODES", 20)
    monkeypatch.setattr(prefix, "MOST_REMEMBERED_BYTES", 1000)
    rng, (cache, visit) = random.Random(0), cache_of(capacity)
    for n in range(200):
        tokens = rng.choices([1, 2], k=40)
        visit(tokens, [10, 39], salt=str(n // 10))
        assert len(cache.tree.nodes) <= 20
        assert sum(len(node.ids) for node in cache.tree.nodes if not node.live) <= 1000
    assert visit(tokens, [], salt="19")[0] == 39
