"""The tables that only some studies have: goodput and energy, a search for capacity, and fidelity."""

from leyden.lab.analysis.fidelity import fidelities
from leyden.lab.analysis.measures import CAPACITIES, DECODE, GOOD_SHARE, GOODPUT, TTFT_TAIL, WHERE_RECORDED, number
from leyden.lab.report.study import Study
from leyden.lab.report.table import Row, Table


def _targets(study: Study) -> list[str]:
    by_workload = {cell.workload: cell.targets for cell in study.evidence.cells.values() if cell.targets}
    return [
        f"The targets of {workload}: {', '.join(f'{name} {number(limit)}' for name, limit in targets.items())}."
        for workload, targets in by_workload.items()
    ]


def goodput_and_energy(study: Study) -> Table:
    places = [(name, arm) for name in study.evidence.cells for arm in study.evidence.starts]
    candidates = (*CAPACITIES, *WHERE_RECORDED)
    measures = [one for one in candidates if any(study.values(arm, name, one) for name, arm in places)]
    rows = [
        Row([name, arm, *(measure.show(study.median(arm, name, measure)) for measure in measures)])
        for name, arm in places
        if any(study.values(arm, name, measure) for measure in measures)
    ]
    notes = _targets(study)
    has_energy = any("joules" in measure.key for measure in measures)
    if has_energy:
        notes.append("Energy is all that this machine's devices drew meanwhile, over the tokens of the replies.")
    title = " and ".join(filter(None, ["Goodput" * bool(_targets(study)), "Energy" * has_energy])).capitalize()
    header = ["Cell", "Arm", *(measure.heading[0].upper() + measure.heading[1:] for measure in measures)]
    return Table(title, header, rows, range(2, len(header)), notes)


def search_steps(study: Study) -> Table:
    """Of each arm's first start."""
    measures = (GOOD_SHARE, GOODPUT, TTFT_TAIL, DECODE)
    rows = []
    for arm, runs in study.evidence.starts.items():
        for cell in (cell for cell in next(iter(runs.values())).cells if cell.probe):
            figures = [measure.show(measure.of(study.evidence.summary(cell))) for measure in measures]
            rows.append(Row([cell.name, arm, str(len(cell.requests)), *figures]))
    header = [
        "Step",
        "Arm",
        "Requests",
        "Within the targets",
        "Goodput, requests/s",
        "TTFT at p99, ms",
        "Decode, tok/s",
    ]
    return Table("The search for capacity", header, rows, range(2, len(header)))


def fidelity(study: Study) -> Table:
    rows, notes = [], []
    for name in (name for name, cell in study.evidence.cells.items() if cell.kind == "fidelity"):
        reference, found = fidelities(study.evidence, name)
        notes = [f"The reference is {reference}'s first run. KL is a lower bound, from the likeliest tokens."]
        for arm, one in found.items():
            cells = [
                name,
                f"{arm}, run again" if arm == reference else arm,
                f"{one.same_replies} of {len(one.differences)}",
                f"{one.unit} {number(one.first_difference)}" if one.first_difference else "none",
                f"{one.agreement:.1%}",
                number(None) if one.divergence is None else f"{one.divergence:.2g}",
                number(study.median(arm, name, DECODE)),
            ]
            rows.append(Row(cells))
    header = ["Cell", "Arm", "Same replies", "First difference", "Agreement", "KL, nats", "Decode, tok/s"]
    return Table("Fidelity", header, rows, range(2, len(header)), notes)
