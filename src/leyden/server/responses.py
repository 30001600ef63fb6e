"""Sending an answer that takes a while: whole or as server-sent events, and only while the client stays."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import AbstractContextManager, aclosing
from typing import Any, TypeAlias

from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from leyden.errors import LeydenError, OverloadedError, RequestError

Json: TypeAlias = dict[str, Any]
RETRY_SECONDS = 5


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: LeydenError) -> JSONResponse:
    if isinstance(error, RequestError):
        status = 404 if error.code == "model_not_found" else 400
        return JSONResponse(error_body(status, str(error), error.param, error.code), status)
    if isinstance(error, OverloadedError):
        return JSONResponse(error_body(429, str(error), code="queue_full"), 429, {"Retry-After": str(RETRY_SECONDS)})
    return JSONResponse(error_body(500, str(error)), 500)


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(disconnection())]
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
        self._answer, self._place = answer, place

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> None:
            with self._place:
                await JSONResponse(await self._answer())(scope, receive, send)

        await _while_connected(respond(), receive)


class Events(StreamingResponse):
    def __init__(self, events: AsyncGenerator[Json, None], place: AbstractContextManager[None]) -> None:
        self._lines, self._place = self._format(events), place
        super().__init__(self._lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    @staticmethod
    async def _format(events: AsyncGenerator[Json, None]) -> AsyncGenerator[str, None]:
        # Escaped to ASCII: some clients split lines at U+2028 and its kin.
        try:
            async with aclosing(events):
                async for event in events:
                    yield f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
        except LeydenError as error:
            yield f"data: {json.dumps(error_body(500, str(error)))}\n\n"
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._place:
            async with aclosing(self._lines):
                await _while_connected(self.stream_response(send), receive)
