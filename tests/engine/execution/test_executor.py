"""Plans that are written by hand, with no scheduler."""

import numpy as np
import pytest

from leyden.backends.base import Segment
from leyden.engine.execution.executor import Executor
from leyden.engine.execution.pacing import Pacer
from leyden.engine.loading import LoadedModel
from leyden.engine.plan import NONE, Draws, Forward, Plan, Segments, Upkeep, ints
from leyden.engine.sampling.sampler import SamplingRow, sampling_batch
from leyden.engine.types import EngineOptions
from tests.conftest import ARCHITECTURES
from tests.drafters import drafter_for

PROMPTS = {0: list(range(5, 75)), 1: list(range(100, 130)), 2: list(range(150, 240))}


def scoring(sequences, **options):
    """Every row is scored, and a token is drawn from the last."""
    prompts = [PROMPTS[n] for n in sequences]
    return Forward(
        tokens=ints([token for prompt in prompts for token in prompt]),
        segments=Segments.of({n: Segment(len(PROMPTS[n]), 0, n, [2 * n, 2 * n + 1]) for n in sequences}),
        draws=Draws(
            counts=ints([1] * len(prompts)),
            settings=sampling_batch([SamplingRow(1, 0, 1, key=n) for n in sequences]),
            substitutes=ints([NONE] * len(prompts)),
        ),
        targets=ints([token for prompt in prompts for token in [*prompt[1:], NONE]]),
        alternatives=ints([2] * len(prompts)),
        **options,
    )


def slices(executor, work, most=10**6):
    results = []
    while len(results) < most and not (results and results[-1].segments):
        results.append(executor.run(Plan(work, Upkeep(paused=[work.pause_key]))))
    return results


@pytest.mark.parametrize("model", ARCHITECTURES)
def test_a_step_that_pauses_and_loses_a_sequence_at_any_point_gives_the_same_bits(request, tmp_path, model):
    folder = request.getfixturevalue(model)
    loaded, taps = LoadedModel(folder, EngineOptions(drafter=drafter_for(folder, tmp_path, "dflash"))), {}

    def remember(tokens, hidden, state, batch):
        taps.update({segment.slot: hidden[rows].tobytes() for segment, rows in batch.spans()})

    def with_taps(executor, result):
        executor.run(Plan(upkeep=Upkeep(catch_up=list(PROMPTS))))
        return {n: (own, taps.pop(n)) for n, own in result.segments.items()}

    loaded.block_drafter.remember = remember
    executor = Executor(loaded, 1)
    whole = with_taps(executor, executor.run(Plan(scoring([0, 1, 2]))))
    total = len(slices(Executor(loaded, 1e-9), scoring([0, 1, 2], pause_key=0)))
    assert total > 5 * len(loaded.model.block_kinds)
    taps.clear()
    for leaves_after in [*range(1, 14), total // 2, *range(total - 8, total)]:
        executor, staying = Executor(loaded, 1e-9), [n for n in PROMPTS if n != leaves_after % 3]
        assert slices(executor, scoring([0, 1, 2], pause_key=0), leaves_after)[-1].segments is None
        result = slices(executor, scoring(staying, pause_key=0))[-1]
        assert with_taps(executor, result) == {n: whole[n] for n in staying}


def test_scoring_pauses_too(llama):
    loaded, rows = LoadedModel(llama, EngineOptions()), []
    loaded.model.logits = lambda hidden, logits=loaded.model.logits: rows.append(len(hidden)) or logits(hidden)
    executor, work = Executor(loaded, 1e-9), scoring([0, 1, 2], pause_key=0)
    most = 0
    while not executor.run(Plan(work, Upkeep(paused=[0]))).segments:
        most = max(most, sum(rows))
        rows.clear()
    assert most == 32


def test_only_a_block_that_would_take_too_long_is_cut():
    pacer, early, late = Pacer(0.1), np.arange(1024, dtype=np.int32), np.arange(7168, 8192, dtype=np.int32)
    assert pacer.rows_at_once("experts", early, 0) == 64  # until it has been timed
    pacer.record("experts", early, 0.5)
    pacer.record("recurrent", early, 2.0)
    assert [pacer.rows_at_once(kind, late, 0) for kind in ("experts", "recurrent")] == [1024, 342]
    pacer.record("attention", early, 0.2)
    assert [pacer.rows_at_once("attention", rows, 0) for rows in (early, late)] == [1024, 342]
    pacer.replies_wait = True
    assert [pacer.rows_at_once(kind, late, 0) for kind in ("experts", "recurrent")] == [512, 205]
