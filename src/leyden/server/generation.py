"""Running one HTTP request's prompts through the engine, and accounting for them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from fastapi import Response

from leyden.chat.prompts import Prompt
from leyden.chat.reply import Delta, Reply
from leyden.engine.types import Sampling, Start
from leyden.server.fields import GenerationFields
from leyden.server.responses import Events, Eventual, Json
from leyden.server.service import Service

log = logging.getLogger(__name__)
_MISSES = {
    "first_seen": "first seen",
    "differs": "{subject} differs from the cached conversation at token {token:,}",
    "evicted": "evicted: the state at token {token:,} did not stay within the cache's size",
    "not_kept": "no state was kept at token {token:,}",
    "disabled": "the prefix cache is off",
}


@dataclass
class _Run:
    prompt: Prompt
    reply: Reply
    start: Start = Start(0, None, 0, 0)  # noqa: RUF009  (frozen)
    miss: Json | None = None
    decode_seconds: float = 0


class Generation:
    """The prompts run side by side, and only while the client stays."""

    def __init__(
        self, service: Service, fields: GenerationFields, prompts: Sequence[Prompt], sampling: Sampling
    ) -> None:
        for prompt in prompts:
            service.engine.info.check(prompt.ids)
        self._service, self._fields, self._sampling = service, fields, sampling
        self._runs = [_Run(prompt, Reply(service.prompter.tokenizer, prompt, fields.stop)) for prompt in prompts]

    def whole(self, envelope: Json, choice: Callable[[int, Reply], Json]) -> Response:
        async def answer() -> Json:
            async with aclosing(self._deltas(envelope["id"])) as deltas:
                async for _ in deltas:
                    pass
            choices = [choice(index, run.reply) for index, run in enumerate(self._runs)]
            return envelope | {"choices": choices, "usage": self._usage()} | self._account()

        return Eventual(answer, self._place())

    def streamed(self, envelope: Json, choice: Callable[[int, Delta], Json], opening: Json | None = None) -> Response:
        async def chunks() -> AsyncGenerator[Json, None]:
            if opening:
                yield envelope | opening
            unfinished = len(self._runs)
            async with aclosing(self._deltas(envelope["id"])) as deltas:
                async for index, delta in deltas:
                    unfinished -= delta.finish_reason is not None
                    yield envelope | {"choices": [choice(index, delta)]} | ({} if unfinished else self._account())
            if self._fields.stream_options.include_usage:
                yield envelope | {"choices": [], "usage": self._usage()} | self._account()

        return Events(chunks(), self._place())

    @contextmanager
    def _place(self) -> Iterator[None]:
        """Held until the response is sent. Rendering a look-ahead any earlier would delay it."""
        with self._service.admission(len(self._runs)):
            try:
                yield
            finally:
                if (run := self._runs[0]).prompt.conversation and run.reply.finished:
                    self._service.look_ahead(run.prompt, run.reply.message())

    def _usage(self) -> Json:
        read = sum(len(run.prompt.ids) for run in self._runs)
        written = sum(len(run.reply.deltas) for run in self._runs)
        details = {"cached_tokens": sum(run.start.cached_tokens for run in self._runs)}
        counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        return counts | {"prompt_tokens_details": details}

    def _account(self) -> Json:
        """Over several prompts: the longest of each time, and the first miss."""
        timings = {
            "queue_ms": round(1000 * max(run.start.queue_seconds for run in self._runs), 3),
            "prompt_ms": round(1000 * max(run.start.prompt_seconds for run in self._runs), 3),
            "decode_ms": round(1000 * max(run.decode_seconds for run in self._runs), 3),
            "cached_tokens": sum(run.start.cached_tokens for run in self._runs),
        }
        return {"timings": timings, "cache_miss": next((run.miss for run in self._runs if run.miss), None)}

    async def _deltas(self, name: str) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each with the index of its prompt. Closing the generator stops the work."""
        queue: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue()

        async def forward(index: int) -> None:
            try:
                await self._generate(name, self._runs[index], lambda delta: queue.put_nowait((index, delta)))
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(self._runs))]
        try:
            unfinished = len(tasks)
            while unfinished:
                item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                unfinished -= item[1].finish_reason is not None
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _generate(self, name: str, run: _Run, emit: Callable[[Delta], None]) -> None:
        service, metrics, size = self._service, self._service.metrics, len(run.prompt.ids)
        request = run.prompt.request(next(service.request_ids), self._sampling)
        outcome = "cancelled"
        try:
            async with aclosing(service.engine.generate(request)) as tokens:
                while not run.reply.finished:
                    token = await anext(tokens)
                    if token.start:
                        run.start = token.start
                        metrics.first_token(size, token.start, time.monotonic() - self._fields.arrived)
                    else:
                        metrics.next_token(token.decode_seconds - run.decode_seconds)
                    run.decode_seconds = token.decode_seconds
                    if not (delta := run.reply.add(token)).finish_reason:
                        emit(delta)
            run.miss = await self._explain(run)
            outcome = delta.finish_reason or outcome
            seconds = time.monotonic() - self._fields.arrived
            metrics.finished(outcome, size, len(run.reply.deltas), run.decode_seconds, seconds)
            emit(delta)
        except Exception:
            outcome = "failed"
            raise
        finally:
            start = run.start
            log.info(
                "%s %s: queued %.2f s, %s prompt tokens (%s cached) in %.2f s, %s reply tokens in %.2f s%s",
                name, outcome, start.queue_seconds, f"{size:,}", f"{start.cached_tokens:,}", start.prompt_seconds,
                f"{len(run.reply.deltas):,}", run.decode_seconds, f"; cache: {run.miss['message']}" if run.miss else "",
            )  # fmt: skip

    async def _explain(self, run: _Run) -> Json | None:
        if (miss := run.start.miss) is None:
            return None
        index = None
        if miss.reason == "differs":
            index = await asyncio.to_thread(self._service.prompter.message_at, run.prompt, miss.token)
        subject = "the prompt" if index is None else f"message {index}"
        message = _MISSES[miss.reason].format(subject=subject, token=miss.token)
        return {"reason": miss.reason, "message": message, "token": miss.token or None, "message_index": index}
