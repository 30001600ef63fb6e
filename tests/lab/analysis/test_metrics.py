"""Against a server whose delays are known."""

import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from leyden.lab.analysis.metrics import Point, distribution, early_and_late, pareto_front, summary, warnings
from leyden.lab.analysis.stalls import period_s, stalls
from leyden.lab.records.schema import Cell, Request
from leyden.lab.workloads import Depth, Rate, Replay, Sweep
from tests.lab.mock import Mock

SMALL = {"prompt_tokens": 200, "output_tokens": 21}


def test_times_and_rates(measured):
    mock = Mock(wait=0.1, prefill=0.001, decode=0.02, thinking=5)
    (cell,) = measured(mock, Depth(depths=0, requests=3, **SMALL)).cells
    figures = summary(cell)
    expected = {"prompt_tokens": 200, "output_tokens": 21, "ttft_ms": 299, "ttfo_ms": 399, "latency_ms": 699}
    expected |= {"itl_ms": 20, "chunk_gap_ms": 20, "tps_per_user": 50, "prefill_tps": 199 / 0.299}  # <user> is cached
    for name, value in expected.items():
        assert (figures[name]["p50"], figures[name]["p99"]) == approx((value, value), abs=0.02), name
    assert figures["output_tps"] == approx(63 / (3 * 0.699 + 2 * 0.05))
    assert (figures["cache_hit"], figures["best_cache_hit"]) == (1 / 200, 0)
    assert (warnings(cell), stalls(cell), cell.counters) == ([], [], {"vllm:asked_total": 3})
    prompts = [body["messages"][0]["content"] for body in mock.bodies[-4:]]
    assert len({prompt[:10] for prompt in prompts if prompt[:10].isdigit()}) == 4


@pytest.mark.parametrize(("dialect", "itl"), [("vllm", 10), ("llama.cpp", 10 * 16 / 19)])
def test_chunks_are_not_tokens(measured, dialect, itl):
    """The first chunk's tokens are known only where each chunk carries usage."""
    mock = Mock(dialect, decode=0.01, bundle=4)
    figures = summary(*measured(mock, Depth(depths=0, requests=1, prompt_tokens=50, output_tokens=20)).cells)
    assert (figures["itl_ms"]["p50"], figures["chunk_gap_ms"]["p50"]) == approx((itl, 40))


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_prefill_at_depth_counts_only_what_was_computed(measured, api):
    run = measured(Mock(prefill=0.002), Depth(depths=[1000, 5000], requests=2, api=api, **SMALL))
    figures = summary(run.cells[0])
    assert figures["prefill_tps"]["p50"] == approx(500)
    assert figures["prompt_tokens"]["p50"] == approx(1200, abs=8)
    assert figures["best_cache_hit"] == approx(figures["cache_hit"], abs=0.03)
    assert warnings(run.cells[1]) == ["Skipped: it needs 5,221 tokens, and the context holds 4,096."]


def test_a_missing_count_is_unknown(measured):
    cold, deep = map(summary, measured(Mock("lmstudio", prefill=0.001), Depth(depths=[0, 500], **SMALL)).cells)
    assert (cold["cache_hit"], deep["cache_hit"], deep["prefill_tps"]["p50"]) == (None, None, None)
    assert cold["prefill_tps"]["p50"] == approx(1000, rel=0.01)
    assert cold["prompt_tokens"]["p50"] == approx(200, rel=0.15)


def test_a_sweep_holds_its_concurrency_beyond_a_pools_limit(measured):
    mock = Mock(wait=0.1, decode=0.01, cache=0)
    run = measured(mock, Sweep(concurrency=[1, 128], waves=2, warmup=0, prompt_tokens=20, output_tokens=5))
    one, many = map(summary, run.cells)
    assert mock.most_running == 128
    assert (one["requests"], many["requests"], many["ttft_ms"]["max"]) == (2, 256, 100)
    assert many["output_tps"] == approx(128 * one["output_tps"])
    assert many["prefill_tps"]["p50"] is None


