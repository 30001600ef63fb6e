from statistics import fmean, stdev

import pytest
from pytest import approx

from leyden.errors import LeydenError
from leyden.lab.analysis.metrics import summary
from leyden.lab.settings import parse
from leyden.lab.workloads import Capacity, Rate, Sweep
from tests.lab.mock import Mock

SMALL = {"prompt_tokens": 30, "output_tokens": 2, "warmup": 0}


def test_goodput_counts_the_requests_that_meet_every_target(measured):
    """With one slot, four requests have their first tokens after 1, 2, 3 and 4 seconds."""
    targets = "time_to_first_token:2500 request_latency:9000"
    figures = summary(*measured(Mock(wait=1, slots=1), Sweep(concurrency=4, waves=1, targets=targets, **SMALL)).cells)
    assert (figures["good_share"], figures["goodput"]) == (0.5, approx(2 / 4))


@pytest.mark.parametrize("targets", ["ttft:5", "ttft_ms", "ttft_ms:-1", "itl_ms:soon", ""])
def test_mistakes_in_targets(targets):
    with pytest.raises(LeydenError, match="target"):
        parse(Capacity, {"targets": targets}, "capacity")


def test_the_search_finds_the_most_streams(measured):
    """A token takes 20 ms, and 10 more for each other stream: 230 ms with 22 streams."""
    search = Capacity(targets={"itl_ms": 235}, seconds=0.6, **SMALL | {"output_tokens": 4})
    found = measured(Mock(wait=0.01, decode=0.02, crowding=0.01, cache=0), search).cells[-1]
    assert found.figures["capacity_streams"] == approx(22, rel=0.1)


def test_the_search_finds_the_highest_rate(measured):
    """Three slots of a second each can take three requests a second. The target is too lax to show that in time."""
    search = Capacity(by="rate", targets={"ttft_ms": 30_000}, seconds=60, **SMALL)
    found = measured(Mock(wait=1, slots=3, cache=0), search).cells[-1]
    assert found.figures["capacity_rate"] == approx(3, rel=0.1)


def test_runs_by_duration_keep_their_prompts_cold(measured, monkeypatch):
    monkeypatch.setattr("leyden.lab.workloads.synthetic._DISTINCT_PROMPTS", 3)
    loop, arrivals = measured(
        Mock(wait=1), Sweep(concurrency=2, seconds=4.5, **SMALL), Rate(rates=2, seconds=4, **SMALL)
    ).cells
    assert (len(loop.requests), len(arrivals.requests)) == (10, 8)
    assert max(request.cached_tokens for request in loop.requests) <= 1


def test_lengths_spread_alike_for_every_arm(measured):
    sweep = Sweep(
        concurrency=8, waves=12, prompt_tokens=300, prompt_spread=50, output_tokens=12, output_spread=3, warmup=0
    )
    first, second = (
        sorted((r.session, r.prompt_tokens, r.output_tokens) for r in measured(Mock(cache=0), sweep).cells[0].requests)
        for _ in range(2)
    )
    _, prompts, replies = zip(*first, strict=True)
    assert first == second
    assert [fmean(prompts), stdev(prompts), fmean(replies), stdev(replies)] == approx([300, 50, 12, 3], rel=0.2)
