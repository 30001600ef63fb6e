"""The runs of one comparison, arranged by arm, cell and start; and what they leave untested."""

import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from leyden.lab.analysis.metrics import summary, warnings
from leyden.lab.guard import ITEMS, disqualifying
from leyden.lab.records.schema import Cell, Configuration, Run

LEAST_STARTS = 3
_MOST_LENGTH_GAP = 0.05


def _role(run: Run) -> str:
    return run.slot.role if run.slot else "start"


class Evidence:
    def __init__(self, runs: Sequence[Run], configurations: Mapping[str, Configuration]) -> None:
        self.runs = sorted(runs, key=lambda run: run.started)
        self.configurations = configurations
        self.arms = list(dict.fromkeys(run.arm for run in self.runs))
        self.guards = {run.arm: run for run in self.runs if _role(run) == "guard"}
        self.repeat = next((run for run in reversed(self.runs) if _role(run) == "repeat"), None)
        self.starts: dict[str, dict[int, Run]] = {}  # by arm, then by round; a retry replaces what it retried
        self.cells: dict[str, Cell] = {}  # one of each name
        for run in self.runs:
            if _role(run) == "start":
                self.starts.setdefault(run.arm, {})[run.slot.round if run.slot else 1] = run
                self.cells |= {cell.name: cell for cell in run.cells if not (cell.probe or cell.name in self.cells)}
        self._summaries: dict[int, dict[str, Any]] = {}

    def summary(self, cell: Cell) -> dict[str, Any]:
        if id(cell) not in self._summaries:
            self._summaries[id(cell)] = summary(cell)
        return self._summaries[id(cell)]

    @staticmethod
    def complete_cell(run: Run, name: str) -> Cell | None:
        """The cell, unless it was skipped or cut short, or a request failed: failing is quick."""
        for cell in run.cells:
            if cell.name == name and not (cell.skipped or cell.probe or cell.failures):
                return None if cell.cut_short else cell
        return None

    def measured(self, name: str) -> dict[str, dict[int, Cell]]:
        """The complete cells of this name, by arm and start. An arm that failed there even once has none."""
        found: dict[str, dict[int, Cell]] = {}
        for arm, runs in self.starts.items():
            if not any(cell.name == name and cell.failures for run in self._measuring(arm) for cell in run.cells):
                for start, run in runs.items():
                    if cell := self.complete_cell(run, name):
                        found.setdefault(arm, {})[start] = cell
        return found

    def _measuring(self, arm: str) -> list[Run]:
        repeats = [self.repeat] if self.repeat and self.repeat.arm == arm else []
        return [*self.starts.get(arm, {}).values(), *repeats]

    def fault(self, arm: str) -> str | None:
        """Why an arm counts as broken, and so can win nothing. It can follow the arm's name."""
        guard = self.guards.get(arm)
        if guard and guard.outcome != "ok":
            return f"could not be guarded ({(guard.cause or '').rstrip('.')})"
        failed = disqualifying(guard.guard) if guard else []
        others_answer = any(
            i.name == "answer" and i.status == "pass" for run in self.guards.values() for i in run.guard
        )
        not_the_models = any(item.blames == "server" or (item.name == "answer" and others_answer) for item in failed)
        if failed and (not_the_models or arm not in self.starts):
            return f"failed the guard ({', '.join(item.name for item in failed)})"
        for run in self._measuring(arm):
            if failures := [failure for cell in run.cells for failure in cell.failures]:
                return f"failed {len(failures):,} of a run's requests ({failures[0][:100].rstrip('.')})"
            if run.outcome != "ok":
                return f"did not finish a run ({(run.cause or '').rstrip('.')})"
        return None

    def troubles(self) -> list[str]:
        """What a reader must know before any figure."""
        found = []
        for arm in self.arms:
            failed = (
                ", ".join(item.name for item in disqualifying(self.guards[arm].guard)) if arm in self.guards else ""
            )
            if fault := self.fault(arm):
                found.append(f"{arm} {fault}, and cannot be recommended.")
            elif failed:
                found.append(f"{arm} failed the guard ({failed}), as a weak model may.")
        return found

    def lengths_differ(self, name: str) -> bool:
        lengths = [
            fmean(self.summary(cell)["output_tokens"]["mean"] or 0 for cell in cells.values())
            for cells in self.measured(name).values()
        ]
        return bool(lengths) and max(lengths) > (1 + _MOST_LENGTH_GAP) * min(lengths)

    def untested(self, names: Sequence[str]) -> list[str]:
        """The caveats of a claim that rests on these cells."""
        found: list[str] = []
        for arm in self.arms:
            found += self._arm_caveats(arm)
        for arm in self.starts:
            found += self._cell_caveats(arm, names)
        if len({(run.arm, run.slot) for run in self.runs}) < len(self.runs):
            found.append("Some runs were made again later, so the arms did not strictly take turns.")
        if any(map(self.lengths_differ, names)):
            found.append("The arms wrote replies of different lengths, so their total times do not compare.")
        runtimes = [self.configurations[run.configuration].runtime for run in self.runs]
        forms = sorted({runtime.quantization or "unstated" for runtime in runtimes if runtime})
        if len(forms) > 1:
            found.append(f"Quantizations differ ({', '.join(forms)}), so this may compare builds as well as runtimes.")
        found.append("Other hardware, models, flags and workloads were not tested.")
        return list(dict.fromkeys(found))

    def _cell_caveats(self, arm: str, names: Sequence[str]) -> Iterator[str]:
        """Warnings that differ only in their numbers are given once."""
        cells = [cell for run in self.starts[arm].values() for cell in run.cells if cell.name in names]
        alike: dict[str, dict[str, str]] = {}  # by wording without numbers, then by cell
        for cell in cells:
            yield from cell.notes
            for warning in warnings(cell):
                alike.setdefault(re.sub(r"\d+", "", warning), {}).setdefault(cell.name, warning)
        for by_cell in alike.values():
            first, *others = by_cell
            likewise = f" (and likewise {len(others)} more)" if others else ""
            yield f"{arm}, {first}{likewise}: {by_cell[first]}"

    def _arm_caveats(self, arm: str) -> Iterator[str]:
        runs = [run for run in self.runs if run.arm == arm]
        for run in runs:
            if run.outcome != "ok" and run.slot:
                yield f"{arm}, {run.slot.label}: {run.cause}"
        items = self.guards[arm].guard if arm in self.guards else []
        faults = ", ".join(item.name for item in disqualifying(items))
        if arm not in self.starts:
            yield f"{arm} was skipped" + (f", since it failed the guard ({faults})." if faults else ".")
            return
        if faults:
            yield f"{arm} failed the guard ({faults}), and was measured only because the plan just records it."
        statuses = {item.name: item.status for item in items}
        if unknown := [name for name in ITEMS if statuses.get(name) in (None, "not supported")]:
            yield f"The guard did not test {arm} for {', '.join(unknown)}."
        if causes := [cause for cause in ("cached", "loaded") if statuses.get(f"repeat-{cause}") == "fail"]:
            yield f"The replies of {arm} change when it is {' or '.join(causes)}."
        if len(self.starts[arm]) < LEAST_STARTS:
            yield f"{arm} had fewer than {LEAST_STARTS} starts."
        if not runs[0].fresh_process:
            yield f"{arm} was not restarted, so its runs share one process, and its start and memory are unknown."
        if finished := [run for run in runs if run.outcome == "ok"]:
            yield from self._configuration_caveats(arm, finished)

    def _configuration_caveats(self, arm: str, runs: Sequence[Run]) -> Iterator[str]:
        first = self.configurations[runs[0].configuration]
        reconfigured = any(run.configuration != first.id for run in runs)
        updated = first.runtime and any(run.version_after != first.runtime.version for run in runs)
        if reconfigured or updated:
            yield f"The version or the hardware of {arm} changed during the comparison."
        if not first.local:
            yield f"{arm} ran on another machine, whose hardware is not recorded; its times include the network."
        if first.runtime and not first.runtime.dialect.tried:
            yield f"The lab knows the runtime of {arm} ({first.runtime.name}) only from documents."
