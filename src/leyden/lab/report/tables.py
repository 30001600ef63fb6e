"""A study as tables."""

import heapq
import shlex
from collections.abc import Iterator, Sequence

from leyden.lab.analysis.claims import of_a_start
from leyden.lab.analysis.measures import (
    CACHE_HIT,
    COLD_START,
    DECODE,
    DURATION,
    OUTSIDE,
    PEAK_RAM,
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
from leyden.lab.analysis.verdicts import show_drift
from leyden.lab.records.schema import Cell, Claim, Item, Run
from leyden.lab.report import special_tables
from leyden.lab.report.study import Study
from leyden.lab.report.table import Row, Table

_BEST_HIT = Measure("best_cache_hit", "best hit", "%")
_FIGURES = (TTFT, TTFT_TAIL, PREFILL, DECODE, THROUGHPUT, CACHE_HIT, _BEST_HIT)
_HEADINGS = ("TTFT, ms", "p99", "Prefill, tok/s", "Decode, tok/s", "Total, tok/s", "Cache hit", "Best hit")
_SHARES = ("clean_rate", "clean_rate_low", "clean_rate_high")
_BESIDE_QUALITY = (
    DURATION,
    Measure("output_tokens.mean", "reply", "tokens"),
    OUTSIDE,
    Measure("outside_ms.p99", "at p99", "ms"),
)


def guard_table(items: dict[str, Sequence[Item]]) -> Table:
    """By arm. The column of arms is left out if the only one has no name."""
    first_column = 1 if list(items) == [""] else 0
    rows = []
    for arm, own in items.items():
        for item in own:
            cause = f"{item.cause} Hint: {item.hint}" if item.hint else item.cause
            rows.append(Row([arm, item.name, item.status, cause][first_column:]))
    return Table("Guard", ["Arm", "Item", "Result", "Cause"][first_column:], rows)


def _cells_by_arm(study: Study) -> Iterator[tuple[str, str, list[Cell]]]:
    """Each cell's name with each arm that ran it, and that arm's starts."""
    for name in study.evidence.cells:
        for arm in study.evidence.starts:
            if cells := study.cells(arm, name):
                yield name, arm, cells


def figures(study: Study) -> Table:
    several_arms = len(study.evidence.arms) > 1
    fronts = study.on_a_front()
    rows = []
    notes = ["Figures are medians over requests" + (", and then over starts." if study.compared else ".")]
    for name, arm, cells in _cells_by_arm(study):
        if not any(cell.requests for cell in cells):
            continue
        shown = {measure: measure.show(study.median(arm, name, measure)) for measure in _FIGURES}
        if min(len(cell.requests) for cell in cells) < WEAK_BELOW:
            shown[TTFT_TAIL] += "?"
            notes.append(f"? is a weak p99, from fewer than {WEAK_BELOW} requests.")
        if fronts.get((arm, name)):
            shown[THROUGHPUT] += "*"
            notes.append("* is on the Pareto front of decode speed and throughput.")
        label = f"{name} (incomplete)" if study.incomplete(arm, name) else name
        labels = [label, arm] if several_arms else [label]
        rows.append(Row([*labels, *shown.values()]))
    labels = ["Cell", "Arm"] if several_arms else ["Cell"]
    header = [*labels, *_HEADINGS]
    return Table("Figures", header, rows, range(len(labels), len(header)), list(dict.fromkeys(notes)))


def scores(study: Study) -> Table:
    rows = []
    for name, arm, cells in _cells_by_arm(study):
        for key, tasks in cells[0].scores.items():
            measure = measure_called(key)
            rows.append(Row([name, arm, measure.title, number(study.median(arm, name, measure)), str(len(tasks))]))
    return Table("Scores", ["Cell", "Arm", "Measure", "Mean", "Tasks"], rows, range(3, 5))


def quality(study: Study) -> Table:
    """A column for each cell and arm, with its time."""
    columns = []
    keys: list[str] = []
    for name, arm, cells in _cells_by_arm(study):
        if cells[0].kind == "capacity":
            continue
        if own_keys := [key for cell in cells for key in cell.figures if key != "standard_error"]:
            columns.append((name, arm))
            keys += own_keys
    if not columns:
        return Table("Quality", [], [])
    measures = [Measure(key, key.replace("_", " "), "%" if key in _SHARES else "") for key in dict.fromkeys(keys)]
    rows = []
    for measure in (*measures, *_BESIDE_QUALITY):
        values = [measure.show(study.median(arm, name, measure)) for name, arm in columns]
        rows.append(Row([measure.heading, *values]))
    header = ["", *(f"{name}: {arm}" if len(study.evidence.arms) > 1 else name for name, arm in columns)]
    return Table("Quality", header, rows, range(1, len(header)))


def _claim_row(claim: Claim, arms: Sequence[str]) -> Row:
    measure = measure_called(claim.metric)
    means = dict.fromkeys(arms, number(None))
    closest = claim.contrasts[0] if claim.contrasts else None
    compared = (
        dict(zip((claim.leader, closest.against), closest.figures, strict=True)) if closest and closest.figures else {}
    )
    for standing in claim.standings:
        means[standing.arm] = measure.show(compared.get(standing.arm, standing.mean)) + "~" * standing.scattered
    lead = ""
    if closest:
        low, high = map(measure.show_lead, sorted(map(measure.lead, (closest.low, closest.high))))
        size = measure.show_lead(measure.lead(closest.gap)) + "x" * (not measure.additive)
        lead = f"{claim.leader} over {closest.against}: {size} ({low} to {high})"
    drift = "" if claim.drift is None else show_drift(measure, claim.drift)
    verdict = str(claim.leader) if claim.verdict == "winner" else claim.verdict
    cells = [claim.cell, measure.heading, *(means[arm] for arm in arms), drift, lead, verdict]
    return Row(cells, claim.id, claim.runs)


def claims(study: Study) -> Table:
    arms = list(study.evidence.starts)
    rows = [_claim_row(claim, arms) for claim in study.findings if claim.metric != REQUEST_TIME.key]
    notes = [
        "Figures are means over starts. The leader wins if its whole interval is a lead, and that exceeds the drift."
    ]
    if any(standing.scattered for claim in study.findings for standing in claim.standings):
        notes.append(f"~ scatters by more than {MOST_SCATTER:.0%} over its starts: add starts.")
    header = ["Cell", "Measure", *arms, "Drift", "Lead over the closest (95%)", "Winner"]
    return Table("Claims", header, rows, range(2, len(header) - 2), notes)


def slot_label(run: Run) -> str:
    return run.slot.label if run.slot else ""


def stall_table(study: Study, most: int) -> Table:
    """The longest, if there are too many."""
    rows, lengths, notes = [], [], []
    for run in study.evidence.runs:
        where = f"{run.arm} {slot_label(run)}".strip()
        for cell in run.cells:
            found = stalls(cell)
            for stall in found:
                moment = stall.wall_time(cell)
                time = f"{moment:%H:%M:%S}" if moment else ""
                sizes = [number(stall.ms), str(stall.streams), number(stall.spacing_s)]
                rows.append(Row([where, cell.name, time, stall.phase, *sizes], links=[run.id]))
                lengths.append(stall.ms)
            if period := period_s(found):
                notes.append(f"{where}, {cell.name}: stalls come every {number(period)} s, which points to a timer.")
    if len(rows) > most:
        notes.append(f"These are the {most:,} longest of {len(rows):,}.")
        longest = heapq.nlargest(most, range(len(rows)), key=lambda n: lengths[n])
        rows = [rows[n] for n in sorted(longest)]
    return Table("Stalls", ["Run", "Cell", "UTC", "Phase", "ms", "Streams", "Spacing, s"], rows, range(4, 7), notes)


def runs(study: Study) -> Table:
    rows = []
    for run in study.evidence.runs:
        sizes = [measure.show(measure.of(of_a_start(run))) for measure in (COLD_START, PEAK_RAM)]
        outcome = f"{run.outcome}: {run.cause}" if run.cause else run.outcome
        if run.warm_compile_caches:
            outcome += f" (warm: {', '.join(run.warm_compile_caches)})"
        cells = [run.id, f"{run.arm} {slot_label(run)}", f"{run.started:%Y-%m-%d %H:%M}", *sizes, outcome]
        rows.append(Row(cells, run.id, [run.configuration]))
    return Table("Runs", ["Record", "Run", "UTC", "Cold start, s", "Peak RAM, GiB", "Outcome"], rows, range(3, 5))


def configurations(study: Study) -> Table:
    rows = []
    for id in dict.fromkeys(run.configuration for run in study.evidence.runs):
        record = study.evidence.configurations[id]
        what = "unknown"
        if runtime := record.runtime:
            what = ", ".join(filter(None, (str(runtime), runtime.model, runtime.quantization)))
        how = record.url or ""
        if record.command:
            variables = [f"{name}={value}" for name, value in record.env.items()]
            how = shlex.join([*variables, *record.command])
        where = str(record.hardware) if record.local else f"elsewhere, measured from {record.hardware}"
        rows.append(Row([id, record.arm, what, how, where], id))
    return Table("Configurations", ["Record", "Arm", "Runtime", "Command or address", "Hardware"], rows)


def caveats(study: Study) -> list[str]:
    evidence = study.evidence
    if study.compared:
        found = evidence.untested(list(evidence.cells))
        if evidence.starts and not study.claims:
            found.insert(0, "It is unfinished: run `leyden compare` again.")
        if [claim.statement for claim in study.claims] != [claim.statement for claim in study.findings]:
            found.insert(0, "Another release stored its claims. These were worked out again from the same runs.")
        return found
    found = [f"{run.arm}: {run.cause}" for run in evidence.runs if run.cause]
    for run in evidence.runs:
        for cell in run.cells:
            where = f"{run.arm}, {cell.name}" if len(evidence.arms) > 1 else cell.name
            found += [f"{where}: {text}" for text in (*warnings(cell), *cell.notes)]
    return [*found, "A single run is neither guarded nor repeated; `leyden compare` does both."]


def tables(study: Study, most_stalls: int) -> Iterator[Table]:
    """Those that have rows."""
    found = [
        claims(study),
        figures(study),
        special_tables.goodput_and_energy(study),
        special_tables.search_steps(study),
        special_tables.fidelity(study),
        quality(study),
        scores(study),
        stall_table(study, most_stalls),
        guard_table({arm: run.guard for arm, run in study.evidence.guards.items()}),
        runs(study),
        configurations(study),
    ]
    return (table for table in found if table.rows)
