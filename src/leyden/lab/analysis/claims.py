"""What a comparison's runs allow it to say."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from leyden.lab.analysis.evidence import Evidence
from leyden.lab.analysis.fidelity import fidelities
from leyden.lab.analysis.measures import (
    CAPACITIES,
    DISAGREEMENT,
    DIVERGENCE,
    OF_A_START,
    REQUEST_TIME,
    Measure,
    measures_of,
)
from leyden.lab.analysis.metrics import early_and_late
from leyden.lab.analysis.recommendation import recommend
from leyden.lab.analysis.statistics import MOST_SCATTER
from leyden.lab.analysis.verdicts import Verdict, change, judge
from leyden.lab.records.schema import Cell, Claim, Decider, Run

SEARCH_STEP = 1.05  # a search for capacity ends when its bounds are this close, so no smaller gap can be seen
START = "start"  # stands for the workload and the cell in claims about starting
_Values = dict[str, dict[int, float]]  # by arm, then by start


@dataclass(frozen=True)
class _Finding:
    verdict: Verdict
    workload: str
    cell: str
    metric: str
    statement: str
    rests_on: Sequence[str] = ()  # names of cells
    decided_by: Decider | None = None


def of_a_start(run: Run) -> dict[str, float | None]:
    return {
        "cold_start_s": run.cold_start_s,
        "peak_ram_gib": run.peak_ram_bytes and run.peak_ram_bytes / 2**30,
        "peak_private_gib": run.peak_private_bytes and run.peak_private_bytes / 2**30,
    }


def _repeat_drift(measure: Measure, values: _Values, arm: str, repeated: dict[str, Any]) -> float | None:
    """How far the figures of an arm's repeat at the end lie from its first start."""
    later = measure.of(repeated)
    if arm not in values or later is None:
        return None
    first_start = min(values[arm])
    return abs(change(measure, values[arm][first_start], later))


def _cell_drift(evidence: Evidence, name: str, measure: Measure, values: _Values) -> float | None:
    """The largest of the repeat's drift, and each arm's between the halves of the cell."""
    drifts = []
    repeat = evidence.repeat
    if repeat and (repeated := evidence.complete_cell(repeat, name)):
        drifts.append(_repeat_drift(measure, values, repeat.arm, evidence.summary(repeated)))
    for cells in evidence.measured(name).values():
        halves = [early_and_late(cell, measure.key.removesuffix(".p50")) for cell in cells.values()]
        if changes := [change(measure, *pair) for pair in halves if pair]:
            drifts.append(abs(median(changes)))
    return max((drift for drift in drifts if drift is not None), default=None)


def _task_means(cells: Sequence[Cell], key: str) -> dict[str, float]:
    """Each task's score, averaged over starts."""
    scores = [cell.scores.get(key, {}) for cell in cells]
    tasks = sorted(set().union(*scores))
    return {task: fmean(start[task] for start in scores if task in start) for task in tasks}


def _verdict_on_cell(evidence: Evidence, name: str, measure: Measure, only_sound: bool = False) -> Verdict | None:
    measured = {
        arm: cells for arm, cells in evidence.measured(name).items() if not (only_sound and evidence.fault(arm))
    }
    values: _Values = {}
    for arm, cells in measured.items():
        for start, cell in cells.items():
            if (value := measure.of(evidence.summary(cell))) is not None:
                values.setdefault(arm, {})[start] = value
    if not values:
        return None
    if any(measure.key in cell.scores for cells in measured.values() for cell in cells.values()):
        tasks = {arm: _task_means(list(measured[arm].values()), measure.key) for arm in values}
        return judge(measure, values, tasks=tasks)
    obstacle = "the replies differ in length" if measure.by_length and evidence.lengths_differ(name) else ""
    drift = _cell_drift(evidence, name, measure, values)
    if measure in CAPACITIES:
        drift = max(drift or 0, math.log(SEARCH_STEP))
    return judge(measure, values, drift, obstacle=obstacle)


def _verdict_on_starts(evidence: Evidence, measure: Measure) -> Verdict | None:
    values: _Values = {}
    for arm, runs in evidence.starts.items():
        for start, run in runs.items():
            if run.outcome == "ok" and (value := measure.of(of_a_start(run))):
                values.setdefault(arm, {})[start] = value
    if not values:
        return None
    drift = None
    if evidence.repeat and evidence.repeat.outcome == "ok":
        drift = _repeat_drift(measure, values, evidence.repeat.arm, of_a_start(evidence.repeat))
    return judge(measure, values, drift)


def _finding(evidence: Evidence, verdict: Verdict, workload: str, cell: str, rests_on: Sequence[str] = ()) -> _Finding:
    if verdict.leader and (fault := evidence.fault(verdict.leader)):
        verdict = replace(verdict, verdict="undecided", obstacle=f"{verdict.leader} {fault}")
    outcome = {"winner": f"{verdict.leader} wins", "draw": "a draw", "undecided": "undecided"}[verdict.verdict]
    statement = f"{cell}, {verdict.measure.title}: {outcome}; {verdict.grounds}."
    return _Finding(verdict, workload, cell, verdict.measure.key, statement, rests_on)


def _advice_text(workload: str, verdict: Verdict, decider: Decider | None, detail: str) -> str:
    grounds = f"{verdict.measure.title.capitalize()}: {verdict.grounds}."
    if verdict.verdict == "winner":
        return f"For {workload}, use {verdict.leader}: {decider} decided it. {grounds} {detail}".strip()
    if verdict.verdict == "draw":
        return f"For {workload}, it is a draw between {verdict.leader} and {verdict.contrasts[0].against}. {grounds}"
    if len(verdict.standings) == 1:
        return f"For {workload}, only {verdict.standings[0].arm} gave a result."
    if not verdict.standings:
        return f"For {workload}, no arm gave a result that counts."
    return f"For {workload}, there is no recommendation: {verdict.grounds}."


