"""How a step of `full` would be shared among more threads than this machine has, found by running its tasks in turn."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from benchmarks.materials import Materials
from benchmarks.residence import resident
from leyden.backends.base import PAGE_TOKENS, Segment
from leyden.backends.cpu import _kernels
from leyden.backends.cpu.backend import CpuBackend
from leyden.engine.device_choice import kernels_asked_for
from leyden.engine.loading import LoadedModel
from leyden.engine.types import EngineOptions

THREADS, CONTEXT, STEPS = 32, 1024, 15
MOST_SERIAL_SHARE = 0.25


@dataclass
class Call:
    op: str
    tasks: int  # in its longest round
    seconds: float  # on one thread
    shared_seconds: float  # on them all


@dataclass
class Rehearsed:
    """Stands in for the kernels, and notes how each call was cut up."""

    cpu: _kernels.Cpu
    calls: list[Call] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        def kernel(*arguments: Any) -> Any:
            before = self.cpu.seconds()
            self.cpu.rehearse()
            result = getattr(self.cpu, name)(*arguments)
            seconds, rounds = self.cpu.seconds() - before, self.cpu.rehearse()
            tasks, _, _ = max(rounds, key=lambda one: one[1])
            saved = sum(whole - busiest for _, whole, busiest in rounds)
            op = f"linear {arguments[1].rows} x {arguments[0].shape[1]}" if name == "linear" else name
            self.calls.append(Call(op, tasks, seconds, seconds - saved))
            return result

        return kernel


def _decode(loaded: LoadedModel, token: int, queued: bool) -> None:
    batch = loaded.ops.batch([Segment(1, CONTEXT - 1, 0, range(CONTEXT // PAGE_TOKENS))])
    hidden = loaded.forward([token], batch) if queued else loaded.whole_pass()([token], batch)[0]
    loaded.logits(hidden, [0])


def _python_seconds(loaded: LoadedModel, token: int) -> float:
    began, in_kernels = time.perf_counter(), loaded.ops.kernel_seconds()
    _decode(loaded, token, queued=True)
    return time.perf_counter() - began - (loaded.ops.kernel_seconds() - in_kernels)


def compare(materials: Materials, _threads: int) -> bool:
    folder, options = materials.checkpoint("full"), EngineOptions(cache_bytes=0, speculate="off")
    ops = CpuBackend(THREADS, kernels_asked_for(options))
    with resident(folder):
        loaded = LoadedModel(folder, options, ops)
        for _ in loaded.warming:
            pass
        ops._cpu.rehearse()
        python = min(_python_seconds(loaded, token) for token in range(STEPS))
        steps = []
        cpu = ops._cpu
        for token in range(STEPS):
            ops._cpu = rehearsed = Rehearsed(cpu)
            _decode(loaded, token, queued=False)
            steps.append(rehearsed.calls)

    by_op = defaultdict(list)
    for tries in zip(*steps, strict=True):  # an interruption lands on one task, so the least disturbed try is taken
        by_op[tries[0].op].append(min(tries, key=lambda call: call.shared_seconds))
    rows = {
        op: (min(call.tasks for call in calls), sum(c.seconds for c in calls), sum(c.shared_seconds for c in calls))
        for op, calls in by_op.items()
    }
    rows["Python"] = 1, python, python
    alone, shared = (sum(row[column] for row in rows.values()) for column in (1, 2))
    print(f"\n| One token of `full`, {ops.name} | Tasks | On one thread, ms | On {THREADS}, ms |\n|---|---|---|---|")
    for op, (tasks, seconds, shared_seconds) in sorted(rows.items(), key=lambda row: -row[1][2]):
        print(f"| {op} | {tasks} | {1000 * seconds:.2f} | {1000 * shared_seconds:.2f} |")
    print(f"| All | | {1000 * alone:.1f} | {1000 * shared:.1f} |")
    serial = sum(seconds for tasks, _, seconds in rows.values() if tasks == 1) / shared
    print(f"\nWhat only one thread can do is {serial:.0%} of the step; the goal is under {MOST_SERIAL_SHARE:.0%}.")
    return serial < MOST_SERIAL_SHARE
