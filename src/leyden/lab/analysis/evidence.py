"""The runs of one comparison, arranged by arm, cell and start; and what they leave untested."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from leyden.lab.analysis.metrics import answered, summary, warnings
from leyden.lab.guard import ITEMS, barring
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
                self.cells |= {cell.name: cell for cell in run.cells if cell.name not in self.cells}
        self._summaries: dict[int, dict[str, Any]] = {}

    def summary(self, cell: Cell) -> dict[str, Any]:
        if id(cell) not in self._summaries:
            self._summaries[id(cell)] = summary(cell)
        return self._summaries[id(cell)]

    @staticmethod
    def sound(run: Run, name: str) -> Cell | None:
        """The cell, unless it was skipped or cut short, or a request failed: failing is quick."""
        for cell in run.cells:
            if cell.name == name and not cell.skipped and len(answered(cell)) == len(cell.requests):
                return None if cell.cut_short else cell
        return None

    def measured(self, name: str) -> dict[str, dict[int, Cell]]:
        found = {
            arm: {round: cell for round, run in runs.items() if (cell := self.sound(run, name))}
            for arm, runs in self.starts.items()
        }
        return {arm: cells for arm, cells in found.items() if cells}

    def lengths_differ(self, name: str) -> bool:
        lengths = [
            sum(self.summary(cell)["output_tokens"]["mean"] or 0 for cell in cells.values()) / len(cells)
            for cells in self.measured(name).values()
        ]
        return bool(lengths) and max(lengths) > (1 + _MOST_LENGTH_GAP) * min(lengths)

    def untested(self, names: Sequence[str]) -> list[str]:
        """For a claim that rests on these cells."""
        found = [line for arm in self.arms for line in self._of_arm(arm)]
        for arm, runs in self.starts.items():
            alike: dict[str, tuple[str, dict[str, None]]] = {}  # warnings that differ only in their numbers
            for cell in (cell for run in runs.values() for cell in run.cells if cell.name in names):
                found += cell.notes
                for warning in warnings(cell):
                    alike.setdefault(re.sub(r"\d+", "", warning), (warning, {}))[1][cell.name] = None
            for warning, (first, *others) in alike.values():
                found.append(f"{arm}, {first}{f' (and likewise {len(others)} more)' * bool(others)}: {warning}")
        if len({(run.arm, run.slot) for run in self.runs}) < len(self.runs):
            found.append("Some runs were made again later, so the arms did not strictly take turns.")
        if any(map(self.lengths_differ, names)):
            found.append("The arms wrote replies of different lengths, so their total times do not compare.")
        runtimes = [c.runtime for run in self.runs if (c := self.configurations[run.configuration]).runtime]
        if len(forms := sorted({runtime.quantization or "unstated" for runtime in runtimes if runtime})) > 1:
            found.append(f"Quantizations differ ({', '.join(forms)}), so this may compare builds as well as runtimes.")
        return list(dict.fromkeys([*found, "Other hardware, models, flags and workloads were not tested."]))

    def _of_arm(self, arm: str) -> Iterator[str]:
        runs, guard = [run for run in self.runs if run.arm == arm], self.guards.get(arm)
        for run in runs:
            if run.outcome != "ok" and run.slot:
                yield f"{arm}, {run.slot.role}{f' {run.slot.round}' * (run.slot.role == 'start')}: {run.cause}"
        faults = ", ".join(item.name for item in barring(guard.guard)) if guard else ""
        if arm not in self.starts:
            yield f"{arm} was skipped" + (f", since it failed the guard ({faults})." if faults else ".")
            return
        if faults:
            yield f"{arm} failed the guard ({faults}), and was measured only because the plan just records it."
        statuses = {item.name: item.status for item in guard.guard} if guard else {}
        if unknown := [name for name in ITEMS if statuses.get(name) in (None, "not supported")]:
            yield f"The guard did not test {arm} for {', '.join(unknown)}."
        if causes := [name.removeprefix("repeat-") for name in ITEMS[-2:] if statuses.get(name) == "fail"]:
            yield f"The replies of {arm} change when it is {' or '.join(causes)}."
        if len(self.starts[arm]) < LEAST_STARTS:
            yield f"{arm} had fewer than {LEAST_STARTS} starts."
        if not runs[0].fresh_process:
            yield f"{arm} was not restarted, so its runs share one process, and its start and memory are unknown."
        configurations = [(run, self.configurations[run.configuration]) for run in runs if run.outcome == "ok"]
        if any(c.runtime and run.version_after != c.runtime.version for run, c in configurations) or (
            len({c.id for _, c in configurations}) > 1
        ):
            yield f"The version or the hardware of {arm} changed during the comparison."
        for _, configuration in configurations[:1]:
            if not configuration.local:
                yield f"{arm} ran on another machine, whose hardware is not recorded; its times include the network."
            if configuration.runtime and not configuration.runtime.dialect.tried:
                yield f"The lab knows the runtime of {arm} ({configuration.runtime.name}) only from documents."
