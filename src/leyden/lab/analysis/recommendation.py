"""Which arm suits a workload, and whether prefill, decode or the cache decided it.

An arm's figure is the mean time of the workload's requests, with every arm's replies scaled to the same length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from leyden.lab.analysis.evidence import Evidence
from leyden.lab.analysis.measures import REQUEST_TIME, number
from leyden.lab.analysis.verdicts import Verdict, change, judge
from leyden.lab.records.schema import Cell, Run

Decider = Literal["prefill", "decode", "cache"]


@dataclass(frozen=True)
class _Costs:
    """Means over a run's requests."""

    wait_s: float
    computed: float | None  # the share of prompt tokens
    token_s: float
    tokens: float

    @classmethod
    def of(cls, cells: Sequence[Cell | None]) -> "_Costs | None":
        requests = [r for cell in cells if cell for r in cell.requests if r.ttft_ms is not None]
        if None in cells or not requests:
            return None
        computed, prompts = [r.computed_tokens for r in requests], sum(r.prompt_tokens or 0 for r in requests)
        tokens = sum(max(0, r.decoded_tokens) for r in requests)
        return cls(
            fmean((r.ttft_ms or 0) / 1000 for r in requests),
            None if None in computed or not prompts else max(1, sum(n or 0 for n in computed)) / prompts,
            sum(r.decode_ms for r in requests) / 1000 / max(1, tokens),
            tokens / len(requests),
        )


def _savings(winner: Sequence[_Costs], other: Sequence[_Costs], tokens: float) -> dict[Decider, float]:
    """A wait is tokens computed times seconds for each. A change in either counts at the mean of the other."""
    ours, theirs = (fmean(costs.wait_s for costs in runs) for runs in (winner, other))
    savings: dict[Decider, float] = {"prefill": theirs - ours}
    if all(costs.computed for costs in (*winner, *other)):
        few, many = (fmean(costs.computed or 0 for costs in runs) for runs in (winner, other))
        savings["cache"] = (many - few) * (ours / few + theirs / many) / 2
        savings["prefill"] -= savings["cache"]
    savings["decode"] = tokens * (fmean(c.token_s for c in other) - fmean(c.token_s for c in winner))
    return savings


def recommend(evidence: Evidence, names: Sequence[str]) -> tuple[Verdict, Decider | None, str]:
    """On the cells that every measured arm could run. The text says where the winner's time is saved."""
    arms = {arm for name in names for arm in evidence.measured(name)}
    shared = [name for name in names if set(evidence.measured(name)) == arms]

    def costs_of(run: Run) -> _Costs | None:
        return _Costs.of([evidence.sound(run, name) for name in shared])

    found = {arm: {n: c for n, run in runs.items() if (c := costs_of(run))} for arm, runs in evidence.starts.items()}
    costs = {arm: by_start for arm, by_start in found.items() if by_start}
    tokens = fmean([c.tokens for by_start in costs.values() for c in by_start.values()] or [0])

    def seconds(one: _Costs) -> float:
        return one.wait_s + tokens * one.token_s

    drift = None
    if evidence.repeat and (again := costs_of(evidence.repeat)) and (own := costs.get(evidence.repeat.arm)):
        drift = abs(change(REQUEST_TIME, seconds(own[min(own)]), seconds(again)))
    values = {arm: {n: seconds(one) for n, one in by_start.items()} for arm, by_start in costs.items()}
    verdict = judge(REQUEST_TIME, values, drift)
    if verdict.verdict != "winner":
        return verdict, None, ""
    winner, second = (list(costs[arm].values()) for arm in (str(verdict.leader), verdict.contrasts[0].against))
    savings = _savings(winner, second, tokens)
    parts = [f"{name} {'saves' if s >= 0 else 'costs'} {number(round(abs(s), 3))} s" for name, s in savings.items()]
    remark = "" if "cache" in savings else " (an arm gives no cached count, so prefill includes the cache)"
    return verdict, max(savings, key=savings.__getitem__), f"In a request, {', '.join(parts)}{remark}."
