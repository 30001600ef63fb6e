"""Which arm suits a workload, and whether prefill, decode or the cache decided it.

An arm's figure is the mean time of the workload's requests, with every arm's replies scaled to the same length.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from leyden.lab.analysis.evidence import Evidence
from leyden.lab.analysis.measures import REQUEST_TIME, number
from leyden.lab.analysis.verdicts import Verdict, change, judge
from leyden.lab.records.schema import Cell, Decider, Run


@dataclass(frozen=True)
class _Costs:
    """Means over a run's requests."""

    wait_s: float  # for the first token
    computed_share: float | None  # of the prompts' tokens; the rest was cached
    token_s: float  # for each later token
    tokens: float  # in a reply, after the first

    @classmethod
    def of(cls, cells: Sequence[Cell | None]) -> "_Costs | None":
        """None if a cell is missing, or nothing was timed."""
        requests = [request for cell in cells if cell for request in cell.requests if request.ttft_ms is not None]
        if None in cells or not requests:
            return None
        computed = [request.computed_tokens for request in requests]
        prompt_tokens = sum(request.prompt_tokens or 0 for request in requests)
        computed_share = None
        if prompt_tokens and None not in computed:
            computed_share = max(1, sum(filter(None, computed))) / prompt_tokens
        decoded = sum(max(0, request.decoded_tokens) for request in requests)
        return cls(
            wait_s=fmean((request.ttft_ms or 0) / 1000 for request in requests),
            computed_share=computed_share,
            token_s=sum(request.decode_ms for request in requests) / 1000 / max(1, decoded),
            tokens=decoded / len(requests),
        )

    @classmethod
    def mean(cls, runs: Collection["_Costs"]) -> "_Costs":
        shares = [run.computed_share for run in runs]
        return cls(
            wait_s=fmean(run.wait_s for run in runs),
            computed_share=fmean(filter(None, shares)) if all(shares) else None,
            token_s=fmean(run.token_s for run in runs),
            tokens=fmean(run.tokens for run in runs),
        )

    def request_s(self, tokens: float) -> float:
        return self.wait_s + tokens * self.token_s


def _savings(winner: _Costs, rival: _Costs, tokens: float) -> dict[Decider, float]:
    """A wait is tokens computed times seconds for each. A change in either counts at the mean of the other."""
    savings: dict[Decider, float] = {"prefill": rival.wait_s - winner.wait_s}
    if winner.computed_share and rival.computed_share:
        uncached_wait_s = (winner.wait_s / winner.computed_share + rival.wait_s / rival.computed_share) / 2
        savings["cache"] = (rival.computed_share - winner.computed_share) * uncached_wait_s
        savings["prefill"] -= savings["cache"]
    savings["decode"] = tokens * (rival.token_s - winner.token_s)
    return savings


def _explain(savings: dict[Decider, float]) -> str:
    parts = [
        f"{name} {'saves' if seconds >= 0 else 'costs'} {number(round(abs(seconds), 3))} s"
        for name, seconds in savings.items()
    ]
    remark = "" if "cache" in savings else " (an arm gives no cached count, so prefill includes the cache)"
    return f"In a request, {', '.join(parts)}{remark}."


def recommend(evidence: Evidence, names: Sequence[str]) -> tuple[Verdict, Decider | None, str]:
    """On the cells that every sound arm could run. The text says where the winner's time is saved."""
    arms = {arm for name in names for arm in evidence.measured(name) if not evidence.fault(arm)}
    shared = [name for name in names if set(evidence.measured(name)) >= arms]

    def costs_of(run: Run) -> _Costs | None:
        return _Costs.of([evidence.complete_cell(run, name) for name in shared])

    costs: dict[str, dict[int, _Costs]] = {}  # by arm, then by start
    for arm, runs in evidence.starts.items():
        for start, run in runs.items():
            if arm in arms and (found := costs_of(run)):
                costs.setdefault(arm, {})[start] = found
    tokens = fmean([one.tokens for by_start in costs.values() for one in by_start.values()] or [0])
    seconds = {arm: {start: one.request_s(tokens) for start, one in costs[arm].items()} for arm in costs}

    drift = None
    repeat = evidence.repeat
    if repeat and repeat.arm in seconds and (repeated := costs_of(repeat)):
        first_start = min(seconds[repeat.arm])
        drift = abs(change(REQUEST_TIME, seconds[repeat.arm][first_start], repeated.request_s(tokens)))
    verdict = judge(REQUEST_TIME, seconds, drift)
    if verdict.verdict != "winner":
        return verdict, None, ""
    winner = _Costs.mean(costs[str(verdict.leader)].values())
    rival = _Costs.mean(costs[verdict.contrasts[0].against].values())
    savings = _savings(winner, rival, tokens)
    return verdict, max(savings, key=lambda name: savings[name]), _explain(savings)
