"""Running one HTTP request's prompts through the engine, and accounting for them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Protocol

import anyio.to_thread
from fastapi import Response

from leyden.chat.parsing.events import Event
from leyden.chat.parsing.reply import Delta, Ending, Reply
from leyden.chat.prompting.prompts import Prompt
from leyden.chat.warnings import summarised
from leyden.engine.types import Request, Sampling, Start, Token
from leyden.errors import LeydenError
from leyden.server.fields import GenerationFields
from leyden.server.served_model import ServedModel
from leyden.server.transport import Events, Eventual, Json

KEEP_ALIVE_SECONDS = 2
log = logging.getLogger(__name__)
_MISSES = {
    "first_seen": "first seen",
    "differs": "{subject} differs from the cached conversation at token {token:,} or later",
    "evicted": "evicted: the state at token {token:,} did not stay within the cache's size",
    "not_kept": "no state was kept at token {token:,}",
    "disabled": "the prefix cache is off",
}


@dataclass
class Choice:
    """One reply to one prompt, as far as it has come. A request has `n` of them for each of its prompts."""

    index: int
    prompt: Prompt
    request: Request
    reply: Reply
    start: Start = Start(0, None, 0, 0)  # noqa: RUF009  (frozen)
    miss: Json | None = None
    decode_seconds: float = 0
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    outcome: str | None = None  # a finish reason, `cancelled` or `failed`


@dataclass(frozen=True)
class Update:
    """What one token adds to a choice."""

    choice: Choice
    delta: Delta
    events: Sequence[Event]

    @property
    def is_first(self) -> bool:
        return self.delta is self.choice.reply.deltas[0]


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    completion: int
    reasoning: int
    predictions: dict[str, int]


class Writer(Protocol):
    """One protocol's form of a response. Its methods are called one at a time, but not always on the event loop."""

    named_events: bool  # such a protocol builds its whole answer from its events, so it sees every update, sent or not
    shows_progress: bool  # its keep-alives have news, and so are sent at every tick

    def opening(self) -> list[Json]: ...

    def update(self, update: Update) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """Real events that add nothing: a comment does not reset every client's timer."""

    def closing(self) -> list[Json]: ...

    def failure(self, error: LeydenError) -> list[Json]: ...

    def whole(self) -> Json: ...


