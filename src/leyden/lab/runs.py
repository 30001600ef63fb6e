"""One run: an arm is started, given some work and stopped, and whatever happens is recorded."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from leyden.client.http import Client, status_of
from leyden.client.reply import CHAT, COMPLETIONS, Json
from leyden.client.runtime import Runtime, identify
from leyden.client.target import is_loopback
from leyden.errors import LeydenError
from leyden.lab.arms import Arm, Started
from leyden.lab.guard import GuardSettings, guard
from leyden.lab.load.bench import Bench, RunError
from leyden.lab.load.prose import new_id
from leyden.lab.records.folder import RecordFolder
from leyden.lab.records.schema import Cell, Configuration, Outcome, Run, Slot
from leyden.lab.workloads import Workload
from leyden.progress import Progress
from leyden.runtimes.hardware import hardware, readings
from leyden.runtimes.process import StartError

_READING_SECONDS = 5
_DYING_SECONDS = 2
_COMPILE_CACHES = (".cache/vllm", ".cache/sglang", ".cache/flashinfer", ".triton/cache", ".nv/ComputeCache")
_CONTAINERS = ("docker", "podman")  # their servers are outside the process tree


async def first_token(client: Client, route: str) -> Runtime:
    """Has the server load its model, if it does so on demand, and then asks what it is."""
    await identify(client)
    if route == COMPLETIONS:
        reply = await client.generate({"prompt": "Hello", "max_tokens": 1}, COMPLETIONS)
    else:
        reply = await client.generate({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}, CHAT)
    if reply.timed_out:
        raise TimeoutError(reply.error)
    if reply.error:
        raise RunError(f"The first request failed: {reply.error}")
    return await identify(client)


async def run_arm(
    arm: Arm,
    records: RecordFolder,
    workloads: Sequence[Workload],
    *,
    guard_settings: GuardSettings | None = None,
    slot: Slot | None = None,
    progress: Progress | None = None,
    processes: int | None = None,
    weight_hashes: dict[str, str] | None = None,
) -> Run:
    """Runs the workloads, or with `guard_settings` the guard in their place. A crash or a timeout is a result too."""
    progress = progress or Progress()
    return await _ActiveRun(
        arm, records, workloads, guard_settings, slot, progress, processes, weight_hashes or {}
    ).run()


@dataclass
class _ActiveRun:
    arm: Arm
    records: RecordFolder
    workloads: Sequence[Workload]
    guard_settings: GuardSettings | None
    slot: Slot | None
    progress: Progress
    processes: int | None
    weight_hashes: dict[str, str]
    run_id: str = field(default_factory=new_id)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    findings: Json = field(default_factory=lambda: {"readings": []})  # fields of the `Run`, as they become known
    bench: Bench | None = None  # once the server has answered

    async def run(self) -> Run:
        arm = self.arm
        if arm.command:
            warm = [name for name in _COMPILE_CACHES if any((Path.home() / name).glob("*"))]
            self.findings["warm_compile_caches"] = warm
        try:
            starts_on_fixed_port = arm.command and arm.url and "{port}" not in arm.url
            if starts_on_fixed_port and await status_of(arm.address(0)):
                raise RunError(f"Something already answers at {arm.url}, so it is not this arm's server.")
            async with arm.start(self.records.logs / f"{self.run_id}.log") as server:
                await self._work_while_alive(server)
        except StartError as error:
            self._note_failure("crashed", str(error))
        except TimeoutError as error:
            reason = str(error) or f"the run took over {arm.timeout:g} s"
            self._note_failure("timed out", f"It timed out: {reason}.")
        except LeydenError as error:
            self._note_failure("failed", str(error))
        except asyncio.CancelledError:
            if not self.slot and self._cells:  # a comparison makes the run again instead
                self._note_failure("failed", "It was interrupted.")
                self.progress.say(f"What was measured is in {self.records.path(self._save().id)}.")
            raise
        return self._save()

    @property
    def _cells(self) -> list[Cell]:
        return self.bench.cells if self.bench else []

    def _note_failure(self, outcome: Outcome, cause: str) -> None:
        self.findings |= {"outcome": outcome, "cause": self.arm.without_secrets(cause)}

    def _save(self) -> Run:
        arm = self.arm
        configuration = Configuration(
            **arm.public(),
            weights=self.weight_hashes,
            runtime=self.bench.runtime if self.bench else None,
            hardware=hardware(),
            local=is_loopback(arm.address(1)),
            lab_version=version("leyden"),
        )
        run = Run(
            configuration=self.records.add(configuration).id,
            arm=arm.name,
            slot=self.slot,
            started=self.started,
            run_id=self.run_id,
            fresh_process=bool(arm.command),
            workloads=[] if self.guard_settings else [workload.record() for workload in self.workloads],
            cells=self._cells,
            **self.findings,
        )
        return self.records.add(run)

    async def _work_while_alive(self, server: Started) -> None:
        """The work ends early if the server does."""
        program = server.program
        monitor = asyncio.create_task(self._take_readings())
        work = asyncio.create_task(self._work(server))
        server_exit = asyncio.create_task(program.ended() if program else asyncio.Event().wait())
        try:
            async with asyncio.timeout(self.arm.timeout):
                await asyncio.wait([work, server_exit], return_when=asyncio.FIRST_COMPLETED)
            if program and (not work.done() or work.exception() or self._saw_server_errors()):
                # The requests of a dying server fail a moment before it exits.
                await asyncio.wait([server_exit], timeout=_DYING_SECONDS)
                if server_exit.done():
                    raise StartError(program.cause())
            work.result()
        finally:
            for task in (work, server_exit, monitor):
                task.cancel()
            await asyncio.gather(work, server_exit, monitor, return_exceptions=True)
            if program and program.name not in _CONTAINERS:
                program.note_memory()
                self.findings["peak_ram_bytes"] = program.peak_bytes or None
                self.findings["peak_private_bytes"] = program.peak_private_bytes or None

    def _saw_server_errors(self) -> bool:
        failed = any(request.error for cell in self._cells for request in cell.requests)
        return failed or any(item.blames == "server" for item in self.findings.get("guard", ()))

    async def _take_readings(self) -> None:
        start = time.monotonic()
        while values := await asyncio.to_thread(readings):
            self.findings["readings"].append({"at_s": round(time.monotonic() - start, 1)} | values)
            await asyncio.sleep(_READING_SECONDS)

    async def _work(self, server: Started) -> None:
        if server.program:
            self.progress.step("starting")
            await self.arm.ready(server)
        async with Client(self.arm.target(server.url)) as client:  # by now the server has made its key
            runtime = await first_token(client, self.workloads[0].route)
            if server.program:
                self.findings["cold_start_s"] = round(time.monotonic() - server.program.started, 3)
            self.bench = Bench(client, runtime, self.records.logs, self.progress, self.processes, self.run_id)
            self.bench.is_local = is_loopback(server.url)
            if self.guard_settings:
                deepest = max(workload.longest_prompt() for workload in self.workloads)
                self.findings["guard"] = await guard(client, runtime, self.guard_settings, self.progress, deepest)
            else:
                for workload in self.workloads:
                    await workload.run(self.bench)
            self.findings["version_after"] = (await identify(client)).version