def _advice(evidence: Evidence, workload: str, names: Sequence[str], quality: Verdict | None) -> _Finding:
    """Speed counts only among arms of equal quality."""
    verdict, decider, detail = recommend(evidence, names)
    if quality and quality.verdict == "winner":
        verdict, decider, detail = quality, "capacity" if quality.measure in CAPACITIES else "quality", ""
    elif quality and not verdict.standings:
        verdict, decider, detail = quality, None, ""
    statement = _advice_text(workload, verdict, decider, detail)
    if quality and quality.measure in CAPACITIES:
        capacities = {standing.arm: quality.measure.show(standing.median) for standing in quality.standings}
        short = [arm for arm in evidence.measured(names[0]) if arm not in capacities and not evidence.fault(arm)]
        if short and capacities:
            takes = ", ".join(f"{arm} takes {figure} {quality.measure.unit}" for arm, figure in capacities.items())
            statement += f" {takes}; {' and '.join(short)} missed the targets at every load."
    missing = [
        f"{arm} at {name}"
        for arm in evidence.starts
        for name in names
        if (measured := evidence.measured(name)) and arm not in measured and not evidence.fault(arm)
    ]
    if missing and len(verdict.standings) > 1:
        statement += f" It leaves out what has no result: {'; '.join(missing)}."
    statement = " ".join([statement, *evidence.troubles()])
    return _Finding(verdict, workload, workload, REQUEST_TIME.key, statement, names, decider)


def _on_fidelity(evidence: Evidence, workload: str, name: str) -> _Finding:
    """The leader is the arm that is closest to the reference. Prompts are paired, since they vary and starts do not."""
    reference, found = fidelities(evidence, name)
    others = {arm: one for arm, one in found.items() if arm != reference and not evidence.fault(arm)}
    measure = DIVERGENCE if all(one.divergence is not None for one in others.values()) else DISAGREEMENT
    tasks = {
        arm: {
            str(n): (one.divergence or 0) if measure is DIVERGENCE else bool(one.first) / max(1, one.compared)
            for n, one in enumerate(fidelity.differences)
        }
        for arm, fidelity in others.items()
    }
    verdict = judge(measure, {arm: {1: fmean(its.values())} for arm, its in tasks.items()}, tasks=tasks)
    sentences = [f"Against {reference}, {arm} has {one.in_words()}." for arm, one in others.items()]
    if verdict.contrasts:
        outcome = f"{verdict.leader} is the closest" if verdict.verdict == "winner" else "None is clearly the closest"
        sentences.append(f"{outcome}. {measure.title[0].upper()}{measure.title[1:]}: {verdict.grounds}.")
    sentences = sentences or [f"For {workload}, there is nothing to hold against {reference}."]
    statement = " ".join([*sentences, *evidence.troubles()])
    return _Finding(verdict, workload, workload, REQUEST_TIME.key, statement, [name])


def _findings(evidence: Evidence) -> Iterator[_Finding]:
    """On each cell, then on starting, and lastly the advice for each workload."""
    names_by_workload: dict[str, list[str]] = {}
    for name, cell in evidence.cells.items():
        names_by_workload.setdefault(cell.workload, []).append(name)
    advice = []
    for workload, names in names_by_workload.items():
        quality = None  # the verdict on the workload's first score, or on its capacity
        for name in names:
            cells = [cell for by_start in evidence.measured(name).values() for cell in by_start.values()]
            if not cells:
                continue
            for measure in measures_of(cells[0]):
                if verdict := _verdict_on_cell(evidence, name, measure):
                    if not quality and (measure.key in cells[0].scores or measure in CAPACITIES):
                        quality = _verdict_on_cell(evidence, name, measure, only_sound=True)
                    yield _finding(evidence, verdict, workload, name, rests_on=[name])
        if evidence.cells[names[0]].kind == "fidelity":
            advice.append(_on_fidelity(evidence, workload, names[0]))
        else:
            advice.append(_advice(evidence, workload, names, quality))
    for measure in OF_A_START:
        if verdict := _verdict_on_starts(evidence, measure):
            yield _finding(evidence, verdict, START, START)
    yield from advice


def make_claims(comparison: str, evidence: Evidence) -> list[Claim]:
    """A function of the runs alone, so that making them again gives the same records."""
    claims = []
    for order, finding in enumerate(_findings(evidence)):
        verdict = finding.verdict
        scattered = [
            f"{standing.arm} scatters by {standing.cv:.1%} over its starts, above {MOST_SCATTER:.0%}: add starts."
            for standing in verdict.standings
            if standing.scattered
        ]
        claim = Claim(
            comparison=comparison,
            order=order,
            workload=finding.workload,
            cell=finding.cell,
            metric=finding.metric,
            statement=finding.statement,
            verdict=verdict.verdict,
            leader=verdict.leader,
            standings=verdict.standings,
            contrasts=verdict.contrasts,
            drift=verdict.drift,
            decided_by=finding.decided_by,
            not_tested=scattered + evidence.untested(finding.rests_on),
            configurations=sorted({run.configuration for run in evidence.runs}),
            runs=[run.id for run in evidence.runs],
        )
        claims.append(claim)
    return claims
