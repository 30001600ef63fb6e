"""What Temporal costs: a section beside a bare workflow of one activity, and 10,000 sections beside 1,000."""

import asyncio
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median

from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.materials import Materials
from benchmarks.tables import spread, target
from leyden.cli.terminal import run
from leyden.client.target import Target
from leyden.extract.durable.cluster import Cluster
from leyden.extract.durable.session import ModelSource, open_session
from leyden.extract.extraction import ExtractionSettings, extract
from leyden.extract.results import Results
from leyden.lab.arms import Arm
from leyden.progress import Progress
from leyden.runtimes.process import memory_of, running

CALLS, ROUNDS, MOST_RATIO, SIZES = 100, 3, 1.25, (1000, 10_000)
MOST_SCALING, MOST_GROWTH = 12, 1.25


@activity.defn
async def nothing(text: str) -> str:
    return text


@workflow.defn
class Bare:
    @workflow.run
    async def run(self, text: str) -> str:
        return await workflow.execute_activity(nothing, text, start_to_close_timeout=timedelta(seconds=60))


def _document(path: Path, sections: int) -> Path:
    path.write_text(
        "".join(
            f"# {path.stem} {n}\nRule {n} must hold. It is old. Nothing else is said of it.\n" for n in range(sections)
        )
    )
    return path


async def _overhead(folder: Path, url: str) -> bool:
    """One call at a time, in turns, on the same server. The bare workflow even runs outside the sandbox."""
    bare, outside, whole = [], [], []
    async with open_session(folder / "state", ModelSource(None, Target(url)), Cluster(), 1, Progress()) as session:
        client = (await session.coordinator()).client
        async with Worker(
            client,
            task_queue="bare",
            workflows=[Bare],
            activities=[nothing],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            for round in range(1 + ROUNDS):  # the first warms up
                times = []
                for _ in range(CALLS):
                    began = time.perf_counter()
                    await client.execute_workflow(Bare.run, "text", id=uuid.uuid4().hex, task_queue="bare")
                    times.append(1000 * (time.perf_counter() - began))
                document, began = _document(folder / f"{round}.md", CALLS), time.perf_counter()
                summary = await extract(session, [document], ExtractionSettings(), folder / "out")
                seconds = time.perf_counter() - began
                if round:
                    bare.append(median(times))
                    outside.append(summary.outside_ms["p50"])
                    whole.append(
                        (1000 * seconds - sum(row.call["model_ms"] for row in Results(folder / "out").sections()))
                        / CALLS
                    )
    print("\n| Outside the model, ms | Median (range) | Against bare |\n|---|---|---|")
    for name, values in (("A bare workflow, p50", bare), ("A section, p50", outside), ("A section, all told", whole)):
        print(
            f"| {name} | {spread(values)} | {spread([a / b for a, b in zip(values, bare, strict=True)], 2)} |",
            flush=True,
        )
    holds = max(median(outside), median(whole)) <= MOST_RATIO * median(bare)
    return target(f"a section takes at most {MOST_RATIO}x the bare workflow", holds)


async def _scaling(folder: Path, url: str) -> bool:
    print("\n| Sections | Seconds | The command's peak, MiB | With Temporal's server |\n|---|---|---|---|")
    found = []
    for size in SIZES:
        command = ["extract", _document(folder / f"{size}.md", size), "-o", folder / f"out{size}", "--url", url]
        async with running([sys.executable, "-m", "leyden", *map(str, command)], folder / "log") as program:
            peak = 0
            while program.status is None:
                peak = max([peak, *(memory_of(process)[1] for process in program.tree()[:1])])
                await asyncio.sleep(0.25)
            seconds = time.monotonic() - program.started
        if program.status or Results(folder / f"out{size}").summary().facts != 3 * size:
            sys.exit(program.cause())
        found.append((seconds, peak))
        print(f"| {size:,} | {seconds:.1f} | {peak >> 20} | {program.peak_private_bytes >> 20} |", flush=True)
    (few_seconds, few_peak), (many_seconds, many_peak) = found
    holds = many_seconds <= MOST_SCALING * few_seconds and many_peak <= MOST_GROWTH * few_peak
    return target(f"the larger run takes at most {MOST_SCALING}x the time and {MOST_GROWTH}x the memory", holds)


def compare(materials: Materials, threads: int) -> bool:
    command = [sys.executable, "-m", "tests.extract.model", "{port}"]
    arm = Arm(name="instant", command=command, folder=Path(__file__).resolve().parents[1])

    async def main() -> bool:
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=materials.folder)))
            server = await stack.enter_async_context(arm.start(folder / "model.log"))
            await arm.ready(server)
            return all([await _overhead(folder, server.url), await _scaling(folder, server.url)])

    return run(main())
