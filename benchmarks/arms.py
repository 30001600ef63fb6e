"""Leyden and its peer as arms of the lab, through which every benchmark over HTTP goes."""

import json
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from pydantic import Field

from benchmarks.materials import Materials
from benchmarks.residence import read_through, resident
from benchmarks.tiers import TIER
from leyden.backends.cpu import _kernels
from leyden.cli.terminal import bars, run
from leyden.lab.analysis.metrics import warnings
from leyden.lab.arms import Arm, Started
from leyden.lab.compare import compare
from leyden.lab.guard import GuardSettings
from leyden.lab.plan import Plan
from leyden.lab.records.folder import RecordFolder
from leyden.lab.report.study import Study, studies
from leyden.lab.workloads import Workload

OURS, THEIRS = "Leyden", "llama.cpp"
NO_CACHE_OR_DRAFTS = "--no-prefix-cache --speculate off"
PEER_NO_CACHE = "--cache-ram 0 --ctx-checkpoints 0"


class Contender(Arm):
    """Its files are in the page cache when it starts, in place of the other's, since only one model fits."""

    files: Path
    locked: bool
    major_faults: list[int] = Field([])  # by run

    @asynccontextmanager
    async def start(self, log: Path) -> AsyncIterator[Started]:
        with resident(self.files) if self.locked else nullcontext(read_through(self.files)):
            async with super().start(log) as server:
                yield server
                stats = [Path(f"/proc/{process.pid}/stat").read_text() for process in server.program.tree()]
                self.major_faults.append(sum(int(stat.rpartition(")")[2].split()[9]) for stat in stats))


def leyden(checkpoint: Path, threads: int, flags: str = "", module: str = "leyden", **more: object) -> Contender:
    command = [sys.executable, "-m", module, "serve", checkpoint, "--served-model-name", checkpoint.name]
    command += ["--threads", threads, "--port", "{port}", *flags.split()]
    return Contender(name=OURS, command=list(map(str, command)), files=checkpoint, locked=True, **more)


def peer(materials: Materials, gguf: Path, threads: int, flags: str, **more: object) -> Contender:
    """It repacks most weights into private memory anyway; unmapped, the rest cannot be paged out meanwhile."""
    command = [materials.program("llama-server"), "--model", gguf, "--alias", gguf.stem, "--threads", threads]
    command += ["--offline", "--load-mode", "none", "--host", "127.0.0.1", "--port", "{port}", *flags.split()]
    if TIER == "avx2" != _kernels.tiers()[0]:  # Leyden is held to it, so the peer is too
        command = ["env", f"LD_LIBRARY_PATH={materials.avx2_kernels()}", *command]
    return Contender(name=THEIRS, command=list(map(str, command)), files=gguf, locked=False, **more)


def write_trace(path: Path, lines: Iterable[dict[str, object]]) -> Path:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def new_store(materials: Materials) -> RecordFolder:
    return RecordFolder(materials.folder / "records" / time.strftime("%Y%m%d-%H%M%S"))


async def study_of(store: RecordFolder, title: str, arms: list[Arm], workloads: list[Workload], starts: int) -> Study:
    """Random weights pass no guard, so the shortest item is only recorded."""
    check = GuardSettings(only=["usage"], max_tokens=8)
    plan = Plan(title=title, arms=arms, workloads=workloads, starts=starts, guard="record", check=check)
    with bars() as progress:
        await compare(plan, store, progress)
    (study,) = studies(store)
    print(f"The records are in {store.folder}.", file=sys.stderr)
    for record in study.evidence.runs:
        for text in filter(None, (record.cause, *(warning for cell in record.cells for warning in warnings(cell)))):
            print(f"{record.arm}: {text}", file=sys.stderr)
        if record.cause or not all(study.evidence.complete_cell(record, cell.name) for cell in record.cells):
            sys.exit(f"{record.id} went wrong.")
    return study


def measure(materials: Materials, title: str, arms: list[Arm], workloads: list[Workload], starts: int) -> Study:
    return run(study_of(new_store(materials), title, arms, workloads, starts))