class Generation:
    """The choices of one request. They run side by side, and only while the client stays."""

    def __init__(
        self,
        served: ServedModel,
        fields: GenerationFields,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        id: str,
        scored: bool = False,
    ) -> None:
        self.served = served
        self.id = id
        self.choices: list[Choice] = []
        self._fields = fields
        self._scored = scored
        self._warnings = [*fields.warnings(), *(warning for prompt in prompts for warning in prompt.warnings)]
        self._with_logprobs = sampling.logprobs is not None
        ending = Ending(fields.stops, fields.include_stop_str_in_output, sampling.min_tokens)
        group = next(served.request_ids)
        for prompt in prompts:
            served.engine.info.check(prompt.ids, sampling)
            for number in range(fields.n):
                request = prompt.request(next(served.request_ids), sampling, number, scored, group)
                reply = Reply(served.prompter.tokenizer, prompt, ending)
                self.choices.append(Choice(len(self.choices), prompt, request, reply))

    def response(self, writer: Writer) -> Response:
        if self._fields.stream:
            return Events(self._stream(writer), writer.named_events, self._place())
        return Eventual(lambda: self._whole(writer), self._place())

    def usage(self) -> Usage:
        """A prompt counts once, however many replies it gets."""
        first_of_each_prompt = self.choices[:: self._fields.n]
        return Usage(
            prompt=sum(len(choice.prompt.ids) for choice in first_of_each_prompt),
            cached=sum(choice.start.cached_tokens for choice in first_of_each_prompt),
            completion=sum(len(choice.reply.deltas) for choice in self.choices),
            reasoning=sum(choice.reply.reasoning_tokens for choice in self.choices),
            predictions={
                "accepted_prediction_tokens": sum(choice.accepted_drafts for choice in self.choices),
                "rejected_prediction_tokens": sum(choice.rejected_drafts for choice in self.choices),
            },
        )

    def account(self) -> Json:
        """Over several replies: the longest of each time, and the first miss."""
        timings = {
            "queue_ms": _milliseconds(max(choice.start.queue_seconds for choice in self.choices)),
            "prompt_ms": _milliseconds(max(choice.start.prompt_seconds for choice in self.choices)),
            "decode_ms": _milliseconds(max(choice.decode_seconds for choice in self.choices)),
            "cached_tokens": self.usage().cached,
        }
        first_miss = next((choice.miss for choice in self.choices if choice.miss), None)
        return {"timings": timings, "cache_miss": first_miss} | warnings_field(self._warnings)

    def prompt_progress(self, choice: Choice) -> Json:
        """Under llama.cpp's names, and with the model's state."""
        engine, total = self.served.engine, len(choice.prompt.ids)
        return {
            "total": total,
            "processed": total if choice.reply.deltas else engine.load.tokens_read.get(choice.request.id, 0),
            "time_ms": _milliseconds(self._seconds_so_far()),
            "model_state": engine.state,
        }

    def _for_status(self, choice: Choice) -> Json:
        progress = self.prompt_progress(choice)
        return {
            "id": self.id,
            "model": self.served.name,
            "started": round(time.time() - self._seconds_so_far(), 3),
            "seconds": round(self._seconds_so_far(), 3),
            "outcome": choice.outcome,
            "prompt_tokens": progress["total"],
            "prompt_tokens_read": progress["processed"],
            "cached_tokens": choice.start.cached_tokens if choice.reply.deltas else None,
            "reply_tokens": len(choice.reply.deltas),
            "decode_ms": _milliseconds(choice.decode_seconds),
            "cache_miss": choice.miss,
        }

    @contextmanager
    def _place(self) -> Iterator[None]:
        """Left once the response is sent. Rendering a look-ahead any earlier would delay it."""
        self.served.engine.require_available()
        with self.served.admission.places(len(self.choices), self._fields.caller.digest) as self._free_a_place:
            if self._warnings:
                log.warning("%s: %s", self.id, " ".join(summarised(self._warnings)))
            try:
                yield
            finally:
                first = self.choices[0]
                conversation = first.prompt.conversation
                if conversation and conversation.ending == "new_turn" and first.reply.finish:
                    self.served.look_ahead(first.prompt, first.reply.message())

    async def _whole(self, writer: Writer) -> Json:
        async with aclosing(self._updates()) as updates:
            async for update in updates:
                if update and writer.named_events:
                    writer.update(update)
        if self._with_logprobs:  # spelling out every alternative of every token would hold up the other streams
            return await asyncio.to_thread(writer.whole)
        return writer.whole()

    async def _stream(self, writer: Writer) -> AsyncGenerator[list[Json], None]:
        if events := writer.opening():
            yield events
        last_sent = time.monotonic()
        try:
            async with aclosing(self._updates()) as updates:
                async for update in updates:
                    events = await self._events(writer, update) if update else []
                    if not events and (writer.shows_progress or time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS):
                        events = writer.keep_alive()
                    if events:
                        yield events
                        last_sent = time.monotonic()
            events = writer.closing()
        except LeydenError as error:
            events = writer.failure(error)
        if events:
            yield events

    async def _events(self, writer: Writer, update: Update) -> list[Json]:
        if self._scored and update.is_first:  # it carries the scores of the whole prompt, which take long to spell out
            return await asyncio.to_thread(writer.update, update)
        return writer.update(update)

    async def _updates(self) -> AsyncGenerator[Update | None, None]:
        """Those of all choices, and None now and then while nothing comes. Closing the generator stops the work."""
        queue: asyncio.Queue[Update | Exception | None] = asyncio.Queue()
        key, salt = self._fields.caller.digest, self._fields.cache_salt

        async def forward(choice: Choice) -> None:
            try:
                with self.served.activity.tracking(key, salt, lambda: self._for_status(choice)):
                    await self._generate(choice, queue.put_nowait)
            except Exception as error:
                queue.put_nowait(error)
            self._free_a_place()  # the engine is done with it, whether or not the client has read it

        async def tick() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / 4)
                if queue.empty():
                    queue.put_nowait(None)

        tasks = [asyncio.create_task(forward(choice)) for choice in self.choices]
        tasks.append(asyncio.create_task(tick()))
        try:
            unfinished = len(self.choices)
            while unfinished:
                update = await queue.get()
                if isinstance(update, Exception):
                    raise update
                if update and update.delta.finish_reason:
                    unfinished -= 1
                yield update
        finally:
            for task in tasks:
                task.cancel()

    async def _generate(self, choice: Choice, emit: Callable[[Update], None]) -> None:
        reply = choice.reply
        outcome = "cancelled"
        try:
            async with aclosing(self.served.engine.generate(choice.request)) as tokens:
                while True:
                    token = await anext(tokens)
                    self._count(choice, token)
                    delta = reply.add(token)
                    for value in reply.strict_values():
                        await anyio.to_thread.run_sync(value.check, abandon_on_cancel=True)
                    update = Update(choice, delta, reply.events)
                    if delta.finish_reason:
                        break
                    emit(update)
            # The last update waits for this, since a writer sends the request's account with it.
            choice.miss = await self._explain_miss(choice)
            outcome = delta.finish_reason
            self.served.metrics.finished(
                outcome, len(choice.prompt.ids), len(reply.deltas), choice.decode_seconds, self._seconds_so_far()
            )
            emit(update)
        except Exception:
            outcome = "failed"
            raise
        finally:
            choice.outcome = outcome
            name = self._fields.caller.name
            log.info("%s %s: %s%s", self.id, outcome, _summary(choice), f"; for the key {name}" if name else "")

    def _count(self, choice: Choice, token: Token) -> None:
        metrics = self.served.metrics
        if token.start:
            choice.start = token.start
            metrics.first_token(len(choice.prompt.ids), token.start, self._seconds_so_far())
        else:
            metrics.next_token(token.decode_seconds - choice.decode_seconds)
        choice.decode_seconds = token.decode_seconds
        if token.drafted:
            choice.accepted_drafts += 1
        choice.rejected_drafts += token.rejected

    def _seconds_so_far(self) -> float:
        return time.monotonic() - self._fields.arrived

    async def _explain_miss(self, choice: Choice) -> Json | None:
        miss = choice.start.miss
        if miss is None:
            return None
        index = None
        if miss.reason == "differs":
            index = await asyncio.to_thread(self.served.prompter.message_at, choice.prompt, miss.token)
        subject = "the prompt" if index is None else f"message {index}"
        message = _MISSES[miss.reason].format(subject=subject, token=miss.token)
        return {"reason": miss.reason, "message": message, "token": miss.token or None, "message_index": index}


def warnings_field(warnings: Sequence[str]) -> Json:
    return {"warnings": summarised(warnings)} if warnings else {}


def _milliseconds(seconds: float) -> float:
    return round(1000 * seconds, 3)


def _summary(choice: Choice) -> str:
    """For the server's log."""
    start = choice.start
    summary = (
        f"queued {start.queue_seconds:.2f} s, "
        f"{len(choice.prompt.ids):,} prompt tokens ({start.cached_tokens:,} cached) in {start.prompt_seconds:.2f} s, "
        f"{len(choice.reply.deltas):,} reply tokens in {choice.decode_seconds:.2f} s"
    )
    if choice.miss:
        summary += f"; cache: {choice.miss['message']}"
    if start.miss and start.miss.reason == "differs":  # only here: in a reply it would give other prompts away
        summary += f" (exactly: at token {start.miss.exact_token:,})"
    return summary
