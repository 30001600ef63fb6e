import math
import random

import pytest
from scipy import stats

from leyden.lab.analysis.measures import CACHE_HIT, DECODE, TTFT, measure_called
from leyden.lab.analysis.statistics import t95
from leyden.lab.analysis.verdicts import judge

TRIALS = 2000


def test_quantiles_are_those_of_the_printed_tables():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 10: 2.228, 29: 2.045, 100: 1.984, 1000: 1.962}
    assert {freedom: round(t95(freedom), 3) for freedom in table} == table


def test_quantiles_equal_the_closed_forms():
    assert t95(1) == pytest.approx(math.tan(0.475 * math.pi), rel=1e-9)
    assert t95(2) == pytest.approx(0.95 * math.sqrt(2 / (1 - 0.95**2)), rel=1e-9)


def test_the_interval_is_that_of_the_paired_log_ratios():
    a, b = [100, 104, 98, 101], [120, 118, 125, 119]
    verdict = judge(TTFT, {"a": dict(enumerate(a)), "b": dict(enumerate(b))})
    expected = stats.ttest_rel(list(map(math.log, a)), list(map(math.log, b))).confidence_interval()
    assert (verdict.verdict, verdict.leader) == ("winner", "a")
    assert (verdict.contrasts[0].low, verdict.contrasts[0].high) == pytest.approx(list(map(math.expm1, expected)))


def winners(gap, noise, arms="ab"):
    """Five starts, and the first arm once more."""
    rng, found = random.Random(0), []
    for _ in range(TRIALS):
        values = {arm: {n: (1 + gap * (arm == "b")) * rng.gauss(100, 100 * noise) for n in range(5)} for arm in arms}
        verdict = judge(DECODE, values, drift=abs(math.log(rng.gauss(100, 100 * noise) / values["a"][0])))
        found += [verdict.leader] * (verdict.verdict == "winner")
    return found


@pytest.mark.parametrize(("noise", "arms"), [(0.02, "ab"), (0.1, "ab"), (0.02, "abc")])
def test_equals_seldom_have_a_winner(noise, arms):
    assert len(winners(0, noise, arms)) <= 0.05 * TRIALS


def test_a_true_gap_is_found():
    found = winners(0.1, 0.02)
    assert set(found) == {"b"}
    assert len(found) >= 0.9 * TRIALS


def test_drift_turns_a_small_gap_into_a_draw():
    values = {"a": {1: 100, 2: 100.1, 3: 99.9}, "b": {1: 105, 2: 105, 3: 105}}
    assert [judge(DECODE, values, drift).verdict for drift in (0.04, 0.06)] == ["winner", "draw"]


def test_scatter_and_too_few_starts():
    verdict = judge(TTFT, {"a": {1: 100, 2: 107}, "b": {3: 200, 4: 201}})
    assert (verdict.verdict, [s.scattered for s in verdict.standings]) == ("undecided", [True, False])


def test_shares_may_be_zero_and_scores_pair_tasks():
    verdict = judge(CACHE_HIT, {"a": {1: 0, 2: 0}, "b": {1: 0.8, 2: 0.8}})
    assert (verdict.leader, verdict.contrasts[0].gap) == ("b", 0.8)
    tasks = {"a": dict(enumerate([1, 0, 1, 0, 1, 0])), "b": dict(enumerate([1, 1, 0, 1, 1, 0]))}
    assert (
        judge(measure_called("reward"), {"a": {1: 0.5, 2: 0.5}, "b": {1: 0.67, 2: 0.67}}, tasks=tasks).verdict == "draw"
    )