def test_an_open_loop_does_not_wait_for_replies(measured):
    (cell,) = measured(Mock(wait=5), Rate(rates=10, requests=31, warmup=0, **SMALL)).cells
    assert (cell.requests[0].due_s, cell.requests[-1].due_s) == approx((0, 3))
    assert summary(cell)["duration_s"] == approx(8)


@pytest.mark.parametrize("tools", [True, False])
def test_a_replay_grows_its_histories(measured, tools):
    (cell,) = measured(Mock(prefill=0.001), Replay(quick=True, tools=tools)).cells
    assert [(r.turn, r.session) for r in cell.requests] == [(turn, n) for turn in range(5) for n in range(2)]
    for earlier, later in zip(cell.requests, cell.requests[2:], strict=False):
        assert later.cached_tokens == earlier.prompt_tokens
        assert later.reusable_tokens == approx(earlier.prompt_tokens, abs=1)
    assert cell.requests[1].cached_tokens > 512
    assert summary(cell)["total_ttft_s"] == approx(sum(r.prompt_tokens - r.cached_tokens for r in cell.requests) / 1000)


def test_stalls_are_listed_once_with_their_spacing(measured):
    mock = Mock(decode=0.02, stall_every=2)
    (cell,) = measured(mock, Sweep(concurrency=3, waves=1, warmup=0, prompt_tokens=20, output_tokens=400)).cells
    found = stalls(cell)
    assert [(stall.phase, stall.streams) for stall in found] == [("decode", 3)] * 4
    assert [stall.ms for stall in found] == approx([310] * 4, abs=11)
    assert period_s(found) == approx(2, abs=0.03)
    assert summary(cell)["chunk_gap_ms"]["max"] >= 300


def test_a_pause_of_the_client_is_not_blamed_on_the_server():
    request = Request(session=0, turn=0, due_s=0, ttft_ms=100, gaps_ms=[10, 10, 300, 10, 10, 300, 10])
    cell = Cell(workload="w", kind="rate", requests=[request], pauses=[(0.13, 280)], lag_p99_ms=280)
    assert [stall.phase for stall in stalls(cell)] == ["client", "decode"]
    assert "The client ran up to 280 ms behind" in warnings(cell)[0]


def test_drift_inside_a_run(measured):
    (cell,) = measured(Mock(slowing=0.001), Depth(depths=0, requests=4, warmup=0, **SMALL)).cells
    assert early_and_late(cell, "itl_ms") == approx((3.5, 5.5))  # two requests came before


@pytest.mark.parametrize(
    ("mock", "words"),
    [
        ({"faults": ["every third fails"]}, "1 of 4 requests failed: 500"),
        ({"dialect": "ollama"}, "4 replies ended early"),
        ({"faults": ["no usage"]}, "chunks were counted as tokens"),
    ],
)
def test_warnings(measured, mock, words):
    (cell,) = measured(Mock(**mock), Depth(depths=0, prompt_tokens=20, output_tokens=50)).cells
    assert words in warnings(cell)[0]


def test_silence_and_a_runs_limit_are_recorded(measured):
    workload = Depth(depths=0, warmup=0, **SMALL)
    run = measured(Mock(faults=["hangs"]), workload, silence=3)
    assert (run.outcome, run.cause) == ("timed out", "It timed out: no byte came for 3 s.")
    run = measured(Mock(decode=0.1), workload, timeout=5)
    assert (run.outcome, len(run.cells[0].requests), run.cells[0].cut_short) == ("timed out", 2, True)


@given(st.lists(st.floats(0, 1e6), min_size=1))
def test_percentiles_are_linear_between_ranks(values):
    expected = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    found = distribution(values)
    assert [found["p50"], found["p90"], found["p99"]] == approx([expected[49], expected[89], expected[98]], abs=1e-6)


def test_the_pareto_front():
    points = [Point(50, 50), Point(40, 160), Point(30, 150), Point(10, 400), Point(10, 300)]
    assert pareto_front(points) == [True, True, False, True, False]
