"""A study as tables of plain text, which each format then escapes in its own way."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from leyden.lab.analysis.claims import of_a_start
from leyden.lab.analysis.measures import (
    CACHE_HIT,
    DECODE,
    DURATION,
    OF_A_START,
    OUTSIDE,
    PREFILL,
    REQUEST_TIME,
    THROUGHPUT,
    TTFT,
    TTFT_TAIL,
    Measure,
    measure_called,
    number,
)
from leyden.lab.analysis.metrics import WEAK_BELOW, warnings
from leyden.lab.analysis.stalls import period_s, stalls
from leyden.lab.analysis.statistics import MOST_SCATTER
from leyden.lab.records.schema import Claim, Item, Run
from leyden.lab.report.study import Study

_BEST_HIT = Measure("best_cache_hit", "best hit", "%")
_FIGURES = (TTFT, TTFT_TAIL, PREFILL, DECODE, THROUGHPUT, CACHE_HIT, _BEST_HIT)
_HEADINGS = ("TTFT, ms", "p99", "Prefill, tok/s", "Decode, tok/s", "Total, tok/s", "Cache hit", "Best hit")


@dataclass(frozen=True)
class Row:
    cells: Sequence[str]
    anchor: str | None = None
    links: Sequence[str] = ()  # the records that it rests on


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Row]
    numeric: range = range(0)
    notes: Sequence[str] = field(default_factory=list)


def guard_table(items: dict[str, Sequence[Item]]) -> Table:
    """By arm. The column of arms is left out if the only one has no name."""
    first = 1 if list(items) == [""] else 0
    rows = [
        Row([arm, item.name, item.status, f"{item.cause} Hint: {item.hint}" if item.hint else item.cause][first:])
        for arm, own in items.items()
        for item in own
    ]
    return Table("Guard", ["Arm", "Item", "Result", "Cause"][first:], rows)


def figures(study: Study) -> Table:
    rows, fronts = [], study.on_a_front()
    notes: dict[str, None] = {}
    for name in study.evidence.cells:
        for arm in study.evidence.starts:
            cells = study.cells(arm, name)
            if not any(cell.requests for cell in cells):
                continue
            shown = {measure: measure.show(study.median(arm, name, measure)) for measure in _FIGURES}
            if min(len(cell.requests) for cell in cells) < WEAK_BELOW:
                shown[TTFT_TAIL] += "?"
                notes[f"? is a weak p99, from fewer than {WEAK_BELOW} requests."] = None
            if fronts.get((arm, name)):
                shown[THROUGHPUT] += "†"
                notes["† is on the Pareto front of decode speed and throughput."] = None
            label = f"{name} (incomplete)" if study.flawed(arm, name) else name
            rows.append(Row([label, *[arm] * (len(study.evidence.arms) > 1), *shown.values()]))
    header = ["Cell", *["Arm"] * (len(study.evidence.arms) > 1), *_HEADINGS]
    remark = "Figures are medians over requests" + (", and then over starts." if study.compared else ".")
    return Table("Figures", header, rows, range(len(header) - len(_HEADINGS), len(header)), [remark, *notes])


def scores(study: Study) -> Table:
    rows = [
        Row(
            [
                name,
                arm,
                measure_called(key).title,
                number(study.median(arm, name, measure_called(key))),
                str(len(tasks)),
            ]
        )
        for name in study.evidence.cells
        for arm in study.evidence.starts
        for cell in study.cells(arm, name)[:1]
        for key, tasks in cell.scores.items()
    ]
    return Table("Scores", ["Cell", "Arm", "Measure", "Mean", "Tasks"], rows, range(3, 5))


def quality(study: Study) -> Table:
    """A column for each cell and arm, with its time."""
    columns = [(name, arm) for name in study.evidence.cells for arm in study.evidence.starts]
    columns = [(name, arm) for name, arm in columns if any(cell.figures for cell in study.cells(arm, name))]
    keys = dict.fromkeys(key for name, arm in columns for cell in study.cells(arm, name) for key in cell.figures)
    measures = [
        Measure(key, key.replace("_", " "), "%" if key in ("clean_rate", "standard_error") else "") for key in keys
    ]
    measures += [
        DURATION,
        Measure("output_tokens.mean", "reply", "tokens"),
        OUTSIDE,
        Measure("outside_ms.p99", "at p99", "ms"),
    ]
    rows = [
        Row([m.heading, *(m.show(study.median(arm, name, m)) for name, arm in columns)]) for m in measures if columns
    ]
    header = ["", *(f"{name}: {arm}" if len(study.evidence.arms) > 1 else name for name, arm in columns)]
    return Table("Quality", header, rows, range(1, len(header)))


def _claim_row(claim: Claim, arms: Sequence[str]) -> Row:
    measure = measure_called(claim.metric)
    shown = {standing.arm: measure.show(standing.median) + "~" * standing.scattered for standing in claim.standings}
    gap = ""
    for closest in claim.contrasts[:1]:
        gap = f"{measure.show_gap(closest.gap)} ({measure.show_gap(closest.low)} to {measure.show_gap(closest.high)})"
    drift = "" if claim.drift is None else measure.show_gap(claim.drift).lstrip("+")
    verdict = str(claim.leader) if claim.verdict == "winner" else claim.verdict
    cells = [claim.cell, measure.heading, *(shown.get(arm, number(None)) for arm in arms), gap, drift, verdict]
    return Row(cells, claim.id, claim.runs)


def claims(study: Study) -> Table:
    arms = list(study.evidence.starts)
    rows = [_claim_row(claim, arms) for claim in study.claims if claim.metric != REQUEST_TIME.key]
    notes = ["The leader wins if its gap to the closest rival exceeds the drift, and the interval excludes 0."]
    if any(standing.scattered for claim in study.claims for standing in claim.standings):
        notes.append(f"~ scatters by more than {MOST_SCATTER:.0%} over its starts: add starts.")
    header = ["Cell", "Measure", *arms, "Gap (95%)", "Drift", "Winner"]
    return Table("Claims", header, rows, range(2, len(header) - 1), notes)


def place(run: Run) -> str:
    return "" if not run.slot else f"start {run.slot.round}" if run.slot.role == "start" else run.slot.role


def stall_table(study: Study, most: int) -> Table:
    """The longest, if there are too many."""
    found, notes = [], []
    for run in study.evidence.runs:
        for cell in run.cells:
            own, where = stalls(cell), f"{run.arm} {place(run)}".strip()
            found += [(stall, cell, where, run.id) for stall in own]
            if period := period_s(own):
                notes.append(f"{where}, {cell.name}: stalls come every {number(period)} s, which points to a timer.")
    kept = set(sorted(range(len(found)), key=lambda n: -found[n][0].ms)[:most])
    rows = []
    for stall, cell, where, id in (entry for n, entry in enumerate(found) if n in kept):
        time = f"{moment:%H:%M:%S}" if (moment := stall.wall_time(cell)) else ""
        sizes = [number(stall.ms), str(stall.streams), number(stall.spacing_s)]
        rows.append(Row([where, cell.name, time, stall.phase, *sizes], links=[id]))
    notes += [f"These are the {most:,} longest of {len(found):,}."] if len(found) > most else []
    return Table("Stalls", ["Run", "Cell", "UTC", "Phase", "ms", "Streams", "Spacing, s"], rows, range(4, 7), notes)


def runs(study: Study) -> Table:
    rows = []
    for run in study.evidence.runs:
        sizes = [measure.show(measure.of(of_a_start(run))) for measure in OF_A_START[:2]]
        outcome = f"{run.outcome}: {run.cause}" if run.cause else run.outcome
        outcome += f" (warm: {', '.join(run.warm_compile_caches)})" if run.warm_compile_caches else ""
        cells = [run.id, f"{run.arm} {place(run)}", f"{run.started:%Y-%m-%d %H:%M}", *sizes, outcome]
        rows.append(Row(cells, run.id, [run.configuration]))
    return Table("Runs", ["Record", "Run", "UTC", "Cold start, s", "Peak RAM, GiB", "Outcome"], rows, range(3, 5))


def configurations(study: Study) -> Table:
    rows = []
    for id in dict.fromkeys(run.configuration for run in study.evidence.runs):
        record = study.evidence.configurations[id]
        runtime = record.runtime
        what = ", ".join(filter(None, (str(runtime), runtime.model, runtime.quantization))) if runtime else "unknown"
        how = shlex.join([*map("=".join, record.env.items()), *record.command]) if record.command else record.url or ""
        where = str(record.hardware) if record.local else f"elsewhere, measured from {record.hardware}"
        rows.append(Row([id, record.arm, what, how, where], id))
    return Table("Configurations", ["Record", "Arm", "Runtime", "Command or address", "Hardware"], rows)


def caveats(study: Study) -> list[str]:
    if not study.compared:
        found = [f"{run.arm}: {run.cause}" for run in study.evidence.runs if run.cause]
        for run in study.evidence.runs:
            where = f"{run.arm}, " * (len(study.evidence.arms) > 1)
            found += [f"{where}{cell.name}: {text}" for cell in run.cells for text in (*warnings(cell), *cell.notes)]
        return [*found, "A single run is neither guarded nor repeated; `leyden compare` does both."]
    unfinished = [] if study.claims or not study.evidence.starts else ["It is unfinished: run `leyden compare` again."]
    return unfinished + study.evidence.untested(list(study.evidence.cells))


def tables(study: Study, most_stalls: int) -> Iterator[Table]:
    guards: dict[str, Sequence[Item]] = {arm: run.guard for arm, run in study.evidence.guards.items()}
    found = [
        claims(study),
        figures(study),
        quality(study),
        scores(study),
        stall_table(study, most_stalls),
        guard_table(guards),
    ]
    return (table for table in (*found, runs(study), configurations(study)) if table.rows)
