"""What workers do. `ask` keeps each answer before it reports it, so none that Temporal loses is asked for again."""

import asyncio
import os
import socket
import sqlite3
import time
from dataclasses import dataclass, field, replace
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from leyden.client.http import Client
from leyden.client.runtime import Runtime
from leyden.errors import LeydenError
from leyden.extract.durable.database import State
from leyden.extract.requests import body_of
from leyden.extract.tasks import Answer, Page, Task

_TRIES_OF_A_FAULT = 4  # for an error that may be the section's own
_OUTAGES = (None, 408, 429, 502, 503, 504)  # and those that cannot be
WORKER = f"{os.getpid()}@{socket.gethostname()}"


def _save(state: State, answers: list[Answer]) -> None:
    try:
        state.save(answers)
    except sqlite3.Error as error:  # to retry would only ask the model again
        raise ApplicationError(f"An answer cannot be kept: {error}", non_retryable=True) from None


@dataclass
class Home:
    state: State

    @activity.defn(name="leyden.page")
    async def page(self, cursor: int) -> Page:
        return self.state.page(cursor)

    @activity.defn(name="leyden.save")
    async def save(self, answers: list[Answer]) -> None:
        _save(self.state, answers)


@dataclass
class Model:
    client: Client
    runtime: Runtime
    state: State
    faults: dict[str, int] = field(default_factory=dict)
    last_trouble: str | None = None
    _calls: dict[str, asyncio.Task[Answer]] = field(default_factory=dict)
    _waiters: dict[str, int] = field(default_factory=dict)

    async def _call(self, task: Task) -> Answer:
        try:
            body = body_of(task, self.runtime)
        except LeydenError as error:
            raise ApplicationError(str(error), non_retryable=True) from None
        began, reply = time.time(), await self.client.generate(body)
        self.last_trouble = error_text = reply.error and reply.error.replace(self.client.target.url, "the server")
        if reply.status in (401, 403, 404):  # no section would fare better
            raise ApplicationError(f"The model's server answered {error_text}", non_retryable=True)
        if error_text and not reply.refused:
            self.faults[task.key] = self.faults.get(task.key, 0) + (reply.status not in _OUTAGES)
            if self.faults[task.key] < _TRIES_OF_A_FAULT:
                raise ApplicationError(f"The model's server keeps failing: {error_text}")
        self.faults.pop(task.key, None)
        answer = Answer(
            task.key, reply.text.encode(errors="replace").decode(), reply.finish, error_text,
            reply.prompt_tokens, reply.cached_tokens, reply.output_tokens, reply.reasoning_tokens, began,
            round(1000 * (reply.chunks[0] - reply.sent), 3) if reply.chunks else None,
            round(1000 * (reply.ended - reply.sent), 3), WORKER,
        )  # fmt: skip
        _save(self.state, [] if error_text else [answer])
        return answer

    @activity.defn(name="leyden.ask")
    async def ask(self, task: Task) -> Answer:
        """A retry joins a call that is still under way. A call ends when nothing has waited for it for a while."""
        if (kept := self.state.answer(task.key)) and not kept.error:
            return replace(kept, dispatch_ms=None)
        info, key = activity.info(), task.key
        seconds = (info.heartbeat_timeout or timedelta(seconds=10)).total_seconds()
        if key not in self._calls:
            self._calls[key] = asyncio.create_task(self._call(task))
            self._calls[key].add_done_callback(
                lambda done: (self._calls.pop(key), done.cancelled() or done.exception())
            )
        call, self._waiters[key] = self._calls[key], self._waiters.get(key, 0) + 1
        try:
            while not (await asyncio.wait([call], timeout=seconds / 5))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            grace = 0 if not why or why.cancel_requested or why.worker_shutdown else seconds / 2 + 1
            asyncio.get_running_loop().call_later(grace, lambda: key in self._waiters or call.cancel())
            raise
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
        waited = (info.started_time - info.current_attempt_scheduled_time) / timedelta(milliseconds=1)
        return replace(call.result(), dispatch_ms=round(waited, 3) if info.attempt == 1 else None)

    async def close(self) -> None:
        for call in self._calls.values():
            call.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
