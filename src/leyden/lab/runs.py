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
from leyden.lab.bench import Bench, RunError
from leyden.lab.guard import GuardSettings, guard
from leyden.lab.prose import new_id
from leyden.lab.records import Configuration, Run, Slot
from leyden.lab.store import Store
from leyden.lab.workloads import Workload
from leyden.progress import Progress
from leyden.runtimes.hardware import hardware, readings
from leyden.runtimes.process import StartError

_READING_SECONDS = 5
_COMPILE_CACHES = (".cache/vllm", ".cache/sglang", ".cache/flashinfer", ".triton/cache", ".nv/ComputeCache")
_CONTAINERS = ("docker", "podman")  # their servers are outside the process tree


async def first_token(client: Client, route: str) -> Runtime:
    """Has the server load its model, if it does so on demand, and then asks what it is."""
    await identify(client)
    body: Json = {"prompt": "Hello"} if route == COMPLETIONS else {"messages": [{"role": "user", "content": "Hello"}]}
    reply = await client.generate(body | {"max_tokens": 1}, COMPLETIONS if route == COMPLETIONS else CHAT)
    if reply.timed_out:
        raise TimeoutError(reply.error)
    if reply.error:
        raise RunError(f"The first request failed: {reply.error}")
    return await identify(client)


@dataclass
class Runner:
    arm: Arm
    store: Store
    workloads: Sequence[Workload]
    guarded: GuardSettings | None = None  # then it runs the guard instead of the workloads
    progress: Progress = field(default_factory=Progress)
    processes: int | None = None
    weights: dict[str, str] = field(default_factory=dict)
    _found: Json = field(default_factory=dict)
    _bench: Bench | None = None

    async def run(self, slot: Slot | None = None) -> Run:
        arm, run_id, started = self.arm, new_id(), datetime.now(UTC)
        found = self._found
        found["readings"] = []
        if arm.command:
            found["warm_compile_caches"] = [name for name in _COMPILE_CACHES if any((Path.home() / name).glob("*"))]
        try:
            if arm.command and arm.url and "{port}" not in arm.url and await status_of(arm.address(0)):
                raise RunError(f"Something already answers at {arm.url}, so it is not this arm's server.")
            async with arm.start(self.store.logs / f"{run_id}.log") as server:
                await self._watched(server, run_id)
        except StartError as error:
            found |= {"outcome": "crashed", "cause": str(error)}
        except TimeoutError as error:
            found |= {
                "outcome": "timed out",
                "cause": f"It timed out: {str(error) or f'the run took over {arm.timeout:g} s'}.",
            }
        except LeydenError as error:
            found |= {"outcome": "failed", "cause": str(error)}
        except asyncio.CancelledError:
            if not slot and self._bench and self._bench.cells:  # a comparison makes the run again instead
                found |= {"outcome": "failed", "cause": "It was interrupted."}
                self.progress.say(f"What was measured is in {self.store.path(self._save(slot, run_id, started).id)}.")
            raise
        return self._save(slot, run_id, started)

    def _save(self, slot: Slot | None, run_id: str, started: datetime) -> Run:
        arm, found = self.arm, self._found
        if "cause" in found:
            found["cause"] = arm.without_secrets(found["cause"])
        configuration = Configuration(
            **arm.public(),
            weights=self.weights,
            runtime=self._bench.runtime if self._bench else None,
            hardware=hardware(),
            local=is_loopback(arm.address(1)),
            lab_version=version("leyden"),
        )
        run = Run(
            configuration=self.store.add(configuration).id,
            arm=arm.name,
            slot=slot,
            started=started,
            run_id=run_id,
            fresh_process=bool(arm.command),
            workloads=[] if self.guarded else [workload.record() for workload in self.workloads],
            cells=self._bench.cells if self._bench else [],
            **found,
        )
        return self.store.add(run)

    async def _watched(self, server: Started, run_id: str) -> None:
        """The work ends early if the server does."""
        program, sampler = server.program, asyncio.create_task(self._take_readings())
        work = asyncio.create_task(self._work(server, run_id))
        end = asyncio.create_task(program.ended() if program else asyncio.Event().wait())
        try:
            async with asyncio.timeout(self.arm.timeout):
                await asyncio.wait([work, end], return_when=asyncio.FIRST_COMPLETED)
            troubled = not work.done() or work.exception() or (self._bench and self._any_errors(self._bench))
            if program and troubled and (await asyncio.wait([end], timeout=2))[0]:  # its requests fail before it exits
                raise StartError(program.cause())
            work.result()
        finally:
            for task in (work, end, sampler):
                task.cancel()
            await asyncio.gather(work, end, sampler, return_exceptions=True)
            if program and program.name not in _CONTAINERS:
                program.note_memory()
                self._found["peak_ram_bytes"] = program.peak_bytes or None
                self._found["peak_private_bytes"] = program.peak_private_bytes or None

    def _any_errors(self, bench: Bench) -> bool:
        failed = any(request.error for cell in bench.cells for request in cell.requests)
        return failed or any(item.blames == "server" for item in self._found.get("guard", ()))

    async def _take_readings(self) -> None:
        start = time.monotonic()
        while values := await asyncio.to_thread(readings):
            self._found["readings"].append({"at_s": round(time.monotonic() - start, 1)} | values)
            await asyncio.sleep(_READING_SECONDS)

    async def _work(self, server: Started, run_id: str) -> None:
        if server.program:
            self.progress.step("starting")
            await self.arm.ready(server)
        async with Client(self.arm.target(server.url)) as client:  # by now the server has made its key
            runtime = await first_token(client, self.workloads[0].route)
            if server.program:
                self._found["cold_start_s"] = round(time.monotonic() - server.program.started, 3)
            bench = self._bench = Bench(client, runtime, self.store.logs, self.progress, self.processes, run_id)
            if self.guarded:
                deepest = max(workload.longest_prompt() for workload in self.workloads)
                self._found["guard"] = await guard(client, runtime, self.guarded, self.progress, deepest)
            for workload in () if self.guarded else self.workloads:
                await workload.run(bench)
            self._found["version_after"] = (await identify(client)).version
