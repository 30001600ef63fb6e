"""What workers do. `ask` keeps each answer before it reports it, so none that Temporal loses is asked for again."""

import asyncio
import os
import socket
import sqlite3
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from leyden.client.http import Client, UnreachableError
from leyden.client.reply import Reply
from leyden.client.runtime import Runtime, identify
from leyden.errors import LeydenError
from leyden.extract.documents.encoding import valid_unicode
from leyden.extract.durable.database import AnswerDatabase
from leyden.extract.durable.overflow import OverflowWatch
from leyden.extract.requests import request_body
from leyden.extract.tasks import Answer, Task, TaskPage

WORKER_NAME = f"{os.getpid()}@{socket.gethostname()}"
_FATAL_STATUSES = (401, 403, 404)  # no section would fare better
_OUTAGE_STATUSES = (None, 408, 429, 502, 503, 504)  # no section is to blame; None is no connection
_MOST_FAILURES = 4  # of one task, with errors that may be its section's own


def _save(database: AnswerDatabase, answers: list[Answer]) -> None:
    try:
        database.save(answers)
    except sqlite3.Error as error:  # to retry would only ask the model again
        raise ApplicationError(f"An answer cannot be kept: {error}", non_retryable=True) from None


def _answer_from(reply: Reply, key: str, error: str | None, began: float) -> Answer:
    return Answer(
        key=key,
        text=valid_unicode(reply.text),
        finish=reply.finish,
        error=error,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        output_tokens=reply.output_tokens,
        reasoning_tokens=reply.reasoning_tokens,
        began=began,
        first_token_ms=round(1000 * (reply.chunks[0] - reply.sent), 3) if reply.chunks else None,
        model_ms=round(1000 * (reply.ended - reply.sent), 3),
        worker=WORKER_NAME,
    )


@dataclass
class DatabaseActivities:
    """Run only by the command that holds the documents."""

    database: AnswerDatabase

    @activity.defn(name="leyden.page")
    async def page(self, cursor: int) -> TaskPage:
        return self.database.page(cursor)

    @activity.defn(name="leyden.save")
    async def save(self, answers: list[Answer]) -> None:
        _save(self.database, answers)


@dataclass
class ModelActivities:
    """Run by every worker that reaches a model."""

    client: Client
    runtime: Runtime
    database: AnswerDatabase
    last_error: str | None = None
    # These go by the task's key.
    _failures: Counter[str] = field(default_factory=Counter)
    _calls: dict[str, asyncio.Task[Answer]] = field(default_factory=dict)
    _waiters: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._overflow = OverflowWatch(self.client, self.runtime)

    async def _require_the_same_weights(self) -> None:
        """A server that has been away may be back with others."""
        try:
            now = await identify(self.client)
        except UnreachableError:
            return  # the call will say so
        loaded = now.weights_digest or not self.runtime.weights_digest  # Ollama describes only what it has loaded
        if loaded and now.name == self.runtime.name and now.weights_traits != self.runtime.weights_traits:
            raise ApplicationError("The model's server has come back with other weights", non_retryable=True)

    async def _call(self, task: Task) -> Answer:
        """Raises an ApplicationError for Temporal to try again, or, if it is not retryable, to end the run."""
        try:
            body = request_body(task, self.runtime)
        except LeydenError as refusal:
            raise ApplicationError(str(refusal), non_retryable=True) from None
        if self.last_error:
            await self._require_the_same_weights()
        began = time.time()
        reply = await self.client.generate(body)
        error = reply.error and reply.error.replace(self.client.target.url, "the server")  # histories hold no address
        self.last_error = error
        if reply.status in _FATAL_STATUSES:
            raise ApplicationError(f"The model's server answered {error}", non_retryable=True)
        if error and not reply.refused:
            if reply.status not in _OUTAGE_STATUSES:
                self._failures[task.key] += 1
            if self._failures[task.key] < _MOST_FAILURES:
                raise ApplicationError(f"The model's server keeps failing: {error}")
        self._failures.pop(task.key, None)
        error = error or await self._overflow.complaint(task, body, reply)
        answer = _answer_from(reply, task.key, error, began)
        if not error:
            _save(self.database, [answer])
        return answer

    def _start_or_join(self, task: Task) -> asyncio.Task[Answer]:
        def forget(call: asyncio.Task[Answer]) -> None:
            del self._calls[task.key]
            if not call.cancelled():
                call.exception()  # or asyncio logs an error that nothing was waiting for

        if task.key not in self._calls:
            self._calls[task.key] = asyncio.create_task(self._call(task))
            self._calls[task.key].add_done_callback(forget)
        return self._calls[task.key]

    @activity.defn(name="leyden.ask")
    async def ask(self, task: Task) -> Answer:
        """A retry joins a call that is still under way. A call ends when nothing has waited for it for a while."""
        kept = self.database.answer(task.key)
        if kept and not kept.failure:
            return replace(kept, dispatch_ms=None)
        info = activity.info()
        heartbeat_seconds = (info.heartbeat_timeout or timedelta(seconds=10)).total_seconds()
        call = self._start_or_join(task)

        def cancel_if_abandoned() -> None:
            if task.key not in self._waiters:
                call.cancel()

        self._waiters[task.key] += 1
        try:
            while True:
                done, _ = await asyncio.wait([call], timeout=heartbeat_seconds / 5)
                if done:
                    break
                activity.heartbeat()
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            may_be_retried = details and not (details.cancel_requested or details.worker_shutdown)
            grace_seconds = heartbeat_seconds / 2 + 1 if may_be_retried else 0
            asyncio.get_running_loop().call_later(grace_seconds, cancel_if_abandoned)
            raise
        finally:
            self._waiters[task.key] -= 1
            if not self._waiters[task.key]:
                del self._waiters[task.key]
        waited = (info.started_time - info.current_attempt_scheduled_time) / timedelta(milliseconds=1)
        return replace(call.result(), dispatch_ms=round(waited, 3) if info.attempt == 1 else None)

    async def close(self) -> None:
        for call in self._calls.values():
            call.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
