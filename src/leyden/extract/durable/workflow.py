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
    from leyden.extract.tasks import Answer, Job, Page, Task

# A history should stay under 10,000 events and 10 MB. A task takes six events, and its text and answer appear twice.
_TASKS_A_HISTORY, _CHARACTERS_A_HISTORY = 256, 2_000_000
_UNSAVED_ANSWERS, _UNSAVED_CHARACTERS, _UNSAVED_MS = 32, 200_000, 2000
_RETRIES = RetryPolicy(timedelta(seconds=0.5), 2, timedelta(seconds=20), maximum_attempts=35)  # ten minutes


@workflow.defn(name="leyden.extraction")
class Extraction:
    @workflow.init
    def __init__(self, job: Job) -> None:
        self._job, self._characters = job, 0
        self._unsaved: list[Answer] = []

    async def _at_home(self, name: str, argument: object, result: type | None = None) -> Any:
        timeout = timedelta(seconds=self._job.heartbeat_seconds)
        return await workflow.execute_activity(
            name, argument, task_queue=self._job.home_queue, start_to_close_timeout=timeout, result_type=result
        )

    async def _save(self) -> None:
        answers, self._unsaved = self._unsaved, []
        if answers:
            await self._at_home("leyden.save", answers)

    async def _answer(self, task: Task) -> None:
        began = workflow.now()
        answer: Answer = await workflow.execute_activity(
            "leyden.ask",
            task,
            task_queue=self._job.model_queue,
            start_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=timedelta(seconds=self._job.heartbeat_seconds),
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

    @workflow.run
    async def run(self, job: Job) -> None:
        waiting: list[Task] = []
        cursor, taken, more, loading = job.cursor, 0, True, asyncio.Lock()

        async def lane() -> None:
            nonlocal cursor, taken, more
            while True:
                async with loading:
                    full = (
                        taken >= max(_TASKS_A_HISTORY, 4 * job.concurrency) or self._characters >= _CHARACTERS_A_HISTORY
                    )
                    if more and not waiting and not full:
                        page: Page = await self._at_home("leyden.page", cursor, Page)
                        waiting.extend(page.tasks)
                        cursor, taken, more = page.cursor, taken + len(page.tasks), bool(page.tasks)
                        self._characters += page.characters
                    if not waiting:
                        return
                    task = waiting.pop(0)
                await self._answer(task)

        try:
            await asyncio.gather(*(lane() for _ in range(job.concurrency)))
        except (asyncio.CancelledError, ActivityError):
            await self._save()
            raise
        await self._save()
        if more:
            workflow.continue_as_new(replace(job, cursor=cursor))
