"""A small step that is replayed gives what it gives op by op."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from leyden.backends.base import Segment
from leyden.engine.loading import LoadedModel, WholePass
from leyden.engine.types import EngineOptions
from tests.conftest import ARCHITECTURES


class Counted(WholePass):
    calls = 0

    def __call__(self, tokens, batch):
        Counted.calls += 1
        return super().__call__(tokens, batch)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("tentative", [0, 2])
def test_steps_of_one_shape_run_their_python_once(request, architecture, tentative):
    """Tokens, positions, slots and pages all change, and outputs of earlier steps are kept."""

    def run(queued):
        loaded = LoadedModel(request.getfixturevalue(architecture), EngineOptions(threads=2))
        loaded.taps = (0,)
        ops, layers, rng = loaded.ops, Counted(weakref.ref(loaded)), np.random.default_rng(0)
        positions, outputs = [0, 0, 0], []
        for _ in range(60):
            slots = rng.permutation(3)[:2].tolist()
            batch = ops.batch([Segment(3, positions[n], n, [n, 3 + n, 6 + n], tentative) for n in slots])
            tokens = rng.integers(50, size=6).tolist()
            outputs += ops.queued(layers, tokens, batch) if queued else layers(tokens, batch)
            accepted = rng.integers(tentative + 1, size=2).tolist()
            ops.commit(batch, accepted)
            for slot, count in zip(slots, accepted, strict=True):
                positions[slot] += 3 - tentative + count
        return np.stack(outputs)

    expected, Counted.calls = run(queued=False), 0
    assert_array_equal(run(queued=True), expected)
    assert Counted.calls == 1


@pytest.mark.parametrize(("slot", "page"), [(2**30, 0), (0, 2**30)])
def test_a_replayed_step_is_still_held_within_the_state(hybrid, slot, page):
    loaded = LoadedModel(hybrid, EngineOptions(threads=1))
    loaded.forward([1], loaded.ops.batch([Segment(1, 0, 0, [0])]))
    with pytest.raises(ValueError, match="assign needs"):
        loaded.forward([1], loaded.ops.batch([Segment(1, 0, slot, [page])]))
