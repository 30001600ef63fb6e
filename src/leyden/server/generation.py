"""Running one HTTP request's prompts through the engine, and accounting for them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from fastapi import Response

from leyden.chat.parsing.events import Event
from leyden.chat.parsing.reply import Delta, Ending, Reply
from leyden.chat.prompting.prompts import Prompt
from leyden.engine.types import Request, Sampling, Start
from leyden.errors import LeydenError
from leyden.server.fields import GenerationFields
from leyden.server.served_model import Service
from leyden.server.transport import Events, Eventual, Json

KEEP_ALIVE_SECONDS = 2
log = logging.getLogger(__name__)
_MISSES = {
    "first_seen": "first seen",
    "differs": "{subject} differs from the cached conversation at token {token:,}",
    "evicted": "evicted: the state at token {token:,} did not stay within the cache's size",
    "not_kept": "no state was kept at token {token:,}",
    "disabled": "the prefix cache is off",
}


@dataclass
class Run:
    """One reply to one prompt."""

    index: int
    prompt: Prompt
    request: Request
    reply: Reply
    start: Start = Start(0, None, 0, 0)  # noqa: RUF009  (frozen)
    miss: Json | None = None
    decode_seconds: float = 0
    accepted: int = 0  # drafts
    rejected: int = 0


@dataclass(frozen=True)
class Step:
    run: Run
    delta: Delta
    events: Sequence[Event]


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    completion: int
    reasoning: int
    predictions: dict[str, int]


class Writer(Protocol):
    """One protocol's form of a response. It sees every step, whether or not its events are sent."""

    named_events: bool

    def opening(self) -> list[Json]: ...

    def step(self, step: Step) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """Real events that add nothing: a comment does not reset every client's timer."""

    def closing(self) -> list[Json]: ...

    def failure(self, error: LeydenError) -> list[Json]: ...

    def whole(self) -> Json: ...


class Generation:
    """The replies run side by side, and only while the client stays."""

    def __init__(
        self,
        service: Service,
        fields: GenerationFields,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        id: str,
        scored: bool = False,
    ) -> None:
        self.service, self._fields, self.id, self.runs = service, fields, id, list[Run]()
        ending = Ending(fields.stop, fields.include_stop_str_in_output, sampling.min_tokens)
        for prompt in prompts:
            service.engine.info.check(prompt.ids, sampling)
            for choice in range(fields.n):
                request = prompt.request(next(service.request_ids), sampling, choice, scored)
                self.runs.append(
                    Run(len(self.runs), prompt, request, Reply(service.prompter.tokenizer, prompt, ending))
                )

    def response(self, writer: Writer) -> Response:
        if self._fields.stream:
            return Events(self._stream(writer), writer.named_events, self._place())

        async def answer() -> Json:
            async with aclosing(self._steps()) as steps:
                async for step in steps:
                    if step and writer.named_events:  # those protocols build their answer from their events
                        writer.step(step)
            return writer.whole()

        return Eventual(answer, self._place())

    def usage(self) -> Usage:
        """A prompt counts once, however many replies it gets."""
        firsts = [run for run in self.runs if run.request.choice == 0]
        return Usage(
            prompt=sum(len(run.prompt.ids) for run in firsts),
            cached=sum(run.start.cached_tokens for run in firsts),
            completion=sum(len(run.reply.deltas) for run in self.runs),
            reasoning=sum(run.reply.reasoning_tokens for run in self.runs),
            predictions={
                "accepted_prediction_tokens": sum(run.accepted for run in self.runs),
                "rejected_prediction_tokens": sum(run.rejected for run in self.runs),
            },
        )

    def account(self) -> Json:
        """Over several replies: the longest of each time, and the first miss."""
        timings = {
            "queue_ms": round(1000 * max(run.start.queue_seconds for run in self.runs), 3),
            "prompt_ms": round(1000 * max(run.start.prompt_seconds for run in self.runs), 3),
            "decode_ms": round(1000 * max(run.decode_seconds for run in self.runs), 3),
            "cached_tokens": self.usage().cached,
        }
        return {"timings": timings, "cache_miss": next((run.miss for run in self.runs if run.miss), None)}

    @contextmanager
    def _place(self) -> Iterator[None]:
        """Held until the response is sent. Rendering a look-ahead any earlier would delay it."""
        with self.service.admission(len(self.runs)):
            try:
                yield
            finally:
                talk, reply = self.runs[0].prompt.conversation, self.runs[0].reply
                if talk and talk.ending == "new_turn" and reply.finish:
                    self.service.look_ahead(self.runs[0].prompt, reply.message())

    async def _stream(self, writer: Writer) -> AsyncGenerator[list[Json], None]:
        if events := writer.opening():
            yield events
        sent = time.monotonic()
        try:
            async with aclosing(self._steps()) as steps:
                async for step in steps:
                    events = writer.step(step) if step else []
                    if events or (time.monotonic() - sent >= KEEP_ALIVE_SECONDS and (events := writer.keep_alive())):
                        yield events
                        sent = time.monotonic()
            events = writer.closing()
        except LeydenError as error:
            events = writer.failure(error)
        if events:
            yield events

    async def _steps(self) -> AsyncGenerator[Step | None, None]:
        """None now and then, while nothing comes. Closing the generator stops the work."""
        queue: asyncio.Queue[Step | Exception | None] = asyncio.Queue()

        async def forward(run: Run) -> None:
            try:
                await self._generate(run, lambda delta: queue.put_nowait(Step(run, delta, run.reply.events)))
            except Exception as error:
                queue.put_nowait(error)

        async def tick() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 4)
                if queue.empty():
                    queue.put_nowait(None)

        tasks = [asyncio.create_task(work) for work in (*map(forward, self.runs), tick())]
        try:
            unfinished = len(self.runs)
            while unfinished:
                if isinstance(item := await queue.get(), Exception):
                    raise item
                unfinished -= bool(item and item.delta.finish_reason)
                yield item
        finally:
            for task in tasks:
                task.cancel()

    async def _generate(self, run: Run, emit: Callable[[Delta], None]) -> None:
        service, metrics, size = self.service, self.service.metrics, len(run.prompt.ids)
        outcome = "cancelled"
        try:
            async with aclosing(service.engine.generate(run.request)) as tokens:
                while not run.reply.finish:
                    token = await anext(tokens)
                    if token.start:
                        run.start = token.start
                        metrics.first_token(size, token.start, time.monotonic() - self._fields.arrived)
                    else:
                        metrics.next_token(token.decode_seconds - run.decode_seconds)
                    run.decode_seconds = token.decode_seconds
                    run.accepted, run.rejected = run.accepted + token.drafted, run.rejected + token.rejected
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
                self.id, outcome, start.queue_seconds, f"{size:,}", f"{start.cached_tokens:,}", start.prompt_seconds,
                f"{len(run.reply.deltas):,}", run.decode_seconds, f"; cache: {run.miss['message']}" if run.miss else "",
            )  # fmt: skip

    async def _explain(self, run: Run) -> Json | None:
        if (miss := run.start.miss) is None:
            return None
        index = None
        if miss.reason == "differs":
            index = await asyncio.to_thread(self.service.prompter.message_at, run.prompt, miss.token)
        subject = "the prompt" if index is None else f"message {index}"
        message = _MISSES[miss.reason].format(subject=subject, token=miss.token)
        return {"reason": miss.reason, "message": message, "token": miss.token or None, "message_index": index}
