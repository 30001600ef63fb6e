import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from leyden.backends import buffers
from leyden.backends.base import Segment
from leyden.backends.buffers import Buffers
from leyden.backends.cpu.backend import CpuBackend
from leyden.checkpoint.formats import Weight

ARENA_BYTES = 4 << 20


@pytest.fixture
def arena(monkeypatch):
    monkeypatch.setattr(buffers, "_ARENA_BYTES", ARENA_BYTES)
    return Buffers()


def extent(array):
    return array.ctypes.data, array.ctypes.data + array.nbytes


@pytest.mark.parametrize("seed", range(3))
def test_live_arrays_never_overlap_and_all_is_reclaimed(arena, seed):
    rng, start, live, overflowed = random.Random(seed), extent(arena.floats(1, 1 << 14))[0], [], False
    for mark in range(600):
        while live and rng.random() < len(live) / 80:
            array, _, written = live.pop(rng.randrange(len(live)))
            assert (array == written).all()
        array = arena.floats(rng.randint(1, 64), rng.randint(1, 4000))
        array.fill(mark)
        if array.flags.owndata:
            overflowed |= array.nbytes >= buffers._LEAST_BYTES
        else:
            assert array.ctypes.data % 64 == 0
            assert start <= extent(array)[0] < extent(array)[1] <= start + ARENA_BYTES
        live.append((rng.choice([array, array[:, -1:], array.view(np.uint8).view(np.float32)]), extent(array), mark))
        assert all(a[1] <= b[0] for a, b in pairwise(sorted(span for _, span, _ in live)))
    assert overflowed
    del array, live
    assert extent(arena.floats(1, ARENA_BYTES // 4)) == (start, start + ARENA_BYTES)


def test_the_lowest_gap_that_fits_is_used(arena):
    arrays = [arena.floats(rows, 1 << 13) for rows in (1, 1, 3, 1, 2, 1)]
    wanted = extent(arrays[2])[0]
    del arrays[::2]
    assert extent(arena.floats(2, 1 << 13))[0] == wanted


@pytest.mark.parametrize("move", ["embed", "join", "stack", "take", "previous"])
def test_moves_equal_numpys_and_take_little_from_malloc(move):
    ops, rng = CpuBackend(1), np.random.default_rng(0)
    whole, rows = rng.standard_normal((500, 1024), np.float32), rng.integers(500, size=490).tolist()
    x, state = whole[:, 512:], whole[-1:, 512:].copy().view(np.uint8)
    arguments, expected = {
        "embed": ((Weight("F32", whole.view(np.uint8)), rows), whole[rows]),
        "join": ((x, whole), np.hstack([x, whole])),
        "stack": (([x, x[:3]],), np.vstack([x, x[:3]])),
        "take": ((x, rows), x[rows]),
        "previous": ((x, state, ops.batch([Segment(500, 1, 0, range(8))])), np.roll(x, 1, axis=0)),
    }[move]
    tracemalloc.start()
    found = getattr(ops, move)(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(found, expected)
    assert peak < expected.nbytes / 4
