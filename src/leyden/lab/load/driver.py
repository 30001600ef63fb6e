"""Sends conversations to a server, in a closed or an open loop, and watches whether this process keeps up."""

import asyncio
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from leyden.client.http import Client
from leyden.client.reply import CHAT, Json, Reply

_TICK_SECONDS = 0.02


@dataclass(frozen=True)
class Call:
    body: Json
    route: str = CHAT
    at: float | None = None  # seconds from the start; it is timed from then, even if it is sent late
    delay: float = 0  # seconds after the session's last reply
    continues: bool = False  # the session's messages and live answers go before its own
    keeps_words: bool = False  # of the reply


@dataclass(frozen=True)
class Session:
    number: int
    calls: Sequence[Call]
    id: str | None = None  # for routers that keep a conversation on one replica
    first_turn: int = 0

    @property
    def begins_at(self) -> float:
        return self.calls[0].at or 0


@dataclass(frozen=True)
class Duration:
    """No request is begun later. Those under way are waited for."""

    seconds: float = float("inf")
    repeats: bool = False  # the sessions are used again until then


@dataclass(frozen=True)
class Exchange:
    session: int
    turn: int
    due: float
    body: Json
    reply: Reply


@dataclass
class Traffic:
    """It is filled as replies end, so that what was measured outlives a crash."""

    exchanges: list[Exchange] = field(default_factory=list)
    lags: list[tuple[float, float]] = field(default_factory=list)  # when the loop was due, and by how much it was late
    busy: float = 0  # the share of a core that the busiest process took


async def _watch_lag(lags: list[tuple[float, float]]) -> None:
    clock = asyncio.get_running_loop().time
    while True:
        due = clock() + _TICK_SECONDS
        await asyncio.sleep(_TICK_SECONDS)
        lags.append((due, max(0, clock() - due)))


def _over_and_over(sessions: Sequence[Session]) -> Iterator[Session]:
    for lap in itertools.count():
        yield from (replace(session, first_turn=lap) for session in sessions)


async def drive(
    client: Client,
    sessions: Sequence[Session],
    concurrency: int | None,
    start: float,
    traffic: Traffic,
    advance: Callable[[], object],
    duration: Duration = Duration(),
) -> None:
    """With a concurrency, that many sessions run at once. Without, each begins at its first call's time."""
    clock = asyncio.get_running_loop().time
    waiting = _over_and_over(sessions) if duration.repeats else iter(sessions)
    end = start + duration.seconds

    async def converse(session: Session) -> None:
        headers = {"x-session-id": session.id} if session.id else None
        history: list[Json] = []
        for turn, call in enumerate(session.calls):
            due = clock() + call.delay
            if call.at is not None:
                due = start + call.at if turn == 0 else max(start + call.at, due)
            if due > end:
                return
            if due > clock():
                await asyncio.sleep(due - clock())
            body = call.body
            if call.continues:
                body = body | {"messages": history + body["messages"]}
            reply = await client.generate(body, call.route, headers)
            if call.continues:
                history = [*body["messages"], {"role": "assistant", "content": reply.text}]
            # Only times and counts are kept, or a long run would fill the memory.
            timing = replace(
                reply, text="", reasoning="", prompt_ids=None, output_ids=[], logprobs=[], calls={}, tokens=[]
            )
            traffic.exchanges.append(
                Exchange(
                    session.number,
                    session.first_turn + turn,
                    min(due, reply.sent),
                    body,
                    reply if call.keeps_words else timing,
                )
            )
            advance()
            if reply.timed_out:
                raise TimeoutError(reply.error)

    async def lane() -> None:
        while clock() <= end and (session := next(waiting, None)):
            await converse(session)

    await asyncio.sleep(max(0, start - clock()))
    gc.freeze()  # or a full collection would walk every prompt in the middle of a stream
    cpu_seconds_before = time.process_time()
    watch = asyncio.create_task(_watch_lag(traffic.lags))
    try:
        async with asyncio.TaskGroup() as group:
            if concurrency:
                for _ in range(concurrency):
                    group.create_task(lane())
            else:
                for session in sorted(sessions, key=lambda session: session.begins_at):
                    if session.begins_at > duration.seconds:
                        break
                    if (wait := start + session.begins_at - clock()) > 0:
                        await asyncio.sleep(wait)
                    group.create_task(converse(session))
    except* TimeoutError:
        pass  # the reply says so
    finally:
        watch.cancel()
        gc.unfreeze()
        traffic.busy = (time.process_time() - cpu_seconds_before) / max(clock() - start, 1)
