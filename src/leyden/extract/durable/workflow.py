"""The workflow: it takes tasks a page at a time, has each answered, and hands the answers back.

Stored histories must replay, so a change to the order of its commands goes behind `workflow.patched`.
"""

import asyncio
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError

with workflow.unsafe.imports_passed_through():
    from leyden.extract.tasks import Answer, Task, TaskPage, WorkflowInput

# A history should stay under 10,000 events and 10 MB. A task takes six events, and its text and answer appear twice.
_TASKS_A_HISTORY = 256
_CHARACTERS_A_HISTORY = 2_000_000
# Answers go to the database in batches, when those that wait reach any of these.
_UNSAVED_ANSWERS = 32
_UNSAVED_CHARACTERS = 200_000
_UNSAVED_MS = 2000  # of the model's time
_RETRIES = RetryPolicy(
    initial_interval=timedelta(seconds=0.5),
    backoff_coefficient=2,
    maximum_interval=timedelta(seconds=20),
    maximum_attempts=35,  # ten minutes
)


@workflow.defn(name="leyden.extraction")
class ExtractionWorkflow:
    @workflow.init
    def __init__(self, given: WorkflowInput) -> None:
        self._input = given
        self._cursor = given.cursor
        self._has_more_pages = True
        self._waiting: list[Task] = []
        self._unsaved: list[Answer] = []
        self._paging = asyncio.Lock()
        # What this history holds so far.
        self._tasks = 0
        self._characters = 0

    async def _database_activity(self, name: str, argument: object, result: type | None = None) -> Any:
        timeout = timedelta(seconds=self._input.heartbeat_seconds)
        return await workflow.execute_activity(
            name, argument, task_queue=self._input.home_queue, start_to_close_timeout=timeout, result_type=result
        )

    async def _save(self) -> None:
        answers, self._unsaved = self._unsaved, []
        if answers:
            await self._database_activity("leyden.save", answers)

    def _history_is_full(self) -> bool:
        most_tasks = max(_TASKS_A_HISTORY, 4 * self._input.concurrency)
        return self._tasks >= most_tasks or self._characters >= _CHARACTERS_A_HISTORY

    async def _next_task(self) -> Task | None:
        async with self._paging:
            if self._has_more_pages and not self._waiting and not self._history_is_full():
                page: TaskPage = await self._database_activity("leyden.page", self._cursor, TaskPage)
                self._waiting.extend(page.tasks)
                self._cursor = page.cursor
                self._has_more_pages = bool(page.tasks)
                self._tasks += len(page.tasks)
                self._characters += page.characters
            return self._waiting.pop(0) if self._waiting else None

    async def _answer(self, task: Task) -> None:
        began = workflow.now()
        answer: Answer = await workflow.execute_activity(
            "leyden.ask",
            task,
            task_queue=self._input.model_queue,
            start_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=timedelta(seconds=self._input.heartbeat_seconds),
            retry_policy=_RETRIES,
            result_type=Answer,
        )
        if answer.dispatch_ms is not None:
            answer.outside_ms = round((workflow.now() - began) / timedelta(milliseconds=1) - answer.model_ms, 3)
        self._unsaved.append(answer)
        self._characters += len(answer.text)
        if (
            len(self._unsaved) >= _UNSAVED_ANSWERS
            or sum(len(unsaved.text) for unsaved in self._unsaved) >= _UNSAVED_CHARACTERS
            or sum(unsaved.model_ms for unsaved in self._unsaved) >= _UNSAVED_MS
        ):
            await self._save()

    async def _answer_in_turn(self) -> None:
        while task := await self._next_task():
            await self._answer(task)

    @workflow.run
    async def run(self, given: WorkflowInput) -> None:
        try:
            await asyncio.gather(*(self._answer_in_turn() for _ in range(given.concurrency)))
        except (asyncio.CancelledError, ActivityError):
            await self._save()
            raise
        await self._save()
        if self._has_more_pages:
            workflow.continue_as_new(replace(given, cursor=self._cursor))
