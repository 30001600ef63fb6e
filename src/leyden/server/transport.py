"""Sending an answer that takes a while: whole or as server-sent events, and only while the client stays."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import AbstractContextManager, aclosing
from typing import Any, TypeAlias

from fastapi.responses import Response, StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

Json: TypeAlias = dict[str, Any]


def _encode(body: Json) -> bytes:
    """Escaped to ASCII: some clients split lines at U+2028 and its kin."""
    return to_json(body, ensure_ascii=True, inf_nan_mode="null")


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def _server_sent(event: Json, named: bool) -> bytes:
    name = f"event: {event['type']}\n".encode() if named else b""
    return name + b"data: " + _encode(event) + b"\n\n"


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    await first_of(work, disconnection())


async def first_of(*works: Coroutine[Any, Any, None]) -> None:
    """Runs them until one has ended, and cancels the others."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Eventual(Response):
    """One JSON object, once it is ready. `place` is held for as long as the work goes on."""

    def __init__(self, answer: Callable[[], Coroutine[Any, Any, Json]], place: AbstractContextManager[None]) -> None:
        super().__init__()
        self._answer = answer
        self._place = place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            with self._place:
                await json_response(await self._answer())(scope, receive, send)

        await while_connected(respond(), receive)


class Events(StreamingResponse):
    """Events are either `named` after their type, or followed by [DONE]."""

    def __init__(
        self, events: AsyncGenerator[list[Json], None], named: bool, place: AbstractContextManager[None]
    ) -> None:
        self._lines = self._format(events, named)
        self._place = place
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines, media_type="text/event-stream", headers=headers)

    @staticmethod
    async def _format(events: AsyncGenerator[list[Json], None], named: bool) -> AsyncGenerator[bytes, None]:
        async with aclosing(events):
            async for batch in events:
                yield b"".join(_server_sent(event, named) for event in batch)
        if not named:
            yield b"data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._place:
            async with aclosing(self._lines):
                await while_connected(self.stream_response(send), receive)
