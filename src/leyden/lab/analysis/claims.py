"""What a comparison's runs allow it to say."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import Any

from leyden.lab.analysis.evidence import Evidence
from leyden.lab.analysis.measures import OF_A_START, REQUEST_TIME, Measure, measures_of
from leyden.lab.analysis.metrics import early_and_late
from leyden.lab.analysis.recommendation import recommend
from leyden.lab.analysis.statistics import MOST_SCATTER
from leyden.lab.analysis.verdicts import Verdict, change, judge
from leyden.lab.records.schema import Claim, Run

START = "start"  # stands for the workload and the cell in claims about starting


def of_a_start(run: Run) -> dict[str, float | None]:
    return {
        "cold_start_s": run.cold_start_s,
        "peak_ram_gib": run.peak_ram_bytes and run.peak_ram_bytes / 2**30,
        "peak_private_gib": run.peak_private_bytes and run.peak_private_bytes / 2**30,
    }


def _repeat_drift(evidence: Evidence, measure: Measure, values: dict[str, dict[int, float]], again: Any) -> list[float]:
    own = values.get(evidence.repeat.arm) if evidence.repeat else None
    later = measure.of(again) if again else None
    return [abs(change(measure, own[min(own)], later))] if own and later is not None else []


def _on_a_cell(evidence: Evidence, name: str, measure: Measure) -> Verdict | None:
    measured = evidence.measured(name)
    found = {
        arm: {n: value for n, cell in cells.items() if (value := measure.of(evidence.summary(cell))) is not None}
        for arm, cells in measured.items()
    }
    if not (values := {arm: by_start for arm, by_start in found.items() if by_start}):
        return None
    if any(measure.key in cell.scores for cells in measured.values() for cell in cells.values()):
        scores = {arm: [cell.scores.get(measure.key, {}) for cell in measured[arm].values()] for arm in values}
        tasks = {
            arm: {task: fmean(run[task] for run in runs if task in run) for task in sorted(set().union(*runs))}
            for arm, runs in scores.items()
        }
        return judge(measure, values, tasks=tasks)
    again = evidence.sound(evidence.repeat, name) if evidence.repeat else None
    drifts = _repeat_drift(evidence, measure, values, again and evidence.summary(again))
    for cells in measured.values():
        halves = [early_and_late(cell, measure.key.removesuffix(".p50")) for cell in cells.values()]
        if changes := [change(measure, *pair) for pair in halves if pair]:
            drifts.append(abs(median(changes)))
    unequal = "the replies differ in length" if measure.by_length and evidence.lengths_differ(name) else ""
    return judge(measure, values, max(drifts, default=None), obstacle=unequal)


def _on_starts(evidence: Evidence, measure: Measure) -> Verdict | None:
    found = {
        arm: {n: value for n, run in runs.items() if run.outcome == "ok" and (value := measure.of(of_a_start(run)))}
        for arm, runs in evidence.starts.items()
    }
    values = {arm: by_start for arm, by_start in found.items() if by_start}
    again = of_a_start(evidence.repeat) if evidence.repeat and evidence.repeat.outcome == "ok" else None
    return (
        judge(measure, values, max(_repeat_drift(evidence, measure, values, again), default=None)) if values else None
    )


def _statement(cell: str, verdict: Verdict) -> str:
    outcome = {"winner": f"{verdict.leader} wins", "draw": "a draw", "undecided": "undecided"}[verdict.verdict]
    return f"{cell}, {verdict.measure.title}: {outcome}; {verdict.grounds}."


def _advice(workload: str, verdict: Verdict, decider: str | None, detail: str) -> str:
    grounds = f"{verdict.measure.title.capitalize()}: {verdict.grounds}."
    if verdict.verdict == "winner":
        return f"For {workload}, use {verdict.leader}: {decider} decided it. {grounds} {detail}".strip()
    if verdict.verdict == "draw":
        return f"For {workload}, it is a draw between {verdict.leader} and {verdict.contrasts[0].against}. {grounds}"
    if len(verdict.standings) == 1:
        return f"For {workload}, only {verdict.standings[0].arm} gave a result."
    return f"For {workload}, there is no recommendation: {verdict.grounds}."


def _findings(evidence: Evidence) -> Iterator[tuple[Verdict, Sequence[str], dict[str, Any]]]:
    """Each with the cells that it rests on."""
    advice, workloads = [], {cell.workload: None for cell in evidence.cells.values()}
    for workload in workloads:
        names, scored = [name for name, cell in evidence.cells.items() if cell.workload == workload], []
        for name in names:
            cells = [cell for by_start in evidence.measured(name).values() for cell in by_start.values()]
            for measure in measures_of(cells[0]) if cells else ():
                if verdict := _on_a_cell(evidence, name, measure):
                    scored += [verdict] if measure.key in cells[0].scores else []
                    yield verdict, [name], {"workload": workload, "cell": name, "statement": _statement(name, verdict)}
        decider: str | None
        verdict, decider, detail = recommend(evidence, names)
        if scored and (scored[0].verdict == "winner" or not verdict.standings):  # speed counts only among equals
            verdict, decider, detail = scored[0], "quality" if scored[0].verdict == "winner" else None, ""
        fields = {"workload": workload, "cell": workload, "metric": REQUEST_TIME.key, "decided_by": decider}
        lacking = [
            f"{arm} at {name}"
            for arm in evidence.starts
            for name in names
            if (have := evidence.measured(name)) and arm not in have
        ]
        gaps = f" It leaves out what has no result: {'; '.join(lacking)}." * bool(
            lacking and len(verdict.standings) > 1
        )
        advice.append((verdict, names, fields | {"statement": _advice(workload, verdict, decider, detail) + gaps}))
    for measure in OF_A_START:
        if verdict := _on_starts(evidence, measure):
            yield verdict, [], {"workload": START, "cell": START, "statement": _statement(START, verdict)}
    yield from advice


def make_claims(comparison: str, evidence: Evidence) -> list[Claim]:
    """A function of the runs alone, so that making them again gives the same records."""
    claims: list[Claim] = []
    for verdict, names, fields in _findings(evidence):
        scattered = [f"{s.arm} scatters by {s.cv:.1%} over its starts" for s in verdict.standings if s.scattered]
        fields.setdefault("metric", verdict.measure.key)
        claims.append(
            Claim(
                **fields,
                comparison=comparison,
                order=len(claims),
                verdict=verdict.verdict,
                leader=verdict.leader,
                standings=verdict.standings,
                contrasts=verdict.contrasts,
                drift=verdict.drift,
                not_tested=[f"{text}, above {MOST_SCATTER:.0%}: add starts." for text in scattered]
                + evidence.untested(names),
                configurations=sorted({run.configuration for run in evidence.runs}),
                runs=[run.id for run in evidence.runs],
            )
        )
    return claims
