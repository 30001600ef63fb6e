"""The records of a folder, grouped: one study for each comparison, and one for the runs that stand alone."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from leyden.errors import LeydenError
from leyden.lab.analysis.claims import make_claims
from leyden.lab.analysis.evidence import Evidence
from leyden.lab.analysis.measures import DECODE, REQUEST_TIME, THROUGHPUT, Measure
from leyden.lab.analysis.metrics import Point, pareto_front
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Cell, Claim, Configuration, Run


@dataclass(frozen=True)
class Study:
    id: str
    title: str
    evidence: Evidence
    claims: Sequence[Claim] = ()
    compared: bool = True

    @cached_property
    def findings(self) -> list[Claim]:
        """The claims by today's rules, under the stored ones' ids. Version 1's could favour a broken arm."""
        ids = {(claim.cell, claim.metric): claim.id for claim in self.claims}
        fresh = make_claims(self.id, self.evidence) if self.claims else []
        return [
            one.model_copy(update={"id": ids.get((one.cell, one.metric), f"{self.id}-{one.order}")}) for one in fresh
        ]

    @property
    def advice(self) -> list[Claim]:
        return [claim for claim in self.findings if claim.metric == REQUEST_TIME.key]

    @property
    def troubles(self) -> list[str]:
        """Of the arms, for the head of a report."""
        return self.evidence.troubles()

    def advice_alone(self, claim: Claim) -> str:
        """Without the troubles, which a report gives once."""
        return claim.statement.removesuffix(" ".join(self.troubles)).strip()

    def workloads(self, keep: Callable[[Cell], object]) -> dict[str, list[Cell]]:
        found: dict[str, list[Cell]] = {}
        for cell in filter(keep, self.evidence.cells.values()):
            found.setdefault(cell.workload, []).append(cell)
        return found

    def cells(self, arm: str, name: str) -> list[Cell]:
        """By start, with those in which requests failed."""
        runs = self.evidence.starts.get(arm, {}).values()
        return [cell for run in runs for cell in run.cells if cell.name == name and not cell.skipped]

    def incomplete(self, arm: str, name: str) -> bool:
        return any(cell.cut_short or cell.failures for cell in self.cells(arm, name))

    def values(self, arm: str, name: str, measure: Measure) -> list[float]:
        found = (measure.of(self.evidence.summary(cell)) for cell in self.cells(arm, name))
        return [value for value in found if value is not None]

    def median(self, arm: str, name: str, measure: Measure) -> float | None:
        return median(values) if (values := self.values(arm, name, measure)) else None

    def pareto(self, cells: Sequence[Cell]) -> dict[tuple[str, str], tuple[Point, bool]]:
        """By arm and cell: its point, and whether that is on the front of all sound arms together."""
        points = {}
        for run in self.evidence.runs:
            gpus = self.evidence.configurations[run.configuration].gpus
            for cell in cells:
                speed = self.median(run.arm, cell.name, DECODE)
                throughput = self.median(run.arm, cell.name, THROUGHPUT)
                if speed and throughput and not self.incomplete(run.arm, cell.name):
                    points[run.arm, cell.name] = Point(speed, throughput / gpus)
        sound = [key for key in points if not self.evidence.fault(key[0])]
        front = dict(zip(sound, pareto_front([points[key] for key in sound]), strict=True))
        return {key: (point, front.get(key, False)) for key, point in points.items()}

    def on_a_front(self) -> dict[tuple[str, str], bool]:
        """By arm and cell, for every sweep."""
        sweeps = self.workloads(lambda cell: cell.kind == "sweep").values()
        return {key: on_front for cells in sweeps for key, (_, on_front) in self.pareto(cells).items()}


def single_runs(runs: Sequence[Run], configurations: dict[str, Configuration]) -> Study:
    """Each run counts as an arm, so those that share a name are told apart by their ids."""
    names = Counter(run.arm for run in runs)
    named = [run.model_copy(update={"arm": f"{run.arm} ({run.id})"}) if names[run.arm] > 1 else run for run in runs]
    return Study("runs", "Single runs", Evidence(named, configurations), compared=False)


def _current_claims(claims: Sequence[Claim], runs: Sequence[Run]) -> list[Claim]:
    """Those that cite all of a comparison's runs, one for each place in its order."""
    run_ids = {run.id for run in runs}
    by_order = {claim.order: claim for claim in claims if set(claim.runs) == run_ids}
    return [by_order[order] for order in sorted(by_order)]


def studies(records: RecordFolder) -> list[Study]:
    """The latest first."""
    if not records.folder.is_dir():
        raise LeydenError(f"There is no folder {records.folder}.")
    configurations = {record.id: record for record in records.all(Configuration)}
    claims = records.all(Claim)
    by_comparison: dict[str | None, list[Run]] = {}
    for run in sorted(records.all(Run), key=lambda run: run.started, reverse=True):
        if run.configuration not in configurations:
            raise LeydenError(f"{records.path(run.id)} cites {run.configuration}, which is not in the folder.")
        by_comparison.setdefault(run.slot.comparison if run.slot else None, []).append(run)
    if not by_comparison:
        raise LeydenError(f"{records.folder} holds no runs; `leyden bench` and `leyden compare` make them.")
    found = []
    for runs in by_comparison.values():
        if slot := runs[0].slot:
            evidence = Evidence(runs, configurations)
            found.append(Study(slot.comparison, slot.title, evidence, _current_claims(claims, runs)))
        else:
            found.append(single_runs(runs, configurations))
    return found
