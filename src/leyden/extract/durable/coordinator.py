"""Has a database's tasks answered through Temporal."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Worker

from leyden.errors import LeydenError
from leyden.extract.durable.activities import DatabaseActivities, ModelActivities
from leyden.extract.durable.cluster import Cluster
from leyden.extract.durable.database import AnswerDatabase
from leyden.extract.durable.sealing import ForeignPayloadError
from leyden.extract.durable.workflow import ExtractionWorkflow
from leyden.extract.tasks import WorkflowInput
from leyden.progress import Progress

_TRANSIENT = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)
_QUIET_SECONDS = 30


def plan_digest(given: WorkflowInput, task_keys: Iterable[str]) -> str:
    """Temporal keeps it in the workflow's memo. So the hashed text is stored data, and must not follow a renaming."""
    text = (
        f"Job(home_queue={given.home_queue!r}, model_queue={given.model_queue!r}, concurrency={given.concurrency}, "
        f"heartbeat_seconds={given.heartbeat_seconds}, cursor={given.cursor})"
    )
    digest = hashlib.sha256(text.encode())
    for key in task_keys:
        digest.update(key.encode())
    return digest.hexdigest()


@asynccontextmanager
async def model_worker(client: Client, queue: str, model: ModelActivities, slots: int) -> AsyncIterator[None]:
    try:
        async with Worker(client, task_queue=queue, activities=[model.ask], max_concurrent_activities=slots):
            yield
    finally:
        await model.close()


@dataclass
class Coordinator:
    client: Client
    cluster: Cluster
    database: AnswerDatabase
    progress: Progress
    failure: asyncio.Future[None]  # of a server that the run depends on
    model: ModelActivities | None = None  # this process's own worker
    _said: set[str] = field(default_factory=set)

    async def _is_running(self, workflow_id: str, digest: str) -> bool:
        try:
            earlier = await self.client.get_workflow_handle(workflow_id).describe()
            return earlier.status == WorkflowExecutionStatus.RUNNING and await earlier.memo_value("plan", "") == digest
        except (RPCError, ForeignPayloadError):
            return False

    async def _start(self, given: WorkflowInput) -> WorkflowHandle[Any, None]:
        """It joins a run of the same tasks that is under way, and replaces one of other tasks."""
        workflow_id = f"leyden-extraction-{self.database.name}"
        digest = plan_digest(given, self.database.task_keys())
        same = await self._is_running(workflow_id, digest)
        policy = WorkflowIDConflictPolicy.USE_EXISTING if same else WorkflowIDConflictPolicy.TERMINATE_EXISTING
        try:
            return await self.client.start_workflow(
                ExtractionWorkflow.run,
                given,
                id=workflow_id,
                task_queue=given.home_queue,
                id_conflict_policy=policy,
                memo={"plan": digest},
                task_timeout=timedelta(seconds=min(120, given.heartbeat_seconds)),
            )
        except RPCError as error:
            raise LeydenError(f"Temporal refuses the run: {error}") from None

    async def _result(self, handle: WorkflowHandle[Any, None]) -> None:
        while True:
            try:
                return await handle.result()
            except RPCError as error:
                if error.status not in _TRANSIENT:
                    raise LeydenError(f"Temporal refuses the run: {error}") from None
                self._say_once("Temporal does not answer; waiting for it.")
                await asyncio.sleep(0.5)
            except WorkflowFailureError as error:
                cause: BaseException = error
                while cause.__cause__:
                    cause = cause.__cause__
                raise LeydenError(f"{str(cause).rstrip('.')}. The same command resumes.") from None

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.progress.say(text)

    async def _follow(self, handle: WorkflowHandle[Any, None], queue: str, shown: int) -> None:
        """Shows progress each second until the workflow ends, or a server fails. `shown` tasks were answered before."""
        result = asyncio.create_task(self._result(handle))
        quiet_seconds = 0
        try:
            while True:
                ended, _pending = await asyncio.wait(
                    [result, self.failure], timeout=1, return_when=asyncio.FIRST_COMPLETED
                )
                if ended:
                    break
                answered, _total = self.database.counts()
                for _ in range(answered - shown):
                    self.progress.advance()
                quiet_seconds = 0 if answered > shown else quiet_seconds + 1
                shown = answered
                if self.model and self.model.last_error:
                    self._say_once(f"The model's server: {self.model.last_error}")
                if not self.model and quiet_seconds == _QUIET_SECONDS:
                    self._say_once(f"No answer has come for a while. Is a `leyden worker` on the queue {queue}?")
            if self.failure.done():
                self.failure.result()
            await result
        except BaseException:
            with suppress(RPCError, TimeoutError):  # so that no worker elsewhere goes on
                await asyncio.wait_for(handle.cancel(), 2)
                await asyncio.wait([result], timeout=2)
            raise
        finally:
            result.cancel()
            await asyncio.gather(result, return_exceptions=True)

    async def answer(self, step: str, model: str, concurrency: int) -> None:
        """Returns when every task in the database has an answer. `step` names the work for the progress bar."""
        given = WorkflowInput(
            home_queue=f"leyden-home-{self.database.name}",
            model_queue=self.cluster.queue(model),
            concurrency=concurrency,
            heartbeat_seconds=self.cluster.heartbeat_seconds,
        )
        activities = DatabaseActivities(self.database)
        home_worker = Worker(
            self.client,
            task_queue=given.home_queue,
            workflows=[ExtractionWorkflow],
            activities=[activities.page, activities.save],
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(1, given.heartbeat_seconds / 2)),
        )
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(home_worker)
            if self.model:
                await stack.enter_async_context(model_worker(self.client, given.model_queue, self.model, concurrency))
            for _ in range(2):  # a run that was joined may have passed tasks that failed, and are to be tried again
                answered, total = self.database.counts()
                if answered < total:
                    self.progress.step(step, total - answered)
                    await self._follow(await self._start(given), given.model_queue, answered)
