"""Has a state's tasks answered through Temporal."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

from temporalio import runtime as core
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode, TLSConfig
from temporalio.worker import Worker

from leyden.errors import LeydenError
from leyden.extract.durable.activities import WORKER, Home, Model
from leyden.extract.durable.database import State
from leyden.extract.durable.workflow import Extraction
from leyden.extract.tasks import Job
from leyden.keys import read_key
from leyden.progress import Progress

_PASSING = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED, RPCStatusCode.UNKNOWN)
_QUIET_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    """How Temporal is reached."""

    address: str | None = None  # None starts a server for the run
    namespace: str = "default"
    task_queue: str | None = None
    tls: bool | None = None  # by default, if there is a key or a certificate
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    api_key_file: Path | None = None
    heartbeat_seconds: float = 10

    def queue(self, model: str) -> str:
        """Workers of another model are left out by default."""
        return self.task_queue or f"leyden:{model}"

    async def connect(self, address: str, seconds: float = 0) -> Client:
        try:
            ca, cert, key = (path and path.read_bytes() for path in (self.ca_file, self.cert_file, self.key_file))
        except OSError as error:
            raise LeydenError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if bool(cert) != bool(key):
            raise LeydenError("--tls-cert and --tls-key go together.")
        secure = bool(ca or cert or self.api_key_file) if self.tls is None else self.tls
        tls = secure and TLSConfig(
            server_root_ca_cert=ca or None, client_cert=cert or None, client_private_key=key or None
        )
        api_key, clock = read_key(self.api_key_file) if self.api_key_file else None, asyncio.get_running_loop().time
        logging.getLogger("temporalio").setLevel(logging.ERROR)  # it warns of every retry, with a traceback
        quiet, deadline = core.Runtime(telemetry=core.TelemetryConfig(logging=None)), clock() + seconds
        while True:
            try:
                async with asyncio.timeout(20):
                    client = await Client.connect(
                        address, namespace=self.namespace, tls=tls, api_key=api_key, identity=WORKER, runtime=quiet
                    )
                    await client.count_workflows("WorkflowId = 'leyden'")  # tries the namespace and the key
                return client
            except (RuntimeError, RPCError, ValueError, TimeoutError) as error:
                if clock() >= deadline:
                    reason = " ".join(str(error).split())[-300:] or "it does not answer"
                    raise LeydenError(f"Temporal at {address} cannot be used: {reason}") from None
                await asyncio.sleep(0.05)


@asynccontextmanager
async def working(client: Client, queue: str, model: Model, slots: int) -> AsyncIterator[None]:
    try:
        async with Worker(client, task_queue=queue, activities=[model.ask], max_concurrent_activities=slots):
            yield
    finally:
        await model.close()


@dataclass
class Coordinator:
    client: Client
    cluster: Cluster
    state: State
    progress: Progress
    failure: asyncio.Future[None]  # of a server that the run depends on
    model: Model | None = None  # this process's own worker
    _said: set[str] = field(default_factory=set)

    async def _start(self, job: Job) -> WorkflowHandle[Any, None]:
        """It joins a run of the same tasks that is under way, and replaces one of other tasks."""
        id, plan = f"leyden-extraction-{self.state.name}", hashlib.sha256(repr(job).encode())
        for key in self.state.keys():  # noqa: SIM118
            plan.update(key.encode())
        same = False
        with suppress(RPCError):
            earlier = await self.client.get_workflow_handle(id).describe()
            same = (
                earlier.status == WorkflowExecutionStatus.RUNNING
                and await earlier.memo_value("plan", "") == plan.hexdigest()
            )
        policy = WorkflowIDConflictPolicy.USE_EXISTING if same else WorkflowIDConflictPolicy.TERMINATE_EXISTING
        return await self.client.start_workflow(
            Extraction.run, job, id=id, task_queue=job.home_queue, id_conflict_policy=policy,
            memo={"plan": plan.hexdigest()}, task_timeout=timedelta(seconds=min(120, job.heartbeat_seconds)),
        )  # fmt: skip

    async def _result(self, handle: WorkflowHandle[Any, None]) -> None:
        while True:
            try:
                return await handle.result()
            except RPCError as error:
                if error.status not in _PASSING:
                    raise LeydenError(f"Temporal refuses the run: {error}") from None
                self._say("Temporal does not answer; waiting for it.")
                await asyncio.sleep(0.5)
            except WorkflowFailureError as error:
                cause: BaseException = error
                while cause.__cause__:
                    cause = cause.__cause__
                raise LeydenError(f"{str(cause).rstrip('.')}. The same command resumes.") from None

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.progress.say(text)

    async def _follow(self, handle: WorkflowHandle[Any, None], queue: str, shown: int) -> None:
        result, quiet = asyncio.create_task(self._result(handle)), 0
        try:
            while not (await asyncio.wait([result, self.failure], timeout=1, return_when=asyncio.FIRST_COMPLETED))[0]:
                done = self.state.counts()[0]
                for _ in range(done - shown):
                    self.progress.advance()
                shown, quiet = done, 0 if done > shown else quiet + 1
                if self.model and self.model.last_trouble:
                    self._say(f"The model's server: {self.model.last_trouble}")
                if not self.model and quiet == _QUIET_SECONDS:
                    self._say(f"No answer has come for a while. Is a `leyden worker` on the queue {queue}?")
            (self.failure if self.failure.done() else result).result()
        except BaseException:
            with suppress(RPCError, TimeoutError):  # so that no worker elsewhere goes on
                await asyncio.wait_for(handle.cancel(), 2)
                await asyncio.wait([result], timeout=2)
            raise
        finally:
            result.cancel()
            await asyncio.gather(result, return_exceptions=True)

    async def answer(self, what: str, model: str, concurrency: int) -> None:
        seconds, home = self.cluster.heartbeat_seconds, Home(self.state)
        job = Job(f"leyden-home-{self.state.name}", self.cluster.queue(model), concurrency, seconds)
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(
                Worker(
                    self.client,
                    task_queue=job.home_queue,
                    workflows=[Extraction],
                    activities=[home.page, home.save],
                    sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(1, seconds / 2)),
                )
            )
            if self.model:
                await stack.enter_async_context(working(self.client, job.model_queue, self.model, concurrency))
            for _ in range(2):  # a run that was joined may have passed tasks that failed, and are to be tried again
                done, total = self.state.counts()
                if done < total:
                    self.progress.step(what, total - done)
                    try:
                        handle = await self._start(job)
                    except RPCError as error:
                        raise LeydenError(f"Temporal refuses the run: {error}") from None
                    await self._follow(handle, job.model_queue, done)
